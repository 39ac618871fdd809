package peering

import (
	"context"
	"time"

	"github.com/doyen/doyen/core/internal/membership"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
)

const (
	pollInterval = 100 * time.Millisecond
	// idlePollInterval is the period of a loop that has no work, and that events wake.
	idlePollInterval = 3 * time.Second
	// minBackoff and maxBackoff bound the exponential backoff between probes while the core has no leader.
	minBackoff, maxBackoff = 4 * time.Millisecond, 512 * time.Millisecond
)

// runLeaderDiscovery probes the peers whenever this core has no leader, or Raft's configuration has an
// outdated address for this core.
//
// A process exit resets its connections, so followers detect it immediately. They exchange statuses, and if
// a majority has no leader, the voter with the longest log starts an election before Raft's timeout.
func (m *Manager) runLeaderDiscovery() {
	backoff := minBackoff
	for {
		if self, isMember := m.replica.View().FindMember(string(m.self.ID)); m.replica.LeaderAddress() != "" && (!isMember || self.Address == m.self) {
			m.setJoinError(nil)
			backoff = minBackoff
			if !m.replica.WaitForContactChange(m.ctx) {
				return
			}
			continue
		}
		// The probe timeout starts short, because a paused leader never responds.
		view, responses := m.probeMembers(m.ctx, pollInterval+backoff, m.listSeedAddresses()...)
		if id, ok := view.SelectCandidate(); ok && id == m.self.ID && m.replica.IsFollower() && m.BuildStatus().GetLeaderless() {
			m.replica.Transport.StartElection()
		} else if m.replica.LastIndex() == 0 || backoff == maxBackoff {
			m.setJoinError(m.requestAdmission(responses))
		}
		if !leasetime.Sleep(m.ctx, backoff) {
			return
		}
		backoff = min(2*backoff, maxBackoff)
	}
}

// requestAdmission asks the leader named in responses, if any, to add this core. For a core that has a log,
// the error shows whether it was removed.
func (m *Manager) requestAdmission(responses []membership.PeerResponse) error {
	leader := findLeaderAddress(responses)
	if leader == "" {
		return nil
	}
	client, err := m.peers.getClient(leader)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(m.ctx, 2*probeTimeout)
	defer cancel()
	_, err = client.Enlist(ctx, m.BuildStatus())
	err = errs.FromRPC(err)
	if errs.IsTransient(err) {
		return nil
	}
	return err
}

func findLeaderAddress(responses []membership.PeerResponse) string {
	for _, response := range responses {
		if addr := response.Status.GetLeaderAddress(); addr != "" {
			return addr
		}
	}
	return ""
}

// BuildStatus returns the status that this core reports to its peers.
func (m *Manager) BuildStatus() *pb.CoreStatus {
	status := &pb.CoreStatus{
		Id: string(m.self.ID), Cluster: m.cfg.Cluster, Address: m.self.Listen, RaftAddress: m.self.Raft,
		Peers: m.cfg.Peers, Format: m.cfg.Format, Restore: m.cfg.RestoreFingerprint,
		UnixMicros: m.cfg.WallClock().UnixMicro(), EpochFloor: m.cfg.EpochFloor,
	}

	m.replica.FillStatus(status)
	return status
}
