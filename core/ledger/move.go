package ledger

import (
	"cmp"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/core/placement"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

// temporaryPinDuration is how long plans leave a partition where a plain move put it.
const temporaryPinDuration = 10 * time.Minute

type partitionRequest interface {
	uidRequest
	GetResource() string
}

// changePartition calls apply at most once for req, if its partition exists.
func (l *Ledger) changePartition(req partitionRequest, apply func(g *group, p int) *pb.Reply) *pb.Reply {
	name, text, _ := resource.Split(req.GetResource())
	return cmp.Or(l.applyToGroup(req, name, req.GetResource(), func(g *group) *pb.Reply {
		p, errorReply := g.resolvePartition(text)
		if errorReply != nil {
			return errorReply
		}
		if g.IsRemoving(p) {
			return g.newUnknownNameReply(text)
		}
		return apply(g, p)
	}), newOKReply())
}

// movePartition sets a partition's target, and pins it there so that the next plan does not undo the move.
func (l *Ledger) movePartition(req *pb.MovePartitionRequest) *pb.Reply {
	return l.changePartition(req, func(g *group, p int) *pb.Reply {
		pin := g.PermanentPin(p)
		if pin != "" && pin != req.Worker && !req.Pin {
			return newErrorReplyWithCause(pb.Code_CONFLICT, pb.Cause_CAUSE_PARTITION_PINNED, "%q is pinned to %q; unpin it first, or pin it to %q", req.Resource, pin, req.Worker)
		}
		slot, errorReply := g.selectMoveTarget(p, req.Worker)
		if errorReply != nil {
			return errorReply
		}
		if req.Pin || pin != "" {
			l.setPin(g, p, req.Worker, 0)
		} else {
			l.setPin(g, p, req.Worker, l.allocateID())
		}
		g.partitions[p].displaced = displacement{}
		l.setAssignment(g, p, slot, g.Standbys[p])
		l.advanceGeneration(g)
		return newOKReply()
	})
}

func (l *Ledger) unpinPartition(req *pb.UnpinPartitionRequest) *pb.Reply {
	return l.changePartition(req, func(g *group, p int) *pb.Reply {
		if g.Pin(p) != "" {
			l.setPin(g, p, "", 0)
			l.advanceGeneration(g)
		}
		return newOKReply()
	})
}

// setPin pins partition p to a worker name, or unpins it if worker is "". A non-zero timerToken makes the
// pin temporary.
func (l *Ledger) setPin(g *group, p int, worker string, timerToken uint64) {
	g.SetPin(p, worker, timerToken != 0)
	g.partitions[p].pinToken = timerToken
	if l.isTolerant() {
		g.partitions[p].pinVersion++
		l.markPartitionChanged(g, p)
	}
	l.markPartitionDirty(g, p)
	if timerToken != 0 {
		l.startTimer(newPinTimer(g, p))
	}
}

func newPinTimer(g *group, p int) *pb.Timer {
	return &pb.Timer{Kind: pb.Timer_TEMPORARY_PIN, Name: g.FormatResource(p), Token: g.partitions[p].pinToken, After: durationpb.New(temporaryPinDuration)}
}

// getPinAction returns the function that applies the pin timer t, or nil if t is stale. The action requests
// no plan, so the partition stays until the group is rebalanced for another cause.
func (l *Ledger) getPinAction(t *pb.Timer) func() {
	g, p := l.lookUpPartition(t.Name)
	if g == nil || t.Token == 0 || g.partitions[p].pinToken != t.Token {
		return nil
	}
	return func() { l.setPin(g, p, "", 0) }
}

// selectMoveTarget returns the slot of the newest worker with the given name that can take partition p.
func (g *group) selectMoveTarget(p int, name string) (slot int32, errorReply *pb.Reply) {
	var selected *pb.Worker
	cause := ""
	for w := range g.iterateWorkers() {
		if w.Spec.GetName() != name {
			continue
		}
		if text := g.describeIneligibility(w, p); text != "" {
			cause = text
		} else if w.Id > selected.GetId() {
			selected = w
		}
	}
	switch {
	case selected != nil:
		return selected.Slot, nil
	case cause == "":
		return 0, g.newUnknownWorkerReply(name)
	}
	return 0, newErrorReplyWithCause(pb.Code_CONFLICT, pb.Cause_CAUSE_WORKER_INELIGIBLE, "the worker %q cannot take %q, because it %s; choose another worker", name, g.FormatResource(p), cause)
}

// describeIneligibility returns why w cannot become the target of partition p, or "".
func (g *group) describeIneligibility(w *pb.Worker, p int) string {
	if label := placement.FindMissingLabel(g.spec(), w); label != "" {
		return fmt.Sprintf("lacks the required label %q", label)
	}
	if !isAccepting(w) || !g.getPlacementInput(w).IsAvailable() {
		return "is " + g.getWorkerState(w)
	}
	targetCount := 0
	for other, target := range g.Targets {
		if target == w.Slot && other != p {
			targetCount++
		}
	}
	if capacity := int(w.Spec.GetCapacity()); capacity != 0 && targetCount >= capacity {
		return fmt.Sprintf("is at its capacity of %d partitions", capacity)
	}
	return ""
}
