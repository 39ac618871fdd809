// Package membership maintains one edge's cluster membership: the stream to the gossip leader, the
// election when that stream times out, and, on the leader, admission, failure detection and
// convergence. Package election makes the decisions and package gossip discovers peers; this package
// owns the timers and the connections, which it opens through a transport.Endpoint.
//
// An edge is a leader (leader.go), a follower (follower.go) or searching (discovery.go). After Start,
// only discovery makes it a leader or a follower.
package membership

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/doyen/doyen/edge/internal/election"
	"github.com/doyen/doyen/edge/internal/gossip"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

const idLength = 16 // base32 characters, which encode 80 bits

// Node is one edge's membership.
type Node struct {
	cfg               Config
	id                election.ID
	heartbeatInterval time.Duration
	host              transport.Host
	log               *slog.Logger
	gossip            *gossip.Gossip
	events            *eventLog

	ctx           context.Context
	stop          context.CancelFunc
	tasks         sync.WaitGroup
	reverseProbes chan string // gateways of callers that may have priority over this edge
	stateChanged  signal      // wakes the discovery loop

	published atomic.Pointer[viewSnapshot]

	// mu guards the fields below, including the mutable fields of leadership and upstream. It is never
	// held across a blocking call.
	mu                sync.Mutex
	self              election.Member
	roster            election.Roster   // empty until this edge is admitted
	recentRosters     []election.Roster // ends with roster; see recordRoster
	roles             roleState
	lineageStart      time.Duration // the host's Uptime when the roster's lineage began
	summary           summary
	leadership        *leaderState  // nil unless this edge is the leader
	upstream          *leaderStream // nil unless this edge is a follower
	leadershipCount   uint64
	lastLeader        election.Member
	leaderChangeCount uint64
	reachesCore       bool
	seedProgress      seedState
	joined            bool
	joinError         string
	lastWarningTime   time.Time // when recordJoinError last logged a warning
	leaving           bool
	stopped           bool // Leave or Close has been called

	hasUrgentTerms bool // true from PublishTerms until the next report or update
}

// Start binds the gossip sockets and starts discovery, without waiting to join the cluster. Peers
// can reach the edge once the server passed to Register is serving.
func Start(cfg Config) (*Node, error) {
	id := strings.ToLower(rand.Text()[:idLength])
	cfg, err := cfg.normalize(id)
	if err != nil {
		return nil, err
	}
	pool, err := gossip.Start(gossip.Config{
		ID: id, Cluster: cfg.Cluster, Listen: cfg.Gossip, Advertise: cfg.AdvertiseGossip, Gateway: cfg.Gateway,
		WAN: cfg.Profile == WAN, Endpoint: cfg.Endpoint, Logger: cfg.Logger,
	})
	if err != nil {
		return nil, err
	}
	n := &Node{
		cfg: cfg, id: election.ID(id), heartbeatInterval: cfg.Profile.heartbeatInterval(), host: cfg.Endpoint.GetHost(), log: cfg.Logger,
		gossip: pool, events: newEventLog(), reverseProbes: make(chan string, 16), stateChanged: newSignal(),
	}
	n.ctx, n.stop = context.WithCancel(context.Background())
	n.lineageStart = n.host.Uptime()
	n.self = election.Member{
		ID: n.id, Name: cfg.Name, Zone: cfg.Zone, Gateway: cfg.Gateway, Gossip: pool.Addr().String(),
		Status: election.Joining, NoLead: cfg.NoLead,
		Attributes: election.Attributes{Version: 1, IsEmbedded: cfg.IsEmbedded}.WithRoles(cfg.Roles).WithTags(cfg.Tags),
	}
	n.published.Store(&viewSnapshot{changed: make(chan struct{})})
	n.joined = len(cfg.Join) == 0
	n.publishView()
	if n.joined {
		n.becomeLeader()
	}
	n.tasks.Go(newDiscovery(n).run)
	n.tasks.Go(n.runRejoinLoop)
	n.tasks.Go(func() { cfg.Endpoint.PrefetchNames(n.ctx, n.listSuccessorAddresses) })
	return n, nil
}

// listSuccessorAddresses returns the gateways of the oldest eligible members,
// whose names must already be resolved if the leader fails during a DNS outage.
func (n *Node) listSuccessorAddresses() (addrs []string) {
	const maxCount = 5
	view, _ := n.View()
	for _, member := range view.Members {
		if !member.NoLead && member.Status == election.Up && len(addrs) < maxCount {
			addrs = append(addrs, member.Gateway)
		}
	}
	return addrs
}

