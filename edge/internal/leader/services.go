// Package leader implements the gossip leader's services: the tolerant authority, and the planner for
// groups of both modes. On a follower it runs the replica of the tolerant state, and relays
// tolerant traffic for edges that cannot reach the leader directly. It reads the membership view, and
// modifies a ledger only through commands.
package leader

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"

	"github.com/doyen/doyen/core/authority"
	"github.com/doyen/doyen/edge/internal/membership"
	"github.com/doyen/doyen/edge/internal/replica"
	"github.com/doyen/doyen/gateway/uplink"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/transport"
)

// Config configures Services.
type Config struct {
	View     func() (membership.View, <-chan struct{})
	Core     *uplink.Uplink // nil if the edge has no core
	Leader   *uplink.Uplink
	Endpoint transport.Endpoint
	Logger   *slog.Logger
	Metrics  prometheus.Registerer // may be nil
}

// Services runs the tolerant authority and the planners while this edge has those roles.
type Services struct {
	cfg       Config
	authority *authority.Authority
	replica   *replica.Replica
}

// New returns Services that are inactive until Run.
func New(cfg Config) *Services {
	// The clock starts at the wall time, for listings, and ignores later steps in it.
	host := cfg.Endpoint.GetHost()
	bootTime := time.Now().Add(-host.Uptime()).UnixNano()
	readClock := func() int64 { return bootTime + int64(host.Uptime()) }
	tolerant := authority.New(authority.Config{Mode: pb.Mode_TOLERANT, MaxTTL: limits.DefaultMaxTTL, Logger: cfg.Logger, Metrics: cfg.Metrics, ReadClock: readClock})
	return &Services{cfg, tolerant, replica.New(replica.Config{Authority: tolerant, View: cfg.View, ReadClock: readClock, Endpoint: cfg.Endpoint, Logger: cfg.Logger})}
}

// StopGracefully calls stop, which must end Run's context, and returns when other edges have the
// tolerant state or a timeout has passed.
func (s *Services) StopGracefully(stop func()) {
	s.replica.WaitForCopy()
	stop()
	s.replica.WaitForFinalPage()
}

// Register adds the Authority service, for other edges and for this one.
func (s *Services) Register(server grpc.ServiceRegistrar) {
	pb.RegisterAuthorityServer(server, relay{services: s})
}

// Run starts and stops the services as this edge's roles change, until ctx ends.
func (s *Services) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() {
		RunWhileActive(ctx, s.cfg.View, getRouteID, s.runTolerantRole)
	})
	if s.cfg.Core == nil {
		return
	}
	getPlannerID := func(v membership.View) uint64 {
		if v.IsPlanner {
			return 1
		}
		return 0
	}
	RunWhileActive(ctx, s.cfg.View, getPlannerID, func(ctx context.Context) { s.newPlanner(s.cfg.Core, failoverTimes{}).run(ctx) })
}

// GetLeadership returns v.Leadership if the edge is the leader and v.ContactCount is at least quorum,
// and otherwise 0.
func GetLeadership(v membership.View, quorum int) uint64 {
	if v.IsLeader && v.ContactCount >= quorum {
		return v.Leadership
	}
	return 0
}

// RunWhileActive runs task while getActivationID returns the same nonzero value, and restarts task
// for each new nonzero value. When ctx ends, it waits for task and returns.
func RunWhileActive(ctx context.Context, view func() (membership.View, <-chan struct{}), getActivationID func(membership.View) uint64, task func(context.Context)) {
	for ctx.Err() == nil {
		v, _ := view()
		activationID := getActivationID(v)
		taskCtx, cancel := context.WithCancel(ctx)
		var running sync.WaitGroup
		if activationID != 0 {
			running.Go(func() { task(taskCtx) })
		}
		WaitForView(ctx, view, func(v membership.View) bool { return getActivationID(v) != activationID })
		cancel()
		running.Wait()
	}
}

// WaitForView waits for a view that satisfies condition. It returns false if ctx ends first.
func WaitForView(ctx context.Context, view func() (membership.View, <-chan struct{}), condition func(membership.View) bool) bool {
	for {
		v, changed := view()
		if condition(v) {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}

// getRouteID identifies this edge's leadership or its route to the leader. It is 0 while there is neither.
func getRouteID(v membership.View) uint64 {
	if v.NextHop.Gateway == "" {
		return 0
	}
	return xxhash.Sum64(fmt.Append(nil, v.Leadership, v.IsLeader, v.Leader.ID, v.NextHop.ID)) | 1
}

// runTolerantRole runs the tolerant authority and its planner on the leader, and otherwise the replica.
func (s *Services) runTolerantRole(ctx context.Context) {
	v, _ := s.cfg.View()
	if !v.IsLeader {
		s.replica.Follow(ctx)
		return
	}
	var failover failoverTimes
	if v.IsSuccessor {
		age, hasCopy := s.replica.GetContactAge()
		failover = failoverTimes{lastContact: time.Now().Add(-age), takeover: time.Now(), hasCopy: hasCopy}
	}
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { s.replica.Lead(ctx, v.IsSuccessor) })
	tasks.Go(func() { s.newPlanner(s.cfg.Leader, failover).run(ctx) })
	// While followers reconnect, ContactCount would make every group with a quorum passive.
	leasetime.Sleep(ctx, time.Until(failover.getReconnectEnd()))
	for ctx.Err() == nil {
		v, _ := s.cfg.View()
		if _, err := s.authority.ExecuteCommand(ctx, &pb.Command{Op: &pb.Command_Contact{Contact: &pb.Contact{Edges: uint32(v.ContactCount)}}}); err != nil {
			return
		}
		WaitForView(ctx, s.cfg.View, func(now membership.View) bool { return now.ContactCount != v.ContactCount })
	}
}
