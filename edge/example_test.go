package edge_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"

	"github.com/doyen/doyen/edge"
)

func ExampleNode_Lead() {
	ctx, quiet := context.Background(), slog.New(slog.DiscardHandler)
	var seeds, cores []string // with neither, it is a cluster of one

	node, err := edge.Start(ctx, edge.Config{Name: "api-1", Join: seeds, Core: cores, Logger: quiet})
	if err != nil {
		log.Fatal(err)
	}
	defer node.Close()

	err = node.Lead(ctx, func(ctx context.Context) error {
		fmt.Println(node.Self().Name, "sweeps") // until ctx ends, when it is no longer the doyen
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: api-1 sweeps
}
