package peering

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/doyen/doyen/core/internal/consensus"
	"github.com/doyen/doyen/core/internal/membership"
	"github.com/doyen/doyen/proto/batch"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
)

const reconcileInterval = 500 * time.Millisecond

// leader is the Manager's state during one Raft leadership.
type leader struct {
	*consensus.Leadership
	manager *Manager
	// changeSemaphore is held from reading the membership until the change completes.
	changeSemaphore chan struct{}
	memberAdded     chan struct{}
}

// ServeAsLeader runs the authority and the membership reconciler until leadership ends.
func (m *Manager) ServeAsLeader(leadership *consensus.Leadership) {
	l := &leader{Leadership: leadership, manager: m, changeSemaphore: make(chan struct{}, 1), memberAdded: make(chan struct{}, 1)}
	l.prepareEpochFloor()
	m.leader.Store(l)
	var reconciler sync.WaitGroup
	reconciler.Go(l.runMembershipReconciler)
	l.Cancel(m.authority.Lead(l.Context(), l, l.Format.Load))
	reconciler.Wait()
	m.leader.Store(nil)
	m.memberLag.Reset()
}

// getActiveLeader returns nil unless this core leads and has applied every entry of earlier terms.
func (m *Manager) getActiveLeader() *leader {
	if l := m.leader.Load(); l != nil && l.Context().Err() == nil {
		return l
	}
	return nil
}

// runMembershipReconciler calls reconcileMembers every reconcileInterval until leadership ends. While
// every member is a healthy voter, it first waits for an event: a member cannot restart, move or lose its
// data without breaking its Raft connections.
func (l *leader) runMembershipReconciler() {
	for {
		isStable := false
		err := l.changeMembership(l.Context(), func(ctx context.Context, view membership.View) error {
			isStable = !slices.ContainsFunc(view.Members, func(member membership.Member) bool {
				return !member.Voter || !view.IsHealthy(member) || membership.NewAddress(member.Status) != member.Address
			})
			return l.reconcileMembers(ctx, view)
		})
		if err != nil && l.Context().Err() == nil {
			l.manager.log.Warn("cannot update the membership", "error", err)
		}
		if !leasetime.Sleep(l.Context(), reconcileInterval) {
			return
		}
		if isStable {
			select {
			case <-l.manager.replica.Transport.CallFailed:
			case <-l.memberAdded:
			case <-time.After(idlePollInterval):
			case <-l.Context().Done():
				return
			}
		}
	}
}

// changeMembership probes the members and calls apply with the result. No other membership change runs
// between the probe and apply's return.
func (l *leader) changeMembership(ctx context.Context, apply func(context.Context, membership.View) error) error {
	ctx, cancel := context.WithTimeout(ctx, consensus.ConfigurationTimeout)
	defer cancel()
	select {
	case l.changeSemaphore <- struct{}{}:
		defer func() { <-l.changeSemaphore }()
	case <-ctx.Done():
		return errs.New(pb.Code_UNAVAILABLE, "another change of membership is under way: try again")
	}
	view, _ := l.manager.probeMembers(ctx, probeTimeout)
	if ctx.Err() != nil || l.Context().Err() != nil {
		return ErrNoLeader
	}
	return apply(ctx, view)
}

// reconcileMembers raises the ledger format, records changed addresses, and promotes caught-up non-voters.
func (l *leader) reconcileMembers(ctx context.Context, view membership.View) error {
	m := l.manager
	if format := view.ComputeCommonFormat(); format > l.Format.Load() {
		l.Format.Store(format)
		m.log.Info("every core supports a newer ledger format", "format", format)
	}
	m.memberLag.Reset()
	for _, member := range view.Members {
		m.memberLag.WithLabelValues(member.ID.Name()).Set(float64(member.ComputeLag(view.CommitIndex)))
	}
	for _, member := range view.Members {
		if member.ProbeErr != nil {
			continue
		}
		switch address := membership.NewAddress(member.Status); {
		case address != member.Address:
			m.log.Info("a core's address has changed", "core", member.ID.Name(), "listen", address.Listen, "raft", address.Raft)
			return l.AddNonvoter(ctx, address)
		case !member.Voter && view.IsHealthy(member):
			m.log.Info("promoting a caught-up core to voter", "core", member.ID.Name())
			return l.AddVoter(ctx, address)
		}
	}
	return nil
}

func (l *leader) admitMember(ctx context.Context, joiner *pb.CoreStatus) error {
	address := membership.NewAddress(joiner)
	return l.changeMembership(ctx, func(ctx context.Context, view membership.View) error {
		if _, isMember := view.FindMember(string(address.ID)); isMember {
			return nil
		}
		replacedID, err := view.CheckAdmission(joiner, l.manager.authority.ClusterID(), l.Format.Load())
		if err == nil && replacedID != "" {
			err = l.RemoveMember(ctx, replacedID)
		}
		if err != nil {
			return err
		}
		l.manager.log.Info("admitting a core", "id", address.ID, "listen", address.Listen)
		batch.SendSignal(l.memberAdded)
		return l.AddNonvoter(ctx, address)
	})
}

func (l *leader) removeMember(ctx context.Context, name string) (*pb.RemoveCoreResponse, error) {
	response := new(pb.RemoveCoreResponse)
	return response, l.changeMembership(ctx, func(ctx context.Context, view membership.View) error {
		member, ok := view.FindMember(name)
		if !ok {
			return errs.New(pb.Code_NOT_FOUND, "no core is named %q: see `doyen core members`", name)
		}
		if err := view.CheckRemoval(member); err != nil {
			return err
		}
		response.Removed = view.DescribeMember(member)
		return l.RemoveMember(ctx, member.ID)
	})
}

func (m *Manager) describeMembers(ctx context.Context) *pb.CoreMembersResponse {
	view, _ := m.probeMembers(ctx, probeTimeout)
	slices.SortFunc(view.Members, func(a, b membership.Member) int { return cmp.Compare(a.ID.Name(), b.ID.Name()) })
	response := &pb.CoreMembersResponse{Cluster: m.cfg.Cluster, ClusterId: m.authority.ClusterID(), Format: m.replica.FSM.Format()}
	if l := m.getActiveLeader(); l != nil {
		response.Format = l.Format.Load()
	}
	for _, member := range view.Members {
		response.Members = append(response.Members, view.DescribeMember(member))
	}
	return response
}

// IsLeader reports whether this core is serving as the core leader.
func (m *Manager) IsLeader() bool { return m.getActiveLeader() != nil }

// TransferLeadership transfers leadership to the healthy voter with the longest log, before a graceful stop.
func (m *Manager) TransferLeadership() {
	ctx, cancel := context.WithTimeout(m.ctx, 2*consensus.ElectionTimeout)
	defer cancel()
	view, _ := m.probeMembers(ctx, probeTimeout)
	m.replica.TransferLeadership(ctx, view)
}
