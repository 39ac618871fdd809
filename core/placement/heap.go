package placement

import "container/heap"

// workerHeap is a heap of workers that can update or remove any member.
type workerHeap struct {
	isBefore func(a, b int32) bool
	workers  []int32
	// positions is indexed by worker. Heaps with disjoint members may share it.
	positions []heapPosition
}

// heapPosition locates a worker in its heap. queue is nil if the worker is in none.
type heapPosition struct {
	queue *workerHeap
	index int
}

// peekExcluding returns the first worker other than excluded, or None.
func (q *workerHeap) peekExcluding(excluded int32) int32 {
	if len(q.workers) > 0 && q.workers[0] != excluded {
		return q.workers[0]
	}
	// The second element in heap order is one of the root's two children.
	switch {
	case len(q.workers) < 2:
		return None
	case len(q.workers) > 2 && q.Less(2, 1):
		return q.workers[2]
	}
	return q.workers[1]
}

// updateWorker restores the heap order after w's key changed, or removes w.
func (position heapPosition) updateWorker(remove bool) {
	if remove {
		heap.Remove(position.queue, position.index)
	} else {
		heap.Fix(position.queue, position.index)
	}
}

func (q *workerHeap) Len() int { return len(q.workers) }

func (q *workerHeap) Less(i, j int) bool { return q.isBefore(q.workers[i], q.workers[j]) }

func (q *workerHeap) Swap(i, j int) {
	q.workers[i], q.workers[j] = q.workers[j], q.workers[i]
	q.positions[q.workers[i]].index = i
	q.positions[q.workers[j]].index = j
}

func (q *workerHeap) Push(x any) {
	w := x.(int32)
	q.positions[w] = heapPosition{q, len(q.workers)}
	q.workers = append(q.workers, w)
}

func (q *workerHeap) Pop() any {
	last := len(q.workers) - 1
	w := q.workers[last]
	q.workers = q.workers[:last]
	q.positions[w] = heapPosition{}
	return w
}

// candidateQueues holds every worker that can take an orphan, in exactly one queue.
type candidateQueues struct {
	newest, older, lastResort workerHeap // by revision; lastResort has the restricted workers
	positions                 []heapPosition
}

func newCandidateQueues(workers []Worker, isBefore func(a, b int32) bool) *candidateQueues {
	empty := workerHeap{isBefore: isBefore, positions: make([]heapPosition, len(workers))}
	q := &candidateQueues{empty, empty, empty, empty.positions}
	var newestRank uint64
	for _, w := range workers {
		if w.IsAvailable() {
			newestRank = max(newestRank, w.Rank)
		}
	}
	for i, w := range workers {
		switch {
		case !w.IsEligible() || w.IsFull():
		case !w.Restricted && w.Rank == newestRank:
			heap.Push(&q.newest, int32(i))
		case !w.Restricted:
			heap.Push(&q.older, int32(i))
		case w.LastResort:
			heap.Push(&q.lastResort, int32(i))
		}
	}
	return q
}

func (q *candidateQueues) hasCapacity(w int32) bool {
	return w >= 0 && int(w) < len(q.positions) && q.positions[w].queue != nil
}

// selectWorker returns the first of these that has capacity, or None:
//
//  1. if revisions are mixed, the first worker of the newest revision, if acceptsNewest;
//  2. standby, if acceptsStandby;
//  3. the first available worker;
//  4. a LastResort worker;
//  5. excluded, which the other steps skip.
func (q *candidateQueues) selectWorker(standby, excluded int32, acceptsNewest, acceptsStandby func(w int32) bool) int32 {
	first, older := q.newest.peekExcluding(excluded), q.older.peekExcluding(excluded)
	if q.older.Len() > 0 && first != None && acceptsNewest(first) {
		return first
	}
	if standby != excluded && q.hasCapacity(standby) && q.positions[standby].queue != &q.lastResort && acceptsStandby(standby) {
		return standby
	}
	if first == None || older != None && q.older.isBefore(older, first) {
		first = older
	}
	for _, w := range [...]int32{first, q.lastResort.peekExcluding(excluded), excluded} {
		if q.hasCapacity(w) {
			return w
		}
	}
	return None
}
