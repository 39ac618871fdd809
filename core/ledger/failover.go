package ledger

import (
	"github.com/doyen/doyen/core/placement"
	"github.com/doyen/doyen/proto/assignment"
)

// reassignOrphans reassigns the partitions whose target is ineligible or excluded. It runs in the ledger so
// that failover does not depend on the gossip leader.
func (l *Ledger) reassignOrphans(g *group) {
	workers := make([]placement.Worker, len(g.Workers))
	for slot, w := range g.Workers {
		workers[slot] = g.getPlacementInput(w)
	}
	isEligible := func(slot int32) bool { return slot != assignment.NoWorker && workers[slot].IsEligible() }
	var orphans []placement.Orphan
	needsRebalance := false
	for _, s := range g.exclusions {
		if g.Targets[s.partition] == s.slot && isEligible(s.slot) {
			orphans = append(orphans, placement.Orphan{Partition: s.partition, Excluded: s.slot})
			if l.format >= 2 && s.failedToken != 0 {
				l.displacePartition(g, s)
			} else {
				needsRebalance = true
			}
			l.setAssignment(g, s.partition, assignment.NoWorker, g.Standbys[s.partition])
		}
	}
	g.exclusions = nil
	if needsRebalance && g.Group.Cooldown == 0 {
		// These moves unbalance the group. Immediate rebalancing would return the partitions to the excluded
		// workers.
		l.editGroup(g).Cooldown = l.allocateID()
		l.startTimer(newCooldownTimer(g))
	}
	for p, target := range g.Targets {
		holder, standby := g.Holders[p], g.Standbys[p]
		if standby != assignment.NoWorker && !workers[standby].IsAvailable() {
			standby = assignment.NoWorker
		}
		// The return delay reserves only partitions that the worker held, not pending moves to it.
		isTargetLeaving := holder != assignment.NoWorker && holder != target && g.Worker(target).GetLeaving()
		isTargetStuck := holder != target && g.Worker(target).GetStuck()
		if target != assignment.NoWorker && !isEligible(target) || isTargetLeaving || isTargetStuck {
			target = assignment.NoWorker
			if isEligible(holder) && !g.Revoking[p] {
				target = holder // cancel the move, which has not started
			} else {
				orphans = append(orphans, placement.Orphan{Partition: p, Excluded: assignment.NoWorker})
			}
		}
		l.setAssignment(g, p, target, standby)
	}
	if len(orphans) == 0 {
		return
	}
	for _, o := range orphans {
		if g.HasTemporaryPin(o.Partition) {
			l.setPin(g, o.Partition, "", 0)
		}
	}
	for i, target := range l.assignOrphans(g, orphans) {
		o := orphans[i]
		if target == assignment.NoWorker && !g.Worker(o.Excluded).GetStuck() {
			target = o.Excluded
		}
		l.setAssignment(g, o.Partition, target, g.Standbys[o.Partition])
	}
}
