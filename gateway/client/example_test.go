package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"strconv"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/clienttest"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleDial() {
	ctx := context.Background()
	c, err := client.Dial(ctx, client.Config{Gateways: []string{"127.0.0.1:7420"}, Name: "billing-1"})
	check(err)
	defer c.Close()
}

func ExampleClient_Lock() {
	cluster := clienttest.New()
	defer cluster.Close()
	ctx, c := context.Background(), cluster.Client("billing-1")

	lease, err := c.Lock(ctx, "backup") // waits its turn until ctx ends
	check(err)
	// Work under lease.Context(), and send lease.Token() with each write.

	if _, err := c.TryLock(ctx, "backup"); errors.Is(err, client.ErrHeld) {
		fmt.Println("held by", client.Holder(err))
	}
	check(lease.Release(ctx))
	// Output: held by billing-1
}

func ExampleLease_Record() {
	cluster := clienttest.New()
	defer cluster.Close()
	ctx := context.Background()

	for _, machine := range []string{"a", "b"} {
		lease, err := cluster.Client(machine).Lock(ctx, "report")
		check(err)
		done, err := lease.Recorded(ctx, "2027-01-02")
		check(err)
		if !done {
			fmt.Println(machine, "sends the report")
			check(lease.Record(ctx, "2027-01-02"))
		}
		check(lease.Release(ctx))
	}
	// Output: a sends the report
}

func ExampleClient_WatchLock() {
	cluster := clienttest.New()
	defer cluster.Close()
	ctx, c := context.Background(), cluster.Client("billing-1")

	_, err := c.Lock(ctx, "leader", client.WithValue([]byte("billing-1:8080")))
	check(err)

	for event, err := range c.WatchLock(ctx, "leader") {
		check(err)
		if event.Holder != "" && !event.Stale {
			fmt.Printf("the leader is at %s\n", event.Value)
			break
		}
	}
	// Output: the leader is at billing-1:8080
}

func ExampleClient_Work() {
	cluster := clienttest.New()
	defer cluster.Close()
	c := cluster.Client("billing-1")
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() { _ = cluster.Grant("orders", "billing-1", 7) }() // in a cluster, the doyen does this
	consume := func(_ context.Context, p *client.Partition, offset int) int {
		fmt.Println("consuming", p.Resource(), "from", offset)
		stop()
		return offset + 1
	}

	group := client.Group{Name: "orders", Partitions: 256}
	err := c.Work(ctx, group, func(ctx context.Context, p *client.Partition) error {
		offset, _ := strconv.Atoi(string(p.Checkpoint())) // empty at first
		offset = consume(ctx, p, offset)                  // until ctx ends
		return p.Save([]byte(strconv.Itoa(offset)))       // works after a revoke
	})
	check(err)
	// Output: consuming orders#7 from 0
}

func ExampleRouter() {
	cluster := clienttest.New()
	defer cluster.Close()
	ctx, c := context.Background(), cluster.Client("billing-1")
	group := client.Group{Name: "orders", Partitions: 256, Worker: client.Worker{Address: "billing-1:8080"}}
	go func() {
		check(c.Work(ctx, group, func(ctx context.Context, _ *client.Partition) error { <-ctx.Done(); return nil }))
	}()
	check(cluster.Grant("orders", "billing-1"))

	router, err := c.Router(ctx, "orders")
	check(err)
	defer router.Close()
	owner := router.Locate("customer-42") // no network, lock or allocation
	fmt.Println(owner.Worker, owner.Address)
	// Output: billing-1 billing-1:8080
}
