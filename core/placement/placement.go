// Package placement assigns each partition of a group a target and a standby. It contains the planner,
// and the quota and failover logic that the ledger shares with it.
//
// It has no clock, I/O, randomness or dependence on map order, so equal inputs give equal results on
// every node. Quotas use integer arithmetic, with products that fit in 64 bits for up to 10,000
// workers and 100,000 partitions. No step is quadratic in workers and partitions.
//
// It is not stable API.
package placement

import "slices"

// Input is the state of a group.
type Input struct {
	Workers []Worker // Load is ignored and recomputed from Targets
	// Targets has an entry for each partition. In all three slices an entry
	// that is missing, or is not an index into Workers, counts as None.
	Targets, Standbys, Holders []int32
	// Pins has the worker that each partition must have as its target, or None. It may be empty.
	Pins []int32
	// Costs has each partition's cost, or 0 if it is unmeasured. If any is measured, Plan balances total costs
	// instead of partition counts.
	Costs []uint32
	// Hold disables optional moves. Only partitions that have no eligible target or exceed a capacity are
	// assigned: to their holder if it has capacity, and otherwise by Failover.
	Hold bool
}

// Result is a plan, with an entry for each partition.
type Result struct {
	Targets, Standbys []int32
}

// Plan satisfies the hard constraints (eligibility, capacity, pins), and then balances the workers. Partitions
// for which there is no capacity have the target None. Plan does not modify in.
//
// Without costs, it brings each worker within one partition of its quota with the fewest moves, and is idempotent.
// A move is a target that differs from the partition's holder or, if it has none, from its old target.
//
// With costs, it moves partitions only when a worker is outside the dead band, and within the move budget. A later
// plan continues from there.
func Plan(in Input) Result {
	pl := newPlanner(in)
	pl.assignTargets(in.Hold)
	if pl.costs != nil && !in.Hold {
		newCostBalancer(pl, nil).balanceCosts()
	}
	pl.preferStandbyByAffinity()
	pl.assignStandbys()
	return Result{Targets: pl.targets, Standbys: pl.standbys}
}

// assignTargets gives a target to every partition for which there is capacity.
func (pl *planner) assignTargets(hold bool) {
	if hold || pl.costs != nil {
		pl.retainTargets()
	} else {
		pl.balanceTargets()
	}
	pl.assignOrphans()
	pl.prioritizeHolders()
}

// planner holds the working state of one Plan call.
type planner struct {
	workers      []Worker
	zoneByWorker []int32   // by worker; meaningful only for eligible workers
	zones        [][]int32 // the eligible workers of each zone

	// These slices are indexed by partition. Each of oldTargets is an eligible worker or None.
	oldTargets, holders, targets, standbys []int32
	// inputTargets is Input.Targets, including ineligible workers.
	inputTargets []int32
	pins         []int32 // nil if there are none
	costs        []int64 // nil to balance by count

	pinCounts []int // by worker

	// vacancies is the number of additional partitions that each worker may be assigned.
	vacancies []int
}

func newPlanner(in Input) *planner {
	partitionCount, slotCount := len(in.Targets), len(in.Workers)
	pl := &planner{
		workers:      slices.Clone(in.Workers),
		zoneByWorker: make([]int32, slotCount),
		oldTargets:   normalizeSlots(in.Targets, partitionCount, slotCount),
		holders:      normalizeSlots(in.Holders, partitionCount, slotCount),
		standbys:     normalizeSlots(in.Standbys, partitionCount, slotCount),
		targets:      normalizeSlots(nil, partitionCount, slotCount),
		costs:        resolveCosts(in.Costs, partitionCount),
	}
	pl.inputTargets = slices.Clone(pl.oldTargets)
	zoneByName := map[string]int32{}
	for i, w := range in.Workers {
		if !w.IsEligible() {
			continue
		}
		zone, known := zoneByName[w.Zone]
		if !known {
			zone = int32(len(pl.zones))
			zoneByName[w.Zone] = zone
			pl.zones = append(pl.zones, nil)
		}
		pl.zoneByWorker[i] = zone
		pl.zones[zone] = append(pl.zones[zone], int32(i))
	}
	for p, w := range pl.oldTargets {
		if w != None && !pl.workers[w].IsEligible() {
			pl.oldTargets[p] = None
		}
	}
	pl.applyPins(in.Pins)
	pl.countLoads(pl.oldTargets)
	return pl
}

// normalizeSlots copies source, replacing missing and out-of-range slots with None.
func normalizeSlots(source []int32, partitions, slots int) []int32 {
	normalized := slices.Repeat([]int32{None}, partitions)
	for p, slot := range source[:min(len(source), partitions)] {
		if slot >= 0 && int(slot) < slots {
			normalized[p] = slot
		}
	}
	return normalized
}

func (pl *planner) countLoads(targets []int32) {
	for w := range pl.workers {
		pl.workers[w].Load = 0
	}
	for _, w := range targets {
		if w != None {
			pl.workers[w].Load++
		}
	}
}
