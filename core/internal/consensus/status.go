package consensus

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/raft"

	"github.com/doyen/doyen/core/internal/membership"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func (r *Replica) getRaft() *raft.Raft { return r.Transport.raft.Load() }

// queryRaft returns get's result, or the zero value before Start.
func queryRaft[T any](r *Replica, get func(*raft.Raft) T) (value T) {
	if server := r.getRaft(); server != nil {
		value = get(server)
	}
	return value
}

func (r *Replica) isLeader() bool { return queryRaft(r, (*raft.Raft).State) == raft.Leader }

// IsFollower reports whether Raft is in the follower state. It requires Start.
func (r *Replica) IsFollower() bool { return r.getRaft().State() == raft.Follower }

// Term returns Raft's current term.
func (r *Replica) Term() uint64 { return queryRaft(r, (*raft.Raft).CurrentTerm) }

// LastIndex returns the last index in the log or the snapshot.
func (r *Replica) LastIndex() uint64 { return queryRaft(r, (*raft.Raft).LastIndex) }

// LeaderCommitIndex returns the highest commit index received from a leader.
func (r *Replica) LeaderCommitIndex() uint64 { return r.Transport.leaderCommitIndex.Load() }

// View returns Raft's latest configuration and its commit index.
func (r *Replica) View() (view membership.View) {
	if server := r.getRaft(); server != nil {
		for _, s := range server.GetConfiguration().Configuration().Servers {
			view.Members = append(view.Members, membership.Member{Address: membership.ParseAddress(string(s.Address)), Voter: s.Suffrage == raft.Voter})
		}
		view.CommitIndex = server.CommitIndex()
	}
	return view
}

// CheckHealth returns an error if the replica is stopping or has a disk fault.
func (r *Replica) CheckHealth() error {
	if r.isStopping.Load() {
		return errors.New("the core is stopping")
	}
	return r.Store.Log.Fault()
}

// LeaderAddress returns the leader's --listen address, or "" without recent contact with a leader.
func (r *Replica) LeaderAddress() string {
	if r.Transport.stream.checkAvailable() != nil {
		return ""
	}
	address, _ := r.getRaft().LeaderWithID()
	leader := membership.ParseAddress(string(address))
	if leader.ID == r.Self.ID {
		return r.Self.Listen
	}
	if !r.Transport.stream.isConnected(leader.ID) || time.Since(r.Transport.getLastContact()) >= leaderContactTimeout {
		return ""
	}
	return leader.Listen
}

// handleObservation is a raft.FilterFn, which raft calls synchronously.
func (r *Replica) handleObservation(observation *raft.Observation) bool {
	switch observation.Data.(type) {
	case raft.LeaderObservation, raft.RaftState:
		r.LeaderChanged.notify()
		r.contactChanged.notify()
	}
	return false
}

// WaitForContactChange blocks until LeaderAddress may have changed, and for at most leaderContactTimeout.
// It returns false if ctx has ended. It supports one caller.
func (r *Replica) WaitForContactChange(ctx context.Context) bool {
	timeout := leaderContactTimeout
	if !r.isLeader() {
		timeout -= time.Since(r.Transport.getLastContact())
	}
	return r.contactChanged.Wait(ctx, max(timeout, time.Millisecond))
}

// FillStatus sets the fields of status that describe Raft's state.
func (r *Replica) FillStatus(status *pb.CoreStatus) {
	if r.getRaft() == nil {
		return
	}
	if err := r.Transport.stream.checkAvailable(); err != nil {
		status.Fault = err.Error()
	}
	status.ClusterId = r.FSM.authority.ClusterID()
	status.LeaderAddress = r.LeaderAddress()
	status.Leading = status.Fault == "" && r.isLeader()
	// A write in progress could change LastIndex, and so the choice of candidate.
	status.Leaderless = status.LeaderAddress == "" && !status.Leading && !r.Store.Log.IsWriting()
	status.LastIndex = r.LastIndex()
	self, isMember := r.View().FindMember(string(r.Self.ID))
	if isMember {
		r.wasMember.Store(true)
	}
	status.Joining = isMember && !self.Voter || !isMember && r.Store.WasEmpty && !r.wasMember.Load()
	commitIndex := r.LeaderCommitIndex()
	status.CaughtUp = status.Leading || status.LeaderAddress != "" && status.ClusterId != "" && commitIndex > 0 && r.FSM.AppliedIndex()+membership.MaxLag >= commitIndex
}
