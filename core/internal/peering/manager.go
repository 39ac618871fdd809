// Package peering implements the protocol between cores outside Raft: bootstrap, leader discovery,
// membership changes, epoch floors and renewal ages. It also serves the operator API.
package peering

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"

	"github.com/doyen/doyen/core/authority"
	"github.com/doyen/doyen/core/internal/consensus"
	"github.com/doyen/doyen/core/internal/membership"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

// ErrNoLeader means that this core has no contact with a core leader.
var ErrNoLeader = errs.New(pb.Code_UNAVAILABLE, "the core has no leader: check that a majority of cores are up and reach each other")

// Config configures a Manager. The fields without a comment are those of core.Config.
type Config struct {
	Name, Cluster, Listen string
	Peers                 []string
	EpochFloor            uint64
	Format                uint32
	WallClock             func() time.Time
	Endpoint              transport.Endpoint
	Logger                *slog.Logger
	Metrics               prometheus.Registerer
	InitialSnapshot       *consensus.Snapshot // the backup to restore, or nil
	RestoreFingerprint    string              // equal on cores that have the same backup and epoch floor
}

// Manager maintains one core's membership in its cluster.
type Manager struct {
	cfg       Config
	log       *slog.Logger
	self      membership.Address
	replica   *consensus.Replica
	authority *authority.Authority
	peers     *peerPool
	memberLag *prometheus.GaugeVec

	// statusSamples maps a membership.ID to its latest statusSample, from calls in either direction.
	// A new leader therefore has the previous leader's clock reading without an RPC.
	statusSamples sync.Map
	// discoveredPeer is a core with a log that called Greet while this core was empty.
	discoveredPeer atomic.Pointer[pb.CoreStatus]
	leader         atomic.Pointer[leader]
	joinError      atomic.Pointer[error] // never a nil pointer

	ctx     context.Context
	workers *sync.WaitGroup
}

// New returns a Manager whose goroutines are tracked by workers and run from Start until ctx ends.
func New(ctx context.Context, workers *sync.WaitGroup, replica *consensus.Replica, target *authority.Authority, cfg Config) *Manager {
	m := &Manager{cfg: cfg, log: cfg.Logger, self: replica.Self, replica: replica, authority: target, ctx: ctx, workers: workers}
	m.peers = &peerPool{endpoint: cfg.Endpoint, conns: map[string]*grpc.ClientConn{}}
	m.memberLag = promauto.With(cfg.Metrics).NewGaugeVec(prometheus.GaugeOpts{Name: "doyen_core_member_lag_entries", Help: "Committed entries that a member is not known to hold, on the leader."}, []string{"member"})
	m.joinError.Store(new(error))
	return m
}

func (m *Manager) startReplica() error {
	if err := m.replica.Start(); err != nil {
		return err
	}
	m.cfg.InitialSnapshot = nil // frees the backup's state
	m.workers.Go(m.runLeaderDiscovery)
	m.workers.Go(m.syncRenewalAges)
	m.workers.Go(func() { m.cfg.Endpoint.PrefetchNames(m.ctx, m.listMemberAddresses) })
	return nil
}

// CheckReady returns nil if this core is a caught-up voter with a leader, and otherwise the reason.
func (m *Manager) CheckReady() error {
	if err := m.replica.CheckHealth(); err != nil {
		return err
	}
	status := m.BuildStatus()
	self, _ := m.replica.View().FindMember(string(m.self.ID))
	switch {
	case status.GetLeaderAddress() == "":
		return cmp.Or[error](*m.joinError.Load(), ErrNoLeader)
	case !status.GetCaughtUp(), status.GetLeading() && (m.getActiveLeader() == nil || status.GetClusterId() == ""):
		return errors.New("the core is catching up with the log")
	case !self.Voter:
		return errors.New("the core is not a voter")
	case self.Address != m.self:
		return errors.New("the cluster has yet to record the core's new address")
	}
	return nil
}

// setJoinError records why the core is not in a cluster, or nil, and logs each new reason.
func (m *Manager) setJoinError(err error) {
	previous := *m.joinError.Swap(&err)
	if err != nil && fmt.Sprint(err) != fmt.Sprint(previous) && m.ctx.Err() == nil && !errors.Is(err, membership.ErrNotBootstrapNode) {
		m.log.Warn("not in a cluster", "reason", err)
	}
}
