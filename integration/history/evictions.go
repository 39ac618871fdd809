package history

import "strings"

// checkEvictions requires that the partitions that a process held in group when its eviction was
// requested are invalid one TTL after the acknowledgement. checkOneHolder requires that they are
// not granted to another process before then.
func (x *historyIndex) checkEvictions(group *resource) (violations []Violation) {
	for _, eviction := range group.listAcknowledged(Evict) {
		if x.mayHaveLostState(eviction.At, eviction.response.At) {
			continue
		}
		deadline := eviction.response.At + eviction.TTL
		for name, r := range x.resources {
			if !strings.HasPrefix(name, group.name+"#") {
				continue
			}
			for _, o := range r.listLeases() {
				if o.Process == eviction.Holder && o.At < eviction.At && o.until > deadline {
					violations = append(violations, r.newViolation(BoundedEviction, deadline, "was valid at %s until %.4fs, but that worker was evicted at %.4fs with a TTL of %v",
						o.Process, o.until.Seconds(), eviction.response.At.Seconds(), eviction.TTL))
				}
			}
		}
	}
	return violations
}
