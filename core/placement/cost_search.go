package placement

import (
	"math"
	"slices"
)

const (
	// acceptableMoveCount is the number of further moves for which no alternative is tried.
	acceptableMoveCount = 3
	maxForcedMoves      = 3
	// maxSwapCandidates is how many of a worker's largest partitions are tried in swaps with each other worker.
	maxSwapCandidates = 16
	// maxCandidateWorkers is how many workers are tried for a swap or a forced move.
	maxCandidateWorkers = 31
)

// goalSearch looks for the shortest series of moves that brings source to the utilization goal, and leaves no
// receiver above it.
type goalSearch struct {
	*costBalancer
	source              int32
	goal, minForcedCost int64
	start               int        // the length of the journal before the search
	best                []costMove // nil until a solution is found
	// isDirect is set if best has no forced move, so that each of its steps is an improvement.
	isDirect bool
}

// reachGoal applies the result of a goalSearch, and reports whether there was one. A direct solution is cut short at
// the move budget. Another may exceed it, because a part of it would make the imbalance worse.
func (b *costBalancer) reachGoal(source int32, goal int64) bool {
	s := goalSearch{costBalancer: b, source: source, goal: goal, start: len(b.journal)}
	// A forced move is tried only for a partition that is a large part of both the share and the excess.
	s.minForcedCost = max(b.shares[source]/4, (b.totals[source]-b.shares[source])/16)
	hasLargePartition := b.getMaxMovableCost(source) >= s.minForcedCost
	if !hasLargePartition && b.shedCost(source, goal, math.MaxInt) {
		s.trimToBudget()
		return true
	}
	b.undoMoves(s.start)
	s.searchSolutions(0)
	for _, move := range s.best {
		b.redoMove(move)
	}
	if s.isDirect {
		s.trimToBudget()
	}
	return s.best != nil
}

// trimToBudget undoes the moves of a direct solution that exceed the move budget, but never half of a swap.
func (s *goalSearch) trimToBudget() {
	end, budgetedCount := len(s.journal), s.budgetedCount
	for end > s.start+1 && budgetedCount > s.moveBudget {
		end--
		if !s.wasEmpty[s.journal[end].to] {
			budgetedCount--
		}
	}
	if end < len(s.journal) && s.journal[end].to == s.source {
		end++
	}
	s.undoMoves(end)
}

// searchSolutions tries to move the source's partitions into other workers' headroom, and then to force one of its two
// largest onto a worker that sheds smaller ones. It leaves the state unchanged.
func (s *goalSearch) searchSolutions(forcedCount int) {
	moveCount := len(s.journal)
	if s.shedCost(s.source, s.goal, s.getMaxLength()) {
		s.best, s.isDirect = slices.Clone(s.journal[s.start:]), forcedCount == 0
	}
	s.undoMoves(moveCount)
	if forcedCount == maxForcedMoves || s.best != nil && len(s.best) <= moveCount-s.start+acceptableMoveCount {
		return
	}
	minCost := s.minForcedCost
	if s.best == nil && forcedCount == 0 { // a smaller partition is a last resort
		minCost /= 4
	}
	keys := s.listMovable(s.source)
	for index := len(keys) - 1; index >= max(0, len(keys)-2) && keys[index].cost() >= minCost; index-- {
		for _, to := range s.listForcedReceivers(s.source, keys[index].cost(), s.goal) {
			s.movePartition(s.source, index, to)
			if s.shedCost(to, s.goal, s.getMaxLength()) {
				s.searchSolutions(forcedCount + 1)
			}
			s.undoMoves(moveCount)
		}
	}
}

// getMaxLength returns the longest journal that would improve on the best solution.
func (s *goalSearch) getMaxLength() int {
	if s.best == nil {
		return math.MaxInt
	}
	return s.start + len(s.best) - 1
}

// listCandidates returns the top of the heap of receivers, which is roughly those with the most headroom.
func (b *costBalancer) listCandidates() []int32 {
	candidates := b.receivers.workers[:min(len(b.receivers.workers), maxCandidateWorkers)]
	b.searchSteps += len(candidates)
	return candidates
}

