package history

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// The rules in this file apply to a fenced group: a resource with Work calls.

// partitionLease is a lease with its partition index and its Work call.
type partitionLease struct {
	*ownership
	partition int
	work      *call
}

// listPartitionLeases returns the group's leases that were ever valid, in the order that they began.
func (x *historyIndex) listPartitionLeases(group *resource) (list []partitionLease) {
	workCalls := group.calls[Work]
	if len(workCalls) == 0 {
		return nil
	}
	for name, r := range x.resources {
		suffix, isMember := strings.CutPrefix(name, group.name+"#")
		partition, err := strconv.Atoi(suffix)
		if !isMember || err != nil {
			continue
		}
		for _, o := range r.listLeases() {
			if i := slices.IndexFunc(workCalls, func(c *call) bool { return c.Process == o.Process && c.ID == o.WorkID }); i >= 0 {
				list = append(list, partitionLease{o, partition, workCalls[i]})
			}
		}
	}
	slices.SortFunc(list, func(a, b partitionLease) int {
		return cmp.Or(cmp.Compare(a.from, b.from), cmp.Compare(a.Epoch, b.Epoch))
	})
	return list
}

// checkKeyOwners extends checkOneHolder and checkRisingEpochs across resizes. A key belongs
// to the partition of its hash modulo the count, and counts grow by multiples.
func (x *historyIndex) checkKeyOwners(group *resource) (violations []Violation) {
	leases := x.listPartitionLeases(group)
	for i, later := range leases {
		for _, earlier := range leases[:i] {
			modulus := min(earlier.Partitions, later.Partitions)
			if earlier.partition == later.partition || earlier.partition%modulus != later.partition%modulus {
				continue
			}
			if later.from < earlier.until || later.Epoch <= earlier.Epoch {
				violations = append(violations, x.resources[later.Resource].newViolation(OneKeyOwner, later.from,
					"of %d was granted to %s with epoch %d, and shares keys with %s of %d, which was valid at %s until %.4fs with epoch %d",
					later.Partitions, later.Process, later.Epoch, earlier.Resource, earlier.Partitions, earlier.Process, earlier.until.Seconds(), earlier.Epoch))
			}
		}
	}
	return violations
}

// mayHaveLostState reports whether a restore or rollback at or after start used a
// copy that was made at or before end.
func (x *historyIndex) mayHaveLostState(start, end time.Duration) bool {
	return slices.ContainsFunc(x.restores, func(restore Event) bool { return restore.At >= start && restore.Since <= end })
}

// checkDeletes requires a Work call that held a lease before an acknowledged delete to get no lease
// in a later group of that name, and to have returned by the recovery check. Work may report a
// delete only if a delete was requested.
func (x *historyIndex) checkDeletes(group *resource) (violations []Violation) {
	leases := x.listPartitionLeases(group)
	for _, work := range group.calls[Work] {
		if work.response.Outcome == Refused && !slices.ContainsFunc(group.calls[Delete], func(d *call) bool { return d.At <= work.response.At }) {
			violations = append(violations, group.newViolation(FinalDelete, work.response.At, "was reported as deleted to %s, but no delete was requested", work.Process))
		}
		first := slices.IndexFunc(leases, func(l partitionLease) bool { return l.work == work })
		for _, deletion := range group.listAcknowledged(Delete) {
			if first < 0 || leases[first].At >= deletion.At || x.mayHaveLostState(work.At, deletion.response.At) {
				continue
			}
			// A Work call that began after the delete can only have joined a later group.
			successor := slices.IndexFunc(leases, func(l partitionLease) bool { return l.work.At > deletion.response.At })
			for _, l := range leases {
				if successor >= 0 && l.work == work && l.Epoch > leases[successor].Epoch {
					violations = append(violations, group.newViolation(FinalDelete, l.At, "was deleted at %.4fs, but its worker %s got %s of a later group", deletion.response.At.Seconds(), l.Process, l.Resource))
				}
			}
			for _, status := range x.byKind[RecoveryChecked] {
				if work.returnedAt > status.At && deletion.response.At < status.At && slices.Contains(status.Status.Workers[group.name], work.Process) {
					violations = append(violations, group.newViolation(FinalDelete, status.At, "was deleted at %.4fs, but the Work call of %s has not returned", deletion.response.At.Seconds(), work.Process))
				}
			}
		}
	}
	return violations
}

// checkResizes requires that a resize whose caller had returned before a delete
// does not change a later group of that name.
func (x *historyIndex) checkResizes(group *resource) (violations []Violation) {
	deletions := group.listAcknowledged(Delete)
	for _, l := range x.listPartitionLeases(group) {
		mayApply := func(resize *call) bool {
			isSuperseded := slices.ContainsFunc(deletions, func(d *call) bool {
				return resize.returnedAt < d.At && d.response.At < l.work.At && !x.mayHaveLostState(resize.At, d.response.At)
			})
			return resize.Partitions == l.Partitions && resize.At <= l.At && !isSuperseded
		}
		isDeclared := slices.ContainsFunc(group.calls[Work], func(work *call) bool { return work.Partitions == l.Partitions })
		if !isDeclared && !slices.ContainsFunc(group.calls[Resize], mayApply) {
			violations = append(violations, group.newViolation(NoLateResize, l.At, "has %d partitions at %s, but no resize was requested since it was created", l.Partitions, l.Process))
		}
	}
	return violations
}
