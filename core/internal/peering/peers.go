package peering

import (
	"context"
	"net"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/doyen/doyen/core/internal/membership"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

// probeTimeout is how long a core may take to respond before it counts as unreachable.
const probeTimeout = time.Second

// peerPool holds connections to the other cores' --listen addresses, and each member's latest status.
type peerPool struct {
	endpoint transport.Endpoint

	mu     sync.Mutex
	conns  map[string]*grpc.ClientConn // nil once closed
	latest map[membership.ID]*pb.CoreStatus
}

func (p *peerPool) getConn(addr string) (*grpc.ClientConn, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conns == nil {
		return nil, net.ErrClosed
	}
	if p.conns[addr] == nil {
		conn, err := p.endpoint.Connect(addr, auth.Core)
		if err != nil {
			return nil, err
		}
		p.conns[addr] = conn
	}
	return p.conns[addr], nil
}

func (p *peerPool) getClient(addr string) (pb.CorePeerClient, error) {
	conn, err := p.getConn(addr)
	return pb.NewCorePeerClient(conn), err
}

func (p *peerPool) exchangeStatus(ctx context.Context, addr string, self *pb.CoreStatus) (*pb.CoreStatus, error) {
	conn, err := p.getConn(addr)
	if err != nil {
		return nil, err
	}
	status, err := pb.NewCorePeerClient(conn).Greet(ctx, self)
	if err != nil {
		conn.ResetConnectBackoff() // callers apply their own backoff
	}
	return status, errs.FromRPC(err)
}

// updateMembers sets each member's status from responses, or else from an earlier probe.
func (p *peerPool) updateMembers(members []membership.Member, responses []membership.PeerResponse) {
	p.mu.Lock()
	defer p.mu.Unlock()
	latest := map[membership.ID]*pb.CoreStatus{}
	for i, member := range members {
		member.Status = p.latest[member.ID]
		members[i] = member.ApplyResponses(responses)
		latest[member.ID] = members[i].Status
	}
	p.latest = latest
}

// CloseConnections closes the connections to peers, and makes later calls fail.
func (m *Manager) CloseConnections() {
	p := m.peers
	p.mu.Lock()
	conns := p.conns
	p.conns = nil
	p.mu.Unlock()
	for _, conn := range conns {
		_ = conn.Close()
	}
}

// exchangeStatuses calls Greet on addrs concurrently, and returns the responses in the same order.
func (m *Manager) exchangeStatuses(ctx context.Context, timeout time.Duration, addrs []string) []membership.PeerResponse {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	self := m.BuildStatus()
	responses := make([]membership.PeerResponse, len(addrs))
	var calls sync.WaitGroup
	for i, addr := range addrs {
		response := &responses[i]
		response.Addr = addr
		if addr == m.self.Listen {
			response.Status = self
			continue
		}
		calls.Go(func() {
			response.Status, response.Err = m.peers.exchangeStatus(ctx, addr, self)
			if response.Err == nil {
				m.recordPeerStatus(response.Status)
			}
		})
	}
	calls.Wait()
	return responses
}

// recordPeerStatus records a member's current address and status.
func (m *Manager) recordPeerStatus(status *pb.CoreStatus) {
	address := membership.NewAddress(status)
	if _, ok := m.replica.View().FindMember(string(address.ID)); ok && address.ID != m.self.ID {
		m.replica.Transport.SetPeerAddress(address)
		m.statusSamples.Store(address.ID, statusSample{status, time.Now()})
	}
}

// listMemberAddresses returns both addresses of every member. Followers do not
// dial each other until the leader fails.
func (m *Manager) listMemberAddresses() (addrs []string) {
	for _, member := range m.replica.View().Members {
		addrs = append(addrs, member.Listen, member.Raft)
	}
	return addrs
}

// probeMembers exchanges statuses with extraAddrs and every member's configured and reported address.
func (m *Manager) probeMembers(ctx context.Context, timeout time.Duration, extraAddrs ...string) (membership.View, []membership.PeerResponse) {
	view := m.replica.View()
	addrs := append([]string{m.self.Listen}, extraAddrs...)
	for _, member := range view.Members {
		if member.ID == m.self.ID {
			continue
		}
		addrs = append(addrs, member.Listen)
		if reported, ok := m.replica.Transport.GetPeerAddress(member.ID); ok {
			addrs = append(addrs, reported.Listen)
		}
	}
	slices.Sort(addrs)
	responses := m.exchangeStatuses(ctx, timeout, slices.Compact(addrs))
	m.peers.updateMembers(view.Members, responses)
	return view, responses
}
