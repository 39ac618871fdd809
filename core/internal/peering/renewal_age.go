package peering

import (
	"context"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/core/internal/consensus"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
)

func (s service) GetRenewalAges(context.Context, *pb.GetRenewalAgesRequest) (*pb.RenewalAges, error) {
	return s.authority.GetRenewalAges(), nil
}

// syncRenewalAges merges each peer's renewal ages once in every Raft term.
// It also runs on followers: the peer that measured an age may restart before this
// core is elected.
func (m *Manager) syncRenewalAges() {
	var syncedTerm uint64
	var syncedPeers sync.Map // by membership.ID
	for leasetime.Sleep(m.ctx, pollInterval) {
		term := m.replica.Term()
		if term != syncedTerm {
			if !m.waitForReplay() {
				continue
			}
			syncedTerm = term
			syncedPeers.Clear()
		}
		var calls sync.WaitGroup
		isComplete := true
		for _, member := range m.replica.View().Members {
			if _, isSynced := syncedPeers.Load(member.ID); isSynced || member.ID == m.self.ID {
				continue
			}
			isComplete = false
			if reported, found := m.replica.Transport.GetPeerAddress(member.ID); found {
				member.Address = reported
			}
			calls.Go(func() {
				// A peer of an earlier release does not implement the method.
				if err := m.fetchRenewalAges(member.Listen); err == nil || status.Code(err) == codes.Unimplemented {
					syncedPeers.Store(member.ID, true)
				}
			})
		}
		calls.Wait()
		if isComplete {
			m.replica.LeaderChanged.Wait(m.ctx, idlePollInterval)
		}
	}
}

// waitForReplay waits up to pollInterval, and reports whether the ledger has applied every entry that was
// known to be committed at the time of the call.
func (m *Manager) waitForReplay() bool {
	commitIndex := m.replica.LeaderCommitIndex()
	isFollowing := commitIndex > 0 && m.replica.LeaderAddress() != "" && m.replica.LeaderAddress() != m.self.Listen
	return m.getActiveLeader() != nil || isFollowing && consensus.WaitUntil(m.ctx, pollInterval, func() bool { return m.replica.FSM.AppliedIndex() >= commitIndex })
}

func (m *Manager) fetchRenewalAges(addr string) error {
	client, err := m.peers.getClient(addr)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(m.ctx, probeTimeout)
	defer cancel()
	ages, err := client.GetRenewalAges(ctx, &pb.GetRenewalAgesRequest{})
	if err == nil {
		m.authority.MergeRenewalAges(ages)
	}
	return err
}
