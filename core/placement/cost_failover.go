package placement

import (
	"cmp"
	"slices"
)

// rolloutUtilization is the utilization up to which a worker of the newest revision takes orphans. It exceeds
// startUtilization, so that a replacement takes all of a balanced worker's partitions.
const rolloutUtilization = 11_000

// Orphan is a partition that needs a target. Excluded, which may be None, is used only if no other worker
// has capacity.
type Orphan struct {
	Partition int
	Excluded  int32
}

// assignOrphansByCost sets the targets of orphans, in descending order of cost, with the preferences of
// Failover.AssignOrphan. The workers' Load must be current; it is updated.
func assignOrphansByCost(workers []Worker, costs []int64, targets, standbys []int32, orphans []Orphan) {
	shares, totals := computeCostShares(workers, costs, targets).shares, sumCosts(costs, targets, len(workers))
	queues := newCandidateQueues(workers, func(a, b int32) bool {
		if difference := (shares[a] - totals[a]) - (shares[b] - totals[b]); difference != 0 {
			return difference > 0
		}
		return cmp.Or(cmp.Compare(workers[b].Rank, workers[a].Rank), cmp.Compare(a, b)) < 0
	})
	order := make([]costKey, len(orphans))
	for i, o := range orphans {
		order[i] = newCostKey(costs[o.Partition], len(orphans)-1-i)
	}
	slices.Sort(order)
	for _, key := range slices.Backward(order) {
		o, cost := orphans[len(orphans)-1-key.index()], key.cost()
		acceptsNewest := func(w int32) bool {
			return totals[w] == 0 || totals[w]+cost <= multiplyDivide(shares[w], rolloutUtilization, fullUtilization)
		}
		acceptsStandby := func(w int32) bool {
			return totals[w]+cost <= multiplyDivide(shares[w], stopUtilization, fullUtilization)
		}
		w := queues.selectWorker(standbys[o.Partition], o.Excluded, acceptsNewest, acceptsStandby)
		targets[o.Partition] = w
		if w != None {
			totals[w] += cost
			workers[w].Load++
			queues.positions[w].updateWorker(workers[w].IsFull())
		}
	}
}

// costKey packs a cost and an index, so that integer order is by cost and then by index.
type costKey uint64

func newCostKey(cost int64, index int) costKey { return costKey(cost)<<32 | costKey(index) }

func (k costKey) cost() int64 { return int64(k >> 32) }

func (k costKey) index() int { return int(uint32(k)) }
