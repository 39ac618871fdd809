package placement

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
)

func drawLognormalCosts(r *rand.Rand, count int) []uint32 {
	costs := make([]uint32, count)
	for p := range costs {
		costs[p] = 1 + uint32(1000*math.Exp(r.NormFloat64()))
	}
	return costs
}

// addRandomCostsAndPins includes unmeasured and extreme costs, and pins that cannot be met.
func addRandomCostsAndPins(r *rand.Rand, in Input) Input {
	if r.IntN(4) > 0 {
		in.Costs = drawLognormalCosts(r, len(in.Targets))
		for p, cost := range in.Costs {
			in.Costs[p] = []uint32{cost, cost, cost, cost, 0, 1, math.MaxUint32}[r.IntN(5+p%3)]
		}
	}
	in.Pins = slices.Repeat([]int32{None}, len(in.Targets))
	for range r.IntN(len(in.Targets)) {
		in.Pins[r.IntN(len(in.Pins))] = int32(r.IntN(len(in.Workers)))
	}
	return in
}

// planUntilStable applies plans until one changes no target, and returns the state and the number of moves.
func planUntilStable(in Input) (out Input, moveCount int, err error) {
	for range 100 {
		next := planAndConverge(in)
		if slices.Equal(next.Targets, in.Targets) {
			return next, moveCount, nil
		}
		in, moveCount = next, moveCount+countMoves(in, next.Targets)
	}
	return in, moveCount, fmt.Errorf("100 plans did not converge: %+v", in)
}

func mustPlanUntilStable(t *testing.T, in Input) (out Input, moveCount int) {
	t.Helper()
	out, moveCount, err := planUntilStable(in)
	if err != nil {
		t.Fatal(err)
	}
	return out, moveCount
}

// listUtilizations returns each eligible worker's total cost, divided by its share by weight.
func listUtilizations(in Input) (utilizations []float64) {
	var totalCost, totalWeight float64
	for _, cost := range in.Costs {
		totalCost += float64(cost)
	}
	for _, w := range in.Workers {
		totalWeight += float64(w.Weight)
	}
	for w, total := range sumCosts(resolveCosts(in.Costs, len(in.Costs)), in.Targets, len(in.Workers)) {
		if in.Workers[w].IsEligible() {
			utilizations = append(utilizations, float64(total)/(totalCost*float64(in.Workers[w].Weight)/totalWeight))
		}
	}
	return utilizations
}

func checkMaxUtilization(in Input, limit float64) error {
	if utilizations := listUtilizations(in); slices.Max(utilizations) > limit {
		return fmt.Errorf("the utilizations are %.3f, expected at most %v", utilizations, limit)
	}
	return nil
}

func checkHardConstraints(in, out Input) error {
	workers, pinCounts := computeLoads(out), make([]int, len(in.Workers))
	for i, w := range workers {
		if w.Load > 0 && !w.IsEligible() || w.Capacity > 0 && w.Load > w.Capacity {
			return fmt.Errorf("worker %d is %+v", i, w)
		}
	}
	hasCapacity := slices.ContainsFunc(workers, func(w Worker) bool { return w.IsAvailable() && !w.IsFull() })
	for p, w := range out.Targets {
		if w == None && hasCapacity {
			return fmt.Errorf("partition %d has no target, though there is capacity", p)
		}
		if w != None && w != in.Targets[p] && in.Workers[w].Restricted && !in.Workers[w].LastResort {
			return fmt.Errorf("restricted worker %d was given partition %d", w, p)
		}
		if pin := in.Pins[p]; pin != None && in.Workers[pin].IsAvailable() {
			pinCounts[pin]++
			if capacity := in.Workers[pin].Capacity; w != pin && (capacity == 0 || pinCounts[pin] <= capacity) {
				return fmt.Errorf("partition %d is on worker %d, expected its pin %d", p, w, pin)
			}
		}
	}
	return nil
}

