package integration

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func expectError(c *sim.Cluster, actual, expected error) {
	c.T.Helper()
	if !errors.Is(errs.FromRPC(actual), expected) {
		c.T.Fatalf("got the error %v; expected one that is %q", actual, expected)
	}
}

// runInBothModes runs scenario on a fenced group and on a tolerant group.
func runInBothModes(t *testing.T, group client.Group, scenario func(*sim.Cluster, *sim.WorkerPool)) {
	t.Run("fenced", func(t *testing.T) {
		sim.Run(t, sim.Options{Cores: 1, Edges: 3}, func(c *sim.Cluster) { scenario(c, c.NewWorkerPool(group)) })
	})
	t.Run("tolerant", func(t *testing.T) {
		sim.Run(t, sim.Options{Edges: 3}, func(c *sim.Cluster) { scenario(c, c.NewTolerantWorkerPool(group)) })
	})
}

// startWorker starts a worker with a new client on ClientIP(host).
func startWorker(c *sim.Cluster, pool *sim.WorkerPool, host int, spec client.Worker, handler sim.Handler) *sim.Worker {
	return pool.StartWorker(c.NewClient(host, client.Config{}, 1+host%2), spec, handler)
}

func getExplanation(c *sim.Cluster, resource string) string {
	c.T.Helper()
	e, err := c.NewGatewayClient(1).Explain(c.T.Context(), &pb.ExplainRequest{Resource: resource})
	c.RequireNoError(err)
	return e.Cause + " / " + e.Advice
}

// newSlowHandler returns a handler that takes d to return after cancellation.
func newSlowHandler(d time.Duration) sim.Handler {
	return func(ctx context.Context, _ int, _ func() []byte, _ func([]byte) error) error {
		<-ctx.Done()
		time.Sleep(d)
		return nil
	}
}

// getLongestGap returns the longest time that any partition had no running handler between two
// owners.
func getLongestGap(pool *sim.WorkerPool) (gap time.Duration) {
	last := map[int]time.Time{}
	for _, t := range pool.ListOwnerships() {
		if ended, held := last[t.Partition]; held {
			gap = max(gap, t.StartTime.Sub(ended))
		}
		last[t.Partition] = t.EndTime
	}
	return gap
}

func TestRollingDeployMovesEachPartitionAboutOnce(t *testing.T) {
	runInBothModes(t, client.Group{Name: "orders", Partitions: 256}, func(c *sim.Cluster, pool *sim.WorkerPool) {
		var old []*sim.Worker
		var names []string
		for i := range 12 {
			names = append(names, fmt.Sprint("old", i))
			old = append(old, startWorker(c, pool, i, client.Worker{Name: names[i], Revision: "7c1"}, nil))
		}
		pool.WaitForBalance(10*time.Second, names...)
		for i, w := range old {
			names[i] = fmt.Sprint("new", i)
			startWorker(c, pool, 12+i, client.Worker{Name: names[i], Revision: "02f"}, nil)
			time.Sleep(5 * time.Second)
			c.RequireNoError(w.Stop())
			time.Sleep(2 * time.Second)
		}
		time.Sleep(time.Minute)
		moves := float64(len(pool.ListOwnerships())-256) / 256
		c.T.Logf("%.3f moves a partition; the longest gap was %v", moves, getLongestGap(pool))
		if !pool.IsBalanced(names...) || moves > 1.2 || getLongestGap(pool) > 100*time.Millisecond {
			c.T.Errorf("the deploy ended with %v", pool.CountPartitions())
		}
	})
}

func TestCanaryGetsPartitionsAfterRebalanceDelay(t *testing.T) {
	runInBothModes(t, client.Group{Name: "orders", Partitions: 32}, func(c *sim.Cluster, pool *sim.WorkerPool) {
		_, names := startWorkers(c, pool, 3)
		startWorker(c, pool, 3, client.Worker{Name: "canary", Revision: "next"}, nil)
		if elapsed := pool.WaitForBalance(35*time.Second, append(names, "canary")...); elapsed < 30*time.Second {
			c.T.Errorf("the group was rebalanced after %v, without waiting for a deploy", elapsed)
		}
	})
}

func TestCleanHandoffsPreserveCheckpointedCounter(t *testing.T) {
	runInBothModes(t, client.Group{Name: "orders", Partitions: 6}, func(c *sim.Cluster, pool *sim.WorkerPool) {
		var mu sync.Mutex
		counted := map[int]int{}
		count := func(ctx context.Context, p int, checkpoint func() []byte, save func([]byte) error) error {
			n, _ := strconv.Atoi(string(checkpoint())) // the first grant has no checkpoint
			for ; ctx.Err() == nil; time.Sleep(70 * time.Millisecond) {
				mu.Lock()
				n++
				if n != counted[p]+1 {
					c.T.Errorf("partition %d counted %d after %d", p, n, counted[p])
				}
				counted[p] = n
				mu.Unlock()
			}
			return save([]byte(strconv.Itoa(n)))
		}
		var workers []*sim.Worker
		for i := range 8 {
			workers = append(workers, startWorker(c, pool, i, client.Worker{Name: fmt.Sprint("w", i)}, count))
			time.Sleep(2 * time.Second)
			if i >= 2 {
				c.RequireNoError(workers[i-2].Stop())
			}
		}
		if handoffs := len(pool.ListOwnerships()) - 6; handoffs < 12 {
			c.T.Errorf("there were only %d hand-offs", handoffs)
		}
	})
}

