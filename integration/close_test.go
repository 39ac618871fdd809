package integration

import (
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
)

func getSessionCount(c *sim.Cluster, registry *prometheus.Registry) float64 {
	families, err := registry.Gather()
	c.RequireNoError(err)
	for _, family := range families {
		if family.GetName() == "doyen_sessions" {
			return family.Metric[0].Gauge.GetValue()
		}
	}
	c.T.Fatal("the registry has no doyen_sessions gauge")
	return 0
}

func TestTolerantClientCloseEndsSessionImmediately(t *testing.T) {
	registry := prometheus.NewRegistry()
	sim.Run(t, sim.Options{Edges: 1, Edge: func(_ int, cfg *edge.Config) { cfg.Metrics = registry }}, func(c *sim.Cluster) {
		pool, sdk := c.NewTolerantWorkerPool(client.Group{Name: "doors", Partitions: 2}), c.NewClient(0, client.Config{}, 0)
		pool.StartWorker(sdk, client.Worker{Name: "w1"}, nil)
		pool.WaitForBalance(15*time.Second, "w1")
		if count := getSessionCount(c, registry); count != 1 {
			c.T.Fatalf("doyen_sessions = %v before Close, expected 1", count)
		}
		startTime := time.Now()
		if err, elapsed := sdk.Close(), time.Since(startTime); err != nil || elapsed > 100*time.Millisecond {
			c.T.Errorf("Close returned %v after %v", err, elapsed)
		}
		if count := getSessionCount(c, registry); count != 0 {
			c.T.Errorf("doyen_sessions = %v after Close, expected 0", count)
		}
	})
}
