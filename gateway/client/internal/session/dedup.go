package session

import "github.com/doyen/doyen/proto/limits"

// recentSetCapacity is the maximum number of overlap reports that a gossip leader can replay: both
// sides of each overlap in the largest group. It is also twice that group's claim count.
const recentSetCapacity = 2 * limits.MaxPartitions

// recentSet holds the most recent claim ids or overlap reports. They are unordered,
// so a maximum cannot detect duplicates as it does for epochs.
type recentSet[K comparable] struct {
	contains map[K]bool
	queue    []K // in insertion order
}

// addKey returns false if key is already present.
func (s *recentSet[K]) addKey(key K) bool {
	if s.contains[key] {
		return false
	}
	if s.contains == nil {
		s.contains = map[K]bool{}
	}
	if len(s.queue) == recentSetCapacity {
		delete(s.contains, s.queue[0])
		s.queue = s.queue[1:]
	}
	s.contains[key], s.queue = true, append(s.queue, key)
	return true
}

// overlapReport is one side of an overlap. Each gossip leader assigns ids from a
// random base. An Attach names only the last id, so if another leader assigned that id,
// the current leader replays all its reports.
type overlapReport struct {
	id      uint64
	wasKept bool
}