func TestSlowDrainKeepsLeaseAndHandsOffWithoutTTLWait(t *testing.T) {
	runInBothModes(t, client.Group{Name: "orders", Partitions: 2}, func(c *sim.Cluster, pool *sim.WorkerPool) {
		slow := startWorker(c, pool, 0, client.Worker{Name: "slow"}, newSlowHandler(12*time.Second))
		startWorker(c, pool, 1, client.Worker{Name: "rival"}, nil)
		pool.WaitForBalance(5*time.Second, "slow", "rival")
		c.RequireNoError(slow.Stop())
		pool.WaitForBalance(50*time.Millisecond, "rival")
		if slices.ContainsFunc(pool.ListOwnerships(), func(t sim.Ownership) bool { return t.Lost }) || getLongestGap(pool) > 50*time.Millisecond {
			c.T.Errorf("expected a hand-off with no loss or gap, got %+v", pool.ListOwnerships())
		}
	})
}

func TestHolderIgnoringRevokeLosesLeaseAtHandoffTimeout(t *testing.T) {
	runInBothModes(t, client.Group{Name: "orders", Partitions: 2}, func(c *sim.Cluster, pool *sim.WorkerPool) {
		startWorker(c, pool, 0, client.Worker{Name: "stuck"}, newSlowHandler(time.Minute))
		pool.WaitForBalance(5*time.Second, "stuck")
		startWorker(c, pool, 1, client.Worker{Name: "rival"}, nil)
		if elapsed := pool.WaitForBalance(23*time.Second, "stuck", "rival"); elapsed < 20*time.Second {
			c.T.Errorf("the partition moved after %v, before the hand-off timeout", elapsed)
		}
	})
}

func TestFailoverSucceedsWithoutGossipLeader(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 3, Edges: 3, Edge: restrictLeaderToFirstEdge}, func(c *sim.Cluster) {
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 60})
		startWorkers(c, pool, 3)
		time.Sleep(3 * time.Second)
		c.KillEdge(0)
		c.Net.Host(sim.ClientIP(1)).Crash()
		pool.WaitForBalance(5250*time.Millisecond, "w1", "w3")
	})
}

func TestHandoffCompletesAfterCrashAtEachStep(t *testing.T) {
	// The target joins at time 0, the plan commits at about 0.5 s, and the source's handler takes 2 s to
	// return.
	crashTimes := map[string]time.Duration{"before the plan": 200 * time.Millisecond, "while finishing": 1500 * time.Millisecond, "at the release": 2503 * time.Millisecond, "after the grant": 3 * time.Second}
	for step, at := range crashTimes {
		for _, crashTarget := range []string{"source", "target", "planner", "core leader"} {
			t.Run(crashTarget+" "+step, func(t *testing.T) {
				sim.Run(t, sim.Options{Cores: 3, Edges: 3}, func(c *sim.Cluster) {
					pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 8})
					startWorker(c, pool, 0, client.Worker{Name: "source"}, newSlowHandler(2*time.Second))
					pool.WaitForBalance(5*time.Second, "source")
					time.Sleep(2 * time.Second)
					startWorker(c, pool, 1, client.Worker{Name: "target"}, nil)
					time.Sleep(at)
					switch leader := c.FindCoreLeader(); crashTarget {
					case "planner":
						c.KillEdge(0)
						c.StartEdge(0)
					case "core leader":
						c.KillCore(leader)
						c.StartCore(leader)
					default:
						c.Net.Host(sim.ClientIP(slices.Index([]string{"source", "target"}, crashTarget))).Crash()
						startWorker(c, pool, 2, client.Worker{Name: crashTarget}, nil)
					}
					time.Sleep(15 * time.Second)
					pool.WaitForBalance(0, "source", "target")
				})
			})
		}
	}
}

func TestFlappingWorkerGetsNoPartitionsUntilStable(t *testing.T) {
	for name, flappingCount := range map[string]int{"one worker": 1, "a third of the workers": 3} {
		t.Run(name, func(t *testing.T) {
			runInBothModes(t, client.Group{Name: "orders", Partitions: 90}, func(c *sim.Cluster, pool *sim.WorkerPool) {
				_, names := startWorkers(c, pool, 9)
				for range 30 {
					c.Net.Partition(sim.ListAddresses(flappingCount, sim.ClientIP), sim.ListAddresses(3, sim.EdgeIP))
					time.Sleep(6 * time.Second)
					c.Net.Heal()
					time.Sleep(4 * time.Second)
				}
				// A flapping worker's partitions move away three times and back twice.
				if moves, maxMoves := len(pool.ListOwnerships())-90, 5*10*flappingCount; moves > maxMoves || !holdNoPartitions(pool, names[:flappingCount]...) {
					c.T.Errorf("%d moves, with a budget of %d; the partition counts are %v", moves, maxMoves, pool.CountPartitions())
				}
				pool.WaitForBalance(35*time.Second, names...)
			})
		})
	}
}