func TestPlanWithCostsAndPinsSatisfiesHardConstraintsAndConverges(t *testing.T) {
	runSeeds(t, 2000, func(r *rand.Rand) error {
		in := addRandomCostsAndPins(r, newRandomInput(r, 8, 40, true))
		in.Hold = r.IntN(4) == 0
		original := fmt.Sprint(in)
		plan := Plan(in)
		if fmt.Sprint(in) != original || !reflect.DeepEqual(plan, Plan(in)) {
			return fmt.Errorf("the input changed, or two plans differ: %s", original)
		}
		if err := checkHardConstraints(in, commitPlan(in, plan)); err != nil {
			return err
		}
		_, _, err := planUntilStable(in)
		return err
	})
}

func TestPlanBalancesCostsByWeight(t *testing.T) {
	runSeeds(t, 100, func(r *rand.Rand) error {
		in := newUniformInput(2+r.IntN(10), 3, 1000)
		for i := range in.Workers {
			in.Workers[i].Weight = uint32(1000 * (1 + r.IntN(4)))
		}
		in = planAndConverge(in)
		in.Costs = drawLognormalCosts(r, 1000)
		out, moveCount, err := planUntilStable(in)
		if err != nil || moveCount > 50 {
			return fmt.Errorf("%d moves, expected at most 50; error: %w", moveCount, err)
		}
		return checkMaxUtilization(out, 1.031)
	})
}

func TestPlanWithinDeadBandMovesNothing(t *testing.T) {
	in := planAndConverge(newUniformInput(2, 1, 400))
	for _, c := range []struct {
		cost        uint32
		expectMoves bool
	}{{1050, false}, {1080, true}} {
		in.Costs = slices.Repeat([]uint32{1000}, 400)
		for p, w := range in.Targets {
			if w == 0 {
				in.Costs[p] = c.cost
			}
		}
		if moveCount := countMoves(in, Plan(in).Targets); (moveCount > 0) != c.expectMoves {
			t.Errorf("with costs of %d and 1000, %d partitions moved", c.cost, moveCount)
		}
	}
}

func TestPlanStopsAtMoveBudgetAndNextPlanContinues(t *testing.T) {
	in := newUniformInput(2, 1, 1000)
	in.Costs, in.Targets = slices.Repeat([]uint32{1000}, 1000), make([]int32, 1000)
	in.Targets[0] = 1
	in.Holders = in.Targets
	if moveCount := countMoves(in, Plan(in).Targets); moveCount != 100 {
		t.Errorf("%d partitions moved, expected the budget of 100", moveCount)
	}
	out, _ := mustPlanUntilStable(t, in)
	if err := checkMaxUtilization(out, 1.03); err != nil {
		t.Error(err)
	}
}

func TestPlanFillsNewWorkerInOnePlan(t *testing.T) {
	// One worker must shed more than the move budget; 50 stay within the dead band.
	for _, workerCount := range []int{1, 50} {
		in := newUniformInput(workerCount, 1, 2000)
		in.Costs = slices.Repeat([]uint32{1000}, 2000)
		in = planAndConverge(in)
		in.Workers = newUniformInput(workerCount+1, 1, 0).Workers
		if utilization := listUtilizations(planAndConverge(in))[workerCount]; utilization < 0.95 || utilization > 1.03 {
			t.Errorf("beside %d workers, the new one has utilization %.3f", workerCount, utilization)
		}
	}
}

func TestPlanGivesHotPartitionItsOwnWorkerOfHighestWeight(t *testing.T) {
	in := newUniformInput(4, 1, 100)
	in.Workers[3].Weight = 2000
	in = planAndConverge(in)
	hot := slices.Index(in.Targets, 0)
	in.Costs = slices.Repeat([]uint32{10}, 100)
	in.Costs[hot] = 5000
	out, _ := mustPlanUntilStable(t, in)
	if workers := computeLoads(out); out.Targets[hot] != 3 || workers[3].Load != 1 || workers[0].Load != 33 {
		t.Errorf("the hot partition is on worker %d, and the workers are %+v", out.Targets[hot], workers)
	}
	if actual := listHotPartitions(in.Workers, resolveCosts(in.Costs, 100)); !slices.Equal(actual, []int{hot}) {
		t.Errorf("the hot partitions are %v, expected %d", actual, hot)
	}
}

