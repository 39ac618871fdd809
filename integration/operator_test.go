package integration

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

func restrictLeaderToFirstEdge(i int, cfg *edge.Config) { cfg.NoLead = i > 0 }

func TestDrainMovesPartitionsAndUndrainRebalances(t *testing.T) {
	runInBothModes(t, client.Group{Name: "orders", Partitions: 12}, func(c *sim.Cluster, pool *sim.WorkerPool) {
		_, names := startWorkers(c, pool, 3)
		preview, err := c.NewGatewayClient(1).PreviewPlan(c.T.Context(), &pb.PreviewPlanRequest{Group: "orders", Remove: []string{"w2"}})
		c.RequireNoError(err)
		_, err = c.NewGatewayClient(1).DrainWorker(c.T.Context(), &pb.DrainRequest{Group: "orders", Worker: "w2"})
		c.RequireNoError(err)
		pool.WaitForBalance(100*time.Millisecond, "w1", "w3")
		assertNoReassignment(c, pool, func() {})
		if moved := len(pool.ListOwnerships()) - 12; moved != 4 || preview.Moving != 4 {
			c.T.Errorf("%d partitions moved, and the dry run said %d; expected 4", moved, preview.Moving)
		}
		_, err = c.NewGatewayClient(2).DrainWorker(c.T.Context(), &pb.DrainRequest{Group: "orders", Worker: "w2", Undrain: true})
		c.RequireNoError(err)
		pool.WaitForBalance(2*time.Second, names...)
	})
}

func TestFrozenGroupStillFailsOver(t *testing.T) {
	runInBothModes(t, client.Group{Name: "orders", Partitions: 12}, func(c *sim.Cluster, pool *sim.WorkerPool) {
		startWorkers(c, pool, 2)
		freeze := func(frozen bool) {
			_, err := c.NewGatewayClient(1).SetGroup(c.T.Context(), &pb.SetGroupRequest{Group: "orders", Frozen: &frozen})
			c.RequireNoError(err)
		}
		freeze(true)
		assertNoReassignment(c, pool, func() { startWorker(c, pool, 2, client.Worker{Name: "w3"}, nil) })
		c.Net.Host(sim.ClientIP(1)).Crash()
		pool.WaitForBalance(6*time.Second, "w1", "w3")
		assertNoReassignment(c, pool, func() { startWorker(c, pool, 3, client.Worker{Name: "w4"}, nil) })
		freeze(false)
		pool.WaitForBalance(2*time.Second, "w1", "w3", "w4")
	})
}

func TestResizeSeedsEachPartitionFromItsParentAndDeleteEndsTheWorkers(t *testing.T) {
	runInBothModes(t, client.Group{Name: "orders", Partitions: 4}, func(c *sim.Cluster, pool *sim.WorkerPool) {
		var seeded atomic.Int32
		handler := func(ctx context.Context, p int, checkpoint func() []byte, save func([]byte) error) error {
			if string(checkpoint()) == fmt.Sprint("parent ", p%4) {
				seeded.Add(1)
			}
			<-ctx.Done()
			return save(fmt.Append(nil, "parent ", p))
		}
		worker := startWorker(c, pool, 0, client.Worker{Name: "w1"}, handler)
		pool.WaitForBalance(5*time.Second, "w1")
		_, err := c.NewGatewayClient(1).ResizeGroup(c.T.Context(), &pb.ResizeGroupRequest{Group: "orders", Partitions: 6})
		expectError(c, err, client.ErrInvalid)
		_, err = c.NewGatewayClient(1).ResizeGroup(c.T.Context(), &pb.ResizeGroupRequest{Group: "orders", Partitions: 12})
		c.RequireNoError(err)
		c.WaitUntil("twelve seeded partitions", 3*time.Second, func() bool { return seeded.Load() == 12 && len(pool.ListHeld()) == 12 })
		_, err = c.NewGatewayClient(1).DeleteGroup(c.T.Context(), &pb.DeleteGroupRequest{Group: "orders"})
		c.RequireNoError(err)
		expectError(c, worker.Wait(), client.ErrGroupDeleted)
		_, err = c.NewGatewayClient(1).ListOwners(c.T.Context(), &pb.ListOwnersRequest{Group: "orders"})
		expectError(c, err, client.ErrNotFound)
	})
}

func TestRevokedPartitionMovesAndHistoryPersistsAcrossElection(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 3, Edges: 2}, func(c *sim.Cluster) {
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 4})
		startWorkers(c, pool, 2)
		previous := pool.ListHeld()[3][0]
		_, err := c.NewGatewayClient(1).Revoke(c.T.Context(), &pb.RevokeRequest{Resource: "orders#3", Epoch: previous.Epoch})
		c.RequireNoError(err)
		c.WaitUntil("another holder", 100*time.Millisecond, func() bool { now := pool.ListHeld()[3]; return now != nil && now[0].Worker != previous.Worker })
		c.KillCore(c.FindCoreLeader())
		history, err := c.NewGatewayClient(1).History(c.T.Context(), &pb.HistoryRequest{Resource: "orders#3"})
		c.RequireNoError(err)
		if h := history.Changes; len(h) != 2 || h[0].Epoch != previous.Epoch || !strings.Contains(h[1].Reason, "an operator revoked it from "+previous.Worker) {
			c.T.Errorf("the history is %v", h)
		}
	})
}

func TestGroupAtLimitsIsServedAndLargerGroupIsRejected(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 2}, func(c *sim.Cluster) {
		padName := func(s string) string { return s + strings.Repeat("x", limits.NameBytes-len(s)) }
		group := client.Group{Name: padName("g"), Partitions: limits.MaxPartitions}
		group.Worker.Capacity = 500 // all partitions are planned, listed and watched; only this many run per worker
		for i := range limits.MaxLabels {
			group.Worker.Labels = append(group.Worker.Labels, padName(fmt.Sprint(i)))
		}
		var running atomic.Int32
		blockingHandler := func(ctx context.Context, _ *client.Partition) error { running.Add(1); <-ctx.Done(); return nil }
		cl := c.NewClient(0, client.Config{}, 1)
		for _, exceedLimit := range []func(*client.Group){
			func(g *client.Group) { g.Partitions++ },
			func(g *client.Group) { g.Name += "x" },
			func(g *client.Group) { g.Worker.Labels = append(g.Worker.Labels, "one more") },
		} {
			oversized := group
			exceedLimit(&oversized)
			expectError(c, cl.Work(c.T.Context(), oversized, blockingHandler), client.ErrLimit)
		}
		for range 2 {
			c.Go(func() { _ = cl.Work(context.Background(), group, blockingHandler) })
		}
		c.WaitUntil("the workers to fill", 5*time.Second, func() bool { return running.Load() == 1000 })
		for event, err := range c.NewClient(1, client.Config{}, 0).Watch(c.T.Context(), group.Name) {
			c.RequireNoError(err)
			if len(event.Owners) != limits.MaxPartitions {
				c.T.Errorf("the snapshot has %d partitions", len(event.Owners))
			}
			break
		}
	})
}
