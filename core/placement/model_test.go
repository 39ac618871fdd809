package placement

import (
	"fmt"
	"math/big"
	"math/rand/v2"
	"slices"
	"testing"
)

// runSeeds runs property for each seed, and reports the first seed that fails.
func runSeeds(t *testing.T, seeds uint64, property func(r *rand.Rand) error) {
	t.Helper()
	for seed := range seeds {
		if err := property(rand.New(rand.NewPCG(seed, 0))); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
}

// newUniformInput returns an unplanned group of workers with equal weights.
func newUniformInput(workers, zones, partitions int) Input {
	in := Input{Targets: slices.Repeat([]int32{None}, partitions)}
	for i := range workers {
		in.Workers = append(in.Workers, Worker{Weight: 1000, Zone: fmt.Sprint("zone", i%zones)})
	}
	return in
}

// newRandomInput returns a random group state, which need not be reachable in a ledger.
func newRandomInput(r *rand.Rand, workers, partitions int, allowRestricted bool) Input {
	in := newUniformInput(1+r.IntN(workers), 1, 1+r.IntN(partitions))
	zones, capped := 1+r.IntN(3), r.IntN(3)
	weights := [][]uint32{{1000}, {0, 1000, 1000, 2000, 3500}, {0, 1, 7, 1000, 1e9}}[r.IntN(3)]
	for i := range in.Workers {
		w := &in.Workers[i]
		w.Weight, w.Zone = weights[r.IntN(len(weights))], fmt.Sprint(r.IntN(zones))
		w.Rank, w.Load = r.Uint64N(2), r.IntN(9)
		if r.IntN(2) < capped {
			w.Capacity = 1 + r.IntN(1+2*len(in.Targets)/len(in.Workers))
		}
		w.Restricted, w.LastResort = allowRestricted && r.IntN(4) == 0, r.IntN(2) == 0
	}
	pickSlot := func(n int) int32 { return int32(r.IntN(n+1)) - 1 }
	targetedCount := 1 + r.IntN(len(in.Workers))
	for p := range in.Targets {
		in.Targets[p] = pickSlot(targetedCount)
		in.Standbys = append(in.Standbys, pickSlot(len(in.Workers)))
		in.Holders = append(in.Holders, []int32{in.Targets[p], in.Targets[p], None, pickSlot(len(in.Workers))}[r.IntN(4)])
	}
	return in
}

// commitPlan returns the state after plan is stored and before any handoff.
func commitPlan(in Input, plan Result) Input {
	in.Workers = slices.Clone(in.Workers)
	in.Targets, in.Standbys = slices.Clone(plan.Targets), slices.Clone(plan.Standbys)
	return in
}

// planAndConverge returns the state after in is planned and every handoff has finished.
func planAndConverge(in Input) Input {
	in = commitPlan(in, Plan(in))
	in.Holders = slices.Clone(in.Targets)
	return in
}

func computeLoads(in Input) []Worker {
	workers := make([]Worker, len(in.Workers))
	for i, w := range in.Workers {
		workers[i] = w
		workers[i].Load = 0
	}
	for _, w := range in.Targets {
		if w != None {
			workers[w].Load++
		}
	}
	return workers
}

// failWorkers simulates the ledger's failover when failedWorkers leave together.
func failWorkers(in Input, failedWorkers ...int) Input {
	in = commitPlan(in, Result{in.Targets, in.Standbys})
	for _, w := range failedWorkers {
		in.Workers[w].Weight = 0
	}
	failover := NewFailover(computeLoads(in), len(in.Targets))
	for p, w := range in.Targets {
		if w != None && !in.Workers[w].IsEligible() {
			in.Targets[p] = failover.AssignOrphan(in.Standbys[p], None)
		}
	}
	in.Holders = slices.Clone(in.Targets)
	return in
}

func countMoves(in Input, targets []int32) int {
	n := 0
	for p, target := range targets {
		from := in.Holders[p]
		if from == None {
			from = in.Targets[p]
		}
		if target != from {
			n++
		}
	}
	return n
}

// quotaRange is a quota rounded down and up.
type quotaRange struct{ low, high int }

func (b quotaRange) contains(n int) bool { return b.low <= n && n <= b.high }

func roundQuota(x *big.Rat) quotaRange {
	low := int(new(big.Int).Quo(x.Num(), x.Denom()).Int64())
	if x.IsInt() {
		return quotaRange{low, low}
	}
	return quotaRange{low, low + 1}
}

// computeNaiveQuotas divides by weight, caps the first worker that exceeds its limit, and recurses on the
// other workers.
func computeNaiveQuotas(workers []Worker, partitions int) []quotaRange {
	quotas := make([]quotaRange, len(workers))
	var weight int64
	for _, w := range workers {
		weight += int64(w.Weight)
	}
	for i, w := range workers {
		if w.Weight == 0 {
			continue
		}
		limit := partitions
		if w.Capacity > 0 {
			limit = w.Capacity
		}
		if w.Restricted {
			limit = min(limit, w.Load)
		}
		quotas[i] = roundQuota(big.NewRat(int64(partitions)*int64(w.Weight), weight))
		if quotas[i].high > limit {
			rest := slices.Clone(workers)
			rest[i].Weight = 0
			quotas = computeNaiveQuotas(rest, partitions-limit)
			quotas[i] = quotaRange{limit, limit}
			break
		}
	}
	return quotas
}

func checkBalance(in Input) error {
	workers := computeLoads(in)
	for w, q := range computeNaiveQuotas(workers, len(in.Targets)) {
		if !q.contains(workers[w].Load) {
			return fmt.Errorf("worker %d has %d partitions, expected %v", w, workers[w].Load, q)
		}
	}
	return nil
}

// computeNaiveMinMoves returns the minimum move count, by exhaustive search over all assignments.
func computeNaiveMinMoves(in Input) int {
	quotas := computeNaiveQuotas(computeLoads(in), len(in.Targets))
	targets, loads := make([]int32, len(in.Targets)), make([]int, len(quotas))
	totalCapacity := 0
	for _, q := range quotas {
		totalCapacity += q.high
	}
	minMoves := len(targets) + 1
	var searchAssignments func(p, unassigned int)
	searchAssignments = func(p, unassigned int) {
		if p == len(targets) {
			for w, q := range quotas {
				if !q.contains(loads[w]) {
					return
				}
			}
			minMoves = min(minMoves, countMoves(in, targets))
			return
		}
		if unassigned > 0 {
			targets[p] = None
			searchAssignments(p+1, unassigned-1)
		}
		for w, q := range quotas {
			if loads[w] < q.high {
				targets[p] = int32(w)
				loads[w]++
				searchAssignments(p+1, unassigned)
				loads[w]--
			}
		}
	}
	searchAssignments(0, len(targets)-totalCapacity)
	return minMoves
}
