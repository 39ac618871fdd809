package session

import (
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
)

// A leaving worker keeps each partition until the authority revokes it, so that the target can prepare.
// If those revokes do not arrive, it revokes the remaining partitions locally at Worker.localRevokeTime.

// leaveAckTimeout is how long a worker without a prepare timeout waits for the reply to its Leave.
const leaveAckTimeout = 500 * time.Millisecond

// DefaultPrepareTimeout applies to a worker that sets no prepare timeout.
const DefaultPrepareTimeout = 30 * time.Second

// StopWorker makes w leave its group.
func (m *Machine) StopWorker(now Time, w *Worker) {
	m.now = now
	m.stopWorker(w, nil)
}

// stopWorker starts w's leave. err is nil for a graceful leave.
func (m *Machine) stopWorker(w *Worker, err error) {
	if w.State != Working {
		return
	}
	w.State, w.Err = Left, err
	if m.credentials.ID != 0 {
		w.State = Leaving
		m.sendLeave(w.join.Request, w, sessionScope)
	}
	m.reconcilePreparations(w, nil)
	switch {
	case err != nil || w.State == Left || !w.HasActivePartition():
	case w.GetPrepareTimeout() > 0: // long enough for a leader election
		w.localRevokeTime = m.now.Lease + m.config.Timeout
	case m.streamState == attached:
		w.localRevokeTime = m.now.Lease + leaveAckTimeout
	}
	if w.localRevokeTime == 0 {
		m.revokeLocally(w)
	} else {
		m.emitAction(Action{Kind: ScheduleTick})
	}
	m.emitAction(Action{Kind: NotifyWorker, Worker: w})
}

func (m *Machine) sendLeave(requestID uint64, w *Worker, scope scope) {
	m.issueCall(&Call{scope: scope, worker: w}, &pb.Command{Op: &pb.Command_Leave{Leave: &pb.Leave{Request: requestID}}})
}

func (m *Machine) completeLeave(w *Worker, err error) {
	if err != nil {
		m.revokeLocally(w)
	} else if w.State == Leaving {
		m.postponeLocalRevoke(w)
	}
	w.State = Left
	m.emitAction(Action{Kind: NotifyWorker, Worker: w})
}

// postponeLocalRevoke allows for one more round of preparation and hand-off. The targets' prepare
// timeouts are unknown, so it assumes w's own, or the default if that is longer.
func (m *Machine) postponeLocalRevoke(w *Worker) {
	if w.localRevokeTime != 0 {
		w.localRevokeTime = m.now.Lease + max(w.GetPrepareTimeout(), DefaultPrepareTimeout) + w.HandoffTimeout()
	}
}

// getLocalRevokeTime is one renewal interval before the session's deadline at the latest, so that the
// handlers of a worker that has lost the authority can finish under a valid lease.
func (m *Machine) getLocalRevokeTime(w *Worker) time.Duration {
	return min(w.localRevokeTime, m.deadline-leasetime.GetRenewalInterval(m.config.TTL))
}

func (m *Machine) revokeLocally(w *Worker) {
	w.localRevokeTime = 0
	for _, o := range listSorted(w.partitions, nil) {
		m.revokeOwnership(o, w.HandoffTimeout())
	}
}
