package replica

import "github.com/doyen/doyen/edge/internal/membership"

// The replicas are the oldestCount oldest eligible followers, and the oldest eligible edge of each of
// the first maxZones zones. So the successor is a replica, and each side of a split between zones has one.
const (
	oldestCount = 6
	maxZones    = 32
)

// isSelected reports whether the edge of v is a replica.
func isSelected(v membership.View) bool {
	if !v.Self.IsEligible() {
		return false
	}
	olderCount, zones := 0, map[string]bool{v.Leader.Zone: true}
	for _, m := range v.Members {
		if m.ID == v.Self.ID {
			return true
		}
		if !m.IsEligible() || m.ID == v.Leader.ID {
			continue
		}
		olderCount++
		zones[m.Zone] = true
		if olderCount >= oldestCount && (zones[v.Self.Zone] || len(zones) >= maxZones) {
			break
		}
	}
	return false
}

// hasSuccessor reports whether another edge could become the leader.
func hasSuccessor(v membership.View) bool {
	for _, m := range v.Members {
		if m.IsEligible() && m.ID != v.Self.ID {
			return true
		}
	}
	return false
}
