package integration

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func acquireLock(c *sim.Cluster, cl *client.Client, name string) *client.Lease {
	c.T.Helper()
	ctx, cancel := context.WithTimeout(c.T.Context(), time.Minute)
	defer cancel()
	lease, err := cl.Lock(ctx, name)
	c.RequireNoError(err)
	return lease
}

// assertLeaseHeld fails the test unless lease is valid at its holder and current at the core.
func assertLeaseHeld(c *sim.Cluster, cl *client.Client, lease *client.Lease) {
	c.T.Helper()
	if current, err := cl.Check(c.T.Context(), lease.Resource(), lease.Epoch()); err != nil || !current || !lease.Valid() {
		c.T.Fatalf("%s: valid at its holder %v, current at the core %v (%v)", lease.Resource(), lease.Valid(), current, err)
	}
}

func TestStalledCoreLeaderLosesNoLease(t *testing.T) {
	for _, frozen := range []string{"process", "disk"} {
		t.Run(frozen, func(t *testing.T) {
			var stalled atomic.Int32
			stall := func(i int, cfg *core.Config) {
				cfg.WrapWrite = func(write func() error) error {
					for stalled.Load() == int32(i+1) {
						time.Sleep(100 * time.Millisecond)
					}
					return write()
				}
			}
			sim.Run(t, sim.Options{Cores: 3, Edges: 3, Core: stall}, func(c *sim.Cluster) {
				pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 12})
				startWorkers(c, pool, 3)
				assertNoReassignment(c, pool, func() {
					leader := c.FindCoreLeader()
					stalled.Store(int32(leader + 1))
					if frozen == "process" {
						c.Net.Host(sim.CoreIP(leader)).Pause()
					}
					time.Sleep(15 * time.Second)
					stalled.Store(0)
					c.Net.Host(sim.CoreIP(leader)).Resume()
				})
			})
		})
	}
}

func TestIsolatedHolderDetectsLossBeforeNextGrant(t *testing.T) {
	for name, rate := range map[string]float64{"true clock": 1, "slow clock": 0.98, "fast clock": 1.02} {
		t.Run(name, func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: 1, Edges: 2}, func(c *sim.Cluster) {
				c.Net.Host(sim.ClientIP(0)).Drift(rate)
				holder := c.NewClient(0, client.Config{}, 0)
				lease := acquireLock(c, holder, "backup")
				time.Sleep(2500 * time.Millisecond)
				c.Net.Isolate(sim.ClientIP(0))
				contender := acquireLock(c, c.NewClient(1, client.Config{}, 1), "backup")
				if cause := context.Cause(lease.Context()); !errors.Is(cause, client.ErrLost) || contender.Epoch() <= lease.Epoch() {
					c.T.Fatalf("the rival got epoch %d after %d, when the holder had the cancellation cause %v", contender.Epoch(), lease.Epoch(), cause)
				}
				c.Net.Heal()
				assertLeaseHeld(c, holder, acquireLock(c, holder, "another"))
				expectError(c, lease.Release(c.T.Context()), client.ErrLost)
				assertLeaseHeld(c, holder, contender)
			})
		})
	}
}

func TestLeaseAfterSuspendIsPermanentlyInvalid(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
		holder := c.NewClient(0, client.Config{}, 0)
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 1})
		pool.StartWorker(holder, client.Worker{Name: "w1"}, nil)
		pool.WaitForBalance(5*time.Second, "w1")
		lease := acquireLock(c, holder, "backup")
		c.Net.Isolate(sim.ClientIP(0))
		c.Net.Host(sim.ClientIP(0)).Suspend(time.Hour) // no timer fires, and the session survives
		if lease.Valid() {
			c.T.Fatal("the lease is valid after an hour's suspend")
		}
		c.Net.Heal()
		contender := acquireLock(c, c.NewClient(1, client.Config{}, 0), "backup")
		c.WaitUntil("the partition to come back under a new lease", 2*time.Second, func() bool { return len(pool.ListOwnerships()) == 2 && pool.IsBalanced("w1") })
		assertLeaseHeld(c, holder, contender)
		if lease.Valid() {
			c.T.Fatal("the lost lease became valid again")
		}
	})
}

