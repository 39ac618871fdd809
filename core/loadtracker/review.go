package loadtracker

import (
	"math"
	"slices"

	"github.com/doyen/doyen/core/placement"
	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// LoadFloor is the absolute floor, in the application's unit: a smaller difference in a worker's load is
// ignored. Without it, a relative dead band would move the partitions of an idle group.
const LoadFloor = 0.1

const (
	// The cost unit is a power of two that gives a mean cost near nominalMeanCost. It changes only when the mean is
	// more than maxUnitError times off, because every cost is then rewritten. No cost exceeds 2^31.
	nominalMeanCost = 1024
	maxUnitError    = 8
	// minCostUnit keeps the division by the unit finite.
	minCostUnit = 0x1p-60
	// A cost is rewritten if it changes by more than 1/costPrecision.
	costPrecision = 128
	// errorFactor is how many standard errors are attributed to noise.
	errorFactor = 3
	// deadBand widens the planner's band by this fraction of a worker's load, except while the group is settling. So a
	// settled group is well inside the band, and noise does not carry it out.
	deadBand = 0.025
	// maxDrift is the fraction of the total by which the committed costs may be wrong, while the workers stay balanced.
	// It bounds the error of a failover.
	maxDrift = 0.2
)

// Review is a copy of a tracker's estimates. Its methods may run concurrently with changes to the tracker.
type Review struct {
	table          *assignment.Table
	loads          []float64 // by partition; negative if unmeasured
	standardErrors []float64
	isSettling     bool
}

// NewReview retains t, which must be a copy, and modifies it.
func (tr *Tracker) NewReview(t *assignment.Table) *Review {
	r := &Review{table: t, loads: make([]float64, len(tr.rows)), standardErrors: make([]float64, len(tr.rows)), isSettling: tr.isSettling()}
	for p := range tr.rows {
		r.loads[p] = -1
		if load, isMeasured := tr.rows[p].getLoad(); isMeasured && t.IsPlaceable(p) {
			r.loads[p], r.standardErrors[p] = load, tr.rows[p].getStandardError()
		}
	}
	return r
}

// BuildCommand returns the command that commits the estimates, or nil if they do not matter. They matter if a plan would
// then move a partition for more than noise explains, or if the committed costs are off by maxDrift.
// It may be called once.
func (r *Review) BuildCommand() *pb.SetCosts {
	group := r.table.Group
	if !slices.ContainsFunc(r.sumWorkerLoads(), func(load float64) bool { return load > LoadFloor }) {
		return nil // an idle group keeps the costs of its last activity
	}
	hasDrifted := placement.IsRecovering(group) || r.hasDrifted()
	command := r.updateCosts()
	mayRebalance := !placement.IsHeld(group) && group.Cooldown == 0
	if hasDrifted || mayRebalance && placement.NeedsRebalance(r.table, r.computeTolerances(command.CostUnit)) {
		return command
	}
	return nil
}

// sumWorkerLoads returns the total load of each target.
func (r *Review) sumWorkerLoads() []float64 {
	totals := make([]float64, len(r.table.Workers))
	for p, w := range r.table.Targets {
		if w != assignment.NoWorker {
			totals[w] += max(0, r.loads[p])
		}
	}
	return totals
}

func (r *Review) hasDrifted() bool {
	var drift, total float64
	for p, load := range r.loads {
		if load >= 0 {
			drift += max(0, math.Abs(load-getCommittedLoad(r.table, p))-errorFactor*r.standardErrors[p])
			total += load
		}
	}
	return r.table.Group.CostUnit == 0 || drift > max(LoadFloor, maxDrift*total)
}

func (r *Review) selectCostUnit() float64 {
	var total, measuredCount float64
	for _, load := range r.loads {
		if load >= 0 {
			total, measuredCount = total+load, measuredCount+1
		}
	}
	nominalUnit := max(minCostUnit, total/measuredCount/nominalMeanCost)
	if unit := r.table.Group.CostUnit; unit > nominalUnit/maxUnitError && unit < nominalUnit*maxUnitError {
		return unit
	}
	_, exponent := math.Frexp(nominalUnit)
	return math.Ldexp(1, exponent-1)
}

// updateCosts writes the estimates to r.table.Costs, and returns the command that does the same to the ledger.
func (r *Review) updateCosts() *pb.SetCosts {
	t := r.table
	command := &pb.SetCosts{Group: t.Group.Name, Generation: t.Group.Generation, CostUnit: r.selectCostUnit()}
	for p, load := range r.loads {
		cost, previous := uint32(0), t.Cost(p)
		if load >= 0 {
			cost = uint32(max(1, math.Round(load/command.CostUnit))) // 0 would mean unmeasured
		}
		if change := max(cost, previous) - min(cost, previous); change > previous/costPrecision {
			command.Partitions, command.Costs = append(command.Partitions, uint32(p)), append(command.Costs, cost)
			t.SetCost(p, cost)
		}
	}
	return command
}

// computeTolerances returns, by worker, the part of its total cost that causes no move: what noise may explain plus
// the dead band, and at least LoadFloor.
func (r *Review) computeTolerances(costUnit float64) []int64 {
	variances := make([]float64, len(r.table.Workers))
	for p, w := range r.table.Targets {
		if w != assignment.NoWorker {
			variances[w] += r.standardErrors[p] * r.standardErrors[p]
		}
	}
	tolerances := make([]int64, len(variances))
	for w, load := range r.sumWorkerLoads() {
		tolerance := errorFactor * math.Sqrt(variances[w])
		if !r.isSettling {
			tolerance += deadBand * load
		}
		tolerances[w] = int64(max(LoadFloor, tolerance) / costUnit)
	}
	return tolerances
}