func TestEqualPartitionsAreNotHotWhenWorkersOutnumberThem(t *testing.T) {
	if actual := listHotPartitions(newUniformInput(8, 1, 0).Workers, []int64{100, 100}); len(actual) > 0 {
		t.Errorf("the hot partitions are %v, expected none", actual)
	}
}

func TestPlanSwapsPartitionsWhenEveryWorkerIsFull(t *testing.T) {
	runSeeds(t, 50, func(r *rand.Rand) error {
		in := newUniformInput(4, 1, 200)
		for i := range in.Workers {
			in.Workers[i].Capacity = 50
		}
		in = planAndConverge(in)
		in.Costs = drawLognormalCosts(r, 200)
		out, _, err := planUntilStable(in)
		if err != nil {
			return err
		}
		return checkMaxUtilization(out, 1.05)
	})
}

func TestPlanSeparatesHeavyPartitionsWithFewMoves(t *testing.T) {
	in := planAndConverge(newUniformInput(4, 1, 300))
	in.Costs = slices.Repeat([]uint32{100}, 300)
	for _, p := range []int{0, 4, 8} { // all on worker 0
		in.Costs[p] = 5000
	}
	// The optimum is about 30: two heavy partitions, and 8 to 11 light ones from each worker that has one.
	out, moveCount := mustPlanUntilStable(t, in)
	if err := checkMaxUtilization(out, 1.03); err != nil || moveCount > 45 {
		t.Errorf("%d moves, expected at most 45; error: %v", moveCount, err)
	}
}

func TestPlanByCountKeepsSharesAroundPins(t *testing.T) {
	for _, c := range []struct {
		pinCount int
		expected []int
	}{{3, []int{4, 4, 4}}, {8, []int{8, 2, 2}}} {
		in := planAndConverge(newUniformInput(3, 1, 12))
		in.Pins = make([]int32, c.pinCount)
		var actual []int
		for _, w := range computeLoads(planAndConverge(in)) {
			actual = append(actual, w.Load)
		}
		if !slices.Equal(actual, c.expected) {
			t.Errorf("with %d pins the counts are %v, expected %v", c.pinCount, actual, c.expected)
		}
	}
}

func TestFailoverByCostKeepsBalanceAndMovesNoSurvivor(t *testing.T) {
	runSeeds(t, 100, func(r *rand.Rand) error {
		in := newUniformInput(8, 2, 1000)
		in.Costs = drawLognormalCosts(r, 1000)
		in = planAndConverge(in)
		failed := int32(r.IntN(8))
		in.Workers[failed].Weight, in.Hold = 0, true
		out := planAndConverge(in)
		if actual, expected := countMoves(in, out.Targets), computeLoads(in)[failed].Load; actual != expected {
			return fmt.Errorf("%d partitions moved, expected the %d orphans", actual, expected)
		}
		return checkMaxUtilization(out, 1.2)
	})
}

func TestRollingDeployWithCostsMovesEachPartitionOnce(t *testing.T) {
	runSeeds(t, 50, func(r *rand.Rand) error {
		in := planAndConverge(newUniformInput(8, 2, 400))
		in.Costs = drawLognormalCosts(r, 400)
		in, _, err := planUntilStable(in)
		moveCount := 0
		for _, old := range r.Perm(8) {
			replacement := in.Workers[old]
			replacement.Rank++
			in.Workers, in.Hold = append(in.Workers, replacement), true
			in.Workers[old].Weight = 0
			next := planAndConverge(in)
			in, moveCount = next, moveCount+countMoves(in, next.Targets)
		}
		in.Hold = false
		moveCount += countMoves(in, Plan(in).Targets)
		if err != nil || moveCount > 408 {
			return fmt.Errorf("%d moves of 400 partitions; error: %w", moveCount, err)
		}
		return checkMaxUtilization(planAndConverge(in), 1.05)
	})
}
