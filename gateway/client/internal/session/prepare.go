package session

import (
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// Preparation is a planned move to a Worker. After StartPreparation it gets exactly one of
// CancelPreparation, or a StartHandler action that names it.
type Preparation struct {
	Handle   any // opaque to the machine
	Move     *pb.Preparation
	Resource string
}

// GetPrepareTimeout returns 0 if w does not prepare.
func (w *Worker) GetPrepareTimeout() time.Duration {
	return w.join.GetWorker().GetPrepareTimeout().AsDuration()
}

// FinishPreparation reports that the callback of a StartPreparation action has returned.
func (m *Machine) FinishPreparation(now Time, w *Worker, p *Preparation, isReady bool) {
	m.now = now
	if isReady && w.preparations[p.Resource] == p {
		ready := &pb.Ready{Request: w.join.Request, Partition: p.Move.Partition, Id: p.Move.Id}
		m.issueCall(&Call{scope: sessionScope}, &pb.Command{Op: &pb.Command_Ready{Ready: ready}})
	}
	w.handlerCount--
	m.emitAction(Action{Kind: NotifyWorker, Worker: w})
}

// reconcilePreparations cancels the preparations that moves omits, and starts the new ones.
func (m *Machine) reconcilePreparations(w *Worker, moves []*pb.Preparation) {
	if w.State != Working || w.GetPrepareTimeout() == 0 {
		moves = nil
	}
	listedIDs := make(map[string]uint64, len(moves))
	for _, move := range moves {
		listedIDs[w.formatResource(move)] = move.Id
	}
	for _, p := range listSorted(w.preparations, func(p *Preparation) bool { return listedIDs[p.Resource] != p.Move.Id }) {
		delete(w.preparations, p.Resource)
		m.emitAction(Action{Kind: CancelPreparation, Worker: w, Preparation: p})
	}
	for _, move := range moves {
		name := w.formatResource(move)
		if o := w.partitions[name]; w.preparations[name] == nil && (o == nil || o.preparationID != move.Id) {
			w.preparations[name] = &Preparation{Move: move, Resource: name}
			w.handlerCount++
			m.emitAction(Action{Kind: StartPreparation, Worker: w, Preparation: w.preparations[name]})
		}
	}
}

// reconcileAllPreparations applies the memberships of a replay once its grants have been applied. Before
// that, a move that was granted while the client was disconnected would look cancelled.
func (m *Machine) reconcileAllPreparations() {
	for _, w := range listSorted(m.workers, func(w *Worker) bool { return w.GetPrepareTimeout() > 0 }) {
		m.reconcilePreparations(w, w.Membership.GetPreparations())
	}
}
