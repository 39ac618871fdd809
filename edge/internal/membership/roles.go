package membership

import (
	"slices"
	"time"

	"github.com/doyen/doyen/edge/internal/election"
)

// RoleLeadership is one period in which this edge is the oldest up member with Role.
type RoleLeadership struct {
	Role         string
	ID           uint64 // nonzero, and unique in this process
	ContactCount int    // the edges in contact with the gossip leader, itself included
}

// GetRoleLeadership returns the id of this edge's leadership of role if the gossip leader is in contact
// with quorum edges, and otherwise 0.
func (v View) GetRoleLeadership(role string, quorum int) uint64 {
	if current := findRoleLeadership(v.RoleLeaderships, role); current.ContactCount >= quorum {
		return current.ID
	}
	return 0
}

func findRoleLeadership(leaderships []RoleLeadership, role string) RoleLeadership {
	if i := slices.IndexFunc(leaderships, func(l RoleLeadership) bool { return l.Role == role }); i >= 0 {
		return leaderships[i]
	}
	return RoleLeadership{}
}

// roleState is guarded by Node.mu.
type roleState struct {
	leaderships []RoleLeadership // replaced on each change, because views share it
	lastID      uint64
	isInGrace   bool
}

// startFailoverGrace lets the role leaderships outlast a change of gossip leader. The grace period
// ends when a leader that this edge cannot reach would mark it as failed. The caller must hold mu.
func (n *Node) startFailoverGrace() {
	if len(n.roles.leaderships) == 0 || n.roles.isInGrace || n.stopped {
		return
	}
	n.roles.isInGrace = true
	graceTicks := computeFailureTimeoutTicks(len(n.roster.Members())) - leaderTimeoutTicks
	timer := time.NewTimer(time.Duration(graceTicks) * n.heartbeatInterval)
	n.tasks.Go(func() {
		defer timer.Stop()
		select {
		case <-timer.C:
		case <-n.ctx.Done():
		}
		n.mu.Lock()
		defer n.mu.Unlock()
		n.roles.isInGrace = false
		n.publishView()
	})
}

// getLeaderContactCount returns the gossip leader's contact count, or 0 if there is no leader or it
// predates attributes. The caller must hold mu.
func (n *Node) getLeaderContactCount() int {
	switch {
	case n.leadership != nil:
		return n.leadership.contactCount
	case n.upstream != nil:
		return n.upstream.contactCount
	}
	return 0
}

// updateRoleLeaderships recomputes and returns this edge's role leaderships. The caller must hold mu.
func (n *Node) updateRoleLeaderships() []RoleLeadership {
	var leaderships []RoleLeadership
	contactCount := n.getLeaderContactCount()
	for _, role := range n.self.Attributes.Roles() {
		current := findRoleLeadership(n.roles.leaderships, role)
		// A new gossip leader's count starts at 1, so an existing leadership keeps its count during the
		// grace period. A new leadership has no earlier count.
		if !n.roles.isInGrace {
			current.ContactCount = 0
		}
		current.ContactCount = max(current.ContactCount, contactCount)
		if n.stopped || !n.joined || n.self.Status != election.Up || current.ContactCount == 0 || !n.isOldestOfRole(role, current.ID != 0) {
			continue
		}
		if current.ID == 0 {
			n.roles.lastID++
			current.Role, current.ID = role, n.roles.lastID
		}
		leaderships = append(leaderships, current)
	}
	n.roles.leaderships = leaderships
	return leaderships
}

// isOldestOfRole reports whether no older up member has role. Unless isLeading is set, it is false
// while an older member has yet to report its attributes to the gossip leader.
func (n *Node) isOldestOfRole(role string, isLeading bool) bool {
	for i, m := range n.roster.Members() {
		if m.ID == n.id {
			return true
		}
		mayHaveRole := m.Attributes.Version == 0 && !n.summary.isFollower(i) && !isLeading
		if m.Status == election.Up && (mayHaveRole || m.Attributes.HasRole(role)) {
			return false
		}
	}
	return false
}