func TestPausedShutdownAndCrashMoveOnlyAffectedPartitions(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 5}, func(c *sim.Cluster) {
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 30})
		workers, _ := startWorkers(c, pool, 5)
		time.Sleep(3 * time.Second)
		for _, ip := range listSiteHosts(3) {
			c.Net.Host(ip).Pause()
		}
		leavingEdge := c.Edges[3]
		c.Go(func() { _, _ = workers[3].Stop(), leavingEdge.Close() })
		time.Sleep(2 * time.Second)
		c.KillEdge(4)
		c.Net.Host(sim.ClientIP(4)).Crash()
		time.Sleep(20 * time.Second)
		for _, ip := range listSiteHosts(3) {
			c.Net.Host(ip).Resume()
		}
		time.Sleep(20 * time.Second)
		pool.WaitForBalance(0, "w1", "w2", "w3")
		for _, ownership := range pool.ListOwnerships() {
			if !ownership.EndTime.IsZero() && ownership.Worker != "w4" && ownership.Worker != "w5" {
				c.T.Errorf("%s was revoked from partition %d", ownership.Worker, ownership.Partition)
			}
		}
		for _, e := range c.Edges[:3] {
			c.RequireNoError(e.Ready())
		}
	})
}

func TestFailingHandlerBacksOffAndPartitionMoves(t *testing.T) {
	runInBothModes(t, client.Group{Name: "orders", Partitions: 4}, func(c *sim.Cluster, pool *sim.WorkerPool) {
		startWorker(c, pool, 0, client.Worker{Name: "broken"}, func(context.Context, int, func() []byte, func([]byte) error) error { panic("no disk") })
		time.Sleep(time.Minute)
		if calls := len(pool.ListOwnerships()); calls > 4*12 {
			c.T.Errorf("the handler was called %d times in a minute", calls)
		}
		startWorker(c, pool, 1, client.Worker{Name: "sound"}, nil)
		pool.WaitForBalance(35*time.Second, "sound")
		history, err := c.NewGatewayClient(1).History(c.T.Context(), &pb.HistoryRequest{Resource: "orders#0"})
		c.RequireNoError(err)
		if last := history.Changes[len(history.Changes)-1]; last.Holder != "sound" || !strings.Contains(last.Reason, "no disk") {
			c.T.Errorf("the history ends with %v", last)
		}
		before := len(pool.ListOwnerships())
		time.Sleep(5 * time.Minute)
		if moves := len(pool.ListOwnerships()) - before; moves > 4*11 {
			c.T.Errorf("%d moves in five minutes", moves)
		}
	})
}

func TestReturnDelayReservesPartitionsOfRestartingWorker(t *testing.T) {
	runInBothModes(t, client.Group{Name: "orders", Partitions: 8, ReturnDelay: 20 * time.Second}, func(c *sim.Cluster, pool *sim.WorkerPool) {
		workers, _ := startWorkers(c, pool, 2)
		c.RequireNoError(workers[1].Stop())
		time.Sleep(10 * time.Second)
		restarted := startWorker(c, pool, 2, client.Worker{Name: "w2"}, nil)
		pool.WaitForBalance(100*time.Millisecond, "w1", "w2")
		if n := len(pool.ListOwnerships()); n != 12 {
			c.T.Errorf("the restart took %d grants", n-8)
		}
		c.RequireNoError(restarted.Stop())
		if elapsed := pool.WaitForBalance(21*time.Second, "w1"); elapsed < 19*time.Second {
			c.T.Errorf("the partitions were kept for only %v", elapsed)
		}
	})
}

func TestUnsatisfiableRulesLeavePartitionsUnownedWithExplanation(t *testing.T) {
	runInBothModes(t, client.Group{Name: "orders", Partitions: 3, Require: []string{"gpu"}}, func(c *sim.Cluster, pool *sim.WorkerPool) {
		startWorker(c, pool, 0, client.Worker{Name: "plain"}, nil)
		time.Sleep(3 * time.Second)
		if explanation := getExplanation(c, "orders#0"); len(pool.ListOwnerships()) > 0 || !strings.Contains(explanation, `label "gpu"`) {
			c.T.Errorf("the partition counts are %v because %s", pool.CountPartitions(), explanation)
		}
		startWorker(c, pool, 1, client.Worker{Name: "small", Labels: []string{"gpu"}, Capacity: 2}, nil)
		time.Sleep(3 * time.Second)
		for p := range 3 {
			if explanation := getExplanation(c, fmt.Sprint("orders#", p)); (pool.ListHeld()[p] == nil) != strings.Contains(explanation, "capacity adds up to 2") || pool.CountPartitions()["small"] != 2 {
				c.T.Errorf("the partition counts are %v, and partition %d because %s", pool.CountPartitions(), p, explanation)
			}
		}
	})
}
