package placement

import (
	"slices"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// maxSmallGroupSize is the largest table whose partitions are spread across groups.
const maxSmallGroupSize = 64

// IsSmall reports whether t is a small group. A plan rounds each worker's share of a group up or down, and
// groups that have the same workers would all round up for the same ones. SpreadCounts corrects that.
func IsSmall(t *assignment.Table) bool { return len(t.Targets) <= maxSmallGroupSize }

// SpreadCounts has, by worker name, the number of partitions of small groups that have that worker as their target.
type SpreadCounts map[string]int

// AddTargets adds delta to the count of each worker in targets, which are slots of t.
func (c SpreadCounts) AddTargets(t *assignment.Table, targets []int32, delta int) {
	for _, w := range targets {
		if w != None {
			c[t.WorkerName(w)] += delta
		}
	}
}

// SpreadPlan returns plan, a valid plan for the small group t, with the changes that even out c. It updates c,
// which must count t's present targets.
//
// A partition that is about to move goes to the worker with the lowest count. One that is not moves only from a worker
// above the mean, to a worker that has joined since t's last plan or is far below the mean. So a worker that joins
// takes its share and no more, and a lone group never changes.
func (c SpreadCounts) SpreadPlan(t *assignment.Table, plan *pb.Plan) *pb.Plan {
	result := Result{Targets: slices.Clone(t.Targets), Standbys: slices.Clone(t.Standbys)}
	for i, p := range plan.Partitions {
		if t.IsPlaceable(int(p)) {
			result.Targets[p], result.Standbys[p] = plan.Targets[i], plan.Standbys[i]
		}
	}
	c.AddTargets(t, t.Targets, -1)
	c.AddTargets(t, result.Targets, 1)
	s := newSpreader(c, t, result.Targets)
	// After a change of gossip leader every worker is new, and the counts are incomplete.
	mayMoveHeld := !IsHeld(t.Group) && t.Group.Cooldown == 0 && !IsRecovering(t.Group)
	for p, from := range result.Targets {
		isHeld := from == t.Holders[p]
		if !s.isMovable(p) || isHeld && (!mayMoveHeld || !s.isAboveMean(from)) {
			continue
		}
		to := s.selectReceiver(from, func(w int32) bool {
			return !isHeld || t.Workers[w].Id > t.Group.Planned || s.isFarBelowMean(w)
		})
		if to != None {
			s.movePartition(p, to)
			if result.Standbys[p] == to {
				result.Standbys[p] = from
			}
		}
	}
	spread := result.BuildPlanCommand(t)
	spread.Generation = plan.Generation // it is older than t's if names have changed, which then need another plan
	return spread
}

// SpreadOrphans changes targets, the result of AssignOrphans for the small group t, to even out c, and adds them to c.
// An orphan that has no holder stays with its standby, which may be warm, unless another worker is far below the mean.
func (c SpreadCounts) SpreadOrphans(t *assignment.Table, orphans []Orphan, targets []int32) {
	allTargets := slices.Clone(t.Targets)
	for i, o := range orphans {
		allTargets[o.Partition] = targets[i]
	}
	c.AddTargets(t, targets, 1)
	s := newSpreader(c, t, allTargets)
	for i, o := range orphans {
		p := o.Partition
		if !s.isMovable(p) {
			continue
		}
		prefersStandby := targets[i] == t.Standbys[p] && t.Holders[p] == None
		to := s.selectReceiver(targets[i], func(w int32) bool { return w != o.Excluded && (!prefersStandby || s.isFarBelowMean(w)) })
		if to != None {
			s.movePartition(p, to)
			targets[i] = to
		}
	}
}

// spreader moves partitions of one group between workers, as far as the group's own balance allows.
type spreader struct {
	counts     SpreadCounts
	table      *assignment.Table
	targets    []int32
	workers    []Worker
	shares     []Share
	hasCosts   bool
	zoneCounts map[string]int
	// totalCount and totalWeight are sums over the available workers.
	totalCount, totalWeight int64
}

func newSpreader(counts SpreadCounts, t *assignment.Table, targets []int32) *spreader {
	s := &spreader{counts: counts, table: t, targets: targets, workers: listWorkers(t, targets), zoneCounts: map[string]int{}}
	s.shares, s.hasCosts = ComputeShares(s.workers, countPlaceable(t)), resolveTableCosts(t) != nil
	for i, w := range s.workers {
		if w.IsAvailable() {
			s.zoneCounts[w.Zone] += w.Load
			s.totalCount, s.totalWeight = s.totalCount+s.getCount(int32(i)), s.totalWeight+int64(w.Weight)
		}
	}
	return s
}

func (s *spreader) getCount(w int32) int64 { return int64(max(0, s.counts[s.table.WorkerName(w)])) }

// isMovable requires p's target to have partitions of other small groups. With costs, it requires p to be the target's
// only partition, so that the move changes no total.
func (s *spreader) isMovable(p int) bool {
	from := s.targets[p]
	if from == None || s.table.Pin(p) != "" || !s.workers[from].IsAvailable() || s.getCount(from) <= int64(s.workers[from].Load) {
		return false
	}
	if s.hasCosts {
		return s.workers[from].Load == 1
	}
	return s.workers[from].Load > s.shares[from].Floor
}

func (s *spreader) getMeanCount(w int32, scale int64) int64 {
	return multiplyDivide(s.totalCount*scale, int64(s.workers[w].Weight), s.totalWeight)
}

func (s *spreader) isAboveMean(w int32) bool { return s.getCount(w) > s.getMeanCount(w, 1) }

func (s *spreader) isFarBelowMean(w int32) bool {
	return (s.getCount(w)+1)*fullUtilization <= s.getMeanCount(w, fillUtilization)
}

// selectReceiver returns the allowed worker with the lowest count by weight after taking a partition of from, or None
// if that would not be below the present count of from.
func (s *spreader) selectReceiver(from int32, isAllowed func(w int32) bool) int32 {
	source := s.workers[from]
	best, bestCount, bestWeight := None, s.getCount(from), int64(source.Weight)
	for i, w := range s.workers {
		hasVacancy := w.Load < s.shares[i].Ceil()
		if s.hasCosts {
			hasVacancy = w.Load == 0 && (w.Weight >= source.Weight || len(s.targets) == 1)
		}
		keepsZonesEven := w.Zone == source.Zone || s.zoneCounts[w.Zone] < s.zoneCounts[source.Zone]
		if !w.IsAvailable() || !hasVacancy || !keepsZonesEven || w.Rank < source.Rank {
			continue
		}
		if count := s.getCount(int32(i)) + 1; count*bestWeight < bestCount*int64(w.Weight) && isAllowed(int32(i)) {
			best, bestCount, bestWeight = int32(i), count, int64(w.Weight)
		}
	}
	return best
}

func (s *spreader) movePartition(p int, to int32) {
	s.addPartition(s.targets[p], -1)
	s.addPartition(to, 1)
	s.targets[p] = to
}

func (s *spreader) addPartition(w int32, delta int) {
	s.workers[w].Load += delta
	s.zoneCounts[s.workers[w].Zone] += delta
	s.counts[s.table.WorkerName(w)] += delta
}
