package integration

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
)

// startWorkers starts workers w1 to w<workerCount>, each on its own host, distributes them
// over the edges, and waits until they are balanced.
func startWorkers(c *sim.Cluster, pool *sim.WorkerPool, workerCount int) (workers []*sim.Worker, names []string) {
	for i := range workerCount {
		names = append(names, fmt.Sprint("w", i+1))
		workers = append(workers, pool.StartWorker(c.NewClient(i, client.Config{}, i%len(c.Edges)), client.Worker{Name: names[i]}, nil))
	}
	pool.WaitForBalance(15*time.Second, names...)
	return workers, names
}

// assertNoReassignment fails the test if any handler starts or stops during injectFault or the
// next 30 s.
func assertNoReassignment(c *sim.Cluster, pool *sim.WorkerPool, injectFault func()) {
	c.T.Helper()
	countHandlers := func() (startedCount, endedCount int) {
		for _, t := range pool.ListOwnerships() {
			startedCount++
			if !t.EndTime.IsZero() {
				endedCount++
			}
		}
		return startedCount, endedCount
	}
	startedCount, endedCount := countHandlers()
	injectFault()
	time.Sleep(30 * time.Second)
	if b, e := countHandlers(); b != startedCount || e != endedCount {
		c.T.Fatalf("%d handlers stopped and %d started; the partition counts are %v", e-endedCount, b-startedCount, pool.CountPartitions())
	}
}

func TestSingleServerFailureCausesNoReassignment(t *testing.T) {
	faults := map[string]func(*sim.Cluster){
		"core leader killed": func(c *sim.Cluster) { c.KillCore(c.FindCoreLeader()) },
		"core leader silent": func(c *sim.Cluster) { c.Net.Isolate(sim.CoreIP(c.FindCoreLeader())) },
		"gateway killed":     func(c *sim.Cluster) { c.KillEdge(1) },
		"gateway silent":     func(c *sim.Cluster) { c.Net.Isolate(sim.EdgeIP(1)) },
		"doyen killed":       func(c *sim.Cluster) { c.KillEdge(0) },
		"doyen silent":       func(c *sim.Cluster) { c.Net.Isolate(sim.EdgeIP(0)) },
		"doyen leaves":       func(c *sim.Cluster) { c.RequireNoError(c.Edges[0].Close()) },
	}
	for name, injectFault := range faults {
		for mode, newPool := range map[string]func(*sim.Cluster, client.Group) *sim.WorkerPool{"fenced": (*sim.Cluster).NewWorkerPool, "tolerant": (*sim.Cluster).NewTolerantWorkerPool} {
			t.Run(name+"/"+mode, func(t *testing.T) {
				sim.Run(t, sim.Options{Cores: 3, Edges: 3}, func(c *sim.Cluster) {
					pool := newPool(c, client.Group{Name: "orders", Partitions: 32})
					startWorkers(c, pool, 3)
					time.Sleep(3 * time.Second)
					assertNoReassignment(c, pool, func() { injectFault(c) })
				})
			})
		}
	}
}

func TestPartitionsMoveAfterTTLOnCrashAndImmediatelyOnStop(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 3, Edges: 3}, func(c *sim.Cluster) {
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 256})
		workers, _ := startWorkers(c, pool, 3)
		time.Sleep(3 * time.Second)
		before, crashed := len(pool.ListOwnerships()), pool.CountPartitions()["w3"]
		c.Net.Host(sim.ClientIP(2)).Crash()
		if elapsed := pool.WaitForBalance(5250*time.Millisecond, "w1", "w2"); elapsed < 4*time.Second {
			t.Errorf("the partitions moved after %v, before the TTL had expired", elapsed)
		}
		time.Sleep(10 * time.Second)
		if moved := len(pool.ListOwnerships()) - before; moved != crashed {
			t.Errorf("%d partitions moved, and the crashed worker had %d", moved, crashed)
		}
		c.RequireNoError(workers[1].Stop())
		pool.WaitForBalance(50*time.Millisecond, "w1")
	})
}

func TestLockIsGrantedToWaitersInOrder(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 2}, func(c *sim.Cluster) {
		ctx := c.T.Context()
		first, err := c.NewClient(0, client.Config{}, 0).Lock(ctx, "backup")
		c.RequireNoError(err)
		_, err = c.NewClient(1, client.Config{}, 1).TryLock(ctx, "backup")
		if !errors.Is(err, client.ErrHeld) || client.Holder(err) != "w1" {
			t.Fatalf("TryLock on a held lock: %v, holder %q", err, client.Holder(err))
		}
		grantOrder := make(chan int, 4)
		for i := range cap(grantOrder) {
			cl := c.NewClient(2+i, client.Config{}, i%2)
			c.Go(func() {
				lease, err := cl.Lock(ctx, "backup")
				if err != nil || lease.Epoch() <= first.Epoch() || first.Valid() {
					c.T.Errorf("waiter %d: %v", i, err)
					return
				}
				grantOrder <- i
				_ = lease.Release(ctx)
			})
			time.Sleep(100 * time.Millisecond)
		}
		c.RequireNoError(first.Release(ctx))
		for expected := range cap(grantOrder) {
			if actual := <-grantOrder; actual != expected {
				c.T.Errorf("grant %d went to waiter %d", expected, actual)
			}
		}
	})
}
