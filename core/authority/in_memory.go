package authority

import (
	"context"

	"github.com/doyen/doyen/core/ledger"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// The gossip leader calls RestoreState, ServeInMemory and DiscardState in turn, for tolerant groups.

// RestoreState installs a ledger that has state. isMissing means that there was a previous leader, whose
// state this member never received.
func (a *Authority) RestoreState(state *pb.MergeState, isMissing bool) {
	l := ledger.New(a.cfg.Mode)
	if isMissing {
		l.MarkStateMissing()
	}
	l.Apply(&pb.Entry{Time: a.cfg.ReadClock(), Commands: []*pb.Command{
		a.buildBeginCommand(ledger.Format), {Op: &pb.Command_MergeState{MergeState: state}},
	}})
	a.replaceLedger(l)
}

// ServeInMemory serves the ledger, with no log, until ctx ends.
func (a *Authority) ServeInMemory(ctx context.Context) error {
	return a.Lead(ctx, memoryLog{a}, func() uint32 { return ledger.Format })
}

// HasChanges returns a channel that receives a value when TakeChanges may have a result.
func (a *Authority) HasChanges() <-chan struct{} { return a.stateChanged }

// TakeChanges returns the tolerant state that has changed since the last call.
func (a *Authority) TakeChanges() []*pb.StateEntry {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.ledger.TakeChanges()
}

// DiscardState replaces the ledger with an empty one, and returns its last changes.
func (a *Authority) DiscardState() []*pb.StateEntry {
	defer a.replaceLedger(ledger.New(a.cfg.Mode))
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.ledger.TakeFinalChanges(a.cfg.ReadClock())
}

// memoryLog is the Log of an authority that has no other member.
type memoryLog struct{ authority *Authority }

func (l memoryLog) Append(entry []byte) error {
	l.authority.Apply(entry)
	return nil
}

func (memoryLog) ConfirmLeadership() error { return nil }
