package leader

import (
	"context"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/doyen/doyen/edge/internal/membership"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

// Each relay appends a value to the hopKey metadata. maxHops ends the routing loops that can form
// while views disagree.
const (
	hopKey  = "doyen-hop"
	maxHops = 4
)

var errNoRoute = errs.New(pb.Code_UNAVAILABLE, "this edge has no route to the doyen; retry")

// relay serves the tolerant authority on the leader, and forwards calls to the next hop on a follower.
type relay struct {
	pb.UnimplementedAuthorityServer
	services *Services
}

// routeCall calls serveLocally on the leader. On a follower it calls forward, with a context that is
// canceled if View.NextHop changes.
func (r relay) routeCall(ctx context.Context, serveLocally func() error, forward func(context.Context, pb.AuthorityClient) error) error {
	cfg := r.services.cfg
	v, _ := cfg.View()
	if v.IsLeader {
		return serveLocally()
	}
	hops := append(metadata.ValueFromIncomingContext(ctx, hopKey), "1")
	if v.NextHop.Gateway == "" || len(hops) > maxHops {
		return errNoRoute
	}
	conn, err := cfg.Endpoint.Connect(v.NextHop.Gateway, auth.Edge)
	if err != nil {
		return errNoRoute
	}
	defer conn.Close()
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(ctx, metadata.MD{hopKey: hops}))
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer cancel()
	watcher.Go(func() {
		defer cancel()
		WaitForView(ctx, cfg.View, func(now membership.View) bool { return now.NextHop.ID != v.NextHop.ID })
	})
	return errs.FromRPC(forward(ctx, pb.NewAuthorityClient(conn)))
}

func (r relay) Submit(in pb.Authority_SubmitServer) error {
	return r.routeCall(in.Context(), func() error { return r.services.authority.Submit(in) }, func(ctx context.Context, next pb.AuthorityClient) error {
		return forwardStream(ctx, in, next.Submit)
	})
}

func (r relay) Replicate(in pb.Authority_ReplicateServer) error {
	return r.routeCall(in.Context(), func() error { return r.services.replica.ServeStream(in) }, func(ctx context.Context, next pb.AuthorityClient) error {
		return forwardStream(ctx, in, next.Replicate)
	})
}

func forwardStream[Request, Response any](ctx context.Context, in grpc.BidiStreamingServer[Request, Response],
	openStream func(context.Context, ...grpc.CallOption) (grpc.BidiStreamingClient[Request, Response], error)) error {
	out, err := openStream(ctx)
	if err != nil {
		return err
	}
	// gRPC ends this goroutine's Recv when the handler returns, and a failure
	// of either stream also ends the copy from out.
	go func() { _ = transport.CopyStream(in.Recv, out.Send) }()
	return transport.CopyStream(out.Recv, in.Send)
}

func (r relay) Follow(req *pb.WatchRequest, in pb.Authority_FollowServer) error {
	return r.routeCall(in.Context(), func() error { return r.services.authority.Follow(req, in) }, func(ctx context.Context, next pb.AuthorityClient) error {
		out, err := next.Follow(ctx, req)
		if err != nil {
			return err
		}
		return transport.CopyStream(out.Recv, in.Send)
	})
}

// Unplanned is not forwarded: only the leader plans tolerant groups.
func (r relay) Unplanned(req *pb.UnplannedRequest, in pb.Authority_UnplannedServer) error {
	return r.services.authority.Unplanned(req, in)
}
