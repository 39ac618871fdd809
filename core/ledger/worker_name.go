package ledger

import (
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// Drains, the return delay and flap damping are keyed by worker name, so they survive restarts. A
// restarted process can join before its previous session expires, so two workers may share a name.

// expirySlack is the maximum delay between the end of a session's TTL and its expiry.
// It exceeds the grace period of a new core leader.
const expirySlack = 3 * time.Second

// findDrainState returns the drain state stored for the worker name, or nil.
func (g *group) findDrainState(name string) *pb.Record_DrainState {
	if i := slices.IndexFunc(g.drains, func(d *pb.Record_DrainState) bool { return d.Name == name }); i >= 0 {
		return g.drains[i]
	}
	return nil
}

// setDrainState stores drained for name. It copies g.drains, which a snapshot may share.
func (l *Ledger) setDrainState(g *group, name string, drained bool) {
	others := slices.DeleteFunc(slices.Clone(g.drains), func(d *pb.Record_DrainState) bool { return d.Name == name })
	if len(others) == limits.MaxWorkers {
		l.setDrainVersion(g, others[0].Name, 0)
	}
	l.setDrainVersion(g, name, g.drainVersions[name]+1)
	g.drains = appendBounded(others, &pb.Record_DrainState{Name: name, Drained: drained}, limits.MaxWorkers)
}

// setWorkersDraining sets the Draining flag of the workers with name, and reports whether there is any.
func (l *Ledger) setWorkersDraining(g *group, name string, isDraining bool) (found bool) {
	for w := range g.iterateWorkers() {
		if w.Spec.GetName() != name {
			continue
		}
		found = true
		if w.Draining != isDraining {
			l.editWorker(g, w.Slot).Draining = isDraining
			g.slotsToNotify[w.Slot] = true
		}
	}
	return found
}

// applyNameState sets w.Draining and w.Predecessor from the state stored for w's name.
func (l *Ledger) applyNameState(g *group, w *pb.Worker, previous *pb.Membership) {
	name := w.Spec.GetName()
	// Use previous.Draining only if this ledger has no record, as under a new gossip leader.
	if previous.GetDraining() && g.findDrainState(name) == nil {
		l.setDrainState(g, name, true)
	}
	w.Draining = g.findDrainState(name).GetDrained()
	if g.spec().ReturnDelay.AsDuration() == 0 || previous != nil || g.Worker(w.Slot) != nil {
		return
	}
	for other := range g.iterateWorkers() {
		if other.Session != w.Session && other.Spec.GetName() == name {
			w.Predecessor = max(w.Predecessor, other.Id)
		}
	}
	if w.Predecessor != 0 {
		l.startTimer(newPredecessorTimer(g, w))
	}
}

// findWorker returns the first worker for which matches is true, or nil.
func (g *group) findWorker(matches func(*pb.Worker) bool) *pb.Worker {
	for w := range g.iterateWorkers() {
		if matches(w) {
			return w
		}
	}
	return nil
}

func (g *group) findPredecessor(w *pb.Worker) *pb.Worker {
	return g.findWorker(func(other *pb.Worker) bool { return other.Id == w.Predecessor })
}

func newPredecessorTimer(g *group, w *pb.Worker) *pb.Timer {
	timeout := g.findPredecessor(w).GetTtl().AsDuration() + expirySlack
	return &pb.Timer{Kind: pb.Timer_PREDECESSOR, Name: g.Group.Name, Slot: w.Slot, Token: w.Id, After: durationpb.New(timeout)}
}

// updateSuccessors updates the newer workers with the same name as departed. The worker whose Predecessor
// is departed inherits its targets.
func (l *Ledger) updateSuccessors(g *group, departed *pb.Worker) {
	name := departed.Spec.GetName()
	for w := range g.iterateWorkers() {
		if w.Id <= departed.Id || isAway(w) || w.Spec.GetName() != name {
			continue
		}
		if !w.Flapping && g.isFlapping(name, l.now) {
			l.editWorker(g, w.Slot).Flapping = true
			l.startTimer(newStableTimer(g, w))
		}
		if w.Predecessor != departed.Id {
			continue
		}
		// In a crash loop the departed worker may itself have had a predecessor.
		successor := l.editWorker(g, w.Slot)
		successor.Predecessor = departed.Predecessor
		if successor.Predecessor != 0 {
			l.startTimer(newPredecessorTimer(g, successor))
		}
		for p, target := range g.Targets {
			if target == departed.Slot {
				l.setAssignment(g, p, w.Slot, g.Standbys[p])
			}
		}
	}
}
