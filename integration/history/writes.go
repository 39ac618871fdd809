package history

import (
	"cmp"
	"slices"
	"strings"
)

func (r *resource) listAcknowledged(op Op) []*call {
	return slices.DeleteFunc(slices.Clone(r.calls[op]), func(c *call) bool { return c.response.Outcome != OK })
}

// checkLostWrites checks a counter that holders increment by read-modify-write. Two writes of
// the same value are a lost update.
func checkLostWrites(r *resource) (violations []Violation) {
	writes, reads := r.listAcknowledged(Write), r.listAcknowledged(Read)
	slices.SortStableFunc(writes, func(a, b *call) int { return cmp.Compare(a.response.At, b.response.At) })
	slices.SortStableFunc(reads, func(a, b *call) int { return cmp.Compare(a.At, b.At) })
	writers := map[uint64]string{}
	for _, w := range writes {
		if first, isDuplicate := writers[w.Value]; isDuplicate {
			violations = append(violations, r.newViolation(NoLostWrite, w.response.At, "was incremented to %d by %s, and again by %s", w.Value, first, w.Process))
		}
		writers[w.Value] = w.Process
	}
	var minValue uint64
	for _, read := range reads {
		for ; len(writes) > 0 && writes[0].response.At < read.At; writes = writes[1:] {
			minValue = max(minValue, writes[0].Value)
		}
		if read.response.Value < minValue {
			violations = append(violations, r.newViolation(NoLostWrite, read.response.At, "read as %d at %s, after %d was acknowledged", read.response.Value, read.Process, minValue))
		}
	}
	return violations
}

// checkLateWrites requires that once the guard has accepted an owner of a key, even in a transaction
// that was rolled back, it accepts no later call with a lower epoch. checkKeyOwners and
// checkRisingEpochs establish that a lower epoch belongs to an earlier owner.
func checkLateWrites(r *resource) (violations []Violation) {
	byStart := slices.Concat(r.listAcknowledged(Read), r.listAcknowledged(Write), r.listAcknowledged(Abort))
	byResponse := slices.Clone(byStart)
	slices.SortStableFunc(byStart, func(a, b *call) int { return cmp.Compare(a.At, b.At) })
	slices.SortStableFunc(byResponse, func(a, b *call) int { return cmp.Compare(a.response.At, b.response.At) })
	highest := new(call)
	for _, c := range byStart {
		for ; len(byResponse) > 0 && byResponse[0].response.At < c.At; byResponse = byResponse[1:] {
			if byResponse[0].Epoch > highest.Epoch {
				highest = byResponse[0]
			}
		}
		if c.Epoch < highest.Epoch {
			violations = append(violations, r.newViolation(NoLateWrite, c.response.At, "accepted a %s by %s with epoch %d, after the %s by %s with epoch %d",
				c.Op, c.Process, c.Epoch, highest.Op, highest.Process, highest.Epoch))
		}
	}
	return violations
}

// checkCheckpoints requires a grant's checkpoint to have been saved by an earlier holder, and to be
// no older than any acknowledged save. A restore may lose saves after its backup if the grant sets
// Rewound. A rollback loses saves after its copy without setting Rewound. A deleted group, and a
// name that is added again, restart with no checkpoint.
func (x *historyIndex) checkCheckpoints(r *resource) (violations []Violation) {
	for _, o := range r.ownerships {
		empty := o.Checkpoint == Checkpoint{}
		deleted := slices.ContainsFunc(x.byKind[Deleted], func(d Event) bool { return d.At <= o.At && strings.HasPrefix(r.name, d.Resource+"#") })
		if o.Epoch == 0 || empty && deleted {
			continue
		}
		var lastAcknowledged Checkpoint
		saved := empty || o.Parent != "" && slices.ContainsFunc(x.getResource(o.Parent).calls[Save], func(save *call) bool {
			return save.Checkpoint == o.Checkpoint && save.Epoch < o.Epoch
		})
		for _, save := range r.calls[Save] {
			if save.Epoch >= o.Epoch {
				continue
			}
			saved = saved || save.Checkpoint == o.Checkpoint
			rewound := slices.ContainsFunc(x.restores, func(restore Event) bool {
				return (o.Rewound || restore.Kind == RolledBack) && save.response.At >= restore.Since && save.At <= restore.At && restore.At <= o.At
			})
			if save.response.Outcome == OK && !rewound && !x.mayHaveRemovedSave(r, save, o) && lastAcknowledged.isBefore(save.Checkpoint) {
				lastAcknowledged = save.Checkpoint
			}
		}
		if !saved {
			violations = append(violations, r.newViolation(Checkpoints, o.At, "was granted to %s with the checkpoint %v, which no earlier holder saved", o.Process, o.Checkpoint))
		} else if o.Checkpoint.isBefore(lastAcknowledged) {
			violations = append(violations, r.newViolation(Checkpoints, o.At, "was granted to %s with the checkpoint %v, after %v was acknowledged", o.Process, o.Checkpoint, lastAcknowledged))
		}
	}
	return violations
}
