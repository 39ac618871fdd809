package fence

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

// DefaultMaxResources is how many resources a [Guard] tracks by default.
const DefaultMaxResources = 1_000_000

// ErrFull means that a [Guard] is at MaxResources and has no entry to prune.
var ErrFull = errors.New("fence: too many resources")

// drainTimeout is how long a remote call may continue once a write with a higher epoch is waiting
// for it. Without this timeout, a paused caller would block the successor forever.
const drainTimeout = time.Second

// EpochStore keeps epochs durably. [*SQLGuard] and [RedisGuard] implement it.
type EpochStore interface {
	// Advance durably records the token, or returns a [*StaleError].
	Advance(ctx context.Context, token Token) error
}

// Guard fences writes within one process. The zero value is ready for use, and
// keeps epochs in memory only; set Store if the data outlives the process.
// Set the fields before the first call.
type Guard struct {
	// MaxResources bounds memory; zero means DefaultMaxResources. At the limit
	// the guard prunes the least recently used locks of a common name prefix.
	// It then refuses unknown locks with that prefix below the highest pruned epoch.
	MaxResources int

	// Store, if set, must accept each token before its write runs, so that
	// epochs survive a restart. The guard orders writes within this process only.
	Store EpochStore

	mu         sync.Mutex // never held during a write or a wait
	locks      map[string]*resource
	partitions map[string]*resource
	groups     map[string]*group // by Token.getGroupKey
	floors     map[string]uint64 // the highest pruned epoch, by lock name prefix
	useCount   uint64            // the logical clock for resource.lastUse
}

// resource admits the writes of one epoch at a time. Guard.mu guards it.
type resource struct {
	highestEpoch uint64 // at least group.epoch
	activeEpoch  uint64 // the epoch of the writes in progress; at most highestEpoch
	writeCount   int
	lastUse      uint64
	group        *group // nil for a lock

	// drained and superseded are allocated only when there is a waiter.
	drained    chan struct{} // closed when writeCount falls to zero
	superseded chan struct{} // closed when highestEpoch exceeds activeEpoch
}

// group is the state that a group's partitions share. Guard.mu guards it.
type group struct {
	epoch      uint64 // the highest GroupEpoch seen
	partitions []*resource
	draining   []*resource // partitions with writes in progress below epoch
}

// Do runs write unless the token is stale, and returns its error. Writes of one epoch run
// concurrently. A token with a higher epoch or group epoch makes lower epochs stale immediately,
// and its write waits until their writes in progress have returned, or ctx ends.
func (g *Guard) Do(ctx context.Context, token Token, write func() error) error {
	r, err := g.beginWrite(ctx, token)
	if err != nil {
		return err
	}
	defer g.endWrite(r)
	return write()
}

func (g *Guard) beginWrite(ctx context.Context, token Token) (*resource, error) {
	if err := token.validate(); err != nil {
		return nil, err
	}
	for ctx.Err() == nil {
		r, drained, err := g.tryBeginWrite(token)
		if r != nil && g.Store != nil {
			return r, g.advanceStore(ctx, r, token)
		}
		if drained == nil {
			return r, err
		}
		select {
		case <-drained:
		case <-ctx.Done():
		}
	}
	return nil, ctx.Err()
}

// advanceStore ends the write on r unless Store accepts token. It runs as part of the write, so a
// successor cannot write between the store's check and this write.
func (g *Guard) advanceStore(ctx context.Context, r *resource, token Token) (err error) {
	accepted := false
	defer func() {
		if !accepted {
			g.endWrite(r)
		}
	}()
	err = g.Store.Advance(ctx, token)
	accepted = err == nil
	return err
}

