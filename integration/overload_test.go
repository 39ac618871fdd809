package integration

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

// commandsAboveShare is more pending commands than one client's share of a gateway's command budget.
const commandsAboveShare = 30_000

func TestHolderFailsOverFromOverloadedGateway(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 2}, func(c *sim.Cluster) {
		cl := c.NewClient(0, client.Config{}, 1, 0)
		lease := acquireLock(c, cl, "backup")
		time.Sleep(2900 * time.Millisecond)
		c.Net.Partition([]string{sim.EdgeIP(1)}, []string{sim.CoreIP(0)})
		ctx, cancel := context.WithTimeout(c.T.Context(), 6*time.Second)
		defer cancel()
		for i := range commandsAboveShare { // the gateway itself rejects the last calls
			c.Go(func() { _, _ = cl.Check(ctx, fmt.Sprint("job-", i), 1) })
		}
		<-ctx.Done()
		assertLeaseHeld(c, cl, lease)
	})
}

// configureSlowDisk delays every log write by 50 ms, so that commands queue behind it.
func configureSlowDisk(_ int, cfg *core.Config) {
	cfg.WrapWrite = func(write func() error) error { time.Sleep(50 * time.Millisecond); return write() }
}

func TestGatewayRejectsOnlyGreedyCaller(t *testing.T) {
	var isStalled atomic.Bool
	configureStall := func(_ int, cfg *core.Config) {
		cfg.WrapWrite = func(write func() error) error {
			if isStalled.Swap(false) {
				time.Sleep(900 * time.Millisecond)
			}
			return write()
		}
	}
	sim.Run(t, sim.Options{Cores: 1, Edges: 1, Core: configureStall}, func(c *sim.Cluster) {
		cl := c.NewClient(0, client.Config{}, 0)
		lease := acquireLock(c, cl, "warm-up")
		stream, err := c.NewGatewayClient(0).Connect(c.T.Context())
		c.RequireNoError(err)
		frame := new(pb.Commands)
		for i := range commandsAboveShare {
			frame.Commands = append(frame.Commands, &pb.Command{Call: uint64(i + 1), Session: 1, Op: &pb.Command_Acquire{Acquire: &pb.Acquire{Name: "job", Request: 1}}})
		}
		isStalled.Store(true)
		c.RequireNoError(stream.Send(frame))
		replies, err := stream.Recv()
		c.RequireNoError(err)
		rejection := errs.FromReply(replies.Replies[0])
		expectError(c, rejection, client.ErrOverloaded)
		if !strings.Contains(rejection.Error(), "fenced_commands budget of 64 MiB") {
			c.T.Errorf("the rejection %q does not name the limit", rejection)
		}
		_, err = c.NewGatewayClient(0).Check(c.T.Context(), &pb.CheckRequest{Resource: "job", Epoch: 1})
		c.RequireNoError(err)
		_, err = c.NewGatewayClient(0).Ping(c.T.Context(), &pb.PingRequest{Mode: pb.Mode_FENCED})
		c.RequireNoError(err)
		assertLeaseHeld(c, cl, lease)
	})
}

func TestConcurrentPingsAreBatched(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 1, Core: configureSlowDisk}, func(c *sim.Cluster) {
		acquireLock(c, c.NewClient(0, client.Config{}, 0), "warm-up")
		api, startTime := c.NewGatewayClient(0), time.Now()
		var callers sync.WaitGroup
		for range 1000 {
			callers.Go(func() {
				if _, err := api.Ping(c.T.Context(), &pb.PingRequest{Mode: pb.Mode_FENCED}); err != nil {
					c.T.Error(err)
				}
			})
		}
		callers.Wait()
		if time.Since(startTime) > 500*time.Millisecond {
			c.T.Errorf("1,000 pings took %v of virtual time, at 50ms for each entry", time.Since(startTime))
		}
	})
}
