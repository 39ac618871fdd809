package placement

import (
	"fmt"
	"slices"
	"testing"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// newNamedTable returns an unplanned table with the workers w0, w1 and so on. An empty name is a vacant index.
func newNamedTable(group string, workerCount int, names ...string) *assignment.Table {
	t := &assignment.Table{Group: &pb.Group{Name: group, Spec: &pb.GroupSpec{Named: true}}}
	t.Grow(len(names))
	for p, name := range names {
		t.SetName(p, name)
	}
	for range workerCount {
		addWorker(t)
	}
	return t
}

func addWorker(t *assignment.Table) {
	slot := int32(len(t.Workers))
	t.Group.Generation++
	t.SetWorker(slot, &pb.Worker{Slot: slot, Id: t.Group.Generation, Spec: &pb.WorkerSpec{Name: fmt.Sprint("w", slot)}})
}

// applyPlan completes every hand-off of plan, and returns their number.
func applyPlan(t *assignment.Table, plan *pb.Plan) (moveCount int) {
	for i, p := range plan.Partitions {
		if t.Holders[p] != None && t.Holders[p] != plan.Targets[i] {
			moveCount++
		}
		t.Targets[p], t.Holders[p], t.Standbys[p] = plan.Targets[i], plan.Targets[i], plan.Standbys[i]
	}
	t.Group.Planned = t.Group.Generation
	return moveCount
}

func TestPlanGroupSkipsVacantAndRemovedIndexes(t *testing.T) {
	for _, hasCosts := range []bool{false, true} {
		table := newNamedTable("g", 2, "a", "", "b", "c", "")
		table.SetRemoving(2, true)
		if hasCosts {
			table.SetCost(3, 7)
		}
		plan := PlanGroup(table, false)
		if !slices.Equal(plan.Targets, []int32{0, None, None, 1, None}) || !slices.Equal(plan.Standbys, []int32{1, None, None, 0, None}) {
			t.Errorf("with costs %v, the plan is %v", table.Costs, plan)
		}
	}
}

func TestPinYieldsToUnavailableWorker(t *testing.T) {
	for name, c := range map[string]struct {
		changeWorker func(*pb.Worker)
		expected     int32
	}{
		"available": {func(*pb.Worker) {}, 1},
		"draining":  {func(w *pb.Worker) { w.Draining = true }, 0},
		"stuck":     {func(w *pb.Worker) { w.Stuck = true }, 0},
		"evicted":   {func(w *pb.Worker) { w.Evicted = true }, 0},
		"absent":    {func(w *pb.Worker) { w.Spec.Name = "other" }, 0},
	} {
		table := newNamedTable("g", 2, "a")
		table.SetPin(0, "w1", false)
		c.changeWorker(table.Workers[1])
		planned, failedOver := PlanGroup(table, false).Targets[0], AssignOrphans(table, []Orphan{{0, None}})[0]
		if planned != c.expected || failedOver != c.expected {
			t.Errorf("%s: the plan selects %d and failover %d, expected %d", name, planned, failedOver, c.expected)
		}
	}
}

func TestStuckWorkerKeepsItsPartitionsAndIsNoLastResort(t *testing.T) {
	table := newNamedTable("g", 1, "a", "b")
	table.Targets[0], table.Holders[0], table.Workers[0].Stuck = 0, 0, true
	if actual := PlanGroup(table, false).Targets; !slices.Equal(actual, []int32{0, None}) {
		t.Errorf("the targets are %v, expected only the held partition to have one", actual)
	}
}

func TestAssignOrphansPlacesHeavyPartitionsApart(t *testing.T) {
	table := newNamedTable("g", 2, "a", "b", "c", "d")
	table.Costs, table.Standbys = []uint32{1, 1, 100, 100}, []int32{1, 1, 0, 0}
	targets := AssignOrphans(table, []Orphan{{0, None}, {1, None}, {2, None}, {3, None}})
	if targets[2] == targets[3] {
		t.Errorf("the targets are %v, expected the two heavy partitions on different workers", targets)
	}
}

// smallGroups are groups that have the same workers.
type smallGroups struct {
	tables []*assignment.Table
	counts SpreadCounts
}

func newSmallGroups(groupCount, workerCount int, names ...string) smallGroups {
	s := smallGroups{counts: SpreadCounts{}}
	for i := range groupCount {
		s.tables = append(s.tables, newNamedTable(fmt.Sprint("g", i), workerCount, names...))
	}
	s.planGroups()
	return s
}

func (s smallGroups) planGroups() (moveCount int) {
	for _, table := range s.tables {
		moveCount += applyPlan(table, s.counts.SpreadPlan(table, BuildPlan(table)))
	}
	return moveCount
}

func (s smallGroups) startWorker() (moveCount int) {
	for _, table := range s.tables {
		addWorker(table)
	}
	return s.planGroups()
}

func (s smallGroups) expectCounts(t *testing.T, low, high int) {
	t.Helper()
	actual := SpreadCounts{}
	for _, table := range s.tables {
		actual.AddTargets(table, table.Targets, 1)
	}
	for _, w := range s.tables[0].Workers {
		if name := w.GetSpec().GetName(); w != nil && (actual[name] < low || actual[name] > high) {
			t.Fatalf("the counts are %v, expected %d to %d", actual, low, high)
		}
	}
}

func TestSmallGroupsSpreadEvenly(t *testing.T) {
	newSmallGroups(300, 4, "a").expectCounts(t, 75, 75)
	newSmallGroups(100, 4, "a", "b", "c", "d", "e").expectCounts(t, 124, 126)
}

func TestJoiningWorkerTakesOnlyItsShareOfSmallGroups(t *testing.T) {
	s := newSmallGroups(300, 1, "a")
	for _, expected := range []int{150, 100, 75} {
		if moveCount := s.startWorker(); moveCount != expected {
			t.Errorf("%d partitions moved, expected %d", moveCount, expected)
		}
		s.expectCounts(t, expected, expected)
	}
	if moveCount := s.planGroups(); moveCount != 0 {
		t.Errorf("another plan moved %d partitions, expected none", moveCount)
	}
}

func TestLoneSmallGroupStaysOnItsWorker(t *testing.T) {
	s := newSmallGroups(1, 1, "a")
	if moveCount := s.startWorker() + s.startWorker(); moveCount != 0 {
		t.Errorf("%d partitions moved, expected none", moveCount)
	}
}

func TestCrashSpreadsSmallGroupsOverStandbysAndMovesNoSurvivor(t *testing.T) {
	s := newSmallGroups(300, 4, "a")
	standbyCount := 0
	for _, table := range s.tables {
		table.Workers[0] = nil
		if table.Standbys[0] == 0 {
			table.Standbys[0] = None
		}
		if table.Targets[0] == 0 {
			table.Targets[0], table.Holders[0] = None, None
			orphans := []Orphan{{0, None}}
			targets := AssignOrphans(table, orphans)
			s.counts.SpreadOrphans(table, orphans, targets)
			table.Targets[0], table.Holders[0] = targets[0], targets[0]
			if targets[0] == table.Standbys[0] {
				standbyCount++
			}
		}
	}
	s.expectCounts(t, 85, 115)
	if moveCount := s.planGroups(); moveCount != 0 || standbyCount != 75 {
		t.Errorf("%d orphans went to their standby and the next plan moved %d partitions, expected 75 and none", standbyCount, moveCount)
	}
}

func TestSpreadPlanKeepsGenerationOfPlanThatPredatesNameChanges(t *testing.T) {
	table := newNamedTable("g", 2, "a", "b")
	plan := BuildPlan(table)
	table.SetName(1, "")
	table.Group.Generation++
	if spread := (SpreadCounts{}).SpreadPlan(table, plan); spread.Generation != plan.Generation || !slices.Equal(spread.Partitions, []uint32{0}) {
		t.Errorf("the plan %v became %v, expected the same generation without the removed partition", plan, spread)
	}
}
