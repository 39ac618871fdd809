package ledger

import (
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

// displacement records that a handler failure moved a partition off its planned
// worker. Moving the same partition back restores the balance; a new plan would
// restore it by moving a healthy partition, once for every failure.
type displacement struct {
	token       resource.Token // token of the failed lease; 0 if the partition is not displaced
	plannedSlot int32          // assignment.NoWorker after a later plan
}

func newDisplacementTimer(g *group, p int) *pb.Timer {
	return &pb.Timer{Kind: pb.Timer_DISPLACEMENT, Name: g.FormatResource(p), Token: uint64(g.partitions[p].displaced.token), After: durationpb.New(cooldownDuration)}
}

// displacePartition keeps the planned slot and the timer of the first failure in a series.
func (l *Ledger) displacePartition(g *group, s exclusion) {
	d := &g.partitions[s.partition].displaced
	if d.token == 0 || d.plannedSlot == assignment.NoWorker {
		*d = displacement{token: s.failedToken, plannedSlot: s.slot}
		l.startTimer(newDisplacementTimer(g, s.partition))
	}
}

// clearPlannedSlots is called for each new plan, which balances from the current targets.
func (g *group) clearPlannedSlots() {
	for p := range g.partitions {
		if d := &g.partitions[p].displaced; d.token != 0 {
			d.plannedSlot = assignment.NoWorker
		}
	}
}

// getDisplacementAction returns the function that applies the displacement timer t, or nil if t is stale.
func (l *Ledger) getDisplacementAction(t *pb.Timer) func() {
	g, p := l.lookUpPartition(t.Name)
	if g == nil || t.Token == 0 || g.partitions[p].displaced.token != resource.Token(t.Token) {
		return nil
	}
	return func() {
		slot := g.partitions[p].displaced.plannedSlot
		g.partitions[p].displaced = displacement{}
		if g.Group.Frozen || !g.getPlacementInput(g.Worker(slot)).IsAvailable() {
			l.invalidatePlan(g)
			return
		}
		standby := g.Standbys[p]
		if standby == assignment.NoWorker || standby == slot {
			standby = g.Targets[p]
		}
		l.setAssignment(g, p, slot, standby)
	}
}
