package placement

import (
	"slices"
)

// balanceTargets assigns every worker its rounded share. Each retains as many of its current partitions as
// the share allows, which minimizes moves.
func (pl *planner) balanceTargets() {
	pl.computeVacancies(pl.roundShares)
	pl.assignPinned()
	pl.assignPreferred(pl.getStableHolder)
	pl.assignPreferred(pl.getPendingTarget)
	pl.continueMoves()
	pl.assignPreferred(pl.getRetainingHolder)
	pl.assignRoundRobin()
}

// retainTargets keeps every old target that capacity allows.
func (pl *planner) retainTargets() {
	pl.computeVacancies(pl.computeLimits)
	pl.assignPinned()
	pl.assignPreferred(pl.getStableHolder)
	pl.assignPreferred(pl.getMoveTarget)
	pl.assignPreferred(pl.getPendingTarget)
	pl.assignPreferred(pl.getRetainingHolder)
}

// computeLimits returns each worker's maximum partition count.
func (pl *planner) computeLimits() []int {
	limits := make([]int, len(pl.workers))
	for i, w := range pl.workers {
		if w.IsEligible() {
			limits[i] = w.GetMaxShare(len(pl.targets))
		}
	}
	return limits
}

// computeVacancies sets pl.vacancies from compute. Trimming a restricted worker lowers the cap on its share, so
// compute is repeated; otherwise the next plan would use different shares.
func (pl *planner) computeVacancies(compute func() []int) {
	pl.vacancies = compute()
	for pl.trimRestricted() {
		pl.vacancies = compute()
	}
}

// trimRestricted unassigns the partitions that exceed a restricted worker's vacancies, and reports whether
// there were any.
func (pl *planner) trimRestricted() bool {
	hasExcess := false
	for i, w := range pl.workers {
		hasExcess = hasExcess || w.Restricted && w.Load > pl.vacancies[i]
	}
	if !hasExcess {
		return false
	}
	pl.assignPinned()
	pl.assignPreferred(pl.getStableHolder)
	pl.assignPreferred(func(p int) int32 { return pl.oldTargets[p] })
	for p, w := range pl.oldTargets {
		if pl.isRestricted(w) {
			pl.oldTargets[p] = pl.targets[p]
		}
		pl.targets[p] = None
	}
	pl.countLoads(pl.oldTargets)
	return true
}

func (pl *planner) isRestricted(w int32) bool { return w != None && pl.workers[w].Restricted }

// getStableHolder returns the holder of p if it is also the old target, or None.
func (pl *planner) getStableHolder(p int) int32 {
	if pl.holders[p] != pl.oldTargets[p] {
		return None
	}
	return pl.holders[p]
}

// getMoveTarget returns the old target of p if p has a holder, or None.
func (pl *planner) getMoveTarget(p int) int32 {
	if pl.holders[p] == None {
		return None
	}
	return pl.oldTargets[p]
}

// getRetainingHolder returns the holder that would keep p if its move were cancelled, or None. A move to or
// from a restricted worker is never cancelled.
func (pl *planner) getRetainingHolder(p int) int32 {
	if pl.isRestricted(pl.holders[p]) || pl.isRestricted(pl.oldTargets[p]) {
		return None
	}
	return pl.holders[p]
}

// getPendingTarget returns the old target of p if getRetainingHolder(p) is None, and None otherwise.
func (pl *planner) getPendingTarget(p int) int32 {
	if pl.getRetainingHolder(p) != None {
		return None
	}
	return pl.oldTargets[p]
}

func (pl *planner) assignPartition(p int, w int32) {
	pl.targets[p] = w
	pl.vacancies[w]--
}

// countUnassigned counts, by worker, the unassigned partitions for which selectWorker returns that worker.
func (pl *planner) countUnassigned(selectWorker func(p int) int32) []int {
	counts := make([]int, len(pl.workers))
	for p, target := range pl.targets {
		if target != None {
			continue
		}
		if w := selectWorker(p); w != None {
			counts[w]++
		}
	}
	return counts
}

