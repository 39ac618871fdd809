package consensus

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/doyen/doyen/core/internal/membership"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

const (
	// commitTimeout is how long a leader may have pending entries and commit none. It then steps down, even
	// if its heartbeats succeed.
	commitTimeout         = 3 * time.Second
	progressCheckInterval = 250 * time.Millisecond
	// ConfigurationTimeout bounds one membership change.
	ConfigurationTimeout = 5 * time.Second
)

var (
	errNotLeader     = errors.New("this core no longer leads")
	errCommitTimeout = errors.New("this core leads but cannot commit")
)

// Leadership is one continuous period as Raft leader.
//
// It does not wait on raft's futures, which may never complete. An entry is complete when the FSM has
// applied it, and every failure to commit an entry also ends the Leadership.
type Leadership struct {
	replica *Replica
	raft    *raft.Raft
	term    uint64
	ctx     context.Context
	cancel  context.CancelCauseFunc

	// Format is the ledger format that entries may use. It never decreases.
	Format atomic.Uint32

	confirmer confirmer

	mu              sync.Mutex
	pending         map[uint64]pendingEntry
	progressTicker  *time.Ticker
	isTickerStopped bool
}

type pendingEntry struct {
	appendTime time.Time
	done       chan struct{}
}

// watchLeadership calls runLeadership whenever this core is Raft's leader and is healthy.
func (r *Replica) watchLeadership() {
	for {
		var retry <-chan time.Time
		if term, ok := r.getLeaderTerm(); ok {
			r.runLeadership(term)
			retry = time.After(retryInterval)
		}
		select {
		case <-r.getRaft().LeaderCh():
		case <-r.healthChanged:
		case <-retry:
		case <-r.ctx.Done():
			return
		}
	}
}

func (r *Replica) getLeaderTerm() (term uint64, ok bool) {
	term = r.Term()
	return term, r.isLeader() && r.Term() == term && r.CheckHealth() == nil
}

// monitorProgress blocks until l ends. It cancels l on a term change, a fault or a commit timeout.
func (l *Leadership) monitorProgress() {
	r := l.replica
	defer l.progressTicker.Stop()
	// stallDuration counts ticks, not elapsed time, so that a process pause does not end the leadership.
	var stallDuration time.Duration
	var lastAppliedIndex uint64
	for {
		select {
		case <-l.ctx.Done():
			return
		case <-l.raft.LeaderCh():
		case <-r.healthChanged:
		case <-l.progressTicker.C:
			stallDuration += progressCheckInterval
			if index := r.FSM.appliedIndex.Load(); index != lastAppliedIndex || l.stopTickerIfIdle() {
				lastAppliedIndex, stallDuration = index, 0
			}
		}
		if term, ok := r.getLeaderTerm(); !ok || term != l.term {
			l.cancel(errNotLeader)
		} else if stallDuration >= commitTimeout {
			r.cfg.Logger.Warn("stepping down: no entry has committed", "for", stallDuration)
			r.Transport.stream.disconnectAll(2 * ElectionTimeout)
			l.cancel(errCommitTimeout)
		}
	}
}

// Append commits entry, and returns when the FSM has applied it. An error means that the outcome is unknown.
func (l *Leadership) Append(entry []byte) error { return l.appendEntry(entry, false) }

func (l *Leadership) appendEntry(data []byte, isBarrier bool) error {
	metadata := entryMetadata{Format: l.Format.Load(), Sequence: l.replica.lastSequence.Add(1), Barrier: isBarrier}
	entry := pendingEntry{appendTime: time.Now(), done: make(chan struct{})}
	if l.raft.CurrentTerm() != l.term {
		l.cancel(errNotLeader)
	}
	if l.ctx.Err() == nil {
		l.mu.Lock()
		l.pending[metadata.Sequence] = entry
		if l.isTickerStopped {
			l.progressTicker.Reset(progressCheckInterval)
			l.isTickerStopped = false
		}
		l.mu.Unlock()
		l.raft.ApplyLog(metadata.buildEntry(data), commitTimeout)
		if time.Since(entry.appendTime) >= commitTimeout {
			l.cancel(errCommitTimeout) // raft may have dropped the entry, so no later entry may be appended
		}
	}
	select {
	case <-entry.done:
		return nil
	case <-l.ctx.Done():
		return context.Cause(l.ctx)
	}
}

