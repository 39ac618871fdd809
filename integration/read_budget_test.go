package integration

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

// runWithEdgeMetrics runs scenario on one core and one edge. getMetric returns the sum of the edge's
// series that have the given name and label value.
func runWithEdgeMetrics(t *testing.T, configureCore func(int, *core.Config), scenario func(c *sim.Cluster, getMetric func(name, label string) float64)) {
	registry := prometheus.NewRegistry()
	sim.Run(t, sim.Options{Cores: 1, Edges: 1, Core: configureCore, Edge: func(_ int, cfg *edge.Config) { cfg.Metrics, cfg.HTTP = registry, sim.EdgeIP(0)+":7480" }}, func(c *sim.Cluster) {
		scenario(c, func(name, label string) (sum float64) {
			families, err := registry.Gather()
			c.RequireNoError(err)
			for _, family := range families {
				for _, series := range family.Metric {
					if family.GetName() == name && series.Label[0].GetValue() == label {
						sum += series.GetCounter().GetValue() + series.GetGauge().GetValue()
					}
				}
			}
			return sum
		})
	})
}

// dialSmallWindow connects to the first edge with gRPC's minimum flow-control window.
func dialSmallWindow(c *sim.Cluster, host int) *grpc.ClientConn {
	conn, err := grpc.NewClient("passthrough:///"+sim.GatewayAddr(0), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(c.Net.Host(sim.ClientIP(host)).Dial), grpc.WithStaticStreamWindowSize(64<<10))
	c.RequireNoError(err)
	return conn
}

func createGroup(c *sim.Cluster, name string, partitionCount uint32) {
	_, err := c.NewGatewayClient(0).SetGroup(c.T.Context(), &pb.SetGroupRequest{Group: name, Mode: pb.Mode_FENCED, Spec: &pb.GroupSpec{Partitions: partitionCount}})
	c.RequireNoError(err)
}

func TestStalledWatcherIsDroppedAndReleasesBudgets(t *testing.T) {
	runWithEdgeMetrics(t, nil, func(c *sim.Cluster, getMetric func(string, string) float64) {
		createGroup(c, "orders", 100_000)
		conn := dialSmallWindow(c, 0)
		defer conn.Close()
		stream, err := pb.NewGatewayClient(conn).WatchOwners(c.T.Context(), &pb.WatchOwnersRequest{Group: "orders"})
		c.RequireNoError(err)
		time.Sleep(15 * time.Second)
		if count := getMetric("doyen_stalled_watchers_total", "gateway"); count != 1 {
			c.T.Fatalf("got %v dropped watchers, expected 1", count)
		}
		if usedBytes := getMetric("doyen_budget_used_bytes", "gateway_watchers") + getMetric("doyen_budget_used_bytes", "gateway_snapshots"); usedBytes != 0 {
			c.T.Errorf("the dropped watcher still uses %v bytes", usedBytes)
		}
		for err == nil {
			_, err = stream.Recv()
		}
		expectError(c, errs.FromRPC(err), client.ErrOverloaded)
	})
}

func TestListingFloodIsRefusedAndOtherCallersAreServed(t *testing.T) {
	runWithEdgeMetrics(t, configureSlowDisk, func(c *sim.Cluster, getMetric func(string, string) float64) {
		createGroup(c, "orders", 8)
		conn := dialSmallWindow(c, 0)
		defer conn.Close()
		ctx, cancel := context.WithTimeout(c.T.Context(), 5*time.Second)
		defer cancel()
		var callers sync.WaitGroup
		var refusalCount atomic.Int64
		for range 500 {
			callers.Go(func() {
				for ctx.Err() == nil {
					startTime := time.Now()
					_, err := pb.NewGatewayClient(conn).ListOwners(ctx, &pb.ListOwnersRequest{Group: "orders", Mode: pb.Mode_FENCED})
					if err = errs.FromRPC(err); errors.Is(err, client.ErrOverloaded) {
						refusalCount.Add(1)
						if !strings.Contains(err.Error(), "gateway_reads") || time.Since(startTime) > time.Second {
							c.T.Errorf("got %q after %v, expected the budget's name within 1s", err, time.Since(startTime))
						}
					}
				}
			})
		}
		time.Sleep(time.Second)
		for range 5 {
			if _, err := c.NewGatewayClient(0).ListLocks(c.T.Context(), new(pb.ListLocksRequest)); err != nil {
				c.T.Errorf("a listing on another connection failed: %v", err)
			}
		}
		callers.Wait()
		time.Sleep(time.Second)
		if count := refusalCount.Load(); count == 0 || getMetric("doyen_budget_refusals_total", "gateway_reads") < float64(count) {
			c.T.Errorf("got %d refusals, and %v in the metric", count, getMetric("doyen_budget_refusals_total", "gateway_reads"))
		}
		if usedBytes := getMetric("doyen_budget_used_bytes", "gateway_reads"); usedBytes != 0 {
			c.T.Errorf("finished listings still use %v bytes", usedBytes)
		}
	})
}

func TestUnreadListingIsChargedUntilItIsRead(t *testing.T) {
	runWithEdgeMetrics(t, nil, func(c *sim.Cluster, getMetric func(string, string) float64) {
		holder := c.NewClient(1, client.Config{}, 0)
		for i := range 50 {
			_, err := holder.Lock(c.T.Context(), fmt.Sprint("job-", i), client.WithValue(make([]byte, 4096)))
			c.RequireNoError(err)
		}
		conn := dialSmallWindow(c, 0)
		defer conn.Close()
		stream, err := conn.NewStream(c.T.Context(), new(grpc.StreamDesc), pb.Gateway_ListLocks_FullMethodName)
		c.RequireNoError(err)
		c.RequireNoError(stream.SendMsg(new(pb.ListLocksRequest)))
		time.Sleep(time.Second)
		if usedBytes := getMetric("doyen_budget_used_bytes", "gateway_reads"); usedBytes < 200<<10 || usedBytes > 256<<10 {
			c.T.Errorf("an unread page uses %v bytes, expected its encoded size", usedBytes)
		}
		c.RequireNoError(stream.RecvMsg(new(pb.ListLocksResponse)))
		time.Sleep(time.Second)
		if usedBytes := getMetric("doyen_budget_used_bytes", "gateway_reads"); usedBytes != 0 {
			c.T.Errorf("a page that was read uses %v bytes", usedBytes)
		}
	})
}

func TestConcurrentWatchersAreAllServed(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
		createGroup(c, "small", 8)
		createGroup(c, "large", 2000)
		var watchers sync.WaitGroup
		for i := range 1100 {
			group, expectedCount := "small", 8
			if i%11 == 0 {
				group, expectedCount = "large", 2000
			}
			watchers.Go(func() {
				stream, err := c.NewGatewayClient(0).WatchOwners(c.T.Context(), &pb.WatchOwnersRequest{Group: group})
				for rowCount := 0; err == nil && rowCount < expectedCount; {
					var response *pb.WatchOwnersResponse
					response, err = stream.Recv()
					rowCount += len(response.GetOwners())
				}
				if err != nil {
					c.T.Error(err)
				}
			})
		}
		watchers.Wait()
	})
}