func TestRetriesAfterLostRepliesAreIdempotent(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 2}, func(c *sim.Cluster) {
		cl := c.NewClient(0, client.Config{}, 0, 1)
		acquireLock(c, cl, "warm-up")
		c.Net.Block(sim.EdgeIP(0), sim.ClientIP(0)) // the acquire commits, and its reply is lost
		lease := acquireLock(c, cl, "backup")
		c.Net.Heal()
		c.Net.Block(sim.EdgeIP(1), sim.ClientIP(0)) // the release commits, and its reply is lost
		c.RequireNoError(lease.Release(c.T.Context()))
		c.Net.Heal()
		history, err := c.NewGatewayClient(0).History(c.T.Context(), &pb.HistoryRequest{Resource: "backup"})
		c.RequireNoError(err)
		if h := history.Changes; len(h) != 2 || h[0].Epoch != lease.Epoch() || h[1].Holder != "" {
			c.T.Fatalf("one acquire and one release, each sent twice, gave %v", h)
		}

		second := acquireLock(c, cl, "backup")
		c.Net.Block(sim.EdgeIP(0), sim.CoreIP(0)) // delays one copy of this release
		c.RequireNoError(second.Release(c.T.Context()))
		third := acquireLock(c, cl, "backup")
		c.Net.Heal()
		time.Sleep(time.Second)
		assertLeaseHeld(c, cl, third)

		c.Net.Isolate(sim.ClientIP(0))
		ctx, cancel := context.WithTimeout(c.T.Context(), time.Second)
		defer cancel()
		expectError(c, third.Release(ctx), client.ErrOutcomeUnknown)
	})
}

func TestDuplicateAcquireOutsideDedupWindowIsNotGranted(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 2}, func(c *sim.Cluster) {
		cl := c.NewClient(0, client.Config{}, 0, 1)
		acquireLock(c, cl, "warm-up")
		c.Net.Block(sim.EdgeIP(0), sim.CoreIP(0)) // delays the first copy of the acquire
		c.RequireNoError(acquireLock(c, cl, "backup").Release(c.T.Context()))
		for range 600 { // exceeds the session's deduplication window
			c.RequireNoError(acquireLock(c, cl, "other").Release(c.T.Context()))
		}
		c.Net.Heal()
		time.Sleep(time.Second)
		_, err := c.NewClient(1, client.Config{}, 1).TryLock(c.T.Context(), "backup")
		c.RequireNoError(err)
	})
}

func TestIdleSessionRenewalsAreBatchedInLog(t *testing.T) {
	var writes atomic.Int32
	count := func(_ int, cfg *core.Config) {
		cfg.WrapWrite = func(write func() error) error { writes.Add(1); return write() }
	}
	sim.Run(t, sim.Options{Cores: 1, Edges: 2, Core: count}, func(c *sim.Cluster) {
		for i := range 100 {
			acquireLock(c, c.NewClient(i, client.Config{}, i%2), fmt.Sprint("lock-", i))
			time.Sleep(7 * time.Millisecond)
		}
		writes.Store(0)
		time.Sleep(10 * time.Second)
		if writes.Load() > 110 {
			c.T.Errorf("100 idle sessions caused %d writes in ten seconds", writes.Load())
		}
	})
}

func TestGatewayFaultLosesNoLease(t *testing.T) {
	for name, injectFault := range map[string]func(*sim.Cluster){
		"gossip port blocked": func(c *sim.Cluster) {
			for _, other := range []int{0, 2} {
				c.Net.BlockPort(sim.EdgeIP(other), sim.EdgeIP(1), 7410)
				c.Net.BlockPort(sim.EdgeIP(1), sim.EdgeIP(other), 7410)
			}
		},
		"restarted":         func(c *sim.Cluster) { c.KillEdge(1); c.StartEdge(1) },
		"blackholed":        func(c *sim.Cluster) { c.Net.Partition([]string{sim.ClientIP(0)}, []string{sim.EdgeIP(1)}) },
		"cut from the core": func(c *sim.Cluster) { c.Net.Partition([]string{sim.EdgeIP(1)}, sim.ListAddresses(3, sim.CoreIP)) },
	} {
		t.Run(name, func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: 3, Edges: 3}, func(c *sim.Cluster) {
				cl := c.NewClient(0, client.Config{}, 1, 0, 2)
				lease := acquireLock(c, cl, "backup")
				injectFault(c)
				time.Sleep(time.Minute)
				assertLeaseHeld(c, cl, lease)
			})
		})
	}
}

