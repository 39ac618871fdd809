package integration

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
)

func TestRepeatedAndStaggeredHealsRestoreTheOwnersAndReportEachOverlapOnce(t *testing.T) {
	sim.Run(t, sim.Options{Edges: 3}, func(c *sim.Cluster) {
		pool := c.NewTolerantWorkerPool(client.Group{Name: "caches", Partitions: 6})
		_, workerNames := startWorkers(c, pool, 3)
		time.Sleep(5 * time.Second)
		before := pool.ListHeld()
		for range 2 {
			c.Net.Partition(listSiteHosts(0), listSiteHosts(1, 2))
			c.Net.Partition(listSiteHosts(1), listSiteHosts(2))
			time.Sleep(20 * time.Second)
			c.Net.Heal()
			c.Net.Partition(listSiteHosts(0), listSiteHosts(1, 2))
			pool.WaitForBalance(30*time.Second, "w2", "w3")
			time.Sleep(10 * time.Second)
			c.Net.Heal()
			pool.WaitForBalance(30*time.Second, workerNames...)
			time.Sleep(10 * time.Second)
		}
		for p, holders := range pool.ListHeld() {
			if holders[0].Claim != before[p][0].Claim {
				c.T.Errorf("partition %d is held as %v, and before the splits as %v", p, holders, before[p])
			}
		}
		for _, w := range workerNames {
			reported := map[[2]string]bool{}
			for _, m := range pool.ListMerges(w) {
				pair := [2]string{m.Claim, m.OtherClaim}
				if reported[pair] {
					c.T.Errorf("%s received a duplicate report %+v", w, m)
				}
				reported[pair] = true
			}
			if len(reported) == 0 {
				c.T.Errorf("%s received no merge report", w)
			}
		}
	})
}

func TestTolerantSaveReturnsAcrossNetworkPartition(t *testing.T) {
	sim.Run(t, sim.Options{Edges: 2}, func(c *sim.Cluster) {
		pool := c.NewTolerantWorkerPool(client.Group{Name: "caches", Partitions: 4})
		var saved [4]atomic.Bool
		for i, name := range listWorkerNames(0, 1) {
			pool.StartWorker(c.NewClient(i, client.Config{}, i), client.Worker{Name: name}, func(ctx context.Context, p int, _ func() []byte, save func([]byte) error) error {
				for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
					saved[p].Store(save([]byte(name)) == nil)
				}
				return nil
			})
		}
		pool.WaitForBalance(15*time.Second, "w1", "w2")
		time.Sleep(time.Second)
		c.Net.Partition(listSiteHosts(0), listSiteHosts(1))
		pool.WaitForBalance(15*time.Second, "w1")
		pool.WaitForBalance(15*time.Second, "w2")
		c.Net.Heal()
		c.WaitUntil("the losers' handlers to return", 20*time.Second, func() bool {
			return len(slices.DeleteFunc(pool.ListOwnerships(), func(t sim.Ownership) bool { return !t.EndTime.IsZero() })) == len(saved)
		})
		for p := range saved {
			saved[p].Store(false)
			c.WaitUntil("the winner to save again", time.Second, saved[p].Load)
		}
	})
}
