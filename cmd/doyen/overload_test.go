package main

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

// refusingGateway refuses its first two listings.
type refusingGateway struct {
	pb.UnimplementedGatewayServer
	callCount atomic.Int64
}

func (*refusingGateway) Ping(context.Context, *pb.PingRequest) (*pb.PingResponse, error) {
	return new(pb.PingResponse), nil
}

func (g *refusingGateway) ListLocks(context.Context, *pb.ListLocksRequest) (*pb.ListLocksResponse, error) {
	if g.callCount.Add(1) <= 2 {
		return nil, errs.New(pb.Code_OVERLOADED, "the budget is full")
	}
	return new(pb.ListLocksResponse), nil
}

func TestListingRefusedByGatewayIsRetried(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := transport.Endpoint{}.NewServer()
	pb.RegisterGatewayServer(server, new(refusingGateway))
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	if call := newHarness(t).withFlags("--gateway", listener.Addr().String()).runCommand("locks"); call.code != 0 {
		t.Errorf("exit code %d, expected 0: %s", call.code, call.stderr.String())
	}
}