func TestNetworkPartitionBetweenTwoCoresLosesNoLease(t *testing.T) {
	for name, isBidirectional := range map[string]bool{"both ways": true, "one way": false} {
		t.Run(name, func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: 3, Edges: 2}, func(c *sim.Cluster) {
				cl := c.NewClient(0, client.Config{}, 0)
				lease := acquireLock(c, cl, "backup")
				leader, follower := sim.CoreIP(c.FindCoreLeader()), sim.CoreIP((c.FindCoreLeader()+1)%3)
				c.Net.Block(leader, follower)
				if isBidirectional {
					c.Net.Block(follower, leader)
				}
				for i := range 30 {
					time.Sleep(time.Second)
					acquireLock(c, cl, fmt.Sprint("new-", i))
				}
				assertLeaseHeld(c, cl, lease)
			})
		})
	}
}

func TestFullCoreOutageCausesNoReassignment(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 3, Edges: 3}, func(c *sim.Cluster) {
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 12})
		_, names := startWorkers(c, pool, 3)
		before := pool.ListHeld()
		for i := range c.Cores {
			c.KillCore(i)
		}
		time.Sleep(time.Minute)
		if len(pool.ListHeld()) > 0 {
			c.T.Fatalf("with no core, the partition counts are %v", pool.CountPartitions())
		}
		for i := range c.Cores {
			c.StartCore(i)
		}
		pool.WaitForBalance(5*time.Second, names...)
		for p, now := range pool.ListHeld() {
			if now[0].Worker != before[p][0].Worker {
				c.T.Errorf("partition %d went from %s to %s", p, before[p][0].Worker, now[0].Worker)
			}
		}
	})
}

func TestEdgeDelaysGrantsFromNewCluster(t *testing.T) {
	wiped := false
	wipe := func(_ int, cfg *core.Config) {
		if wiped {
			cfg.Dir += "-new"
		}
	}
	sim.Run(t, sim.Options{Cores: 1, Edges: 1, Core: wipe}, func(c *sim.Cluster) {
		lease := acquireLock(c, c.NewClient(0, client.Config{}, 0), "backup")
		c.Net.Isolate(sim.ClientIP(0))
		c.KillCore(0)
		wiped = true
		c.StartCore(0)
		if contender := acquireLock(c, c.NewClient(1, client.Config{Timeout: time.Minute}, 0), "backup"); lease.Valid() || contender.Epoch() <= lease.Epoch() {
			c.T.Fatalf("the new cluster granted epoch %d after %d (still valid: %v)", contender.Epoch(), lease.Epoch(), lease.Valid())
		}
	})
}

func TestMassExpiryKeepsRenewedLeases(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 3, Edges: 2}, func(c *sim.Cluster) {
		var live []*client.Lease
		for i := range 100 {
			live = append(live, acquireLock(c, c.NewClient(i, client.Config{}, i%2), fmt.Sprint("live-", i)))
		}
		leader, api := c.FindCoreLeader(), c.NewGatewayClient(0)
		var openGroup sync.WaitGroup
		for caller := range 500 {
			openGroup.Go(func() {
				for i := range 20 {
					s, err := api.OpenSession(c.T.Context(), &pb.OpenSessionRequest{Name: "expiring"})
					if err == nil {
						_, err = api.AcquireLock(c.T.Context(), &pb.AcquireLockRequest{Session: s.Session, Name: fmt.Sprint("expiring-", caller, "-", i)})
					}
					if err != nil {
						c.T.Error(err)
						return
					}
				}
			})
		}
		openGroup.Wait()
		time.Sleep(5250 * time.Millisecond)
		remaining, err := api.ListLocks(c.T.Context(), &pb.ListLocksRequest{Prefix: "expiring"})
		c.RequireNoError(err)
		if lost := slices.ContainsFunc(live, func(l *client.Lease) bool { return !l.Valid() }); lost || len(remaining.Locks) > 0 || c.FindCoreLeader() != leader {
			c.T.Errorf("a live lease was lost: %v; %d expired locks remain; the leader went from %d to %d", lost, len(remaining.Locks), leader, c.FindCoreLeader())
		}
	})
}
