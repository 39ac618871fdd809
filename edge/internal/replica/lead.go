package replica

import (
	"cmp"
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/doyen/doyen/edge/internal/membership"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
)

const (
	// flushInterval coalesces the changes of a partition that is saved more often.
	flushInterval = 50 * time.Millisecond
	// heartbeatInterval is how often replicas learn that the held claims are still held.
	heartbeatInterval = 250 * time.Millisecond
	// maxMergedPositions bounds leadership.merged. A forgotten position only causes a needless upload.
	maxMergedPositions = 64
)

var (
	errNotLeader = errs.New(pb.Code_UNAVAILABLE, "this edge is not the doyen; retry")
	errLagging   = errs.New(pb.Code_UNAVAILABLE, "the replica is more than %d evictions behind; reconnect", maxEvictions)
)

// leadership is the state of one call to Lead. Replica.mu guards it.
type leadership struct {
	id           uint64
	revision     uint64
	merged       []*pb.StatePosition
	isFinal      bool
	currentCount int // the open streams that have been sent the whole state
}

// GetContactAge returns how long ago this edge's copy was current, or 0 if that is unknown.
func (r *Replica) GetContactAge() (age time.Duration, hasCopy bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.store.position == nil || r.store.isEmpty() { // an empty state has no heartbeat
		return 0, r.store.position != nil
	}
	return time.Duration(r.cfg.ReadClock() - r.store.position.Time), true
}

// Lead serves the tolerant authority from this edge's copy of the state, and replicates its changes,
// until ctx ends.
func (r *Replica) Lead(ctx context.Context, isSuccessor bool) {
	l := &leadership{id: rand.Uint64() | 1}
	r.updateState(func() {
		if r.store.position != nil {
			l.merged = append(l.merged, r.store.position)
		}
		r.cfg.Authority.RestoreState(&pb.MergeState{Entries: r.store.listUnmerged(nil), Final: r.store.position.GetFinal()}, isSuccessor && r.store.position == nil)
		r.store.startReplacing()
		r.leadership = l
		r.appendChanges(l, r.cfg.Authority.TakeChanges())
	})
	var flusher sync.WaitGroup
	flusher.Go(func() { r.runFlusher(ctx, l) })
	_ = r.cfg.Authority.ServeInMemory(ctx) // fails only when ctx ends
	flusher.Wait()
	r.updateState(func() {
		l.isFinal = true
		r.appendChanges(l, r.cfg.Authority.DiscardState())
	})
}

func (r *Replica) runFlusher(ctx context.Context, l *leadership) {
	for leasetime.Sleep(ctx, flushInterval) {
		var heartbeat <-chan time.Time
		r.mu.Lock()
		if !r.store.isEmpty() {
			heartbeat = time.After(heartbeatInterval - flushInterval)
		}
		r.mu.Unlock()
		select {
		case <-r.cfg.Authority.HasChanges():
		case <-heartbeat:
		case <-ctx.Done():
			return
		}
		r.flushChanges(l)
	}
}

func (r *Replica) flushChanges(l *leadership) {
	r.updateState(func() {
		if !l.isFinal {
			r.appendChanges(l, r.cfg.Authority.TakeChanges())
		}
	})
}

// appendChanges requires r.mu.
func (r *Replica) appendChanges(l *leadership, changes []*pb.StateEntry) {
	for _, entry := range changes {
		l.revision++
		entry.Leadership, entry.Revision = l.id, l.revision
		r.store.putEntry(entry)
	}
	r.store.setPosition(&pb.StatePosition{Leadership: l.id, Revision: l.revision, Time: r.cfg.ReadClock(), Final: l.isFinal})
}

// ServeStream merges a replica's upload, and then sends it the state and every change.
func (r *Replica) ServeStream(stream pb.Authority_ReplicateServer) error {
	ctx := stream.Context()
	var l *leadership
	offer := new(pb.StatePage)
	r.waitUntil(ctx, func(v membership.View) bool {
		if r.leadership != nil && !r.leadership.isFinal {
			l = r.leadership
			offer.Merged = append(slices.Clone(l.merged), &pb.StatePosition{Leadership: l.id, Revision: math.MaxUint64})
		}
		return l != nil || !v.IsLeader
	})
	if l == nil {
		return errNotLeader
	}
	if err := stream.Send(offer); err != nil {
		return err
	}
	position, err := r.mergeUpload(stream, l)
	if err != nil {
		return err
	}
	return r.sendPages(stream, l, position)
}

// mergeUpload returns the replica's position, once the store has the result of merging its entries.
func (r *Replica) mergeUpload(stream pb.Authority_ReplicateServer, l *leadership) (*pb.StatePosition, error) {
	var offset clockOffset
	for {
		page, err := stream.Recv()
		if err != nil {
			return nil, err
		}
		offset.convertPage(page, r.cfg.ReadClock())
		if len(page.Entries) > 0 {
			merge := &pb.Command{Op: &pb.Command_MergeState{MergeState: &pb.MergeState{Entries: page.Entries}}}
			if _, err := r.cfg.Authority.ExecuteCommand(stream.Context(), merge); err != nil {
				return nil, err
			}
		}
		if page.Position == nil {
			continue
		}
		r.flushChanges(l)
		r.updateState(func() { l.recordMerged(page.Position) })
		return page.Position, nil
	}
}

func (l *leadership) recordMerged(position *pb.StatePosition) {
	i := slices.IndexFunc(l.merged, func(p *pb.StatePosition) bool { return p.Leadership == position.Leadership })
	if i < 0 {
		l.merged = append(l.merged[max(0, len(l.merged)+1-maxMergedPositions):], position)
	} else if position.Revision > l.merged[i].Revision {
		l.merged[i] = position
	}
}

// sendPages sends the changes after position, or the whole state. It queues nothing: a slow replica
// reads fewer versions of each entry.
func (r *Replica) sendPages(stream pb.Authority_ReplicateServer, l *leadership, position *pb.StatePosition) error {
	r.mu.Lock()
	page, revision := new(pb.StatePage), position.Revision
	if position.Leadership != l.id || revision < r.store.minResumeRevision {
		page.ReplacesAll, revision = true, 0
	}
	// A transfer of the whole state needs no eviction that precedes it.
	evictionRevision := r.store.minResumeRevision
	r.mu.Unlock()
	for sent, isCurrent := (*pb.StatePosition)(nil), false; !sent.GetFinal(); page = new(pb.StatePage) {
		var err error
		isOpen := r.waitUntil(stream.Context(), func(membership.View) bool {
			switch {
			case r.leadership != l:
				err = errNotLeader
			case max(revision, evictionRevision) < r.store.minResumeRevision:
				err = errLagging
			case r.store.position == sent:
				return false
			default:
				page.Entries, revision = r.store.readChanges(revision)
				if revision == r.store.position.Revision {
					page.Position, sent = r.store.position, r.store.position
				}
			}
			return true
		})
		if !isOpen || err != nil {
			return cmp.Or(err, stream.Context().Err())
		}
		page.Now = r.cfg.ReadClock()
		if err := stream.Send(page); err != nil {
			return err
		}
		if sent != nil && !isCurrent {
			isCurrent = true
			r.updateState(func() { l.currentCount++ })
			defer r.updateState(func() { l.currentCount-- })
		}
	}
	_, err := stream.Recv() // the replica ends the stream when it has applied the final page
	return err
}
