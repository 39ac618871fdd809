package peering

import (
	"bytes"
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"

	"github.com/doyen/doyen/core/internal/consensus"
	"github.com/doyen/doyen/core/internal/membership"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/transport"
)

// service implements Core, the operator API, which forwards to the leader's CorePeer; and CorePeer, the
// RPCs between cores.
type service struct {
	pb.UnimplementedCoreServer
	pb.UnimplementedCorePeerServer
	*Manager
}

// RegisterServices registers the Core and CorePeer services on server.
func (m *Manager) RegisterServices(server *grpc.Server) {
	pb.RegisterCoreServer(server, service{Manager: m})
	pb.RegisterCorePeerServer(server, service{Manager: m})
}

// findLeader returns the core leader's address, or "". A core that is disconnected from Raft, for example
// after a disk fault, gets the address from its peers.
func (s service) findLeader(ctx context.Context) string {
	if addr := s.replica.LeaderAddress(); addr != "" {
		return addr
	}
	_, responses := s.probeMembers(ctx, probeTimeout, s.cfg.Peers...)
	return findLeaderAddress(responses)
}

// connectToLeader waits for an election to finish and returns a client of the leader, or nil if this core is
// the leader.
func (s service) connectToLeader(ctx context.Context) (pb.CorePeerClient, error) {
	for deadline := time.Now().Add(2 * consensus.ElectionTimeout); ; {
		switch addr := s.findLeader(ctx); {
		case addr == s.self.Listen:
			return nil, nil
		case addr != "":
			return s.peers.getClient(addr)
		case time.Now().After(deadline) || !leasetime.Sleep(ctx, pollInterval):
			return nil, ErrNoLeader
		}
	}
}

func (s service) CoreMembers(ctx context.Context, request *pb.CoreMembersRequest) (*pb.CoreMembersResponse, error) {
	if addr := s.findLeader(ctx); addr != "" && addr != s.self.Listen {
		if leader, err := s.peers.getClient(addr); err == nil {
			ctx, cancel := context.WithTimeout(ctx, 2*probeTimeout)
			defer cancel()
			if response, err := leader.LeaderMembers(ctx, request); err == nil {
				return response, nil
			}
		}
	}
	response := s.describeMembers(ctx)
	if len(response.GetMembers()) == 0 {
		return nil, errs.New(pb.Code_UNAVAILABLE, "core %s is not in a cluster yet: %v", s.cfg.Name, s.CheckReady())
	}
	return response, nil
}

func (s service) RemoveCore(ctx context.Context, request *pb.RemoveCoreRequest) (*pb.RemoveCoreResponse, error) {
	leader, err := s.connectToLeader(ctx)
	if err != nil {
		return nil, err
	}
	if leader == nil {
		return s.LeaderRemove(ctx, request)
	}
	response, err := leader.LeaderRemove(ctx, request)
	return response, errs.FromRPC(err)
}

func (s service) Backup(request *pb.BackupRequest, out grpc.ServerStreamingServer[pb.BackupChunk]) error {
	leader, err := s.connectToLeader(out.Context())
	if err != nil {
		return err
	}
	if leader == nil {
		return s.LeaderBackup(request, out)
	}
	in, err := leader.LeaderBackup(out.Context(), request)
	if err == nil {
		err = transport.CopyStream(in.Recv, out.Send)
	}
	return errs.FromRPC(err)
}

func (s service) validateCaller(caller *pb.CoreStatus) error {
	if caller.GetCluster() != s.cfg.Cluster {
		return errs.New(pb.Code_DENIED, "the core at %s belongs to cluster %q, not %q: check --cluster and --peers", s.self.Listen, s.cfg.Cluster, caller.GetCluster())
	}
	address := membership.NewAddress(caller)
	addrs, err := transport.ParseAddresses([]string{address.Listen, address.Raft})
	if err != nil || len(addrs) != 2 || membership.ParseAddress(address.String()) != address || address.ID.Name() == string(address.ID) || limits.ValidateName("core", address.ID.Name()) != nil {
		return errs.New(pb.Code_INVALID, "the caller's id or addresses are malformed")
	}
	return nil
}

func (s service) Greet(_ context.Context, caller *pb.CoreStatus) (*pb.CoreStatus, error) {
	if err := s.validateCaller(caller); err != nil {
		return nil, err
	}
	s.recordPeerStatus(caller)
	if caller.GetLastIndex() > 0 && s.BuildStatus().GetLastIndex() == 0 {
		s.discoveredPeer.Store(caller)
	}
	return s.BuildStatus(), nil
}

// waitForLeadership waits up to ElectionTimeout for a newly elected leader to start serving.
func (s service) waitForLeadership(ctx context.Context) (l *leader, err error) {
	consensus.WaitUntil(ctx, consensus.ElectionTimeout, func() bool {
		l = s.getActiveLeader()
		return l != nil && s.authority.ClusterID() != "" || s.replica.LeaderAddress() != s.self.Listen
	})
	if l == nil {
		return nil, errs.New(pb.Code_UNAVAILABLE, "the core's leadership is changing: try again")
	}
	return l, nil
}

func (s service) Enlist(ctx context.Context, caller *pb.CoreStatus) (*pb.EnlistResponse, error) {
	if err := s.validateCaller(caller); err != nil {
		return nil, err
	}
	l, err := s.waitForLeadership(ctx)
	if err != nil {
		return nil, err
	}
	// Use the leadership's context: probing unreachable members can exceed the caller's deadline.
	return &pb.EnlistResponse{}, l.admitMember(l.Context(), caller)
}

func (s service) LeaderMembers(ctx context.Context, _ *pb.CoreMembersRequest) (*pb.CoreMembersResponse, error) {
	if _, err := s.waitForLeadership(ctx); err != nil {
		return nil, err
	}
	return s.describeMembers(ctx), nil
}

func (s service) LeaderRemove(ctx context.Context, request *pb.RemoveCoreRequest) (*pb.RemoveCoreResponse, error) {
	l, err := s.waitForLeadership(ctx)
	if err != nil {
		return nil, err
	}
	return l.removeMember(ctx, strings.TrimSpace(request.GetName()))
}

func (s service) LeaderBackup(_ *pb.BackupRequest, out grpc.ServerStreamingServer[pb.BackupChunk]) error {
	l, err := s.waitForLeadership(out.Context())
	if err != nil {
		return err
	}
	// Only a commit proves that no other leader has acknowledged a later write.
	if err := l.CommitBarrier(); err != nil {
		return errs.New(pb.Code_UNAVAILABLE, "no backup was taken, as %v: try again", err)
	}
	return s.replica.FSM.WriteBackup(chunkWriter{out}, s.cfg.Cluster)
}

// chunkWriter sends each write as one chunk. A backup's writes are far below the message size limit.
type chunkWriter struct {
	out grpc.ServerStreamingServer[pb.BackupChunk]
}

func (c chunkWriter) Write(p []byte) (int, error) {
	// gRPC may read a message after Send returns, and the caller may reuse p.
	return len(p), c.out.Send(&pb.BackupChunk{Data: bytes.Clone(p)})
}