// listForcedReceivers returns up to three workers that might hold a partition of from within goal, after
// shedding others: those with the most headroom, the fewest partitions, and the smallest largest partition.
func (b *costBalancer) listForcedReceivers(from int32, cost, goal int64) []int32 {
	best, bestScores := [...]int32{None, None, None}, [3]int64{}
	for _, w := range b.listCandidates() {
		worker := &b.workers[w]
		if w == from || worker.IsFull() {
			continue
		}
		fits := b.maxFixedCosts[w]+cost <= b.getCostAt(w, goal) || b.maxFixedCosts[w] == 0 && b.isIsolatedOn(cost, worker.Weight)
		if !fits || b.getIsolatedCost(w) > 0 {
			continue
		}
		for criterion, score := range [...]int64{b.totals[w] - b.shares[w], int64(worker.Load), b.getMaxCost(w) - b.shares[w]} {
			if best[criterion] == None || score < bestScores[criterion] {
				best[criterion], bestScores[criterion] = w, score
			}
		}
	}
	if best[0] == None {
		return nil
	}
	slices.Sort(best[:])
	return slices.Compact(best[:])
}

// shedCost moves and swaps partitions from w until it is within goal, and reports whether it is. It gives up when
// the journal would exceed maxLength.
func (b *costBalancer) shedCost(w int32, goal int64, maxLength int) bool {
	for {
		excess := b.totals[w] - max(b.getCostAt(w, goal), b.getIsolatedCost(w))
		if excess <= 0 {
			return len(b.journal) <= maxLength
		}
		if len(b.journal) >= maxLength || b.searchSteps >= maxSearchSteps {
			return false
		}
		b.searchSteps++
		best := b.findMove(w, excess, goal)
		// A swap is two moves, so it must do much more than the single move. It cannot help a hot partition's worker.
		if best.relief < excess && best.relief*8 < b.getMaxMovableCost(w) && b.getIsolatedCost(w) == 0 {
			if swap := b.findSwap(w, excess, goal, 2*best.relief); swap.relief > 0 {
				best = swap
			}
		}
		if best.relief == 0 {
			return false
		}
		b.movePartition(w, best.index, best.to)
		if best.isSwap {
			b.movePartition(best.to, best.returnIndex, w)
		}
	}
}

// exchange moves the partition at index to the worker to. A swap also moves back that worker's partition at
// returnIndex. relief is the cost that the source loses, or 0 if there is no exchange.
type exchange struct {
	relief             int64
	to                 int32
	index, returnIndex int
	isSwap             bool
}

// findMove returns the smallest partition that removes excess from w and fits the worker with the most
// headroom, or else the largest that fits.
func (b *costBalancer) findMove(w int32, excess, goal int64) exchange {
	to := b.receivers.peekExcluding(w)
	if to == None || b.workers[to].IsFull() {
		return exchange{}
	}
	keys := b.listMovable(w)
	keys = keys[:countUpTo(keys, b.getCostAt(to, goal)-b.totals[to])]
	if len(keys) == 0 {
		return exchange{}
	}
	index := min(countUpTo(keys, excess-1), len(keys)-1)
	return exchange{relief: keys[index].cost(), to: to, index: index}
}

// findSwap returns the first swap that removes excess from w, or else the one with the most relief, if that
// exceeds minRelief.
func (b *costBalancer) findSwap(w int32, excess, goal, minRelief int64) (best exchange) {
	keys := b.listMovable(w)
	for _, to := range b.listCandidates() {
		headroom := b.getCostAt(to, goal) - b.totals[to]
		if to == w || headroom <= minRelief {
			continue
		}
		others := b.listMovable(to)
		for index := len(keys) - 1; index >= max(0, len(keys)-maxSwapCandidates); index-- {
			b.searchSteps++
			cost := keys[index].cost()
			if cost <= minRelief {
				break
			}
			returnIndex := countUpTo(others, cost-headroom-1)
			if returnIndex == len(others) || cost-others[returnIndex].cost() <= minRelief {
				continue
			}
			minRelief = cost - others[returnIndex].cost()
			best = exchange{relief: minRelief, to: to, index: index, returnIndex: returnIndex, isSwap: true}
			if minRelief >= excess {
				return best
			}
		}
	}
	return best
}
