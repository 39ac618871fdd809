package placement

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
)

func TestPlanIsDeterministicAndDoesNotMutateInput(t *testing.T) {
	runSeeds(t, 500, func(r *rand.Rand) error {
		seed := r.Uint64()
		newInput := func() Input { return newRandomInput(rand.New(rand.NewPCG(seed, 0)), 12, 80, true) }
		in := newInput()
		if !reflect.DeepEqual(Plan(in), Plan(newInput())) {
			return errors.New("the plans differ")
		}
		if !reflect.DeepEqual(in, newInput()) {
			return errors.New("the input changed")
		}
		return nil
	})
}

func TestEveryWorkerIsWithinOneOfItsQuota(t *testing.T) {
	runSeeds(t, 3000, func(r *rand.Rand) error {
		in := newRandomInput(r, 12, 80, true)
		return checkBalance(commitPlan(in, Plan(in)))
	})
}

func TestPlanSatisfiesHardConstraints(t *testing.T) {
	runSeeds(t, 5000, func(r *rand.Rand) error {
		in := newRandomInput(r, 8, 40, true)
		in.Hold = r.IntN(2) == 0
		out := commitPlan(in, Plan(in))
		hasUnrestrictedCapacity, hasCapacity := false, false
		for i, w := range computeLoads(out) {
			if w.Load > 0 && w.Weight == 0 || w.Capacity > 0 && w.Load > w.Capacity {
				return fmt.Errorf("worker %d is %+v", i, w)
			}
			hasUnrestrictedCapacity = hasUnrestrictedCapacity || w.IsAvailable() && !w.IsFull()
			hasCapacity = hasCapacity || w.IsEligible() && !w.IsFull() && (!w.Restricted || w.LastResort)
		}
		for p, w := range out.Targets {
			if w == None && hasCapacity {
				return fmt.Errorf("partition %d has no target, though there is capacity", p)
			}
			if w != None && w != in.Targets[p] && in.Workers[w].Restricted && (hasUnrestrictedCapacity || !in.Workers[w].LastResort) {
				return fmt.Errorf("restricted worker %d was given partition %d", w, p)
			}
		}
		return nil
	})
}

func TestPlanIsIdempotent(t *testing.T) {
	runSeeds(t, 10000, func(r *rand.Rand) error {
		in := newRandomInput(r, 9, 40, true)
		in.Hold = r.IntN(4) == 0
		plan := Plan(in)
		out := commitPlan(in, plan)
		if replanned := Plan(out); !reflect.DeepEqual(replanned, plan) {
			return fmt.Errorf("%+v\nbecame %v\nthen   %v", in, plan, replanned)
		}
		out.Holders = slices.Clone(in.Holders)
		for p, target := range out.Targets {
			if in.Holders[p] != target {
				out.Holders[p] = []int32{in.Holders[p], None, target}[r.IntN(3)]
			}
		}
		if replanned := Plan(out); !reflect.DeepEqual(replanned, plan) {
			return fmt.Errorf("%+v\nbecame %v part-way through its hand-offs", out, replanned)
		}
		return nil
	})
}

func TestPlanMinimizesMoves(t *testing.T) {
	runSeeds(t, 3000, func(r *rand.Rand) error {
		in := newRandomInput(r, 4, 7, false)
		plan := Plan(in)
		if actual, expected := countMoves(in, plan.Targets), computeNaiveMinMoves(in); actual != expected {
			return fmt.Errorf("%d moves, expected %d: %+v became %v", actual, expected, in, plan.Targets)
		}
		return nil
	})
}

func TestPlanWithInsufficientCapacityPrioritizesHeldPartitions(t *testing.T) {
	runSeeds(t, 5000, func(r *rand.Rand) error {
		in := newRandomInput(r, 5, 30, false)
		in.Hold = r.IntN(2) == 0
		targets := Plan(in).Targets
		for p, holder := range in.Holders {
			if holder == None || targets[p] != None {
				continue
			}
			for other, w := range targets {
				if w == holder && in.Holders[other] != holder {
					return fmt.Errorf("worker %d loses partition %d to partition %d", w, p, other)
				}
			}
		}
		return nil
	})
}

