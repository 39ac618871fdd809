package membership

import (
	"slices"
	"time"

	"github.com/doyen/doyen/edge/internal/election"
)

// Pacing bounds the leader's message rate. In a cluster of more than defaultMembersPerTick members,
// each tick serves only one share of the followers. A heartbeat says how many ticks its follower will
// skip, and both ends extend their timeouts by that many. Inner members (relay_tree.go) skip none, and a
// relay ends its followers' streams when it loses the leader, so pacing does not delay a failover.
const (
	defaultMembersPerTick = 1000
	maxSkippedTicks       = maxMembers / defaultMembersPerTick

	wakeBatchSize     = 100
	wakeBatchInterval = 2 * time.Millisecond
)

// computeSkippedTicks returns the ticks between two heartbeats to a paced follower, minus one.
func (n *Node) computeSkippedTicks(roster election.Roster) int {
	return min(max(0, len(roster.Members())-1)/n.cfg.membersPerTick, maxSkippedTicks)
}

// selectDueFollowers returns the streams that are due to receive the latest update. A paced follower
// receives changes with its next heartbeat, unless isUrgent is set. The caller must hold mu.
func (l *leaderState) selectDueFollowers(isTick, hasChanges, isUrgent bool) (due []*follower) {
	clusterSkippedTicks, selector := l.node.computeSkippedTicks(l.roster), l.node.newInnerSelector()
	for _, m := range l.roster.Members() {
		f, isInner := l.followers[m.ID], selector.checkNext(m)
		if f == nil {
			continue
		}
		skippedTicks := clusterSkippedTicks
		if isInner || !f.supportsPacing {
			skippedTicks = 0
		}
		isDue := isTick && (uint64(l.heartbeatCount)+uint64(m.Age))%uint64(skippedTicks+1) == 0
		// A new interval is announced at once, because the follower's timeout is based on the old one.
		if isDue || isUrgent || f.needsUpdate || skippedTicks != f.skippedTicks || (hasChanges && skippedTicks == 0) {
			f.needsUpdate = false
			for stream := f; stream != nil; stream = stream.previous {
				stream.skippedTicks = skippedTicks
				due = append(due, stream)
			}
		}
	}
	return due
}

// wakeFollowers wakes followers in batches. gRPC holds a 32 KiB buffer for each connection with a
// pending write, so waking thousands at once would multiply the leader's memory.
func wakeFollowers(followers []*follower) {
	for i, f := range followers {
		if i > 0 && i%wakeBatchSize == 0 {
			time.Sleep(wakeBatchInterval)
		}
		f.wake.notify()
	}
}

// isLikelySuccessor reports whether id is among the innerSuccessorCount oldest eligible members.
func isLikelySuccessor(roster election.Roster, id election.ID) bool {
	selector := innerSelector{remainingSuccessors: innerSuccessorCount}
	for _, m := range roster.Members() {
		if isInner := selector.checkNext(m); m.ID == id {
			return isInner
		}
	}
	return false
}

// recordRoster appends roster to recentRosters. A leader and its likely successors retain the versions
// that a paced follower may still have, at two updates per tick, so that they can send it a diff when
// it reconnects. The caller must hold mu.
func (n *Node) recordRoster(roster election.Roster) {
	if roster.Version() == n.roster.Version() {
		return
	}
	retainedCount := 0
	if isLikelySuccessor(roster, n.id) {
		retainedCount = 2*n.computeSkippedTicks(roster) + 1
	}
	n.recentRosters = append(slices.Delete(n.recentRosters, 0, max(0, len(n.recentRosters)-retainedCount)), roster)
}
