package edge_test

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"testing"
	"time"

	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func startNode(t *testing.T, cfg edge.Config) *edge.Node {
	t.Helper()
	cfg.Logger = slog.New(slog.DiscardHandler)
	node, err := edge.Start(t.Context(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func TestLeadWithRoleRunsOnFollowerAndTagsReachEvents(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	doyen := startNode(t, edge.Config{Name: "e1"})
	member := startNode(t, edge.Config{Name: "e2", Join: []string{doyen.GossipAddr()}, NoLead: true, Roles: []string{"web"}, Tags: map[string]string{"a": "1"}})
	errFinished := errors.New("finished")
	work := func(context.Context) error { return errFinished }
	if err := doyen.Lead(ctx, work, edge.WithRole("web")); !errors.Is(err, client.ErrInvalid) {
		t.Errorf("Lead without the role returned %v, expected ErrInvalid", err)
	}
	if err := member.Lead(ctx, work, edge.WithRole("web"), edge.WithQuorum(2)); !errors.Is(err, errFinished) {
		t.Fatalf("Lead returned %v, expected work's result", err)
	}

	events := doyen.Events(ctx)
	if err := member.SetTags(map[string]string{"b": "2"}, "a"); err != nil {
		t.Fatal(err)
	}
	for event := range events {
		if event.Kind == edge.MemberUpdated {
			if !event.Member.HasRole("web") || !maps.Equal(event.Member.Tags(), map[string]string{"b": "2"}) {
				t.Errorf("the event has the roles %v and the tags %v", event.Member.Roles(), event.Member.Tags())
			}
			return
		}
	}
	t.Error("the doyen reported no update")
}

func TestClientUsesConfiguredSettings(t *testing.T) {
	if _, err := edge.Start(t.Context(), edge.Config{Client: client.Config{TTL: time.Millisecond}}); !errors.Is(err, client.ErrInvalid) {
		t.Errorf("Start with a TTL of 1ms returned %v, expected ErrInvalid", err)
	}
	sdk := startNode(t, edge.Config{Name: "e1", Client: client.Config{Name: "app", Timeout: time.Minute}}).Client()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	names := make(chan string, 1)
	err := sdk.WorkTolerant(ctx, client.Group{Name: "doors", Partitions: 1}, func(context.Context, *client.Claim) error {
		defer cancel()
		page, err := pb.NewGatewayClient(sdk.Conn()).ListOwners(ctx, &pb.ListOwnersRequest{Group: "doors", Mode: pb.Mode_TOLERANT})
		if err == nil {
			names <- page.Owners[0].Owner
		}
		return err
	})
	close(names)
	if name := <-names; err != nil || name != "app" {
		t.Errorf("the owner is %q (%v), expected app", name, err)
	}
}
