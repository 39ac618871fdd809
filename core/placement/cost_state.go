package placement

import (
	"container/heap"
	"slices"
	"sort"
)

// costState is an assignment with the total cost of each worker. Its moves can be undone.
type costState struct {
	costShares
	workers []Worker
	targets []int32
	totals  []int64 // by worker
	// movable has each worker's partitions that are not pinned and have not moved in this plan. A list is
	// sorted on first use.
	movable  [][]costKey
	isSorted []bool
	// maxFixedCosts is, by worker, the highest cost among its other partitions.
	maxFixedCosts []int64
	// receivers has the available workers: those with capacity first, and then by descending headroom.
	receivers workerHeap
	// wasEmpty marks the workers that began with no partition. Moves to them are exempt from the move budget.
	wasEmpty      []bool
	budgetedCount int // the moves in journal that count toward the move budget
	journal       []costMove
}

type costMove struct {
	key                  costKey
	from, to             int32
	previousMaxFixedCost int64 // of the worker to
}

// newCostState retains pl.workers and pl.targets, and modifies them.
func newCostState(pl *planner) *costState {
	pl.countLoads(pl.targets)
	workerCount := len(pl.workers)
	s := &costState{
		costShares: computeCostShares(pl.workers, pl.costs, pl.targets),
		workers:    pl.workers, targets: pl.targets, totals: sumCosts(pl.costs, pl.targets, workerCount),
		movable: make([][]costKey, workerCount), isSorted: make([]bool, workerCount),
		maxFixedCosts: make([]int64, workerCount), wasEmpty: make([]bool, workerCount),
	}
	s.receivers = workerHeap{isBefore: s.isBetterReceiver, positions: make([]heapPosition, workerCount)}
	backing := make([]costKey, len(pl.targets))
	for i, w := range pl.workers {
		s.movable[i], backing, s.wasEmpty[i] = backing[:0:w.Load], backing[w.Load:], w.Load == 0
		if w.IsAvailable() {
			heap.Push(&s.receivers, int32(i))
		}
	}
	for p, w := range pl.targets {
		switch {
		case w == None:
		case pl.getPin(p) != None:
			s.maxFixedCosts[w] = max(s.maxFixedCosts[w], pl.costs[p])
		default:
			s.movable[w] = append(s.movable[w], newCostKey(pl.costs[p], p))
		}
	}
	return s
}

func (s *costState) isBetterReceiver(a, b int32) bool {
	if isFull := s.workers[a].IsFull(); isFull != s.workers[b].IsFull() {
		return !isFull
	}
	difference := (s.shares[a] - s.totals[a]) - (s.shares[b] - s.totals[b])
	return difference > 0 || difference == 0 && a < b
}

// listMovable returns w's movable partitions in ascending order of cost.
func (s *costState) listMovable(w int32) []costKey {
	if !s.isSorted[w] {
		slices.Sort(s.movable[w])
		s.isSorted[w] = true
	}
	return s.movable[w]
}

// countUpTo returns the number of sorted keys whose cost is at most limit.
func countUpTo(keys []costKey, limit int64) int {
	return sort.Search(len(keys), func(i int) bool { return keys[i].cost() > limit })
}

func (s *costState) getMaxMovableCost(w int32) int64 {
	if keys := s.listMovable(w); len(keys) > 0 {
		return keys[len(keys)-1].cost()
	}
	return 0
}

func (s *costState) getMaxCost(w int32) int64 { return max(s.maxFixedCosts[w], s.getMaxMovableCost(w)) }

// getIsolatedCost returns the cost of the hot partition that w should hold alone, or 0.
func (s *costState) getIsolatedCost(w int32) int64 {
	if len(s.hotCosts) == 0 || s.totals[w] < s.hotCosts[len(s.hotCosts)-1] {
		return 0
	}
	if cost := s.getMaxCost(w); s.isIsolatedOn(cost, s.workers[w].Weight) {
		return cost
	}
	return 0
}

// getUtilization returns the utilization that w would have with the given total cost.
func (s *costState) getUtilization(w int32, total int64) int64 {
	return multiplyDivide(total, fullUtilization, s.shares[w])
}

// getCostAt returns w's total cost at utilization.
func (s *costState) getCostAt(w int32, utilization int64) int64 {
	return multiplyDivide(s.shares[w], utilization, fullUtilization)
}

// movePartition moves the partition at index in listMovable(from).
func (s *costState) movePartition(from int32, index int, to int32) {
	move := costMove{key: s.movable[from][index], from: from, to: to, previousMaxFixedCost: s.maxFixedCosts[to]}
	s.movable[from] = slices.Delete(s.movable[from], index, index+1)
	s.maxFixedCosts[to] = max(s.maxFixedCosts[to], move.key.cost())
	s.transferCost(move.key, from, to)
	s.journal = append(s.journal, move)
	if !s.wasEmpty[to] {
		s.budgetedCount++
	}
}

func (s *costState) transferCost(key costKey, from, to int32) {
	s.targets[key.index()] = to
	s.totals[from] -= key.cost()
	s.workers[from].Load--
	s.receivers.positions[from].updateWorker(false)
	s.totals[to] += key.cost()
	s.workers[to].Load++
	s.receivers.positions[to].updateWorker(false)
}

// undoMoves reverts the moves after the first moveCount.
func (s *costState) undoMoves(moveCount int) {
	for _, move := range slices.Backward(s.journal[moveCount:]) {
		index, _ := slices.BinarySearch(s.movable[move.from], move.key)
		s.movable[move.from] = slices.Insert(s.movable[move.from], index, move.key)
		s.maxFixedCosts[move.to] = move.previousMaxFixedCost
		s.transferCost(move.key, move.to, move.from)
		if !s.wasEmpty[move.to] {
			s.budgetedCount--
		}
	}
	s.journal = s.journal[:moveCount]
}

// redoMove applies a move that undoMoves reverted.
func (s *costState) redoMove(move costMove) {
	index, _ := slices.BinarySearch(s.movable[move.from], move.key)
	s.movePartition(move.from, index, move.to)
}
