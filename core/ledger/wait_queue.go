package ledger

import (
	"math"

	"github.com/doyen/doyen/proto/assignment"
)

// A partition whose holder is not its target waits in a queue for the limit that blocks it, so that an entry
// that frees some of a limit finds the partitions to act on without scanning the group. Queues are in index
// order and derived from the state, so the outcome equals that of a scan.

type queueID uint32

const (
	noQueue            queueID = iota
	moveQueue                  // waits for hasMoveBudget
	preparationQueue           // an urgent move, which waits for hasPreparationBudget
	firstCapacityQueue         // plus a slot: unowned, and waits for that worker to accept it
)

func getCapacityQueue(slot int32) queueID { return firstCapacityQueue + queueID(slot) }

func (q queueID) buildKey(p int) uint64 { return uint64(q)<<32 | uint64(p) }

// selectQueue returns the queue of partition p, for which no grant or revocation is due.
func (g *group) selectQueue(p int) queueID {
	switch holder, target := g.Holders[p], g.Targets[p]; {
	case holder == target || g.Revoking[p] || g.isPreparing(p):
		return noQueue
	case holder == assignment.NoWorker:
		return getCapacityQueue(target)
	case isMoveUrgent(g.Workers[holder]):
		return preparationQueue
	}
	return moveQueue
}

func (g *group) setQueue(p int, queue queueID) {
	state := &g.partitions[p]
	if state.queue == queue {
		return
	}
	if state.queue != noQueue {
		g.waiting.Delete(state.queue.buildKey(p))
	}
	if queue != noQueue {
		g.waiting.Insert(queue.buildKey(p))
	}
	state.queue = queue
}

// peekQueue returns the first partition in queue, or math.MaxInt if it is empty.
func (g *group) peekQueue(queue queueID) int {
	first := math.MaxInt
	g.waiting.Ascend(queue.buildKey(0), func(key uint64) bool {
		if queueID(key>>32) == queue {
			first = int(uint32(key))
		}
		return false
	})
	return first
}

// appendGrantable appends to list as many partitions that wait for slot as that worker can accept.
func (g *group) appendGrantable(list []uint32, slot int32) []uint32 {
	queue, remaining := getCapacityQueue(slot), g.getFreeCapacity(slot)
	g.waiting.Ascend(queue.buildKey(0), func(key uint64) bool {
		if queueID(key>>32) != queue || remaining <= 0 {
			return false
		}
		list, remaining = append(list, uint32(key)), remaining-1
		return true
	})
	return list
}

// findQueuedMove returns the first queued move that can start, or math.MaxInt.
func (g *group) findQueuedMove() int {
	switch {
	case g.waiting.Len() == 0 || !g.hasPreparationBudget():
		return math.MaxInt
	case g.hasMoveBudget():
		return min(g.peekQueue(preparationQueue), g.peekQueue(moveQueue))
	}
	return g.peekQueue(preparationQueue)
}
