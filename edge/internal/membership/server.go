package membership

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

const maxRelays = 8

var (
	errNoLeader = errors.New("this edge has no doyen")
	errNotEdge  = status.Error(codes.PermissionDenied, "only edges may call the Peer service; use an edge's certificate")
)

// peerServer implements the Peer service. Its goroutines belong to the gRPC server, and end with the
// call, the leadership, the leaderStream or the node.
type peerServer struct {
	pb.UnimplementedPeerServer
	node *Node
}

func wrapUnavailable(err error) error { return status.Error(codes.Unavailable, err.Error()) }

func wrapInvalidArgument(err error) error { return status.Error(codes.InvalidArgument, err.Error()) }

func (p *peerServer) Meet(request *pb.MeetRequest, stream pb.Peer_MeetServer) error {
	n := p.node
	if !auth.FromContext(stream.Context()).HasRole(auth.Edge) {
		return errNotEdge
	}
	caller, err := decodeElectionState(n.cfg.Cluster, request.ElectionState)
	if err != nil {
		return wrapInvalidArgument(err)
	}
	arrived := n.host.Uptime()
	timeout := time.After(probeTimeoutTicks * n.heartbeatInterval)
	for first := true; n.ctx.Err() == nil; first = false {
		_, changed := n.View()
		own := n.getElectionState()
		if first || own.HasLeader() {
			now := caller
			now.Elapsed += n.host.Uptime() - arrived
			hasOlderLineage := own.IsArbiter(now) && own.HasOlderLineage(now)
			if first && !request.IsReverseProbe && caller.HasLeader() && caller.HasPriorityOver(own, !hasOlderLineage) {
				select {
				case n.reverseProbes <- caller.Self.Gateway:
				default: // The queue is full; the caller will probe again.
				}
			}
			err := stream.Send(&pb.MeetResponse{ElectionState: encodeElectionState(n.cfg.Cluster, own), HasOlderLineage: hasOlderLineage})
			if err != nil || own.HasLeader() {
				return err
			}
		}
		select {
		case <-changed:
		case <-time.After(n.heartbeatInterval): // A stale leaderStream can recover without a view change.
		case <-timeout:
			return nil
		case <-stream.Context().Done():
			return nil
		case <-n.ctx.Done():
		}
	}
	return wrapUnavailable(errors.New("this edge has stopped"))
}

// Follow opens the stream in one call and serves it in another, so that the goroutine waits with few
// bytes on its stack. The runtime can then shrink the stack, and the leader has one for each member.
func (p *peerServer) Follow(stream pb.Peer_FollowServer) error {
	serve, err := p.openFollowStream(stream)
	if err != nil {
		return err
	}
	return serve()
}

func (p *peerServer) openFollowStream(stream pb.Peer_FollowServer) (serve func() error, err error) {
	n := p.node
	if !auth.FromContext(stream.Context()).HasRole(auth.Edge) {
		return nil, errNotEdge
	}
	first, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	hello := first.GetHello()
	edge, err := decodeElectionState(n.cfg.Cluster, hello.GetElectionState())
	if err != nil {
		return nil, wrapInvalidArgument(err)
	}
	n.mu.Lock()
	leadership, upstream := n.leadership, n.upstream
	n.mu.Unlock()
	switch {
	case leadership != nil:
		return leadership.openUpdateStream(stream, hello, edge)
	case upstream == nil || edge.Self.ID == n.id || len(hello.Relays) >= maxRelays || slices.Contains(hello.Relays, string(n.id)):
		return nil, wrapUnavailable(errNoLeader)
	default:
		hello.Relays = append(hello.Relays, string(n.id))
		return func() error { return upstream.relayStream(stream, first) }, nil
	}
}

// relayStream forwards a follower's stream over this edge's connection to the leader. A relay
// generates no heartbeats, so a relay loop without a leader times out.
func (l *leaderStream) relayStream(downstream pb.Peer_FollowServer, hello *pb.FollowRequest) error {
	ctx, cancel := context.WithCancel(l.ctx)
	defer cancel()
	upstream, err := pb.NewPeerClient(l.conn).Follow(ctx)
	if err != nil {
		return err
	}
	go func() {
		defer cancel()
		if upstream.Send(hello) == nil {
			_ = transport.CopyStream(downstream.Recv, upstream.Send) // On any result, cancel makes up.Recv fail.
		}
	}()
	for {
		response, err := upstream.Recv()
		if err != nil {
			return wrapUnavailable(err)
		}
		if err := downstream.Send(response); err != nil {
			return err
		}
	}
}
