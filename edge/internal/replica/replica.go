// Package replica copies the tolerant state from the gossip leader to the edges that may succeed it,
// and carries it to each new leader. Replication is asynchronous, on connections of its own, so it
// delays neither a save nor a heartbeat.
//
// A replica uploads what its leader lacks, and then takes the leader's entries as they are. Only the
// leader's ledger merges. A leader is also its own replica, so one that steps down uploads like any other.
package replica

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/doyen/doyen/core/authority"
	"github.com/doyen/doyen/edge/internal/membership"
	"github.com/doyen/doyen/proto/transport"
)

// Config configures a Replica.
type Config struct {
	Authority *authority.Authority
	View      func() (membership.View, <-chan struct{})
	// ReadClock returns the time on the authority's monotonic clock, in nanoseconds.
	ReadClock func() int64
	Endpoint  transport.Endpoint
	Logger    *slog.Logger
}

// Replica is one edge's copy of the tolerant state. Lead and Follow must not run concurrently.
type Replica struct {
	cfg Config

	mu         sync.Mutex
	store      *store
	leadership *leadership   // the present or last leadership; nil once the edge follows another
	isUploaded bool          // a leader that still serves has merged store
	changed    chan struct{} // closed when a field above changes
}

// New returns an empty Replica.
func New(cfg Config) *Replica {
	return &Replica{cfg: cfg, store: newStore(), changed: make(chan struct{})}
}

// updateState runs change under r.mu, and wakes the goroutines that wait for one.
func (r *Replica) updateState(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
	close(r.changed)
	r.changed = make(chan struct{})
}

// waitUntil returns true when condition, which runs under r.mu, holds. It returns false if ctx ends first.
func (r *Replica) waitUntil(ctx context.Context, condition func(membership.View) bool) bool {
	for {
		v, viewChanged := r.cfg.View()
		r.mu.Lock()
		isMet, changed := condition(v), r.changed
		r.mu.Unlock()
		if isMet {
			return true
		}
		select {
		case <-changed:
		case <-viewChanged:
		case <-ctx.Done():
			return false
		}
	}
}

// The waits of a graceful stop. The authority serves during the first, and not during the second.
const (
	copyTimeout      = 10 * time.Second
	finalPageTimeout = time.Second
)

// WaitForCopy waits until another edge has this edge's state, apart from the latest changes, or until
// no other edge could have it. Call it before a graceful stop.
func (r *Replica) WaitForCopy() {
	ctx, cancel := context.WithTimeout(context.Background(), copyTimeout)
	defer cancel()
	isCopied := r.waitUntil(ctx, func(v membership.View) bool {
		return r.store.isEmpty() || !hasSuccessor(v) || r.isUploaded || r.leadership != nil && r.leadership.currentCount > 0
	})
	if !isCopied {
		r.cfg.Logger.Warn("no other edge confirmed a copy of the tolerant state before this one stopped", "timeout", copyTimeout)
	}
}

// WaitForFinalPage waits until the replicas have the last changes of a leadership that has ended.
func (r *Replica) WaitForFinalPage() {
	ctx, cancel := context.WithTimeout(context.Background(), finalPageTimeout)
	defer cancel()
	r.waitUntil(ctx, func(membership.View) bool {
		return r.leadership == nil || r.store.position.GetFinal() && r.leadership.currentCount == 0
	})
}