// Register adds the Peer service to the server at Config.Gateway.
func (n *Node) Register(server grpc.ServiceRegistrar) {
	pb.RegisterPeerServer(server, &peerServer{node: n})
}

// GossipAddr returns the address that other edges use as a seed.
func (n *Node) GossipAddr() string { return n.gossip.Addr().String() }

// SetCoreReachable records whether this edge can commit a plan to the core, which determines
// View.IsPlanner on every edge. The initial value is false.
func (n *Node) SetCoreReachable(reachable bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.reachesCore != reachable {
		n.reachesCore = reachable
		n.propagateState()
	}
}

// propagateState sends a local state change without waiting for the next heartbeat. The caller must
// hold mu.
func (n *Node) propagateState() {
	if n.leadership != nil {
		n.leadership.dirty.notify()
	}
	if n.upstream != nil {
		n.upstream.reportSignal.notify()
	}
	n.publishView()
}

// Stats holds monotonic counters.
type Stats struct {
	DroppedGossip map[gossip.Cause]uint64 // has an entry for every cause
	LeaderChanges uint64                  // not counting the first leader
}

// Stats returns the counters.
func (n *Node) Stats() Stats {
	n.mu.Lock()
	defer n.mu.Unlock()
	return Stats{DroppedGossip: n.gossip.DropCounts(), LeaderChanges: n.leaderChangeCount}
}

// Leave announces this edge's departure, which triggers failover if it is the leader. It waits up to
// leaveTimeoutTicks for acknowledgment. An error means that other edges may mark it as failed. In
// either case, call Close next.
func (n *Node) Leave(ctx context.Context) error {
	n.mu.Lock()
	n.leaving = true
	if n.self.Status == election.Up {
		n.self.Status = election.Leaving
	}
	n.propagateState()
	n.mu.Unlock()

	err := n.waitForLeaveAck(ctx)

	n.mu.Lock()
	n.stopped = true
	n.self.Status = election.Left
	n.resetRole()
	n.publishView()
	n.mu.Unlock()
	if ctx.Err() == nil {
		n.gossip.Leave(n.heartbeatInterval)
	}
	return err
}

// waitForLeaveAck waits until the leave is acknowledged, or no leader remains to notify.
func (n *Node) waitForLeaveAck(ctx context.Context) error {
	poll := time.NewTicker(n.heartbeatInterval / 25)
	defer poll.Stop()
	timeout := time.After(leaveTimeoutTicks * n.heartbeatInterval)
	for {
		n.mu.Lock()
		done := n.self.Status != election.Leaving || (n.leadership != nil && n.leadership.isLeaveAcknowledged())
		isLeader := n.leadership != nil
		n.mu.Unlock()
		if done {
			return nil
		}
		select {
		case <-poll.C:
		case <-timeout:
			if isLeader {
				return nil // An unresponsive follower does not fail the leave.
			}
			return errors.New("no doyen acknowledged the leave; the others will list this edge as failed")
		case <-ctx.Done():
			return ctx.Err()
		case <-n.ctx.Done():
			return errors.New("the edge was closed before it could leave")
		}
	}
}

// Close stops the node and waits for its goroutines. Without a prior Leave, peers detect a crash.
// Close is idempotent.
func (n *Node) Close() {
	n.stop()
	n.mu.Lock()
	n.stopped = true
	n.resetRole()
	n.publishView()
	n.mu.Unlock()
	n.gossip.Close()
	n.tasks.Wait()
}

// resetRole stops leading or following. The caller must hold mu.
func (n *Node) resetRole() {
	n.startFailoverGrace()
	if n.leadership != nil {
		n.leadership.cancel()
	}
	if n.upstream != nil {
		n.upstream.cancel()
	}
	n.leadership, n.upstream, n.summary = nil, nil, summary{}
}

// getElectionState returns the state that this edge sends to its peers.
func (n *Node) getElectionState() election.State {
	n.mu.Lock()
	defer n.mu.Unlock()
	s := election.State{Self: n.self, Lineage: n.roster.Lineage(), Elapsed: n.host.Uptime() - n.lineageStart}
	if s.Lineage == "" {
		s.Lineage = n.id
	}
	if n.leadership != nil || (n.upstream != nil && n.upstream.missedHeartbeats < staleTicks+n.upstream.skippedTicks) {
		s.Leader = n.lastLeader
	}
	return s
}

// signal wakes one goroutine. notify never blocks, and notifications coalesce.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}
