package membership

import (
	"context"
	"fmt"
	"time"

	"github.com/doyen/doyen/edge/internal/election"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// follower is one stream to the leader.
type follower struct {
	id             election.ID
	lineage        election.ID // the edge's lineage when it opened the stream
	hasAttributes  bool        // false for an edge of an earlier release
	supportsPacing bool
	disconnect     context.CancelFunc
	wake           signal // makes the stream send the latest update

	// Node.mu guards the fields below.
	member             election.Member // as the edge reports itself
	isAdmissionPending bool
	isLeavePending     bool
	needsUpdate        bool          // the next update has the result of the edge's own request
	skippedTicks       int           // see pacing.go
	timestamp          time.Duration // the send time of the last acknowledged heartbeat
	version            election.Version
	reachesCore        bool
	previous           *follower // the previous stream, kept open until the first report on this one
}

// hasRoster reports whether the follower has acknowledged the roster with the given version.
func (f *follower) hasRoster(version election.Version) bool {
	return matchesVersion(version, f.version, f.hasAttributes)
}

func (f *follower) disconnectPrevious() {
	if f.previous != nil {
		f.previous.disconnect()
		f.previous = nil
	}
}

// admitFollower registers f, whose edge joins the roster with the next update. mergedRoster is the
// edge's roster if it was a leader, and otherwise empty.
func (l *leaderState) admitFollower(f *follower, mergedRoster election.Roster) error {
	n := l.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.leadership != l || f.id == n.id {
		return errNoLeader
	}
	mayBeOlder := f.lineage == l.roster.Lineage() && f.member.IsEligible() && f.member.IsOlderThan(n.self)
	mayExceedLimit := len(l.roster.Members())+len(l.pendingAdmissions) >= maxMembers
	if mayBeOlder || mayExceedLimit || mergedRoster.Lineage() != "" {
		if err := l.admitImmediately(f, mergedRoster); err != nil {
			return err
		}
	}
	f.timestamp, f.previous = n.host.Uptime(), l.followers[f.id]
	l.followers[f.id], l.missedHeartbeats[f.id] = f, 0
	l.enqueueAdmission(f)
	return nil
}

// admitImmediately adds f and mergedRoster to the roster in O(members), unless the result is invalid.
func (l *leaderState) admitImmediately(f *follower, mergedRoster election.Roster) error {
	self := l.node.self
	l.applyPendingAdmissions()
	roster := l.roster.Merge(mergedRoster).AdmitMembers(f.lineage, f.member)
	if admitted, _ := roster.Find(f.id); admitted.IsEligible() && admitted.IsOlderThan(self) {
		return fmt.Errorf("caller has age %d and is older than this leader, of age %d", admitted.Age, self.Age)
	}
	if len(roster.Members()) > maxMembers {
		return fmt.Errorf("the cluster is at its limit of %d edges", maxMembers)
	}
	// The merged roster must not change this leader's status, or make an older edge eligible.
	l.roster = roster.Put(self).PromoteSuccessor(self)
	if mergedRoster.Lineage() != "" {
		l.mergeCount++
		l.lastMergedName = f.member.Name
	}
	for _, m := range mergedRoster.Members() {
		if m.Status.IsLive() {
			l.missedHeartbeats[m.ID] = 0
		}
	}
	return nil
}

func (l *leaderState) enqueueAdmission(f *follower) {
	if !f.isAdmissionPending {
		f.isAdmissionPending = true
		l.pendingAdmissions = append(l.pendingAdmissions, f)
		l.dirty.notify()
	}
}

// applyPendingChanges applies the followers' requests to the roster. The caller must hold mu.
func (l *leaderState) applyPendingChanges() {
	l.applyPendingLeaves()
	l.applyPendingAdmissions()
}

func (l *leaderState) applyPendingAdmissions() {
	if len(l.pendingAdmissions) == 0 {
		return
	}
	var sameLineage, otherLineages []election.Member
	for _, f := range l.pendingAdmissions {
		f.isAdmissionPending, f.needsUpdate = false, true
		if f.lineage == l.roster.Lineage() {
			sameLineage = append(sameLineage, f.member)
		} else {
			otherLineages = append(otherLineages, f.member)
		}
	}
	l.pendingAdmissions = nil
	l.roster = l.roster.AdmitMembers(l.roster.Lineage(), sameLineage...).AdmitMembers("", otherLineages...).PromoteSuccessor(l.node.self)

	// A previous instance at the same address is dead, so mark it without waiting for the timeout.
	youngestByAddress := make(map[string]election.Member)
	for _, m := range l.roster.FindAll(append(sameLineage, otherLineages...)) {
		if youngestByAddress[m.Gossip].IsOlderThan(m) {
			youngestByAddress[m.Gossip] = m
		}
	}
	l.roster = l.roster.MarkUnreachable(func(m election.Member) bool {
		return m.IsOlderThan(youngestByAddress[m.Gossip]) && m.ID != l.node.id && l.followers[m.ID] == nil
	})
}

// applyPendingLeaves makes a member Leaving, or Left once its Leaving status has been broadcast.
func (l *leaderState) applyPendingLeaves() {
	if len(l.pendingLeaves) == 0 {
		return
	}
	var leaving, changed []election.Member
	for _, f := range l.pendingLeaves {
		f.isLeavePending, f.needsUpdate = false, true
		leaving = append(leaving, f.member)
	}
	l.pendingLeaves = nil
	announced := l.node.roster.FindAll(leaving)
	for id, m := range l.roster.FindAll(leaving) {
		if announced[id].Status == election.Leaving {
			changed = append(changed, m.WithStatus(election.Left))
		} else if m.Status == election.Up {
			changed = append(changed, m.WithStatus(election.Leaving))
		}
	}
	l.roster = l.roster.Put(changed...)
}

func (l *leaderState) handleReport(f *follower, report *pb.FollowRequest_Report) error {
	attributes, err := decodeAttributes(report.Self)
	if err != nil {
		return err
	}
	n := l.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if l.followers[f.id] != f {
		return nil
	}
	f.disconnectPrevious()
	version := election.Version{Digest: report.Digest, AttributesDigest: report.AttributesDigest}
	if f.version != version || f.reachesCore != report.ReachesCore {
		l.dirty.notify()
	}
	l.missedHeartbeats[f.id] = 0
	f.timestamp = min(time.Duration(report.Stamp), l.latestUpdate.timestamp)
	f.version, f.reachesCore = version, report.ReachesCore
	if attributes.Version > f.member.Attributes.Version {
		f.member.Attributes = attributes
		l.enqueueAdmission(f)
	}
	if report.Leaving && !f.isLeavePending {
		f.isLeavePending = true
		l.pendingLeaves = append(l.pendingLeaves, f)
		l.dirty.notify()
	}
	return nil
}

func (l *leaderState) removeFollower(f *follower) {
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	f.disconnectPrevious()
	if l.followers[f.id] == f {
		delete(l.followers, f.id)
		l.dirty.notify()
	}
}
