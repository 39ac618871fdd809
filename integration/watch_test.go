package integration

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// watchState is one watcher's copy of a group's epochs.
type watchState struct {
	mu         sync.Mutex
	epochs     map[int]uint64
	resetCount int
	stale      bool
}

func startWatch(c *sim.Cluster, cl *client.Client, group string) *watchState {
	m := new(watchState)
	c.Go(func() {
		for event, err := range cl.Watch(context.Background(), group) {
			if err != nil {
				return // the client has closed
			}
			m.mu.Lock()
			m.stale = event.Stale
			if event.Reset {
				m.epochs = map[int]uint64{}
				m.resetCount++
			}
			for _, o := range event.Owners {
				m.epochs[o.Partition] = o.Epoch
			}
			m.mu.Unlock()
		}
	})
	return m
}

func (m *watchState) getStatus() (resets int, stale bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.resetCount, m.stale
}

func (m *watchState) matchesPool(pool *sim.WorkerPool) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	held := pool.ListHeld()
	for p, holders := range held {
		if m.epochs[p] != holders[0].Epoch {
			return false
		}
	}
	return !m.stale && len(held) == len(m.epochs)
}

func TestIsolatedWatcherReportsStaleThenResyncs(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 3}, func(c *sim.Cluster) {
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 8})
		workers, _ := startWorkers(c, pool, 2)
		m := startWatch(c, c.NewClient(2, client.Config{}, 2), "orders")
		c.WaitUntil("the snapshot", time.Second, func() bool { return m.matchesPool(pool) })
		c.Net.Partition(listSiteHosts(2), append(listSiteHosts(0, 1), sim.CoreIP(0)))
		c.RequireNoError(workers[1].Stop())
		c.WaitUntil("the stale marker", 3*time.Second, func() bool { _, stale := m.getStatus(); return stale })
		for range 30 {
			time.Sleep(time.Second)
			if _, stale := m.getStatus(); !stale {
				c.T.Fatal("the isolated watcher reported its gateway's cache as current")
			}
		}
		c.Net.Heal()
		c.WaitUntil("the true owners", 5*time.Second, func() bool { return m.matchesPool(pool) })
	})
}

func TestWatchResumesAfterElectionAndGatewayFailover(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 3, Edges: 3}, func(c *sim.Cluster) {
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 8})
		workers, _ := startWorkers(c, pool, 2)
		m := startWatch(c, c.NewClient(2, client.Config{}, 2), "orders")
		time.Sleep(2 * time.Second)
		c.KillCore(c.FindCoreLeader())
		c.RequireNoError(workers[1].Stop())
		pool.WaitForBalance(time.Second, "w1")
		c.WaitUntil("the new owners", time.Second, func() bool { return m.matchesPool(pool) })
		if resets, _ := m.getStatus(); resets != 1 {
			c.T.Errorf("the election caused %d watch resets, expected 0", resets-1)
		}
		c.KillEdge(2)
		startWorker(c, pool, 4, client.Worker{Name: "w3"}, nil)
		pool.WaitForBalance(5*time.Second, "w1", "w3")
		c.WaitUntil("the new owners", time.Second, func() bool { return m.matchesPool(pool) })
	})
}

func TestStalledWatchersBlockNoCallerAndAreResynced(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
		// Large values fill the stalled watchers' windows, and then the backlog.
		const holderCount = 1700
		value := client.WithValue(make([]byte, 4096))
		ctx, stop := context.WithCancel(c.T.Context())
		defer stop()
		resume := make(chan struct{})
		var watchers sync.WaitGroup
		startLockWatcher := func(cl *client.Client, name string, isStalled bool) {
			watchers.Go(func() {
				seen, resets := 0, 0
				for event, err := range cl.WatchLock(ctx, name) {
					if event.Reset {
						resets++
					} else if event.Epoch != 0 {
						seen++
					}
					if isStalled {
						<-resume
					}
					if err != nil || string(event.Value) == "last" {
						break
					}
				}
				if isStalled != (resets > 1) || name == "leader" && (resets == 1) != (seen == holderCount+1) {
					c.T.Errorf("a watcher of %s (stalled: %v) saw %d of %d holders and %d snapshots", name, isStalled, seen, holderCount+1, resets)
				}
			})
		}
		busy, idle := c.NewClient(1, client.Config{}, 0), c.NewClient(2, client.Config{}, 0)
		for i := range 6 {
			startLockWatcher(busy, "leader", i%2 == 0)
		}
		for i := range 300 {
			startLockWatcher(idle, fmt.Sprint("quiet-", i%30), false)
		}
		// The SDK's watchers share one stream. This unread stream applies backpressure to the gateway
		// itself.
		unread, err := c.NewGatewayClient(0).Watch(ctx, &pb.WatchRequest{Lock: "leader"})
		c.RequireNoError(err)
		time.Sleep(time.Second)
		cl := c.NewClient(0, client.Config{}, 0)
		unrelatedLease := acquireLock(c, cl, "bystander")
		for range holderCount {
			lease, err := cl.Lock(ctx, "leader", value)
			c.RequireNoError(err)
			c.RequireNoError(lease.Release(ctx))
		}
		_, err = cl.Lock(ctx, "leader", client.WithValue([]byte("last")))
		c.RequireNoError(err)
		assertLeaseHeld(c, cl, unrelatedLease)
		close(resume)
		for snapshots := 0; snapshots < 2; {
			update, err := unread.Recv()
			c.RequireNoError(err)
			if update.Snapshot {
				snapshots++
			} else if update.Beat && snapshots == 1 && update.Revision > holderCount {
				c.T.Fatal("the gateway kept every change for a stalled stream")
			}
		}
		time.Sleep(5 * time.Second)
		stop()
		watchers.Wait()
	})
}
