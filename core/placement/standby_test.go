package placement

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

// countStandbys counts owner's partitions by standby, and returns each standby's quota.
func countStandbys(in Input, owner int) (counts []int, quotas []quotaRange) {
	counts = make([]int, len(in.Workers))
	for p, w := range in.Targets {
		if int(w) == owner && in.Standbys[p] != None {
			counts[in.Standbys[p]]++
		}
	}
	others := make([]Worker, len(in.Workers))
	for i, w := range in.Workers {
		if i != owner && !w.Restricted {
			others[i].Weight = w.Weight
		}
	}
	return counts, computeNaiveQuotas(others, computeLoads(in)[owner].Load)
}

func TestStandbysAreWeightedAndRoundedUpInOtherZones(t *testing.T) {
	runSeeds(t, 2000, func(r *rand.Rand) error {
		in := newRandomInput(r, 10, 120, true)
		in.Hold = r.IntN(2) == 0
		in = planAndConverge(in)
		for owner := range in.Workers {
			counts, quotas := countStandbys(in, owner)
			isRoundedUpLocally, isRoundedDownRemotely := false, false
			for w, q := range quotas {
				if !q.contains(counts[w]) {
					return fmt.Errorf("worker %d is standby for %d of worker %d's, expected %v", w, counts[w], owner, q)
				}
				isSameZone := in.Workers[w].Zone == in.Workers[owner].Zone
				isRoundedUpLocally = isRoundedUpLocally || isSameZone && counts[w] > q.low
				isRoundedDownRemotely = isRoundedDownRemotely || !isSameZone && counts[w] < q.high
			}
			if isRoundedUpLocally && isRoundedDownRemotely {
				return fmt.Errorf("worker %d has a standby in its zone that could be in another", owner)
			}
		}
		return nil
	})
}

func TestStandbyChangesAreMinimal(t *testing.T) {
	runSeeds(t, 2000, func(r *rand.Rand) error {
		in := newRandomInput(r, 10, 120, true)
		for i := range in.Workers {
			in.Workers[i].Zone = ""
		}
		plan := Plan(in)
		retainableCount, retainedCount := 0, 0
		for owner := range in.Workers {
			counts, quotas := countStandbys(commitPlan(in, Result{plan.Targets, in.Standbys}), owner)
			remainders, roundedUpCount := computeLoads(commitPlan(in, plan))[owner].Load, 0
			for w, q := range quotas {
				retainableCount += min(counts[w], q.low)
				remainders -= q.low
				if counts[w] > q.low && q.high > q.low {
					roundedUpCount++
				}
			}
			retainableCount += min(roundedUpCount, remainders)
		}
		for p, standby := range plan.Standbys {
			if standby != None && standby == in.Standbys[p] {
				retainedCount++
			}
		}
		if retainedCount != retainableCount {
			return fmt.Errorf("%d standbys were retained, expected %d", retainedCount, retainableCount)
		}
		return nil
	})
}

func TestStandbysOfSmallSharesAreUniformAcrossOtherZones(t *testing.T) {
	in := planAndConverge(newUniformInput(90, 3, 900))
	standbyCounts := make([]int, 90)
	for p, standby := range in.Standbys {
		standbyCounts[standby]++
		if in.Workers[standby].Zone == in.Workers[in.Targets[p]].Zone {
			t.Fatalf("partition %d has its standby in its own zone", p)
		}
	}
	if slices.Min(standbyCounts) != 10 || slices.Max(standbyCounts) != 10 {
		t.Errorf("standby counts are %v, expected 10 each", standbyCounts)
	}
}
