package clienttest_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/clienttest"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// A partition moves between two workers, and its checkpoint goes with it.
func Example() {
	cluster := clienttest.New()
	defer cluster.Close()

	started := make(chan string, 2)
	handle := func(ctx context.Context, p *client.Partition) error {
		started <- fmt.Sprintf("%s starts from %q", p.Resource(), p.Checkpoint())
		<-ctx.Done()
		return p.Save([]byte("offset 42"))
	}
	for _, name := range []string{"a", "b"} {
		c := cluster.Client(name)
		go func() { check(c.Work(context.Background(), client.Group{Name: "orders", Partitions: 4}, handle)) }()
	}

	check(cluster.Grant("orders", "a", 3))
	fmt.Println(<-started)
	check(cluster.Grant("orders", "b", 3))
	fmt.Println(<-started)
	// Output:
	// orders#3 starts from ""
	// orders#3 starts from "offset 42"
}

func ExampleCluster_Expire() {
	cluster := clienttest.New()
	defer cluster.Close()
	ctx := context.Background()

	first, err := cluster.Client("a").Lock(ctx, "backup")
	check(err)
	check(cluster.Expire("a"))
	second, err := cluster.Client("b").TryLock(ctx, "backup")
	check(err)

	fmt.Println(first.Valid(), context.Cause(first.Context()))
	fmt.Println(second.Valid(), second.Epoch() > first.Epoch())
	// Output:
	// false ownership was lost; stop writing
	// true true
}

func ExampleCluster_Revoke() {
	cluster := clienttest.New()
	defer cluster.Close()

	lease, err := cluster.Client("a").Lock(context.Background(), "backup")
	check(err)
	check(cluster.Revoke("backup"))

	<-lease.Context().Done()
	fmt.Println(errors.Is(context.Cause(lease.Context()), client.ErrRevoked), lease.Valid())
	// Output: true true
}

func ExampleCluster_Merge() {
	cluster := clienttest.New()
	defer cluster.Close()

	holders, merges := make(chan string, 3), make(chan client.Merge, 1)
	runWorker := func(c *client.Client, name string, onMerge func(client.Merge)) {
		group := client.Group{Name: "cache", Partitions: 1, OnMerge: onMerge}
		check(c.WorkTolerant(context.Background(), group, func(ctx context.Context, _ *client.Claim) error {
			holders <- name
			<-ctx.Done()
			return nil
		}))
	}
	go runWorker(cluster.Client("a"), "a", nil)
	go runWorker(cluster.Client("b"), "b", func(m client.Merge) { merges <- m })

	check(cluster.Grant("cache", "a"))
	fmt.Println(<-holders, "holds it")
	check(cluster.Split("b"))
	check(cluster.Grant("cache", "b"))
	fmt.Println(<-holders, "holds it too")
	check(cluster.Merge())

	m := <-merges
	fmt.Printf("b shared partition %d with %s; kept: %v\n", m.Partition, m.Other, m.Kept)
	// Output:
	// a holds it
	// b holds it too
	// b shared partition 0 with a; kept: false
}
