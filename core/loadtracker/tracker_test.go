package loadtracker

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/doyen/doyen/core/placement"
	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// testGroup is a table whose worker in slot w has session w+1. Commits, plans and hand-offs take no time.
type testGroup struct {
	*Tracker
	table                  *assignment.Table
	random                 *rand.Rand
	commitCount, moveCount int
	hasNoPlanner           bool
}

func newTestGroup(workerCount, partitionCount int) *testGroup {
	t := &assignment.Table{Group: &pb.Group{Name: "g", Generation: 1, Spec: &pb.GroupSpec{Partitions: uint32(partitionCount)}}}
	t.Grow(partitionCount)
	for slot := range int32(workerCount) {
		t.SetWorker(slot, &pb.Worker{Slot: slot, Session: uint64(slot + 1)})
	}
	g := &testGroup{Tracker: New(t), table: t, random: rand.New(rand.NewPCG(1, 0))}
	g.applyPlan()
	g.moveCount = 0
	return g
}

func (g *testGroup) applyPlan() {
	for p, target := range placement.PlanGroup(g.table, placement.IsHeld(g.table.Group)).Targets {
		if target != g.table.Holders[p] {
			g.table.Targets[p], g.table.Holders[p] = target, target
			g.table.Tokens[p]++
			g.moveCount++
		}
	}
	g.table.Group.Planned = g.table.Group.Generation
}

func (g *testGroup) reportLoad(p int, load float64) {
	report := &pb.ReportLoad{Partitions: []uint32{uint32(p)}, Tokens: []uint64{g.table.Tokens[p]}, Loads: []float64{load}}
	g.RecordReport(g.table, uint64(g.table.Holders[p]+1), report)
}

// runSeconds reports getLoad for every partition in each second, unless it is nil.
func (g *testGroup) runSeconds(seconds int, getLoad func(p int) float64) {
	for range seconds {
		for p := 0; getLoad != nil && p < len(g.table.Holders); p++ {
			g.reportLoad(p, getLoad(p))
		}
		if !g.Tick(g.table) {
			continue
		}
		clone := g.table.CloneColumns()
		if command := g.NewReview(&clone).BuildCommand(); command != nil {
			g.commitCosts(command)
		}
	}
}

func (g *testGroup) commitCosts(command *pb.SetCosts) {
	g.RecordCommit(command)
	for i, p := range command.Partitions {
		g.table.SetCost(int(p), command.Costs[i])
	}
	g.table.Group.CostUnit = command.CostUnit
	g.table.Group.Generation++
	g.commitCount++
	if !g.hasNoPlanner {
		g.applyPlan()
	}
}

// expectNoChange runs action, and fails t if that causes a commit or a move.
func (g *testGroup) expectNoChange(t *testing.T, action func()) {
	t.Helper()
	g.commitCount, g.moveCount = 0, 0
	action()
	if g.commitCount > 0 || g.moveCount > 0 {
		t.Errorf("%d commits and %d moves, expected none", g.commitCount, g.moveCount)
	}
}

// getSkewedLoad makes the first holder of four twice as busy as the others.
func getSkewedLoad(p int) float64 { return []float64{20, 10, 10, 10}[p%4] }

func (g *testGroup) getNoisyLoad(p int) float64 {
	return getSkewedLoad(p) * (0.75 + g.random.Float64()/2)
}

func TestSteadyNoisyLoadCausesNoCommit(t *testing.T) {
	g := newTestGroup(4, 128)
	g.runSeconds(300, g.getNoisyLoad)
	if g.moveCount == 0 {
		t.Fatal("the skewed load moved no partition")
	}
	g.expectNoChange(t, func() { g.runSeconds(3600, g.getNoisyLoad) })
}

func TestNewTrackerContinuesFromCommittedCosts(t *testing.T) {
	g := newTestGroup(4, 128)
	g.runSeconds(300, g.getNoisyLoad)
	g.Tracker = New(g.table)
	if load := g.GetLoad(g.table, 0); math.Abs(load-20) > 3 {
		t.Errorf("the load is %v before any report, expected about 20", load)
	}
	g.expectNoChange(t, func() { g.runSeconds(300, g.getNoisyLoad) })
}

