package placement

import (
	"cmp"
	"slices"
)

// assignStandbys distributes each worker's partitions among the other unrestricted workers by weight,
// rounding up in other zones first. It keeps each existing standby that fits this distribution.
func (pl *planner) assignStandbys() {
	pl.countLoads(pl.targets)
	partitionsByOwner := make([][]int32, len(pl.workers))
	backing := make([]int32, len(pl.targets))
	for i, w := range pl.workers {
		partitionsByOwner[i], backing = backing[:0:w.Load], backing[w.Load:]
	}
	for p, w := range pl.targets {
		if w == None {
			pl.standbys[p] = None
		} else {
			partitionsByOwner[w] = append(partitionsByOwner[w], int32(p))
		}
	}
	s := newStandbyAssigner(pl)
	for owner, partitions := range partitionsByOwner {
		if len(partitions) > 0 {
			s.distributePartitions(int32(owner), partitions)
		}
	}
}

// preferStandbyByAffinity selects the standby of a group's only partition by rendezvous hashing, in another zone
// if there is one. Otherwise all such groups on one worker would fail over to the same standby.
func (pl *planner) preferStandbyByAffinity() {
	if len(pl.targets) != 1 || pl.targets[0] == None {
		return
	}
	owner := pl.targets[0]
	var bestScore uint64
	for i, w := range pl.workers {
		score := w.Affinity >> 1
		if w.Zone != pl.workers[owner].Zone {
			score |= 1 << 63
		}
		if int32(i) != owner && w.IsAvailable() && w.Affinity != 0 && score > bestScore {
			pl.standbys[0], bestScore = int32(i), score
		}
	}
}

// standbyAssigner assigns standbys for one owner at a time, in time proportional to that owner's partition
// count and not to the worker count.
type standbyAssigner struct {
	*planner
	totalWeight int64   // sum over all available workers
	byWeight    []int32 // available workers, by descending weight
	ring        []int32 // available workers, grouped by zone
	// localRanges and remoteRanges are, by zone, the ranges of ring inside and outside that zone.
	localRanges, remoteRanges []ringRange
	shares                    []standbyShare // by worker
	owner                     int32          // the worker whose partitions are being distributed
	unassigned                []int32        // owner's partitions that need a new standby
}

// ringRange is a range of ring. cursor persists across owners, so that owners with few partitions do not all
// select the same standbys.
type ringRange struct{ start, length, cursor int }

// standbyShare is one standby's share of an owner's partitions.
type standbyShare struct {
	owner   int32 // the owner for which the other fields are valid
	deficit int32 // partitions still needed to reach the share's floor
	isFinal bool  // the share is an integer, or has been rounded up
}

func newStandbyAssigner(pl *planner) *standbyAssigner {
	s := &standbyAssigner{planner: pl, shares: make([]standbyShare, len(pl.workers))}
	for _, workers := range pl.zones {
		start := len(s.ring)
		for _, w := range workers {
			s.shares[w].owner = None
			if pl.workers[w].IsAvailable() {
				s.ring = append(s.ring, w)
				s.totalWeight += int64(pl.workers[w].Weight)
			}
		}
		s.localRanges = append(s.localRanges, ringRange{start: start, length: len(s.ring) - start})
	}
	for _, local := range s.localRanges {
		s.remoteRanges = append(s.remoteRanges, ringRange{start: local.start + local.length, length: len(s.ring) - local.length})
	}
	s.byWeight = slices.Clone(s.ring)
	slices.SortFunc(s.byWeight, func(a, b int32) int {
		return cmp.Or(cmp.Compare(pl.workers[b].Weight, pl.workers[a].Weight), cmp.Compare(a, b))
	})
	return s
}

// getShare returns w's share for the current owner, lazily initialized to a share between zero and one.
func (s *standbyAssigner) getShare(w int32) *standbyShare {
	workerShare := &s.shares[w]
	if workerShare.owner != s.owner {
		*workerShare = standbyShare{owner: s.owner, isFinal: w == s.owner}
	}
	return workerShare
}

func (s *standbyAssigner) distributePartitions(owner int32, partitions []int32) {
	s.owner = owner
	zone, weight := s.zoneByWorker[owner], s.totalWeight
	if s.workers[owner].IsAvailable() {
		weight -= int64(s.workers[owner].Weight)
	}
	if weight == 0 {
		for _, p := range partitions {
			s.standbys[p] = None
		}
		return
	}

	// Excluding owner, at most len(partitions) workers have a share of one or more.
	remainderCount, roundableRemoteCount := len(partitions), s.remoteRanges[zone].length
	wholeShareWorkers := s.byWeight
	for i, w := range s.byWeight {
		share := int64(len(partitions)) * int64(s.workers[w].Weight)
		if share < weight {
			wholeShareWorkers = wholeShareWorkers[:i]
			break
		}
		if w == owner {
			continue
		}
		workerShare := s.getShare(w)
		workerShare.deficit, workerShare.isFinal = int32(share/weight), share%weight == 0
		remainderCount -= int(workerShare.deficit)
		if workerShare.isFinal && s.zoneByWorker[w] != zone {
			roundableRemoteCount--
		}
	}
	remoteCount := min(remainderCount, roundableRemoteCount)
	localCount := remainderCount - remoteCount

	s.unassigned = s.unassigned[:0]
	for _, p := range partitions {
		if !s.retainStandby(s.standbys[p], &localCount, &remoteCount) {
			s.unassigned = append(s.unassigned, p)
		}
	}
	unassigned := s.unassigned
	assignStandby := func(w int32) { s.standbys[unassigned[0]], unassigned = w, unassigned[1:] }
	for _, w := range wholeShareWorkers {
		for range s.getShare(w).deficit {
			assignStandby(w)
		}
	}
	for range remoteCount {
		assignStandby(s.roundUpNext(&s.remoteRanges[zone]))
	}
	for range localCount {
		assignStandby(s.roundUpNext(&s.localRanges[zone]))
	}
}

// retainStandby counts one partition toward standby's share, and reports whether it fit. localCount and
// remoteCount are the remainders left for the owner's zone and for other zones.
func (s *standbyAssigner) retainStandby(standby int32, localCount, remoteCount *int) bool {
	if standby == None || !s.workers[standby].IsAvailable() {
		return false
	}
	workerShare := s.getShare(standby)
	if workerShare.deficit > 0 {
		workerShare.deficit--
		return true
	}
	remainders := remoteCount
	if s.zoneByWorker[standby] == s.zoneByWorker[s.owner] {
		remainders = localCount
	}
	if workerShare.isFinal || *remainders == 0 {
		return false
	}
	workerShare.isFinal = true
	*remainders--
	return true
}

// roundUpNext rounds up the next fractional share in range a, and returns its worker. Such a share exists,
// because fractional shares outnumber remainders.
func (s *standbyAssigner) roundUpNext(a *ringRange) int32 {
	for {
		w := s.ring[(a.start+a.cursor)%len(s.ring)]
		a.cursor = (a.cursor + 1) % a.length
		if workerShare := s.getShare(w); !workerShare.isFinal {
			workerShare.isFinal = true
			return w
		}
	}
}