func (l *Leadership) completeEntry(sequence uint64) {
	l.mu.Lock()
	entry, ok := l.pending[sequence]
	delete(l.pending, sequence)
	l.mu.Unlock()
	if ok {
		close(entry.done)
		l.replica.metrics.commitSeconds.Observe(time.Since(entry.appendTime).Seconds())
	}
}

// stopTickerIfIdle stops progressTicker until the next entry, and returns true, if no entry is pending.
func (l *Leadership) stopTickerIfIdle() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.isTickerStopped = len(l.pending) == 0
	if l.isTickerStopped {
		l.progressTicker.Stop()
	}
	return l.isTickerStopped
}

// monitorDisk closes the Raft connections when the disk has a fault. Raft would keep sending heartbeats, and
// so retain a leader that cannot commit.
func (r *Replica) monitorDisk() {
	var loggedFault string
	for {
		select {
		case <-r.Store.Log.FaultChanges():
		case <-r.ctx.Done():
			return
		}
		fault := r.Store.Log.Fault()
		if fault != nil {
			r.Transport.stream.disconnectAll(0)
		}
		r.healthChanged.notify()
		if fault != nil && fault.Error() != loggedFault {
			loggedFault = fault.Error()
			r.cfg.Logger.Error("suspending Raft participation", "error", fault)
		} else if fault == nil && loggedFault != "" {
			loggedFault = ""
			r.cfg.Logger.Info("the disk has recovered")
		}
	}
}

// runLeadership returns when the Leadership of term has ended and Config.Lead has returned.
func (r *Replica) runLeadership(term uint64) {
	l := &Leadership{replica: r, raft: r.getRaft(), term: term, pending: map[uint64]pendingEntry{}, progressTicker: time.NewTicker(progressCheckInterval)}
	l.confirmer = confirmer{voters: map[raft.Server]*voterLink{}, acknowledged: newSignal()}
	l.ctx, l.cancel = context.WithCancelCause(r.ctx)
	r.FSM.leadership.Store(l)
	r.metrics.elections.Inc()
	r.cfg.Logger.Info("leading the core", "term", term)

	var worker sync.WaitGroup
	worker.Go(func() {
		if l.CommitBarrier() == nil {
			l.Format.Store(max(FirstFormat, r.FSM.Format()))
			r.cfg.Lead(l)
		}
	})
	l.monitorProgress()
	worker.Wait()
	r.FSM.leadership.Store(nil)
	r.cfg.Logger.Info("stopped leading the core", "term", term)
}

// Context is cancelled when the leadership ends.
func (l *Leadership) Context() context.Context { return l.ctx }

// Cancel ends the leadership with cause, which may be nil.
func (l *Leadership) Cancel(cause error) { l.cancel(errors.Join(errNotLeader, cause)) }

// CommitBarrier commits an empty entry, which proves that this core was the leader during the call.
func (l *Leadership) CommitBarrier() error { return l.appendEntry(nil, true) }

// AddVoter promotes the member at address.
func (l *Leadership) AddVoter(ctx context.Context, address membership.Address) error {
	return waitForConfiguration(ctx, l.raft.AddVoter(raft.ServerID(address.ID), raft.ServerAddress(address.String()), 0, ConfigurationTimeout))
}

// AddNonvoter adds a core as a non-voter. For an existing member it changes only the address.
func (l *Leadership) AddNonvoter(ctx context.Context, address membership.Address) error {
	return waitForConfiguration(ctx, l.raft.AddNonvoter(raft.ServerID(address.ID), raft.ServerAddress(address.String()), 0, ConfigurationTimeout))
}

// RemoveMember removes the member with id. A leader that removes itself then closes its connections,
// so that the followers start an election immediately.
func (l *Leadership) RemoveMember(ctx context.Context, id membership.ID) error {
	l.replica.cfg.Logger.Info("removing a core", "id", id)
	err := waitForConfiguration(ctx, l.raft.RemoveServer(raft.ServerID(id), 0, ConfigurationTimeout))
	if err == nil && id == l.replica.Self.ID {
		l.replica.Transport.stream.disconnectAll(0)
	}
	return err
}

func waitForConfiguration(ctx context.Context, future raft.Future) error {
	if err := waitForFuture(ctx, future); err != nil {
		return errs.New(pb.Code_OUTCOME_UNKNOWN, "the change of membership may not have been made (%v): see `doyen core members`", err)
	}
	return nil
}
