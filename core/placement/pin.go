package placement

import "slices"

// applyPins makes each pinned partition's worker its old target and its holder, so that no later step moves it.
// A pin is ignored if its worker is ineligible or has no capacity left for pins, or if it is restricted and is not
// already the target.
func (pl *planner) applyPins(pins []int32) {
	if len(pins) == 0 {
		return
	}
	pl.pins, pl.pinCounts = normalizeSlots(pins, len(pl.targets), len(pl.workers)), make([]int, len(pl.workers))
	for p, w := range pl.pins {
		if w == None {
			continue
		}
		worker := pl.workers[w]
		worker.Load = pl.pinCounts[w]
		if !worker.IsEligible() || worker.IsFull() || worker.Restricted && pl.oldTargets[p] != w {
			pl.pins[p] = None
			continue
		}
		pl.pinCounts[w]++
		pl.oldTargets[p], pl.holders[p] = w, w
	}
}

// getPin returns the worker that p must have as its target, or None.
func (pl *planner) getPin(p int) int32 { return getSlot(pl.pins, p) }

// getSlot returns column[p], or None if column is nil.
func getSlot(column []int32, p int) int32 {
	if column == nil {
		return None
	}
	return column[p]
}

// assignPinned assigns the pinned partitions. Every worker's vacancies must cover its pins.
func (pl *planner) assignPinned() {
	for p, w := range pl.pins {
		if w != None {
			pl.assignPartition(p, w)
		}
	}
}

// computePinnedShares is ComputeShares, except that no share is below the worker's pin count.
func (pl *planner) computePinnedShares() []Share {
	workers, partitionCount := slices.Clone(pl.workers), len(pl.targets)
	var saturated []int // the workers whose share is their pin count
	for {
		shares, previousCount := ComputeShares(workers, partitionCount), len(saturated)
		for w, pinCount := range pl.pinCounts {
			if workers[w].IsEligible() && pinCount > shares[w].Floor {
				saturated, workers[w].Weight = append(saturated, w), 0
				partitionCount -= pinCount
			}
		}
		if len(saturated) == previousCount {
			for _, w := range saturated {
				shares[w] = Share{Floor: pl.pinCounts[w]}
			}
			return shares
		}
	}
}
