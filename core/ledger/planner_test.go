package ledger

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/core/placement"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// runPlanner applies the planner's plan for g, if g needs one.
func (r *harness) runPlanner(g *group) {
	if g.Group.Planned != g.Group.Generation {
		r.mustApply(newCommand(0, placement.PlanGroup(&g.Table, placement.IsHeld(g.Group)).BuildPlanCommand(&g.Table)))
	}
}

func (r *harness) createBalancedGroup(nameCount int, workers ...*pb.WorkerSpec) (*group, []uint64) {
	g, sessions := r.createNamedGroup(buildNames(nameCount, formatTenant), new(pb.GroupSpec), workers...)
	r.mustApply(newCommand(0, &pb.SetGroupRequest{Group: "g"})) // starts a generation
	r.runPlanner(g)
	r.completeMoves(g)
	return g, sessions
}

func TestPlannerDoesNotUndoPlainMove(t *testing.T) {
	for p := range 4 {
		r := newHarness(t, newLedger(pb.Mode_FENCED))
		g, _ := r.createBalancedGroup(4, &pb.WorkerSpec{Name: "a"}, &pb.WorkerSpec{Name: "b"})
		target := 1 - g.Holders[p]
		r.mustApply(newCommand(0, &pb.MovePartitionRequest{Resource: g.FormatResource(p), Worker: g.WorkerName(target)}))
		r.completeMoves(g)
		r.runPlanner(g)
		r.completeMoves(g)
		if g.Holders[p] != target {
			t.Errorf("the holders are %v after a move of partition %d to slot %d", g.Holders, p, target)
		}
	}
}

func TestRollingDeployPreparesAndMovesEachPartitionOnce(t *testing.T) {
	newWorker := func(revision string, i int) *pb.WorkerSpec {
		return &pb.WorkerSpec{Name: fmt.Sprint(revision, "-", i), Revision: revision, PrepareTimeout: durationpb.New(time.Minute)}
	}
	r := newHarness(t, newLedger(pb.Mode_FENCED))
	g, oldSessions := r.createBalancedGroup(64, newWorker("v1", 0), newWorker("v1", 1), newWorker("v1", 2), newWorker("v1", 3))
	countHistories := func() (counts []int) {
		for _, state := range g.partitions {
			counts = append(counts, len(state.history))
		}
		return counts
	}
	expected := countHistories()
	for p := range expected {
		expected[p]++
	}
	for i, newSession := range r.openSessions(len(oldSessions)) {
		r.mustApply(newCommand(newSession, &pb.Join{Group: "g", Request: 1, Worker: newWorker("v2", i), SupportsNames: true}))
		r.runPlanner(g)
		r.mustApply(newCommand(oldSessions[i], &pb.Leave{Request: 1}))
		r.runPlanner(g) // a plan during the preparations must not redirect them
		if g.preparingCount != 16 || g.revokingCount != 0 {
			t.Fatalf("step %d has %d preparations and %d revocations, expected 16 and 0", i, g.preparingCount, g.revokingCount)
		}
		r.completeMoves(g)
		r.runPlanner(g)
		r.completeMoves(g)
	}
	if actual := countHistories(); !slices.Equal(actual, expected) {
		t.Errorf("the partitions had %v earlier holders, expected %v", actual, expected)
	}
}
