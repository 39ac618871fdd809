package chaos

import (
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

func TestRevokedLeaseOnSlowClockLastsUntilReportedDeadline(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
		host := c.Net.Host(sim.ClientIP(0))
		host.Drift(0.985)
		lease, err := c.NewClient(0, client.Config{}, 0).Lock(c.T.Context(), Lock)
		c.RequireNoError(err)
		_, err = c.NewGatewayClient(0).Revoke(c.T.Context(), &pb.RevokeRequest{Resource: Lock, Epoch: lease.Epoch()})
		c.RequireNoError(err)
		time.Sleep(limits.DefaultHandoffTimeout - time.Second)
		reportedDeadline := host.Uptime() + lease.Remaining()
		<-lease.Holding().Done()
		if earlyBy := reportedDeadline - host.Uptime(); earlyBy > 0 || earlyBy < -time.Millisecond {
			c.T.Errorf("the lease ended %v before its reported deadline", earlyBy)
		}
	})
}

func TestSecondCloseWaitsForFirstWithoutBlockingVirtualTime(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
		sdk := c.NewClient(0, client.Config{}, 0)
		_, err := sdk.Lock(c.T.Context(), Lock)
		c.RequireNoError(err)
		c.Net.Isolate(sim.ClientIP(0))
		c.Go(func() { _ = sdk.Close() }) // no gateway is reachable, so Close keeps retrying
		time.Sleep(time.Millisecond)
		startTime := time.Now()
		c.RequireNoError(sdk.Close())
		if time.Since(startTime) == 0 {
			c.T.Error("the second Close did not wait")
		}
	})
}
