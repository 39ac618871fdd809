package session

import (
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// ErrStalled is exported and documented by package client.
var ErrStalled = fmt.Errorf("the handler missed its progress deadline: %w", ErrLost)

// stuckGracePeriod is how long a handler may take to return after a loss of ownership that it could not
// anticipate, before its worker is reported as stuck.
const stuckGracePeriod = time.Second

// BeginHandler reports that the application's handler for o is about to be called.
func (m *Machine) BeginHandler(now Time, o *Ownership) {
	m.now = now
	o.isHandlerRunning = true
	if !o.IsActive() {
		m.addOverdueHandler(o, false)
	}
}

// EndHandler reports that the application's handler for o has returned.
func (m *Machine) EndHandler(now Time, o *Ownership) {
	m.now = now
	o.isHandlerRunning = false
	if w := o.worker; !o.IsActive() {
		w.overdueHandlerCount--
		if w.overdueHandlerCount == 0 {
			w.stuckTime = 0
			m.setStuck(w, false)
		}
	}
}

// CheckProgress ends o if its handler's last heartbeat, a Time.Process reading, is deadline old. It
// returns the delay until the next check, or 0 if none is needed.
func (m *Machine) CheckProgress(now Time, o *Ownership, lastHeartbeat, deadline time.Duration) time.Duration {
	if !o.isHandlerRunning || m.CheckOwnership(now, o) == 0 {
		return 0
	}
	if remaining := lastHeartbeat + deadline - now.Process; remaining > 0 {
		return remaining
	}
	m.releaseOwnership(o, ErrStalled, pb.Reason_STALLED, fmt.Sprintf("no heartbeat for %v", deadline))
	return 0
}

// SetWeight changes the weight of every worker of group, also for later sessions. It reports whether
// there is such a worker.
func (m *Machine) SetWeight(now Time, group string, weight float64) bool {
	m.now = now
	workers := listSorted(m.workers, func(w *Worker) bool { return w.State == Working && w.join.Group == group })
	for _, w := range workers {
		w.setJoinWeight(weight)
		w.pendingWeight = &weight
		m.updateWorker(w)
	}
	return len(workers) > 0
}

// setJoinWeight sets the weight that later Joins declare.
func (w *Worker) setJoinWeight(weight float64) {
	if weight != w.join.Worker.GetWeight() {
		w.join.Worker = proto.CloneOf(w.join.Worker) // a stream may still be encoding the previous spec
		w.join.Worker.Weight = &weight
	}
}

// recordOwnershipEnd counts the handler that outlives o. After a missed cutoff or progress deadline, the
// worker is stuck before the Release is sent, so that the partition is not granted to it again.
func (m *Machine) recordOwnershipEnd(o *Ownership, isPastCutoff bool) {
	if o.isHandlerRunning {
		m.addOverdueHandler(o, isPastCutoff || errors.Is(o.Cause, ErrStalled))
	}
}

func (m *Machine) addOverdueHandler(o *Ownership, isStuck bool) {
	w := o.worker
	w.overdueHandlerCount++
	if isStuck {
		m.setStuck(w, true)
	} else if !w.isStuck && w.stuckTime == 0 {
		w.stuckTime = m.now.Lease + stuckGracePeriod
	}
}

func (m *Machine) setStuck(w *Worker, isStuck bool) {
	if w.isStuck != isStuck {
		w.isStuck, w.stuckTime = isStuck, 0
		m.updateWorker(w)
		if isStuck {
			m.emitAction(Action{Kind: ReportStuck, Worker: w})
		}
	}
}

// updateWorker sends w's changeable state. An update that precedes the Join would be ignored, and a
// repeated Join changes nothing, so completeJoin sends the state again on each stream.
func (m *Machine) updateWorker(w *Worker) {
	w.updateSequence++
	if w.State == Working && w.isJoinedOnStream {
		update := &pb.UpdateWorker{Request: w.join.Request, Sequence: w.updateSequence, Weight: w.pendingWeight, Stuck: w.isStuck}
		m.issueCall(&Call{scope: streamScope, worker: w}, &pb.Command{Op: &pb.Command_UpdateWorker{UpdateWorker: update}})
	}
}

// completeUpdate omits an acknowledged weight from later updates, which must not undo an operator's change.
func (m *Machine) completeUpdate(w *Worker, update *pb.UpdateWorker, err error) {
	if err != nil && update.Weight != nil {
		m.emitAction(Action{Kind: ReportRejection, Worker: w, Err: err})
	}
	if err == nil && update.Weight == w.pendingWeight {
		w.pendingWeight = nil
	}
}
