package membership

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/doyen/doyen/edge/internal/election"
)

// leaderState is the state of one leadership. A successor can rebuild it from its own roster and its
// followers. An admission and a report cost O(1), because an update, which costs O(members), applies
// them in a batch.
type leaderState struct {
	node        *Node
	ctx         context.Context
	cancel      context.CancelFunc
	dirty       signal
	isSuccessor bool
	snapshots   *snapshotBudget

	// Node.mu guards the fields below.
	roster              election.Roster   // newer than node.roster until the next update
	inheritedRosters    []election.Roster // the rosters that the previous leader's followers may have
	pendingAdmissions   []*follower
	pendingLeaves       []*follower
	followers           map[election.ID]*follower
	missedHeartbeats    map[election.ID]int // ticks since each member's last report
	heartbeatCount      int
	lastChangeHeartbeat int // the heartbeat of the latest change to the roster
	lastStableHeartbeat int // the latest heartbeat at which the view was stable
	contactCount        int
	mergeCount          uint64
	lastMergedName      string
	latestUpdate        *membershipUpdate
	snapshot            *membershipUpdate // see selectSnapshot
}

// becomeLeader makes this edge the leader. It returns false if the edge is ineligible or stopped.
func (n *Node) becomeLeader() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.self.Status == election.Leaving {
		n.self.Status = election.Left // There is no leader to notify.
	}
	if !n.self.IsEligible() || n.stopped {
		return false
	}
	l := &leaderState{
		node: n, dirty: newSignal(), isSuccessor: n.self.Age != 0, snapshots: newSnapshotBudget(n.cfg.snapshotBytesPerSecond), inheritedRosters: slices.Clone(n.recentRosters),
		followers: make(map[election.ID]*follower), missedHeartbeats: make(map[election.ID]int),
	}
	l.ctx, l.cancel = context.WithCancel(n.ctx)
	if l.isSuccessor {
		l.roster = n.roster.Put(n.self).PromoteSuccessor(n.self)
	} else {
		l.roster = election.NewRoster(n.self)
	}
	n.leadership = l
	n.leadershipCount++
	l.publishUpdate(true) // There are no followers yet.
	n.tasks.Go(l.run)
	return true
}

func (l *leaderState) run() {
	n := l.node
	ticker := time.NewTicker(n.heartbeatInterval)
	defer ticker.Stop()
	dirty := l.dirty
	var throttle <-chan time.Time
	for {
		isTick := false
		select {
		case <-l.ctx.Done():
			return
		case <-throttle:
			dirty = l.dirty
			continue
		case <-dirty:
		case <-ticker.C:
			isTick = true
		}
		var dueFollowers []*follower
		n.mu.Lock()
		if n.leadership == l {
			l.applyPendingChanges()
			if isTick {
				l.detectFailures()
			}
			dueFollowers = l.publishUpdate(isTick)
		}
		// Each update is sent to every follower, so the batching delay grows with the cluster size.
		delay := n.heartbeatInterval * time.Duration(min(len(l.followers), 1000)) / 1000
		n.mu.Unlock()
		if !isTick {
			dirty, throttle = nil, time.After(delay)
		}
		wakeFollowers(dueFollowers)
	}
}

// detectFailures advances one tick, marks members that have timed out, and removes those past their
// retention.
func (l *leaderState) detectFailures() {
	l.heartbeatCount++
	failureTimeout := computeFailureTimeoutTicks(len(l.roster.Members()))
	if l.heartbeatCount > failureTimeout {
		l.inheritedRosters = nil
	}
	var expiredIDs []election.ID
	for _, m := range l.roster.Members() {
		if m.ID == l.node.id {
			continue
		}
		l.missedHeartbeats[m.ID]++
		if m.Status.IsLive() {
			continue
		}
		absence := time.Duration(l.missedHeartbeats[m.ID]) * l.node.heartbeatInterval
		if (m.Status == election.Left && absence > leftRetention) || (m.Status == election.Failed && absence > failedRetention) {
			expiredIDs = append(expiredIDs, m.ID)
		}
	}
	for id, f := range l.followers {
		if l.missedHeartbeats[id] > failureTimeout {
			f.disconnect()
			delete(l.followers, id)
		}
	}
	// Replaced members are removed one tick after they are marked failed or left.
	expiredIDs = append(expiredIDs, l.roster.ListReplacedIDs()...)
	for _, id := range expiredIDs {
		delete(l.missedHeartbeats, id)
	}
	l.roster = l.roster.Remove(expiredIDs...).MarkUnreachable(func(m election.Member) bool { return l.missedHeartbeats[m.ID] > failureTimeout })
}