func TestShiftReplacesEstimateAndShortSpikeDoesNot(t *testing.T) {
	for _, c := range []struct {
		seconds   int
		low, high float64
	}{{15, 100, 100}, {10, 10, 20}} {
		g := newTestGroup(1, 1)
		g.runSeconds(300, func(int) float64 { return 10 })
		g.runSeconds(c.seconds, func(int) float64 { return 100 })
		g.runSeconds(5, func(int) float64 { return 10 })
		if load := g.GetLoad(g.table, 0); load < c.low || load > c.high {
			t.Errorf("after %d s at 100 the load is %v, expected %v to %v", c.seconds, load, c.low, c.high)
		}
	}
}

func TestOscillatingLoadIsAveraged(t *testing.T) {
	g := newTestGroup(4, 64)
	runCycles := func() {
		for phase := range 40 {
			g.runSeconds(20, func(p int) float64 { return []float64{1, 10}[(p+phase)%2] })
		}
	}
	runCycles()
	g.expectNoChange(t, runCycles)
}

func TestLoadBelowFloorCausesNoCommit(t *testing.T) {
	g := newTestGroup(4, 16)
	g.expectNoChange(t, func() {
		g.runSeconds(60, func(int) float64 { return 0 })
		g.runSeconds(600, func(p int) float64 { return getSkewedLoad(p) / 1000 })
	})
}

func TestExtremeLoadsAreBalanced(t *testing.T) {
	g := newTestGroup(4, 64)
	for _, scale := range []float64{limits.MaxLoad / 20, 1, limits.MaxLoad / 20} {
		g.runSeconds(3600, func(p int) float64 { return getSkewedLoad(p) * scale })
		if actual := float64(g.table.Cost(0)) / float64(g.table.Cost(1)); math.Abs(actual-2) > 0.05 || g.moveCount == 0 {
			t.Errorf("at scale %v the costs have the ratio %v after %d moves, expected 2", scale, actual, g.moveCount)
		}
	}
}

func TestImbalanceThatNoPlanFixesIsCommittedOnce(t *testing.T) {
	for name, g := range map[string]*testGroup{"indivisible": newTestGroup(2, 3), "frozen": newTestGroup(4, 64), "no planner": newTestGroup(4, 64)} {
		g.table.Group.Frozen, g.hasNoPlanner = name == "frozen", name == "no planner"
		g.runSeconds(600, func(p int) float64 { return getSkewedLoad(p) })
		if g.commitCount != 1 {
			t.Errorf("%s: %d commits, expected 1", name, g.commitCount)
		}
	}
}

func TestSingleReportHoldsUntilLeaseEnds(t *testing.T) {
	g := newTestGroup(1, 2)
	g.runSeconds(60, func(int) float64 { return 1 })
	g.reportLoad(0, 50)
	g.reportLoad(1, 50)
	g.table.Tokens[1]++
	g.runSeconds(30, nil)
	if held, ended := g.GetLoad(g.table, 0), g.GetLoad(g.table, 1); held != 50 || ended != 1 {
		t.Errorf("the loads are %v and %v, expected 50 under the same lease and 1 under another", held, ended)
	}
}

func TestReportFromAnotherSessionOrLeaseIsIgnored(t *testing.T) {
	g := newTestGroup(2, 2)
	g.RecordReport(g.table, 1, &pb.ReportLoad{Partitions: []uint32{0, 1, math.MaxUint32}, Tokens: []uint64{7, 1, 1}, Loads: []float64{5, 5, 5}})
	if loads := []float64{g.GetLoad(g.table, 0), g.GetLoad(g.table, 1)}; slices.Max(loads) != 0 {
		t.Errorf("the loads are %v, expected none", loads)
	}
}

func TestReusedIndexStartsUnmeasured(t *testing.T) {
	g := newTestGroup(1, 1)
	g.table.Group.Spec.Named = true
	changeName := func(name string) {
		g.table.SetName(0, name)
		g.ApplyUpdates(g.table, []*pb.Update{{Partitions: []uint32{0}}})
	}
	changeName("a")
	g.reportLoad(0, 5)
	changeName("a")
	before := g.GetLoad(g.table, 0)
	changeName("")
	changeName("a")
	if after := g.GetLoad(g.table, 0); before != 5 || after != 0 {
		t.Errorf("the load is %v before the removal and %v after it, expected 5 and 0", before, after)
	}
}
