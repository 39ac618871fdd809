package grpcapi

import (
	"context"
	"net"

	"google.golang.org/grpc/peer"

	"github.com/doyen/doyen/gateway/internal/service"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

func handleAppointWitness(svc *service.Service, ctx context.Context, caller auth.Caller, req *pb.AppointWitnessRequest, send func(*pb.Done) error) error {
	var addr net.Addr
	if p, ok := peer.FromContext(ctx); ok {
		addr = p.Addr
	}
	openProcess := func() (service.Process, error) { return transport.OpenPeerProcess(addr, req.SocketName) }
	return svc.AppointWitness(ctx, caller, req.Token, openProcess, func() error { return send(new(pb.Done)) })
}