// publishUpdate replaces latestUpdate, and returns the followers that are due to receive it. The caller
// must hold mu.
func (l *leaderState) publishUpdate(isTick bool) []*follower {
	n := l.node
	if n.self.Status == election.Leaving || n.self.Attributes != n.lastLeader.Attributes {
		l.roster = l.roster.AdmitMembers(l.roster.Lineage(), n.self)
	}
	changed := l.roster.Version() != n.roster.Version()
	if changed {
		l.snapshots.recordRoster(l.roster)
		l.lastChangeHeartbeat = l.heartbeatCount
	}
	now := n.host.Uptime()
	s := l.buildSummary(now)
	// A stable view remains stable until the roster changes, even if a follower is unresponsive.
	s.stable = (s.converged && l.heartbeatCount-l.lastChangeHeartbeat >= stabilizationTicks) || l.heartbeatCount-l.lastStableHeartbeat >= maxUnstableTicks || (n.summary.stable && !changed)
	if s.stable {
		l.lastStableHeartbeat = l.heartbeatCount
	}
	hasChanges := changed || s != n.summary
	if hasChanges {
		n.applyRoster(l.roster, s)
	} else {
		n.publishView()
	}
	update := &membershipUpdate{
		roster: l.roster, summary: s, timestamp: now, lineageStart: n.lineageStart,
		contactCount: l.contactCount, following: []byte(s.followerBitmap), pages: newPageCache(),
	}
	if l.latestUpdate != nil && l.latestUpdate.roster.Version() == l.roster.Version() {
		update.pages = l.latestUpdate.pages
	}
	l.latestUpdate = update
	dueFollowers := l.selectDueFollowers(isTick, hasChanges, n.hasUrgentTerms)
	n.hasUrgentTerms = false
	return dueFollowers
}

// buildSummary computes the summary and updates contactCount. Contact is measured from the heartbeat's
// send time, so that a leader that resumes from a pause does not count stale replies in its socket
// buffers.
func (l *leaderState) buildSummary(now time.Duration) summary {
	n := l.node
	s := summary{leaderID: n.id, converged: true, mergeCount: l.mergeCount, lastMergedName: l.lastMergedName}
	if n.reachesCore {
		s.planner = n.id
	}
	bitmap := make([]byte, (len(l.roster.Members())+7)/8)
	version := l.roster.Version()
	var fallbackPlanner election.ID // used only if no eligible edge reaches the core
	l.contactCount = 1
	for i, m := range l.roster.Members() {
		if m.ID != n.id {
			f := l.followers[m.ID]
			if !m.Status.IsLive() {
				continue
			}
			if f != nil && now-f.timestamp <= time.Duration(contactTimeoutTicks+f.skippedTicks)*n.heartbeatInterval {
				l.contactCount++
			}
			if f == nil || l.missedHeartbeats[m.ID] > leaderTimeoutTicks+f.skippedTicks {
				s.converged = false
				continue
			}
			s.converged = s.converged && f.hasRoster(version)
			if f.reachesCore && m.IsEligible() && s.planner == "" {
				s.planner = m.ID
			} else if f.reachesCore && fallbackPlanner == "" {
				fallbackPlanner = m.ID
			}
		}
		bitmap[i/8] |= 1 << (i % 8)
	}
	s.planner = cmp.Or(s.planner, fallbackPlanner)
	s.followerBitmap = string(bitmap)
	return s
}

// isLeaveAcknowledged reports whether every responsive follower has the roster in which the leader is
// Leaving.
func (l *leaderState) isLeaveAcknowledged() bool {
	if l.node.lastLeader.Status != election.Leaving {
		return false
	}
	for id, f := range l.followers {
		if !f.hasRoster(l.node.roster.Version()) && l.missedHeartbeats[id] < staleTicks+f.skippedTicks {
			return false
		}
	}
	return true
}
