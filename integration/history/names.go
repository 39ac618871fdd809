package history

import "slices"

// The rules in this file apply to a named partition: a resource with Add and Remove calls. The
// rules of every resource hold across its removals, so a name that is added again has a higher epoch.

// checkRemovals requires that a lease issued after an acknowledged removal follows an add, and
// has no checkpoint of a lease from before the removal.
func (x *historyIndex) checkRemovals(r *resource) (violations []Violation) {
	for _, removal := range r.listAcknowledged(Remove) {
		if x.mayHaveLostState(removal.At, removal.response.At) {
			continue
		}
		for _, o := range r.ownerships {
			if o.Epoch < removal.response.Epoch {
				continue
			}
			if !slices.ContainsFunc(r.calls[Add], func(add *call) bool { return add.response.At >= removal.At && add.At <= o.At }) {
				violations = append(violations, r.newViolation(FinalRemoval, o.At, "was removed at %.4fs, and granted to %s with no later add", removal.At.Seconds(), o.Process))
			}
			if slices.ContainsFunc(r.ownerships, func(saver *ownership) bool { return saver.Epoch == o.Checkpoint.Epoch && saver.At < removal.At }) {
				violations = append(violations, r.newViolation(FinalRemoval, o.At, "was removed at %.4fs, and granted to %s with the earlier checkpoint %v", removal.At.Seconds(), o.Process, o.Checkpoint))
			}
		}
	}
	return violations
}

// mayHaveRemovedSave reports whether the name that save belongs to may have been removed, or lost
// with the core's state and added again, before the grant of o.
func (x *historyIndex) mayHaveRemovedSave(r *resource, save *call, o *ownership) bool {
	isRemoved := slices.ContainsFunc(r.calls[Remove], func(removal *call) bool {
		return removal.At <= o.At && (removal.response.Outcome == Unknown || save.Epoch < removal.response.Epoch)
	})
	return isRemoved || slices.ContainsFunc(x.restores, func(restore Event) bool {
		return restore.Since <= save.response.At && save.At <= restore.At &&
			slices.ContainsFunc(r.calls[Add], func(add *call) bool { return add.response.At >= restore.At && add.At <= o.At })
	})
}
