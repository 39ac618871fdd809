package edge_test

import (
	"context"
	"errors"
	"log/slog"
	"testing"

	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
)

func TestEdgeServesUntilLeadReturnsOnClose(t *testing.T) {
	logger := slog.New(slog.DiscardHandler)
	node, err := edge.Start(t.Context(), edge.Config{Logger: logger})
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	sdk, err := client.Dial(t.Context(), client.Config{Gateways: []string{node.Addr()}, Logger: logger})
	if err != nil {
		t.Fatal(err)
	}
	defer sdk.Close()

	err = node.Lead(t.Context(), func(ctx context.Context) error {
		go node.Close() // The deferred Close waits for this call.
		<-ctx.Done()
		// No other edge becomes the leader until this callback returns, so this edge must still grant claims.
		workCtx, cancel := context.WithCancel(t.Context())
		defer cancel()
		if err := sdk.WorkTolerant(workCtx, client.Group{Name: "doors", Partitions: 1}, func(context.Context, *client.Claim) error {
			cancel()
			return nil
		}); err != nil {
			t.Errorf("while Close waited for Lead, WorkTolerant returned %v, expected nil", err)
		}
		return sdk.Close()
	})
	if !errors.Is(err, edge.ErrClosed) {
		t.Errorf("Lead returned %v, expected ErrClosed", err)
	}
}
