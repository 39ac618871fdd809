package placement

import (
	"fmt"
	"math/rand/v2"
	"testing"
)

func TestPlanAfterFailoverWithEqualWeightsMovesNothing(t *testing.T) {
	runSeeds(t, 1500, func(r *rand.Rand) error {
		in := newRandomInput(r, 20, 300, false)
		for i := range in.Workers {
			in.Workers[i].Weight = 1000
		}
		in = planAndConverge(in)
		for range 3 {
			in = failWorkers(in, r.Perm(len(in.Workers))[:1+r.IntN(1+len(in.Workers)/3)%len(in.Workers)]...)
			if n := countMoves(in, Plan(in).Targets); n > 0 {
				return fmt.Errorf("%d partitions moved after failover", n)
			}
			in = planAndConverge(in)
		}
		return nil
	})
}

func TestPlanAfterFailoverMovesOnlyFloorDeficit(t *testing.T) {
	for _, weights := range [][]uint32{{1000, 2000}, {1000, 2000, 4000, 8000}, {1, 30, 1000, 50000, 1e9}} {
		for _, perWorker := range []int{2, 20} {
			const seeds = 500
			conflicts := 0
			runSeeds(t, seeds, func(r *rand.Rand) error {
				n := 3 + r.IntN(18)
				in := newUniformInput(n, 1+r.IntN(3), n*perWorker+r.IntN(n))
				for i := range in.Workers {
					in.Workers[i].Weight = weights[r.IntN(len(weights))]
				}
				// Incremental joins place remainders to minimize moves, which is not optimal for failover.
				before := in
				for joined := max(1, n-4); joined <= n; joined++ {
					before.Workers = in.Workers[:joined]
					before = planAndConverge(before)
				}
				after := failWorkers(before, r.Perm(n)[:1+r.IntN(2)]...)

				deficit, oldWorkers := -len(in.Targets), computeLoads(before)
				for w, q := range computeNaiveQuotas(computeLoads(after), len(in.Targets)) {
					if after.Workers[w].IsEligible() {
						deficit += max(q.low, oldWorkers[w].Load)
					}
				}
				if deficit > 0 {
					conflicts++
				}
				if actual := countMoves(after, Plan(after).Targets); actual != max(0, deficit) {
					return fmt.Errorf("%d partitions moved, expected the floor deficit %d", actual, deficit)
				}
				return nil
			})
			t.Logf("weights %v, %d partitions a worker: %d of %d losses forced a move", weights, perWorker, conflicts, seeds)
		}
	}
}

func TestPlanWithRaisedFloorAndNoOrphansRebalances(t *testing.T) {
	// The heavy worker's quota rises from 1.8 to 2 when an idle worker leaves.
	in := newUniformInput(5, 1, 3)
	in.Workers[0].Weight = 6000
	in.Targets = []int32{0, 1, 2}
	in = failWorkers(planAndConverge(in), 4)
	if n, load := countMoves(in, Plan(in).Targets), computeLoads(planAndConverge(in))[0].Load; n != 1 || load != 2 {
		t.Errorf("the heavy worker has %d partitions after %d moves, expected 2 after 1", load, n)
	}
}

func TestPlanMovesPartitionsWhenNewWorkerFloorsReachOne(t *testing.T) {
	// Eleven heavier workers join with quotas of 0.95, and so receive no partitions.
	in := newUniformInput(31, 1, 20)
	for p := range in.Targets {
		in.Targets[p] = int32(p)
	}
	for w := 20; w < 31; w++ {
		in.Workers[w].Weight = 2000
	}
	in = failWorkers(planAndConverge(in), 0, 1)
	if n := countMoves(in, Plan(in).Targets); n != 11-2 {
		t.Errorf("%d partitions moved, expected 9: 11 floors minus 2 orphans", n)
	}
}

func TestRollingDeployMovesEachPartitionAboutOnce(t *testing.T) {
	const workers = 12
	for _, partitions := range []int{1, 5, 12, 13, 18, 23, 32, 64, 100, 256, 1000, 4096} {
		maxMovesPerPartition := 0.0
		runSeeds(t, 20, func(r *rand.Rand) error {
			in := planAndConverge(newUniformInput(workers, 1+r.IntN(3), partitions))
			moved := 0
			applyStep := func(next Input) {
				moved += countMoves(in, next.Targets)
				in = next
			}
			for _, old := range r.Perm(workers) {
				replacement := in.Workers[old]
				replacement.Rank++
				in.Workers, in.Hold = append(in.Workers, replacement), true
				applyStep(planAndConverge(in))
				applyStep(failWorkers(in, old))
				applyStep(planAndConverge(in))
			}
			in.Hold = false
			applyStep(planAndConverge(in))
			movesPerPartition := float64(moved) / float64(partitions)
			maxMovesPerPartition = max(maxMovesPerPartition, movesPerPartition)
			if movesPerPartition > 1.2 {
				return fmt.Errorf("%d partitions moved %.2f times each", partitions, movesPerPartition)
			}
			return checkBalance(in)
		})
		t.Logf("%d partitions: at worst %.3f moves each", partitions, maxMovesPerPartition)
	}
}

func TestCanaryReceivesShareAfterHoldEnds(t *testing.T) {
	in := planAndConverge(newUniformInput(12, 3, 260))
	canary := in.Workers[0]
	canary.Rank++
	in.Workers, in.Hold = append(in.Workers, canary), true
	if n := countMoves(in, Plan(in).Targets); n != 0 {
		t.Errorf("%d partitions moved during the hold", n)
	}
	in.Hold = false
	if load, n := computeLoads(planAndConverge(in))[12].Load, countMoves(in, Plan(in).Targets); load != 20 || n != 20 {
		t.Errorf("the canary got %d partitions by %d moves, expected 20 by 20", load, n)
	}
}
