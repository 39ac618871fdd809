package placement

import (
	"cmp"
	"slices"
)

// Failover assigns orphaned partitions one at a time, and moves no other partition.
//
// If the group was balanced before workers left, it is balanced once every orphan is assigned, unless
// the remaining workers' new floors require more partitions than were orphaned. No assignment of
// orphans can balance that case, which requires unequal weights: some workers keep a rounded-up share
// while the floors of others rise.
type Failover struct {
	workers []Worker
	shares  []Share
	// spareCount is the number of orphans not needed to bring workers up to their floors. Only these may round
	// a share up; otherwise a standby could take a partition that another worker needs to reach its floor.
	spareCount int
	queues     *candidateQueues
}

// NewFailover returns a Failover for workers, whose loads must exclude the orphans. It does not retain
// or modify the slice.
func NewFailover(workers []Worker, partitionCount int) *Failover {
	f := &Failover{
		workers:    slices.Clone(workers),
		shares:     ComputeShares(workers, partitionCount),
		spareCount: partitionCount,
	}
	for i, w := range workers {
		if w.IsEligible() {
			f.spareCount -= max(w.Load, f.shares[i].Floor)
		}
	}
	f.shareAmongLastResorts(partitionCount)
	f.queues = newCandidateQueues(f.workers, f.hasLargerDeficit)
	return f
}

// shareAmongLastResorts gives LastResort workers the shares that they would have if they were not restricted,
// so that the orphans assigned to them are divided by weight.
func (f *Failover) shareAmongLastResorts(partitions int) {
	isLastResort := func(w Worker) bool { return w.Restricted && w.LastResort }
	if !slices.ContainsFunc(f.workers, isLastResort) {
		return
	}
	unrestricted := slices.Clone(f.workers)
	for i, w := range unrestricted {
		unrestricted[i].Restricted = w.Restricted && !w.LastResort
	}
	for i, share := range ComputeShares(unrestricted, partitions) {
		if isLastResort(f.workers[i]) {
			f.shares[i] = share
		}
	}
}

// AssignOrphan selects the worker for one orphan and increments its load. The order of preference is that of
// candidateQueues.selectWorker: workers are ordered by quota deficit, and the newest revision and the standby are
// preferred only while under quota. Either argument may be None.
func (f *Failover) AssignOrphan(standby, excluded int32) int32 {
	w := f.queues.selectWorker(standby, excluded, f.isUnderQuota, f.isUnderQuota)
	if w == None {
		return None
	}
	if f.workers[w].Restricted || f.workers[w].Load >= f.shares[w].Floor {
		f.spareCount--
	}
	f.workers[w].Load++
	f.queues.positions[w].updateWorker(f.workers[w].IsFull())
	return w
}

func (f *Failover) isUnderQuota(w int32) bool {
	load, share := f.workers[w].Load, f.shares[w]
	return load < share.Floor || load < share.Ceil() && f.spareCount > 0
}

// hasLargerDeficit reports whether a is further below its quota than b.
func (f *Failover) hasLargerDeficit(a, b int32) bool {
	return cmp.Or(
		cmp.Compare(f.shares[a].Floor-f.workers[a].Load, f.shares[b].Floor-f.workers[b].Load),
		cmp.Compare(f.shares[a].Fraction, f.shares[b].Fraction),
		cmp.Compare(f.workers[a].Rank, f.workers[b].Rank),
		cmp.Compare(b, a),
	) > 0
}
