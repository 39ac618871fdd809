package ledger

import (
	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// A preparation belongs to its partition's target. It delays the holder's revocation until Ready or the
// timer, and stays listed until the grant or a change of target.

// maxPreparations bounds the listed preparations of one group, so that a Membership fits in one message.
const maxPreparations = 1024

// isPreparing reports whether the revocation of partition p waits for its target.
func (g *group) isPreparing(p int) bool {
	return g.partitions[p].preparationID != 0 && g.Holders[p] != assignment.NoWorker && !g.Revoking[p]
}

func (g *group) hasPreparationBudget() bool { return g.preparationCount < maxPreparations }

// requiresPreparation reports whether a planned move to slot waits for that worker.
func (g *group) requiresPreparation(slot int32) bool {
	w := g.Worker(slot)
	return isAccepting(w) && w.Spec.GetPrepareTimeout().AsDuration() > 0
}

func newPreparationTimer(g *group, p int) *pb.Timer {
	return &pb.Timer{Kind: pb.Timer_PREPARE, Name: g.FormatResource(p), Token: g.partitions[p].preparationID, After: g.Workers[g.Targets[p]].Spec.PrepareTimeout}
}

func (l *Ledger) startPreparation(g *group, p int) {
	g.addPreparation(p, l.allocateID())
	g.slotsToNotify[g.Targets[p]] = true
	l.startTimer(newPreparationTimer(g, p))
}

func (g *group) addPreparation(p int, id uint64) {
	g.partitions[p].preparationID = id
	g.preparations.movePartition(p, assignment.NoWorker, g.Targets[p])
	g.preparationCount++
	if g.isPreparing(p) {
		g.preparingCount++
	}
}

// endPreparation unlists the preparation of partition p, if it has one.
func (g *group) endPreparation(p int) {
	if g.partitions[p].preparationID == 0 {
		return
	}
	if g.isPreparing(p) {
		g.preparingCount--
	}
	g.partitions[p].preparationID = 0
	g.preparations.movePartition(p, g.Targets[p], assignment.NoWorker)
	g.preparationCount--
	g.slotsToNotify[g.Targets[p]] = true
}

// markReady revokes the partition that req names. A Ready for a preparation that has ended has no effect.
func (l *Ledger) markReady(s *session, req *pb.Ready) *pb.Reply {
	if ref, joined := s.workers[req.Request]; joined && req.Partition < uint32(len(ref.group.partitions)) && ref.group.Targets[req.Partition] == ref.slot {
		if action := l.getPreparationAction(ref.group, int(req.Partition), req.Id); action != nil {
			action()
		}
	}
	return newOKReply()
}

// getPreparationAction returns the function that stops waiting for preparation id, or nil if id is stale. g may
// be nil.
func (l *Ledger) getPreparationAction(g *group, p int, id uint64) func() {
	// A target that departed earlier in this entry is replaced only at the end of the entry.
	if g == nil || !g.isPreparing(p) || g.partitions[p].preparationID != id || !g.requiresPreparation(g.Targets[p]) {
		return nil
	}
	return func() { l.revokePartition(g, p, g.getMoveReason(p)) }
}

func (g *group) listPreparations(slot int32) (list []*pb.Preparation) {
	for _, p := range g.preparations.listPartitions(slot) {
		holder := g.Worker(g.Holders[p]).GetSpec()
		list = append(list, &pb.Preparation{
			Id: g.partitions[p].preparationID, Partition: p, Name: g.Name(int(p)), Holder: holder.GetName(), HolderAddress: holder.GetAddress(),
		})
	}
	return list
}
