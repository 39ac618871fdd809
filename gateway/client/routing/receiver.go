package routing

import (
	"context"
	"sync"

	"github.com/doyen/doyen/gateway/client"
)

// Receiver admits the requests for the partitions that this worker holds in one group, and refuses
// the others so that their senders retry. State is what the application keeps for a partition.
// The zero value is ready for use, and holds nothing.
type Receiver[State any] struct {
	mu     sync.RWMutex
	shards map[shardID]*shard[State]
	// shardCounts is the number of shards for each partition count, with 0 for a named group. It has
	// two entries only while a handler from before a resize is still returning.
	shardCounts map[int]int
}

// Request describes an admitted request.
type Request[State any] struct {
	// Key is the key that was checked. Use it in preference to a copy in the path or the message.
	Key string
	// State is the argument of Serve.
	State State
	// Draining is closed when the partition's release starts to wait for this request. A stream or
	// a long poll must then return, or it delays the move until the hand-off timeout.
	Draining <-chan struct{}
}

// shardID identifies a partition by name, or by index and partition count.
type shardID struct {
	name                  string
	index, partitionCount int
}

func newShardID(name string, index, partitionCount int) shardID {
	if name != "" {
		return shardID{name: name}
	}
	return shardID{index: index, partitionCount: partitionCount}
}

// shard is a partition that is being served.
type shard[State any] struct {
	state    State
	isValid  func() bool
	holding  context.Context
	draining <-chan struct{}

	mu           sync.Mutex
	requestCount int
	drained      chan struct{} // nil until the drain starts; closed when requestCount is 0
}

// Serve admits requests for partition until ctx ends, and then waits for those in flight. Call it
// from the handler of Client.Work, with the handler's context, once state is loaded. The partition
// is released when that handler returns, so it can save a final checkpoint after Serve.
//
// If ownership ends first, Serve cancels the requests' contexts and returns the cause at once.
func (r *Receiver[State]) Serve(ctx context.Context, partition *client.Partition, state State) error {
	id := newShardID(partition.Name, partition.ID, partition.Partitions())
	return r.serveShard(id, &shard[State]{state: state, isValid: partition.Valid, holding: partition.Holding(), draining: ctx.Done()})
}

// ServeTolerant is Serve for the handler of Client.WorkTolerant.
func (r *Receiver[State]) ServeTolerant(ctx context.Context, claim *client.Claim, state State) error {
	id := newShardID(claim.Name, claim.ID, claim.Partitions())
	return r.serveShard(id, &shard[State]{state: state, isValid: claim.Valid, holding: claim.Holding(), draining: ctx.Done()})
}

func (r *Receiver[State]) serveShard(id shardID, s *shard[State]) error {
	r.addShard(id, s)
	defer r.removeShard(id, s)
	select {
	case <-s.draining:
	case <-s.holding.Done():
	}
	select {
	case <-s.startDrain():
	case <-s.holding.Done():
	}
	return context.Cause(s.holding)
}

func (r *Receiver[State]) addShard(id shardID, s *shard[State]) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.shards == nil {
		r.shards, r.shardCounts = map[shardID]*shard[State]{}, map[int]int{}
	}
	// The handler of an ownership that has ended must not replace its successor's shard.
	if s.isValid() {
		r.shards[id] = s
	}
	r.shardCounts[id.partitionCount]++
}

func (r *Receiver[State]) removeShard(id shardID, s *shard[State]) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.shards[id] == s {
		delete(r.shards, id)
	}
	if r.shardCounts[id.partitionCount]--; r.shardCounts[id.partitionCount] == 0 {
		delete(r.shardCounts, id.partitionCount)
	}
}

// startRequest returns the shard that admitted a request for key, or nil.
func (r *Receiver[State]) startRequest(key string) *shard[State] {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for partitionCount := range r.shardCounts {
		id := shardID{name: key}
		if partitionCount > 0 {
			id = shardID{index: client.PartitionOf(key, partitionCount), partitionCount: partitionCount}
		}
		if s := r.shards[id]; s != nil && s.isValid() && s.startRequest() {
			return s
		}
	}
	return nil
}

// admitRequest returns the context of a request for key, and a function to call when the request
// has finished. finish is nil if the request is refused.
func (r *Receiver[State]) admitRequest(parent context.Context, key string) (_ context.Context, finish func()) {
	s := r.startRequest(key)
	if s == nil {
		return nil, nil
	}
	ctx, cancel := context.WithCancelCause(context.WithValue(parent, r, admission[State]{key, s}))
	stop := context.AfterFunc(s.holding, func() { cancel(context.Cause(s.holding)) })
	return ctx, func() {
		stop()
		cancel(nil)
		s.finishRequest()
	}
}

// admission is the context value of an admitted request. Its context key is the Receiver.
type admission[State any] struct {
	key   string
	shard *shard[State]
}

func (r *Receiver[State]) getAdmission(ctx context.Context) admission[State] {
	admitted, isAdmitted := ctx.Value(r).(admission[State])
	if !isAdmitted {
		panic("routing: the context is not from this Receiver's Middleware, UnaryInterceptor or StreamInterceptor")
	}
	return admitted
}

// Request returns the request that ctx belongs to. It panics if r did not admit that request,
// because the handler would otherwise run without the ownership check.
func (r *Receiver[State]) Request(ctx context.Context) Request[State] {
	admitted := r.getAdmission(ctx)
	return Request[State]{Key: admitted.key, State: admitted.shard.state, Draining: admitted.shard.draining}
}

func (s *shard[State]) startRequest() (isAdmitted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-s.draining:
		return false
	default:
	}
	if s.drained == nil {
		s.requestCount++
	}
	return s.drained == nil
}

func (s *shard[State]) finishRequest() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.requestCount--; s.requestCount == 0 && s.drained != nil {
		close(s.drained)
	}
}

// startDrain stops admission, and returns a channel that is closed when no request is in flight.
func (s *shard[State]) startDrain() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drained = make(chan struct{})
	if s.requestCount == 0 {
		close(s.drained)
	}
	return s.drained
}
