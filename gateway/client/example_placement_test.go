package client_test

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/clienttest"
)

func ExampleClient_SyncPartitions() {
	cluster := clienttest.New()
	defer cluster.Close()
	check(cluster.CreateNamedGroup("tenants", "acme", "initech"))
	ctx, c := context.Background(), cluster.Client("controller")

	changes, err := c.SyncPartitions(ctx, "tenants", []string{"acme", "globex", "42"})
	check(err)
	fmt.Println(changes.Added, "added,", changes.Removed, "removed")
	// Output: 2 added, 1 removed
}

func ExamplePartition_ReportLoad() {
	cluster := clienttest.New()
	defer cluster.Close()
	check(cluster.CreateNamedGroup("tenants", "acme"))
	c := cluster.Client("poller-1")
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	poll := func(ctx context.Context, tenant string) (eventsPerSecond float64) {
		fmt.Println("polling", tenant)
		stop()
		<-ctx.Done()
		return 12
	}
	go func() { _ = cluster.GrantNames("tenants", "poller-1") }() // the worker may leave before this returns

	group := client.Group{Name: "tenants", Named: true, ProgressDeadline: time.Minute}
	err := c.Work(ctx, group, func(ctx context.Context, p *client.Partition) error {
		for ctx.Err() == nil {
			check(p.ReportLoad(poll(ctx, p.Name)))
			p.Heartbeat()
		}
		return nil
	})
	check(err)
	// Output: polling acme
}

func ExamplePreparation() {
	cluster := clienttest.New()
	defer cluster.Close()
	check(cluster.CreateNamedGroup("tenants", "acme"))
	copyState := func(_ context.Context, address, name string) (any, error) {
		fmt.Println("copying", name, "from", address)
		return nil, nil
	}
	var preloaded sync.Map
	group := client.Group{Name: "tenants", Named: true}

	group.Prepare = func(ctx context.Context, move *client.Preparation) error {
		state, err := copyState(ctx, move.HolderAddress, move.Name)
		if err == nil {
			preloaded.Store(move.Name, &state) // the handler takes it, or starts cold
			context.AfterFunc(move.Lifetime(), func() { preloaded.CompareAndDelete(move.Name, &state) })
		}
		return err
	}

	for _, name := range []string{"a", "b"} {
		c, group := cluster.Client(name), group
		group.Worker.Address = name + ":8080"
		ctx, stop := context.WithCancel(context.Background())
		result := make(chan error, 1)
		go func() { result <- c.Work(ctx, group, waitForCancel) }()
		defer func() {
			stop()
			check(<-result)
		}()
		check(cluster.GrantNames("tenants", name))
	}
	check(getError(cluster.Client("admin").RemovePartitions(context.Background(), "tenants", "acme")))
	// Output: copying acme from a:8080
}