// tryBeginWrite admits a write, rejects it, or returns a channel to wait on before a retry.
func (g *Guard) tryBeginWrite(token Token) (*resource, <-chan struct{}, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	r := g.partitions[token.Resource]
	if r == nil {
		r = g.locks[token.Resource]
	}
	if r == nil {
		var err error
		r, err = g.addResource(token)
		if err != nil {
			return nil, nil, err
		}
	}
	if token.Epoch < r.highestEpoch {
		return nil, nil, &StaleError{token, r.highestEpoch}
	}
	g.useCount++
	r.highestEpoch, r.lastUse = token.Epoch, g.useCount
	if group := r.group; group != nil {
		if token.GroupEpoch > group.epoch {
			group.advanceEpoch(token.GroupEpoch)
		}
		if len(group.draining) > 0 {
			return nil, group.draining[0].startDrain(), nil
		}
	}
	if r.writeCount > 0 && r.activeEpoch != token.Epoch {
		return nil, r.startDrain(), nil
	}
	r.activeEpoch = token.Epoch
	r.writeCount++
	return r, nil, nil
}

// addResource creates the entry for the token's resource, unless its group
// epoch or an epoch floor makes the token stale.
func (g *Guard) addResource(token Token) (*resource, error) {
	if g.locks == nil {
		g.locks, g.partitions = map[string]*resource{}, map[string]*resource{}
		g.groups, g.floors = map[string]*group{}, map[string]uint64{}
	}
	// The floor is read before pruning, which cannot delete this resource's epoch.
	if floor := g.findFloor(token); token.Epoch < floor {
		return nil, &StaleError{token, floor}
	}
	if limit := cmp.Or(g.MaxResources, DefaultMaxResources); len(g.locks)+len(g.partitions) >= limit && !g.pruneLocks() && !g.prunePartitions() {
		return nil, fmt.Errorf("%w: the limit is %d, and every entry is a partition or in use; raise Guard.MaxResources, or set Guard.Store", ErrFull, limit)
	}
	r, key := new(resource), token.getGroupKey()
	if key == "" {
		g.locks[token.Resource] = r
		return r, nil
	}
	if g.groups[key] == nil {
		g.groups[key] = new(group)
	}
	r.group = g.groups[key]
	r.group.partitions = append(r.group.partitions, r)
	g.partitions[token.Resource] = r
	return r, nil
}

// advanceEpoch fences every partition, because a deleted group of the same name
// may have had any partition count.
func (g *group) advanceEpoch(epoch uint64) {
	g.epoch, g.draining = epoch, nil
	for _, r := range g.partitions {
		r.highestEpoch = max(r.highestEpoch, epoch)
		if r.writeCount > 0 && r.activeEpoch < epoch {
			r.startDrain()
			g.draining = append(g.draining, r)
		}
	}
}

func (g *Guard) endWrite(r *resource) {
	g.mu.Lock()
	defer g.mu.Unlock()
	r.writeCount--
	if r.writeCount > 0 {
		return
	}
	if r.drained != nil {
		close(r.drained)
		if r.group != nil {
			r.group.draining = slices.DeleteFunc(r.group.draining, func(other *resource) bool { return other == r })
		}
	}
	r.drained, r.superseded = nil, nil
}

// startDrain marks the writes in progress as superseded, and returns a channel
// that is closed when they have returned.
func (r *resource) startDrain() <-chan struct{} {
	if r.drained == nil {
		r.drained = make(chan struct{})
		close(r.getSupersededChannel())
	}
	return r.drained
}

func (r *resource) getSupersededChannel() chan struct{} {
	if r.superseded == nil {
		r.superseded = make(chan struct{})
	}
	return r.superseded
}

// checkSuperseded returns a *StaleError if a write in progress has been superseded.
func (g *Guard) checkSuperseded(r *resource, token Token) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if token.Epoch < r.highestEpoch {
		return &StaleError{token, r.highestEpoch}
	}
	return nil
}

// waitForDrainTimeout returns false when done closes, or true when the write in progress on r has
// blocked a higher epoch for drainTimeout.
func (g *Guard) waitForDrainTimeout(r *resource, done <-chan struct{}) bool {
	g.mu.Lock()
	superseded := r.getSupersededChannel()
	g.mu.Unlock()
	select {
	case <-done:
		return false
	case <-superseded:
	}
	select {
	case <-done:
		return false
	case <-time.After(drainTimeout):
		return true
	}
}
