package client_test

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/simnet"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

// refusingGateway refuses listings and watches until recoveryTime.
type refusingGateway struct {
	pb.UnimplementedGatewayServer
	recoveryTime time.Time
	refusalCount atomic.Int64
}

func (g *refusingGateway) checkAdmission() error {
	if time.Now().After(g.recoveryTime) {
		return nil
	}
	g.refusalCount.Add(1)
	return errs.New(pb.Code_OVERLOADED, "the budget is full")
}

func (*refusingGateway) Ping(context.Context, *pb.PingRequest) (*pb.PingResponse, error) {
	return new(pb.PingResponse), nil
}

func (g *refusingGateway) ListOnceKeys(context.Context, *pb.ListOnceKeysRequest) (*pb.ListOnceKeysResponse, error) {
	return &pb.ListOnceKeysResponse{Keys: []*pb.OnceKey{{Key: "key"}}}, g.checkAdmission()
}

func (g *refusingGateway) Watch(_ *pb.WatchRequest, stream pb.Gateway_WatchServer) error {
	if err := g.checkAdmission(); err != nil {
		return err
	}
	err := stream.Send(&pb.Update{Snapshot: true, Incarnation: "cluster"})
	<-stream.Context().Done()
	return err
}

func TestRefusedReadIsRetriedWithBackoff(t *testing.T) {
	for name, read := range map[string]func(context.Context, *client.Client) error{
		"listing": func(ctx context.Context, c *client.Client) error { return getFirstError(c.OnceKeys(ctx, "")) },
		"watch":   func(ctx context.Context, c *client.Client) error { return getFirstError(c.Watch(ctx, "g")) },
	} {
		synctest.Test(t, func(t *testing.T) {
			network, server := simnet.New(1), transport.Endpoint{}.NewServer()
			gateway := &refusingGateway{recoveryTime: time.Now().Add(3 * time.Second)}
			pb.RegisterGatewayServer(server, gateway)
			listener, err := network.Host("10.0.0.1").Listen(":7420")
			requireNoError(t, err)
			go func() { _ = server.Serve(listener) }()
			defer server.Stop()
			c, err := client.New(client.Config{Gateways: []string{"10.0.0.1:7420"}, Host: network.Host("10.0.0.2"), Timeout: 10 * time.Second})
			requireNoError(t, err)
			defer c.Close()
			if err := read(t.Context(), c); err != nil || gateway.refusalCount.Load() > 7 {
				t.Errorf("%s: got error %v after %d refusals, expected success after at most 7", name, err, gateway.refusalCount.Load())
			}
		})
	}
}
