package integration

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
)

// overflowDedupWindow concurrently acquires and releases more locks than a session's
// deduplication window holds.
func overflowDedupWindow(c *sim.Cluster, cl *client.Client) {
	var callers sync.WaitGroup
	for i := range 600 {
		callers.Go(func() {
			lease, err := cl.Lock(c.T.Context(), fmt.Sprint("job-", i))
			if err == nil {
				err = lease.Release(c.T.Context())
			}
			if err != nil {
				c.T.Error(err)
			}
		})
	}
	callers.Wait()
}

func TestDuplicateJoinOutsideDedupWindowAddsNoWorker(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 2}, func(c *sim.Cluster) {
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 4})
		pool.StartWorker(c.NewClient(1, client.Config{}, 0), client.Worker{Name: "stays"}, nil)
		pool.WaitForBalance(5*time.Second, "stays")
		cl := c.NewClient(0, client.Config{}, 1, 0)
		acquireLock(c, cl, "warm-up")
		c.Net.Block(sim.EdgeIP(1), sim.CoreIP(0))
		shortLived := pool.StartWorker(cl, client.Worker{Name: "brief"}, nil)
		pool.WaitForBalance(2*time.Second, "stays", "brief")
		c.RequireNoError(shortLived.Stop())
		overflowDedupWindow(c, cl)
		c.Net.Heal()
		time.Sleep(3 * time.Second)
		pool.WaitForBalance(time.Second, "stays")
	})
}

func TestUnusedGrantPreservesUncleanPreviousOwner(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
		group := client.Group{Name: "orders", Partitions: 1}
		pool := c.NewWorkerPool(group)
		pool.StartWorker(c.NewClient(0, client.Config{TTL: time.Second}, 0), client.Worker{Name: "crashes"}, nil)
		pool.WaitForBalance(5*time.Second, "crashes")
		standby := pool.StartWorker(c.NewClient(1, client.Config{}, 0), client.Worker{Name: "leaves"}, nil)
		time.Sleep(3 * time.Second)
		c.Net.Host(sim.ClientIP(0)).Crash()
		c.Net.Isolate(sim.ClientIP(1)) // the grant reaches the standby only after Stop is called
		time.Sleep(1500 * time.Millisecond)
		time.AfterFunc(100*time.Millisecond, c.Net.Heal)
		c.RequireNoError(standby.Stop())

		ctx, stop := context.WithTimeout(c.T.Context(), 10*time.Second)
		defer stop()
		previous, clean := "", true
		c.RequireNoError(c.NewClient(2, client.Config{}, 0).Work(ctx, group, func(_ context.Context, p *client.Partition) error {
			previous, clean = p.Previous()
			stop()
			return nil
		}))
		if previous != "crashes" || clean || len(pool.ListOwnerships()) != 1 {
			c.T.Errorf(`after %v, Previous() = %q, %v; expected "crashes", false`, pool.ListOwnerships(), previous, clean)
		}
	})
}
