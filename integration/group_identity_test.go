package integration

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/fence"
	"github.com/doyen/doyen/integration/sim"
	"github.com/doyen/doyen/integration/simnet"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func listGroups(c *sim.Cluster, edge int) (groups []*pb.Group) {
	c.T.Helper()
	list, err := c.NewGatewayClient(edge).ListGroups(c.T.Context(), new(pb.ListGroupsRequest))
	c.RequireNoError(err)
	for _, summary := range list.Groups {
		groups = append(groups, summary.Group)
	}
	return groups
}

func TestWorkerDisconnectedDuringDeleteDoesNotRecreateOrChangeGroup(t *testing.T) {
	for name, isRecreated := range map[string]bool{"deleted": false, "recreated": true} {
		t.Run(name, func(t *testing.T) {
			runInBothModes(t, client.Group{Name: "orders", Partitions: 4}, func(c *sim.Cluster, pool *sim.WorkerPool) {
				ctx, api := c.T.Context(), c.NewGatewayClient(0)
				worker := startWorker(c, pool, 0, client.Worker{Name: "w1"}, nil)
				pool.WaitForBalance(5*time.Second, "w1")
				mode := listGroups(c, 0)[0].Mode
				for maxMoves := range uint32(3) {
					_, err := api.SetGroup(ctx, &pb.SetGroupRequest{Group: "orders", Spec: &pb.GroupSpec{MaxMoves: maxMoves + 1}})
					c.RequireNoError(err)
				}
				time.Sleep(time.Second)
				c.Net.Isolate(sim.ClientIP(0))
				_, err := api.DeleteGroup(ctx, &pb.DeleteGroupRequest{Group: "orders"})
				c.RequireNoError(err)
				c.WaitUntil("the delete", 10*time.Second, func() bool { return len(listGroups(c, 0)) == 0 })
				if isRecreated {
					_, err = api.SetGroup(ctx, &pb.SetGroupRequest{Group: "orders", Mode: mode, Spec: &pb.GroupSpec{Partitions: 4, MaxMoves: 9}})
					c.RequireNoError(err)
				}
				c.Net.Heal()
				time.Sleep(10 * time.Second)

				if err := worker.Stop(); !errors.Is(err, client.ErrGroupDeleted) || len(pool.ListOwnerships()) != 4 {
					c.T.Errorf("Work returned %v after %d grants, expected ErrGroupDeleted after 4", err, len(pool.ListOwnerships()))
				}
				if groups := listGroups(c, 0); isRecreated != (len(groups) == 1) || isRecreated && groups[0].Spec.MaxMoves != 9 {
					c.T.Errorf("the groups are %v", groups)
				}
			})
		})
	}
}

func TestDelayedResizeDoesNotReachRecreatedGroup(t *testing.T) {
	const linkDelay = 300 * time.Millisecond
	// The caller times out while the gateway's first or second message to the core is in transit.
	for _, timeout := range []time.Duration{linkDelay / 2, 3 * linkDelay / 2} {
		t.Run(timeout.String(), func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: 1, Edges: 2}, func(c *sim.Cluster) {
				create := &pb.SetGroupRequest{Group: "orders", Mode: pb.Mode_FENCED, Spec: &pb.GroupSpec{Partitions: 2}}
				_, err := c.NewGatewayClient(1).SetGroup(c.T.Context(), create)
				c.RequireNoError(err)
				c.Net.SetLink(sim.EdgeIP(1), sim.CoreIP(0), simnet.Link{Delay: linkDelay})
				ctx, cancel := context.WithTimeout(c.T.Context(), timeout)
				defer cancel()
				_, _ = c.NewGatewayClient(1).ResizeGroup(ctx, &pb.ResizeGroupRequest{Group: "orders", Mode: pb.Mode_FENCED, Partitions: 4})

				_, err = c.NewGatewayClient(0).DeleteGroup(c.T.Context(), &pb.DeleteGroupRequest{Group: "orders", Mode: pb.Mode_FENCED})
				c.RequireNoError(err)
				_, err = c.NewGatewayClient(0).SetGroup(c.T.Context(), create)
				c.RequireNoError(err)
				time.Sleep(time.Second)
				if partitionCount := listGroups(c, 0)[0].Spec.Partitions; partitionCount != 2 {
					c.T.Errorf("the new group has %d partitions, expected 2", partitionCount)
				}
			})
		})
	}
}

func TestChangeWithoutModeIsRefusedWhileGossipLeaderIsUnreachableOrNew(t *testing.T) {
	for _, delay := range []time.Duration{0, time.Second, 2 * time.Second, 3 * time.Second} {
		t.Run(delay.String(), func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: 1, Edges: 3}, func(c *sim.Cluster) {
				group := client.Group{Name: "orders", Partitions: 2}
				for i, pool := range []*sim.WorkerPool{c.NewWorkerPool(group), c.NewTolerantWorkerPool(group)} {
					pool.StartWorker(c.NewClient(i, client.Config{}, 0, 2), client.Worker{Name: "w"}, nil)
					pool.WaitForBalance(5*time.Second, "w")
				}
				c.Net.Isolate(sim.EdgeIP(0))
				time.Sleep(delay)
				if _, err := c.NewGatewayClient(1).DeleteGroup(c.T.Context(), &pb.DeleteGroupRequest{Group: "orders"}); err == nil || !strings.Contains(err.Error(), "specify the mode") {
					c.T.Errorf("the delete returned %v, expected a refusal that asks for the mode", err)
				}
				time.Sleep(10 * time.Second)
				if groups := listGroups(c, 1); len(groups) != 2 {
					c.T.Errorf("the groups are %v, expected both", groups)
				}
			})
		})
	}
}

func TestTokenAfterResizeHasGroupEpochBetweenOldAndNewLeases(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 3, Edges: 1}, func(c *sim.Cluster) {
		ctx, cancel := context.WithCancel(c.T.Context())
		defer cancel()
		tokens, cl := make(chan fence.Token, 3), c.NewClient(0, client.Config{}, 0)
		c.Go(func() {
			_ = cl.Work(ctx, client.Group{Name: "orders", Partitions: 1}, func(ctx context.Context, p *client.Partition) error {
				tokens <- p.Token()
				<-ctx.Done()
				return nil
			})
		})
		before := <-tokens
		_, err := c.NewGatewayClient(0).ResizeGroup(ctx, &pb.ResizeGroupRequest{Group: "orders", Partitions: 2})
		c.RequireNoError(err)
		for range 2 {
			if after := <-tokens; before.GroupEpoch == 0 || after.GroupEpoch <= before.Epoch || after.GroupEpoch >= after.Epoch {
				c.T.Errorf("the token is %+v before the resize and %+v after it", before, after)
			}
		}
	})
}
