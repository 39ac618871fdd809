package placement

import (
	"cmp"
	"slices"
)

// The planner's dead band. Balancing starts when a worker is above startUtilization or below fillUtilization, and
// continues to stopUtilization or filledUtilization. The load tracker applies a wider band before it commits costs.
const (
	startUtilization  = 10_300
	stopUtilization   = 10_200
	fillUtilization   = 8_000
	filledUtilization = 9_700
	// minGainDivisor makes a series of moves lower a worker's cost by at least 1/minGainDivisor.
	minGainDivisor = 50
)

const (
	// The move budget of one plan is 1/moveBudgetDivisor of the partitions, and at least minMoveBudget.
	moveBudgetDivisor = 10
	minMoveBudget     = 8
	// maxSearchSteps bounds the time of one plan. A step examines one worker or one partition.
	maxSearchSteps = 1_000_000
	maxRounds      = 4
)

// costBalancer moves partitions until each worker's total cost is near its share.
type costBalancer struct {
	*costState
	moveBudget  int
	searchSteps int
	// tolerances is, by worker, a cost that widens the dead band and the minimum gain. It may be shorter
	// than workers.
	tolerances []int64
}

func newCostBalancer(pl *planner, tolerances []int64) *costBalancer {
	return &costBalancer{costState: newCostState(pl), moveBudget: max(minMoveBudget, len(pl.targets)/moveBudgetDivisor), tolerances: tolerances}
}

func (b *costBalancer) getTolerance(w int32) int64 {
	if int(w) < len(b.tolerances) {
		return b.tolerances[w]
	}
	return 0
}

func (b *costBalancer) isExhausted() bool {
	return b.budgetedCount >= b.moveBudget || b.searchSteps >= maxSearchSteps
}

// balanceCosts relieves the overloaded workers, the busiest first, and then fills the underloaded ones.
func (b *costBalancer) balanceCosts() {
	for range maxRounds {
		moveCount := len(b.journal)
		order := b.listByUtilization()
		// A hot partition goes first, while the emptiest worker is still cheap to clear for it.
		hotWorkers := slices.DeleteFunc(slices.Clone(order), func(w int32) bool { return b.getIsolatedCost(w) == 0 })
		for _, w := range slices.Concat(hotWorkers, order) {
			for !b.isExhausted() && b.isOverloaded(w) && b.relieveWorker(w) {
			}
		}
		if len(b.journal) == moveCount {
			break
		}
	}
	b.fillWorkers()
}

// listByUtilization returns the available workers in descending order of utilization.
func (b *costBalancer) listByUtilization() []int32 {
	utilizations := make([]int64, len(b.workers))
	for w, total := range b.totals {
		utilizations[w] = b.getUtilization(int32(w), total)
	}
	return slices.SortedFunc(slices.Values(b.receivers.workers), func(x, y int32) int {
		return cmp.Or(cmp.Compare(utilizations[y], utilizations[x]), cmp.Compare(x, y))
	})
}

func (b *costBalancer) isOverloaded(w int32) bool {
	return b.totals[w] > max(b.getCostAt(w, startUtilization)+b.getTolerance(w), b.getIsolatedCost(w))
}

// relieveWorker lowers w's utilization to the lowest of three goals that it can reach without raising another
// worker above that goal. It reports whether it reached one.
func (b *costBalancer) relieveWorker(w int32) bool {
	total := b.totals[w]
	highestGoal := b.getUtilization(w, total-max(1, total/minGainDivisor, b.getTolerance(w)))
	if b.reachGoal(w, stopUtilization) {
		return true
	}
	if highestGoal <= stopUtilization {
		return false
	}
	return b.reachGoal(w, (stopUtilization+highestGoal)/2) || b.reachGoal(w, highestGoal)
}

// fillWorkers gives each underloaded worker partitions from the busiest workers, in rotation. Without it, a
// worker that joins a large group would get nothing, because the others stay within the dead band.
func (b *costBalancer) fillWorkers() {
	order := b.listByUtilization()
	sourceCount := slices.IndexFunc(order, func(w int32) bool { return b.totals[w] < b.shares[w] })
	cursor := 0
	for _, to := range slices.Backward(order) {
		if !b.wasEmpty[to] && b.totals[to]+b.getTolerance(to) >= b.getCostAt(to, fillUtilization) {
			continue
		}
		for failureCount := 0; failureCount < sourceCount && b.canFill(to); cursor++ {
			failureCount++
			if b.pullPartition(order[cursor%sourceCount], to) {
				failureCount = 0
			}
		}
	}
}

func (b *costBalancer) canFill(w int32) bool {
	return !b.workers[w].IsFull() && b.totals[w] < b.getCostAt(w, filledUtilization) &&
		b.searchSteps < maxSearchSteps && (b.wasEmpty[w] || b.budgetedCount < b.moveBudget)
}

// pullPartition moves one partition if that brings the two workers' utilizations closer by the minimum gain. It
// prefers the largest that leaves from well above fillUtilization.
func (b *costBalancer) pullPartition(from, to int32) bool {
	b.searchSteps++
	keys := b.listMovable(from)
	if len(keys) < 2 && b.maxFixedCosts[from] == 0 || len(keys) == 0 {
		return false
	}
	headroom := b.getCostAt(to, stopUtilization) - b.totals[to]
	surplus := b.totals[from] - b.getCostAt(from, (fillUtilization+fullUtilization)/2)
	index := max(0, countUpTo(keys, min(headroom, surplus))-1)
	cost := keys[index].cost()
	minGain := fullUtilization/minGainDivisor + b.getUtilization(from, b.getTolerance(from))
	if cost > headroom ||
		b.getUtilization(to, b.totals[to]+cost)+minGain > b.getUtilization(from, b.totals[from]) ||
		b.getUtilization(to, b.totals[to])+minGain > b.getUtilization(from, b.totals[from]-cost) {
		return false
	}
	b.movePartition(from, index, to)
	return true
}
