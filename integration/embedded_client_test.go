package integration

import (
	"testing"
	"time"

	"github.com/doyen/doyen/integration/sim"
)

func TestEmbeddedClientLocksWithoutConnectingToItsEdge(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
		c.Net.BlockPort(sim.EdgeIP(0), sim.EdgeIP(0), 7420)
		sdk := c.Edges[0].Client()
		lease, err := sdk.Lock(c.T.Context(), "job")
		c.RequireNoError(err)
		for event, err := range sdk.WatchLock(c.T.Context(), "job") {
			c.RequireNoError(err)
			if event.Holder != "e1" {
				c.T.Errorf("the watch reported holder %q, expected e1", event.Holder)
			}
			break
		}
		c.RequireNoError(lease.Release(c.T.Context()))
		c.Net.Heal()
	})
}

func TestEmbeddedClientKeepsLeaseWhenItsEdgeLosesTheCore(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 2}, func(c *sim.Cluster) {
		lease, err := c.Edges[0].Client().Lock(c.T.Context(), "job")
		c.RequireNoError(err)
		time.Sleep(2 * time.Second) // The client discovers the other edge.
		c.Net.Partition([]string{sim.EdgeIP(0)}, []string{sim.CoreIP(0)})
		time.Sleep(20 * time.Second)
		if !lease.Valid() {
			c.T.Fatal("the lease was lost, expected renewals through the other edge")
		}
		c.RequireNoError(lease.Release(c.T.Context()))
	})
}
