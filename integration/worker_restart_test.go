package integration

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// restartDelays fall before and after the crashed process's session expires.
var restartDelays = []time.Duration{100 * time.Millisecond, 3 * time.Second, 20 * time.Second}

func TestDrainedWorkerStaysDrainedAfterRestart(t *testing.T) {
	for _, delay := range restartDelays {
		t.Run(delay.String(), func(t *testing.T) {
			runInBothModes(t, client.Group{Name: "orders", Partitions: 6}, func(c *sim.Cluster, pool *sim.WorkerPool) {
				startWorkers(c, pool, 2)
				_, err := c.NewGatewayClient(0).DrainWorker(c.T.Context(), &pb.DrainRequest{Group: "orders", Worker: "w2"})
				c.RequireNoError(err)
				pool.WaitForBalance(time.Second, "w1")
				assertNoReassignment(c, pool, func() {
					c.Net.Host(sim.ClientIP(1)).Crash()
					time.Sleep(delay)
					startWorker(c, pool, 2, client.Worker{Name: "w2"}, nil)
					time.Sleep(10 * time.Second)
				})
				_, err = c.NewGatewayClient(0).DrainWorker(c.T.Context(), &pb.DrainRequest{Group: "orders", Worker: "w2", Undrain: true})
				c.RequireNoError(err)
				pool.WaitForBalance(2*time.Second, "w1", "w2")
			})
		})
	}
}

func TestReturnDelayGivesRestartedWorkerItsOwnPartitions(t *testing.T) {
	for _, delay := range restartDelays {
		t.Run(delay.String(), func(t *testing.T) {
			runInBothModes(t, client.Group{Name: "orders", Partitions: 12, ReturnDelay: time.Minute}, func(c *sim.Cluster, pool *sim.WorkerPool) {
				_, names := startWorkers(c, pool, 3)
				before, grantCount := pool.ListHeld(), len(pool.ListOwnerships())
				c.Net.Host(sim.ClientIP(1)).Crash()
				time.Sleep(delay)
				startWorker(c, pool, 3, client.Worker{Name: "w2"}, nil)
				time.Sleep(15 * time.Second)
				pool.WaitForBalance(time.Second, names...)
				for _, grant := range pool.ListOwnerships()[grantCount:] {
					if previous := before[grant.Partition][0].Worker; previous != "w2" || grant.Worker != "w2" {
						c.T.Errorf("partition %d moved from %s to %s", grant.Partition, previous, grant.Worker)
					}
				}
			})
		})
	}
}

func TestFailingHandlerMovesOnlyItsOwnPartition(t *testing.T) {
	for _, size := range []struct{ partitions, workers int }{{8, 2}, {7, 3}, {12, 4}} {
		for _, runTime := range []time.Duration{0, 70 * time.Second} {
			t.Run(fmt.Sprint(size, runTime), func(t *testing.T) {
				runInBothModes(t, client.Group{Name: "orders", Partitions: size.partitions}, func(c *sim.Cluster, pool *sim.WorkerPool) {
					const failing = 1
					for i := range size.workers {
						startWorker(c, pool, i, client.Worker{Name: fmt.Sprint("w", i+1)}, func(ctx context.Context, p int, _ func() []byte, _ func([]byte) error) error {
							if p != failing {
								<-ctx.Done()
								return nil
							}
							select {
							case <-ctx.Done():
							case <-time.After(runTime):
							}
							return errors.New("bad record")
						})
					}
					time.Sleep(5 * time.Minute)
					grantCounts := map[int]int{}
					for _, grant := range pool.ListOwnerships() {
						grantCounts[grant.Partition]++
					}
					for p := range size.partitions {
						if count := grantCounts[p]; p != failing && count != 1 || p == failing && count < 3 {
							c.T.Errorf("partition %d was granted %d times", p, count)
						}
					}
				})
			})
		}
	}
}
