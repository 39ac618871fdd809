package placement

import (
	"cmp"
	"slices"
)

// roundShares returns each worker's partition count: the floor of its share, plus one for the workers
// that receive a remainder.
func (pl *planner) roundShares() []int {
	type candidate struct {
		worker      int
		score       int
		zoneDeficit int64
	}
	var (
		shares         = pl.computePinnedShares()
		counts         = make([]int, len(shares))
		zoneDeficit    = make([]int64, len(pl.zones))
		held           = pl.countUnassigned(pl.getRetainingHolder)
		pending        = pl.countUnassigned(pl.getPendingTarget)
		candidates     []candidate
		remainderCount = len(pl.targets)
		fractionSum    int64
	)
	for w, share := range shares {
		counts[w] = share.Floor
		remainderCount -= share.Floor
		if share.Fraction > 0 {
			candidates = append(candidates, candidate{worker: w, score: scoreRoundUp(pl.workers[w], held[w]+pending[w], share)})
			zoneDeficit[pl.zoneByWorker[w]] += share.Fraction
			fractionSum += share.Fraction
		}
	}
	if len(candidates) == 0 {
		return counts
	}

	compareCandidates := func(a, b candidate) int {
		wa, wb := pl.workers[a.worker], pl.workers[b.worker]
		return cmp.Or(
			cmp.Compare(b.score, a.score),
			cmp.Compare(b.zoneDeficit, a.zoneDeficit),
			cmp.Compare(wb.Rank, wa.Rank),
			// Prefer the worker whose floor would rise first if other workers left. It then needs no
			// orphan, so failover is more likely to stay balanced.
			cmp.Compare(int64(counts[a.worker]+1)*int64(wb.Weight), int64(counts[b.worker]+1)*int64(wa.Weight)),
			cmp.Compare(a.worker, b.worker),
		)
	}
	// The first sort orders each zone's candidates. Each candidate's zoneDeficit then becomes its zone's
	// deficit after the preceding candidates are rounded up.
	slices.SortFunc(candidates, compareCandidates)
	onePartition := fractionSum / int64(remainderCount)
	for i, c := range candidates {
		candidates[i].zoneDeficit = zoneDeficit[pl.zoneByWorker[c.worker]]
		zoneDeficit[pl.zoneByWorker[c.worker]] -= onePartition
	}
	slices.SortFunc(candidates, compareCandidates)
	for _, c := range candidates[:remainderCount] {
		counts[c.worker]++
	}
	return counts
}

// scoreRoundUp scores the changes that rounding up w's share avoids. retainableCount is the number of
// partitions that w can have without a move.
func scoreRoundUp(w Worker, retainableCount int, share Share) int {
	const (
		avoidsTargetChange = 1 << iota
		avoidsMove
		avoidsRestrictedMove
	)
	score := 0
	if w.Load > share.Floor {
		score |= avoidsTargetChange
	}
	if retainableCount > share.Floor {
		score |= avoidsMove
	}
	if w.Restricted {
		score |= avoidsRestrictedMove
	}
	return score
}
