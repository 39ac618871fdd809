package election

import "time"

// State is the election state that edges exchange.
type State struct {
	Self    Member
	Lineage ID            // the edge's own id until it is admitted
	Elapsed time.Duration // the time since the lineage was bootstrapped
	Leader  Member        // zero unless the edge is the leader or has a recent heartbeat from it
}

// HasLeader reports whether the edge has a leader, which may be itself.
func (s State) HasLeader() bool { return s.Leader.ID != "" }

// IsLeader reports whether the edge is a leader.
func (s State) IsLeader() bool { return s.Leader.ID == s.Self.ID }

// getCandidate returns the edge's leader, or the edge itself if it has none.
func (s State) getCandidate() Member {
	if s.HasLeader() {
		return s.Leader
	}
	return s.Self
}

// IsArbiter reports whether s is the side that compares the two lineages. Elapsed is stale by the
// network delay, so if both sides compared, each might find its own lineage older and they would never
// merge.
func (s State) IsArbiter(other State) bool { return s.Lineage < other.Lineage }

// HasOlderLineage reports whether s.Elapsed is at least other.Elapsed. Call it only if
// s.IsArbiter(other).
func (s State) HasOlderLineage(other State) bool { return s.Elapsed >= other.Elapsed }

// HasPriorityOver reports whether the other edge should follow s's leader, or wait for s to elect one.
// hasOlderLineage is the arbiter's result for s, and is used only if the lineages differ.
func (s State) HasPriorityOver(other State, hasOlderLineage bool) bool {
	local, remote := s.getCandidate(), other.getCandidate()
	switch {
	case !local.IsEligible() || local.ID == remote.ID:
		return false
	case !remote.IsEligible():
		return true
	case (local.Age == 0) != (remote.Age == 0):
		return remote.Age == 0
	case s.Lineage != other.Lineage:
		return hasOlderLineage
	default:
		return local.IsOlderThan(remote)
	}
}