func TestPendingMoveKeepsTargetWhenWorkerJoins(t *testing.T) {
	in := planAndConverge(newUniformInput(3, 1, 120))
	in.Workers = newUniformInput(4, 1, 0).Workers
	in = commitPlan(in, Plan(in))
	in.Workers = newUniformInput(5, 1, 0).Workers
	retainedCount := 0
	for p, target := range Plan(in).Targets {
		if target == 3 && in.Targets[p] == 3 {
			retainedCount++
		}
	}
	if retainedCount != 24 {
		t.Errorf("%d of the fourth worker's 24 partitions were already targeted at it", retainedCount)
	}
}

func TestHoldPlacesOrphansAsFailoverDoesAndMovesNothingElse(t *testing.T) {
	runSeeds(t, 1000, func(r *rand.Rand) error {
		in := planAndConverge(newRandomInput(r, 10, 80, false))
		if slices.Contains(in.Targets, None) {
			return nil // The ledger reassigns only orphaned partitions.
		}
		in.Workers = append(in.Workers, newUniformInput(1, 1, 0).Workers...)
		failedWorker := r.IntN(len(in.Workers))
		expected := failWorkers(in, failedWorker).Targets
		in.Workers[failedWorker].Weight, in.Hold = 0, true
		if actual := Plan(in).Targets; !slices.Equal(actual, expected) {
			return fmt.Errorf("got %v, expected %v", actual, expected)
		}
		return nil
	})
}

func TestRemaindersAreAssignedByZoneThenNewestRevision(t *testing.T) {
	in := newUniformInput(9, 1, 3)
	for i := range in.Workers {
		in.Workers[i].Zone, in.Workers[i].Rank = fmt.Sprint(i/3), uint64(i)
	}
	if actual := slices.Sorted(slices.Values(Plan(in).Targets)); !slices.Equal(actual, []int32{2, 5, 8}) {
		t.Errorf("targets are %v, expected the newest of each zone", actual)
	}
}

func TestConsecutivePartitionsAreAssignedRoundRobin(t *testing.T) {
	in := newUniformInput(12, 1, 240)
	for i := range in.Workers {
		in.Workers[i].Zone = fmt.Sprint(i / 4)
	}
	targets := Plan(in).Targets
	for p := 1; p < len(targets); p++ {
		if targets[p]/4 == targets[p-1]/4 || slices.Contains(targets[max(0, p-11):p], targets[p]) {
			t.Fatalf("partition %d breaks round-robin order in %v", p, targets)
		}
	}
}

func TestNewWorkerReceivesPartitionsFromEveryRange(t *testing.T) {
	in := planAndConverge(newUniformInput(1, 1, 256))
	for joinIndex := range int32(8) {
		in.Workers = newUniformInput(int(joinIndex)+2, 1, 0).Workers
		in = planAndConverge(in)
		for block := range slices.Chunk(in.Targets, 32) {
			if !slices.Contains(block, joinIndex+1) {
				t.Fatalf("worker %d has nothing in %v", joinIndex+1, block)
			}
		}
	}
}

func TestPlanTreatsOutOfRangeSlotsAsNone(t *testing.T) {
	in := newUniformInput(2, 1, 4)
	expected := Plan(in)
	in.Targets, in.Standbys, in.Holders = []int32{2, -7, 99, None}, []int32{5}, []int32{-2, 2, 2, 2, 0}
	if actual := Plan(in); !reflect.DeepEqual(actual, expected) {
		t.Errorf("got %v, expected %v", actual, expected)
	}
	if actual := Plan(newUniformInput(0, 1, 1)); actual.Targets[0] != None || actual.Standbys[0] != None {
		t.Errorf("with no workers, got %v", actual)
	}
}