// assignPreferred assigns each unassigned partition to selectWorker(p), up to that worker's vacancies. The excess
// is dropped at even intervals, with a per-worker offset, so that the dropped partitions are not
// contiguous.
func (pl *planner) assignPreferred(selectWorker func(p int) int32) {
	candidateCounts, vacancies := pl.countUnassigned(selectWorker), slices.Clone(pl.vacancies)
	accumulators := make([]int, len(candidateCounts))
	for w, n := range candidateCounts {
		// Fibonacci hashing distributes the offsets evenly for any number of workers.
		const goldenRatio = 0x9e3779b9
		accumulators[w] = int(uint64(uint32(w)*goldenRatio) * uint64(n) >> 32)
	}
	for p, target := range pl.targets {
		if target != None {
			continue
		}
		w := selectWorker(p)
		if w == None {
			continue
		}
		accumulators[w] += min(vacancies[w], candidateCounts[w])
		if accumulators[w] >= candidateCounts[w] {
			accumulators[w] -= candidateCounts[w]
			pl.assignPartition(p, w)
		}
	}
}

// continueMoves keeps the target of a pending move if that adds no move: the holder has a surplus and
// the target has a deficit.
func (pl *planner) continueMoves() {
	surplus := pl.countUnassigned(pl.getRetainingHolder)
	for w := range surplus {
		surplus[w] -= pl.vacancies[w]
	}
	for p, to := range pl.oldTargets {
		if pl.targets[p] != None || to == None {
			continue
		}
		if from := pl.getRetainingHolder(p); from != None && surplus[from] > 0 && surplus[to] < 0 {
			surplus[from]--
			surplus[to]++
			pl.assignPartition(p, to)
		}
	}
}

// listUnassigned returns the partitions with no target, in priority order: held, previously targeted, then
// idle.
func (pl *planner) listUnassigned() []int {
	var held, pending, idle []int
	for p, target := range pl.targets {
		switch {
		case target != None:
		case pl.holders[p] != None:
			held = append(held, p)
		case pl.inputTargets[p] != None:
			pending = append(pending, p)
		default:
			idle = append(idle, p)
		}
	}
	return slices.Concat(held, pending, idle)
}

// assignOrphans assigns the remaining partitions with Failover. After balanceTargets, only LastResort
// workers can have capacity.
func (pl *planner) assignOrphans() {
	unassigned := pl.listUnassigned()
	if len(unassigned) == 0 {
		return
	}
	pl.countLoads(pl.targets)
	orphans := make([]Orphan, len(unassigned))
	for i, p := range unassigned {
		orphans[i] = Orphan{Partition: p, Excluded: None}
	}
	assignOrphanTargets(pl.workers, pl.costs, pl.targets, pl.standbys, orphans, len(pl.targets))
}

// assignOrphanTargets sets the targets of orphans: by cost, or by count if costs is nil. The workers' Load must be
// current. partitionCount excludes vacant indexes.
func assignOrphanTargets(workers []Worker, costs []int64, targets, standbys []int32, orphans []Orphan, partitionCount int) {
	if costs != nil {
		assignOrphansByCost(workers, costs, targets, standbys, orphans)
		return
	}
	failover := NewFailover(workers, partitionCount)
	for _, o := range orphans {
		targets[o.Partition] = failover.AssignOrphan(standbys[o.Partition], o.Excluded)
	}
}

// prioritizeHolders ensures that, when capacity is insufficient, no worker loses a partition that it holds
// to one that it does not. The displaced partition may then return to its own holder.
func (pl *planner) prioritizeHolders() {
	unassigned := pl.listUnassigned()
	if len(unassigned) == 0 {
		return
	}
	incoming := make([][]int, len(pl.workers))
	for p, w := range pl.targets {
		if w != None && w != pl.holders[p] {
			incoming[w] = append(incoming[w], p)
		}
	}
	for _, p := range unassigned {
		for w := pl.getRetainingHolder(p); w != None && len(incoming[w]) > 0; w = pl.getRetainingHolder(p) {
			pl.targets[p] = w
			p, incoming[w] = incoming[w][0], incoming[w][1:]
			pl.targets[p] = None
		}
	}
}
