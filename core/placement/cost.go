package placement

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
	"sort"
)

// A utilization is a worker's total cost divided by its share, in units of 1/fullUtilization.
const fullUtilization = 10_000

// multiplyDivide returns a*b/divisor without intermediate overflow, saturated at math.MaxInt64/4 so that
// results can be added. a and b must not be negative, and divisor must be positive.
func multiplyDivide(a, b, divisor int64) int64 {
	const limit = math.MaxInt64 / 4
	high, low := bits.Mul64(uint64(a), uint64(b))
	if high >= uint64(divisor) {
		return limit
	}
	quotient, _ := bits.Div64(high, low, uint64(divisor))
	return int64(min(quotient, limit))
}

// resolveCosts returns partitionCount positive costs, in which an unmeasured partition has the mean of the
// measured ones. It returns nil if none is measured.
func resolveCosts(committed []uint32, partitionCount int) []int64 {
	committed = committed[:min(len(committed), partitionCount)]
	var total, measuredCount int64
	for _, cost := range committed {
		if cost > 0 {
			total, measuredCount = total+int64(cost), measuredCount+1
		}
	}
	if measuredCount == 0 {
		return nil
	}
	costs := slices.Repeat([]int64{total / measuredCount}, partitionCount)
	for p, cost := range committed {
		if cost > 0 {
			costs[p] = int64(cost)
		}
	}
	return costs
}

// costShares divides a group's cost among its available workers by weight. A hot partition, one whose cost
// exceeds every share, counts as having a worker to itself, and the other workers divide the remaining cost.
type costShares struct {
	shares []int64 // by worker; at least 1
	// hotCosts is in descending order. hotWeights has the weight of the worker that each one counts as having.
	hotCosts   []int64
	hotWeights []uint32
}

// computeCostShares excludes the partitions whose target is restricted, because they do not move.
func computeCostShares(workers []Worker, costs []int64, targets []int32) costShares {
	var totalCost, maxCost int64
	sharedCosts := make([]int64, 0, len(costs))
	for p, cost := range costs {
		if w := targets[p]; cost > 0 && (w == None || !workers[w].Restricted) {
			sharedCosts, totalCost, maxCost = append(sharedCosts, cost), totalCost+cost, max(maxCost, cost)
		}
	}
	weights, totalWeight := listAvailableWeights(workers)
	isHot := func(cost int64) bool {
		return len(weights) > 1 && cost > multiplyDivide(totalCost, int64(weights[0]), totalWeight)
	}
	result := costShares{shares: make([]int64, len(workers))}
	if isHot(maxCost) {
		slices.Sort(sharedCosts)
		for _, cost := range slices.Backward(sharedCosts) {
			if !isHot(cost) {
				break
			}
			result.hotCosts, result.hotWeights = append(result.hotCosts, cost), append(result.hotWeights, weights[0])
			totalCost, totalWeight, weights = totalCost-cost, totalWeight-int64(weights[0]), weights[1:]
		}
	}
	for i, w := range workers {
		result.shares[i] = max(1, multiplyDivide(totalCost, int64(w.Weight), max(1, totalWeight)))
	}
	return result
}

// listAvailableWeights returns the weights of the available workers in descending order, and their sum.
func listAvailableWeights(workers []Worker) (weights []uint32, totalWeight int64) {
	for _, w := range workers {
		if w.IsAvailable() {
			weights, totalWeight = append(weights, w.Weight), totalWeight+int64(w.Weight)
		}
	}
	slices.SortFunc(weights, func(a, b uint32) int { return cmp.Compare(b, a) })
	return weights, totalWeight
}

// isIsolatedOn reports whether cost is that of a hot partition that no available worker heavier than weight
// is left to take.
func (s costShares) isIsolatedOn(cost int64, weight uint32) bool {
	count := sort.Search(len(s.hotCosts), func(i int) bool { return s.hotCosts[i] < cost })
	return count > 0 && s.hotCosts[count-1] == cost && weight >= s.hotWeights[count-1]
}

// sumCosts returns the total cost of the partitions of each of workerCount workers.
func sumCosts(costs []int64, targets []int32, workerCount int) []int64 {
	totals := make([]int64, workerCount)
	for p, w := range targets {
		if w != None {
			totals[w] += costs[p]
		}
	}
	return totals
}

// listHotPartitions returns the partitions whose cost exceeds the largest share by more than 5%.
// Workers beyond the partition count have no share here, since no assignment can use them.
func listHotPartitions(workers []Worker, costs []int64) (partitions []int) {
	weights, _ := listAvailableWeights(workers)
	if len(weights) == 0 || len(costs) == 0 {
		return nil
	}
	var totalCost, totalWeight int64
	for _, cost := range costs {
		totalCost += cost
	}
	for _, weight := range weights[:min(len(weights), len(costs))] {
		totalWeight += int64(weight)
	}
	limit := multiplyDivide(totalCost, int64(weights[0])*105, totalWeight*100)
	for p, cost := range costs {
		if cost > limit {
			partitions = append(partitions, p)
		}
	}
	slices.SortStableFunc(partitions, func(a, b int) int { return cmp.Compare(costs[b], costs[a]) })
	return partitions
}
