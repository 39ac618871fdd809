package placement

import (
	"cmp"
	"math"
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// NewWorker returns the placement input for w, which may be nil. The planner and
// the ledger's failover both use it, so they agree on eligibility.
func NewWorker(spec *pb.GroupSpec, w *pb.Worker) Worker {
	if w == nil || w.Draining || w.Evicted || FindMissingLabel(spec, w) != "" || w.Leaving && spec.ReturnDelay.AsDuration() == 0 {
		return Worker{}
	}
	return Worker{
		Weight:     uint32(math.Round(cmp.Or(w.Spec.GetWeight(), 1) * 1000)),
		Capacity:   int(w.Spec.GetCapacity()),
		Rank:       w.Rank,
		Restricted: w.Leaving || w.Flapping || w.Stuck || w.Predecessor != 0,
		LastResort: !w.Leaving && !w.Stuck,
		Zone:       w.Spec.GetZone(),
	}
}

// FindMissingLabel returns the first label in spec.Require that w lacks, or "".
func FindMissingLabel(spec *pb.GroupSpec, w *pb.Worker) string {
	for _, label := range spec.Require {
		if !slices.Contains(w.Spec.GetLabels(), label) {
			return label
		}
	}
	return ""
}

// listWorkers returns the placement input of each slot of t, with its Load counted from targets.
func listWorkers(t *assignment.Table, targets []int32) []Worker {
	workers := make([]Worker, len(t.Workers))
	for slot, w := range t.Workers {
		workers[slot] = NewWorker(t.Group.Spec, w)
	}
	for _, w := range targets {
		if w != None {
			workers[w].Load++
		}
	}
	return workers
}

// resolveTableCosts is resolveCosts by index of t. An index that is not placeable has cost 0.
func resolveTableCosts(t *assignment.Table) []int64 {
	costs := resolveCosts(t.Costs, len(t.Targets))
	for p := range costs {
		if !t.IsPlaceable(p) {
			costs[p] = 0
		}
	}
	return costs
}

// resolvePins returns, for each partition, the worker that has the name of its pin, or None. Among workers of one
// name it prefers the partition's eligible target, and then the latest that is available.
func resolvePins(t *assignment.Table, workers []Worker) []int32 {
	if t.Pins == nil {
		return nil
	}
	slotByName := map[string]int32{}
	for slot, w := range t.Workers {
		if previous, found := slotByName[w.GetSpec().GetName()]; workers[slot].IsAvailable() && (!found || t.Workers[previous].Id < w.Id) {
			slotByName[w.Spec.GetName()] = int32(slot)
		}
	}
	pins := slices.Repeat([]int32{None}, len(t.Pins))
	for p, name := range t.Pins {
		if name == "" {
			continue
		}
		if target := t.Targets[p]; t.WorkerName(target) == name && workers[target].IsEligible() {
			pins[p] = target
		} else if slot, found := slotByName[name]; found {
			pins[p] = slot
		}
	}
	return pins
}

// buildInput returns the Input for the placeable partitions of t, and the index in t of each.
func buildInput(t *assignment.Table, hold bool) (in Input, indexes []int32) {
	indexes = make([]int32, 0, len(t.Targets))
	for p := range t.Targets {
		if t.IsPlaceable(p) {
			indexes = append(indexes, int32(p))
		}
	}
	workers := listWorkers(t, nil)
	if len(indexes) == 1 {
		for slot, w := range t.Workers {
			workers[slot].Affinity = xxhash.Sum64String(t.Group.Name + "#" + w.GetSpec().GetName())
		}
	}
	return Input{
		Workers: workers, Hold: hold,
		Targets: selectRows(t.Targets, indexes), Standbys: selectRows(t.Standbys, indexes), Holders: selectRows(t.Holders, indexes),
		Pins: selectRows(resolvePins(t, workers), indexes), Costs: selectRows(t.Costs, indexes),
	}, indexes
}

// selectRows returns the rows of column at the ascending indexes. A nil column stays nil.
func selectRows[T any](column []T, indexes []int32) []T {
	if column == nil || len(column) == len(indexes) {
		return column
	}
	rows := make([]T, len(indexes))
	for i, index := range indexes {
		rows[i] = column[index]
	}
	return rows
}

// expandRows is the inverse of selectRows, with None in the other rows.
func expandRows(rows, indexes []int32, rowCount int) []int32 {
	if len(rows) == rowCount {
		return rows
	}
	column := slices.Repeat([]int32{None}, rowCount)
	for i, index := range indexes {
		column[index] = rows[i]
	}
	return column
}

// IsHeld reports whether g suspends optional moves.
func IsHeld(g *pb.Group) bool { return g.Frozen || g.Rollout != 0 }

// PlanGroup runs Plan on the published table t. An index that is vacant or being removed gets no worker.
func PlanGroup(t *assignment.Table, hold bool) Result {
	in, indexes := buildInput(t, hold)
	result := Plan(in)
	return Result{Targets: expandRows(result.Targets, indexes, len(t.Targets)), Standbys: expandRows(result.Standbys, indexes, len(t.Targets))}
}

// IsRecovering reports whether g is a tolerant group that has not been planned since workers reported their claims
// to a new gossip leader.
func IsRecovering(g *pb.Group) bool { return g.Reported > g.Planned }

// BuildPlan returns the command that the gossip leader submits for t. The costs of a recovering group come from
// a few samples, so they cause no moves.
func BuildPlan(t *assignment.Table) *pb.Plan {
	plan := PlanGroup(t, IsHeld(t.Group) || IsRecovering(t.Group) && t.Group.CostUnit != 0).BuildPlanCommand(t)
	plan.Spread = true
	return plan
}

// BuildPlanCommand returns a Plan command for t's generation, with the partitions in which r differs from t.
func (r Result) BuildPlanCommand(t *assignment.Table) *pb.Plan {
	plan := &pb.Plan{Group: t.Group.Name, Generation: t.Group.Generation}
	for p, target := range r.Targets {
		if standby := r.Standbys[p]; target != t.Targets[p] || standby != t.Standbys[p] {
			plan.Partitions, plan.Targets, plan.Standbys = append(plan.Partitions, uint32(p)), append(plan.Targets, target), append(plan.Standbys, standby)
		}
	}
	return plan
}

// NeedsRebalance reports whether a plan of t would move a partition to balance costs, even if the total cost
// of each worker were wrong by up to its entry in tolerances.
func NeedsRebalance(t *assignment.Table, tolerances []int64) bool {
	in, _ := buildInput(t, false)
	pl := newPlanner(in)
	if pl.costs == nil {
		return false
	}
	pl.assignTargets(true)
	balancer := newCostBalancer(pl, tolerances)
	balancer.balanceCosts()
	return len(balancer.journal) > 0
}

// ListHotPartitions returns the partitions of t whose cost alone exceeds every worker's share, the highest first.
func ListHotPartitions(t *assignment.Table) []int {
	in, indexes := buildInput(t, false)
	partitions := listHotPartitions(in.Workers, resolveCosts(in.Costs, len(indexes)))
	for i, p := range partitions {
		partitions[i] = int(indexes[p])
	}
	return partitions
}

// AssignOrphans returns a target for each orphan, or None if no worker has capacity. The orphans must have no target in t.
// A pinned orphan goes to its worker, unless that is excluded. AssignOrphans does not modify t.
func AssignOrphans(t *assignment.Table, orphans []Orphan) []int32 {
	targets := slices.Clone(t.Targets)
	workers := listWorkers(t, targets)
	pins := resolvePins(t, workers)
	unpinned := make([]Orphan, 0, len(orphans))
	for _, o := range orphans {
		if w := getSlot(pins, o.Partition); w != None && w != o.Excluded && !workers[w].IsFull() {
			targets[o.Partition] = w
			workers[w].Load++
		} else {
			unpinned = append(unpinned, o)
		}
	}
	assignOrphanTargets(workers, resolveTableCosts(t), targets, t.Standbys, unpinned, countPlaceable(t))
	result := make([]int32, len(orphans))
	for i, o := range orphans {
		result[i] = targets[o.Partition]
	}
	return result
}

func countPlaceable(t *assignment.Table) (count int) {
	for p := range t.Targets {
		if t.IsPlaceable(p) {
			count++
		}
	}
	return count
}
