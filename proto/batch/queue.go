// Package batch batches stream sends: a bounded queue whose consumer takes all pending items, with
// no fixed delay. An idle stream sends immediately, and a busy one sends large frames. It is not
// stable API.
package batch

import (
	"context"
	"math"
	"runtime"
	"sync"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// frameBytes is limits.MessageBytes minus a reserve for a frame's other fields.
const frameBytes = limits.MessageBytes - 4<<10

// itemOverhead bounds the tag and length that a frame adds to an item.
const itemOverhead = 6

// ItemMemoryBytes estimates the memory that a queued item uses in addition to its encoded size.
const ItemMemoryBytes = 256

// Quota bounds the memory of a queue. The queue calls it with its lock held.
type Quota interface {
	// TryAcquire reserves size bytes, and reports whether they were available.
	TryAcquire(size int) bool
	Release(size int)
}

type fixedQuota struct{ freeBytes int }

// NewFixedQuota returns a quota of capacity bytes, for one queue.
func NewFixedQuota(capacity int) Quota { return &fixedQuota{capacity} }

func (q *fixedQuota) TryAcquire(size int) bool {
	fits := size <= q.freeBytes
	if fits {
		q.freeBytes -= size
	}
	return fits
}

func (q *fixedQuota) Release(size int) { q.freeBytes += size }

// Queue has many writers and one reader. Writers never block. Items of one Flow stay in order. While
// everything queued fits in one frame, so do the items of different flows; otherwise the flows share
// each frame equally.
type Queue[T any] struct {
	getSize func(T) int
	quota   Quota
	ready   chan struct{}

	mu                sync.Mutex
	isClosed          bool
	urgent            []T
	items             []T
	flows             []Flow // the flow of each element of items; the zero Flow beyond its length
	backlog           roundRobin[T]
	length            int
	encodedBytes      int         // the size of all items, with itemOverhead
	lastThrottledTake time.Time   // when throttled items were last dequeued
	hasThrottled      bool        // throttled items are pending
	throttleTimer     *time.Timer // signals ready when the throttle interval ends
}

// New returns an empty queue. getSize returns an item's encoded size in bytes, which must not change.
func New[T any](quota Quota, getSize func(T) int) *Queue[T] {
	return &Queue[T]{getSize: getSize, quota: quota, ready: make(chan struct{}, 1)}
}

// Put appends items to the zero Flow. It appends none, and returns false, if they would exceed the
// quota or the queue is closed.
func (q *Queue[T]) Put(items ...T) bool { return q.appendAndSignal(&q.items, items, nil) }

// PutFair is Put for items in other flows. getFlow returns the flow of the item at an index.
func (q *Queue[T]) PutFair(items []T, getFlow func(index int) Flow) bool {
	return q.appendAndSignal(&q.items, items, getFlow)
}

// PutUrgent is Put for items that are dequeued before all normal items.
func (q *Queue[T]) PutUrgent(items ...T) bool { return q.appendAndSignal(&q.urgent, items, nil) }

// PutThrottled is PutUrgent for items that tolerate a delay. They are first in the next frame, but
// trigger a frame only once per interval, so a steady rate of renewals produces a few frames per
// second instead of one frame each.
func (q *Queue[T]) PutThrottled(interval time.Duration, item T) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	fits := q.appendItems(&q.urgent, item)
	if q.hasThrottled {
		return fits
	}
	q.hasThrottled = true
	if delay := interval - time.Since(q.lastThrottledTake); delay > 0 {
		q.throttleTimer = time.AfterFunc(delay, q.signalReady)
	} else {
		q.signalReady()
	}
	return fits
}

func (q *Queue[T]) appendAndSignal(list *[]T, items []T, getFlow func(int) Flow) bool {
	if len(items) == 0 {
		return true
	}
	q.mu.Lock()
	startIndex := len(*list)
	fits := q.appendItems(list, items...)
	if fits && getFlow != nil {
		q.flows = append(q.flows, make([]Flow, startIndex-len(q.flows))...)
		for i := range items {
			q.flows = append(q.flows, getFlow(i))
		}
	}
	q.mu.Unlock()
	q.signalReady()
	return fits
}

func (q *Queue[T]) appendItems(list *[]T, items ...T) bool {
	size := 0
	for _, item := range items {
		size += q.getSize(item) + itemOverhead
	}
	if q.isClosed || !q.quota.TryAcquire(size+len(items)*ItemMemoryBytes) {
		return false
	}
	*list = append(*list, items...)
	q.length, q.encodedBytes = q.length+len(items), q.encodedBytes+size
	return true
}

func (q *Queue[T]) signalReady() { SendSignal(q.ready) }

// SendSignal sends on signals without blocking. Signals coalesce while one is pending.
func SendSignal(signals chan<- struct{}) {
	select {
	case signals <- struct{}{}:
	default:
	}
}

// Len returns the number of queued items.
func (q *Queue[T]) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.length
}

// Ready returns a channel that receives when the queue may be non-empty.
func (q *Queue[T]) Ready() <-chan struct{} { return q.ready }

// TakeFrame dequeues up to frameBytes of items, urgent items first.
func (q *Queue[T]) TakeFrame() []T {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.throttleTimer != nil {
		q.throttleTimer.Stop()
	}
	if q.hasThrottled {
		q.hasThrottled, q.throttleTimer, q.lastThrottledTake = false, nil, time.Now()
	}
	return q.takeItems(frameBytes)
}

// Close rejects all later items, and dequeues and returns the queued ones.
func (q *Queue[T]) Close() []T {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.isClosed = true
	return q.takeItems(math.MaxInt)
}

func (q *Queue[T]) takeItems(maxBytes int) []T {
	if q.length == 0 {
		return nil
	}
	var frame []T
	size := q.encodedBytes
	if size > maxBytes || !q.backlog.isEmpty() {
		frame, size = q.takeFairShares(maxBytes)
	} else if len(q.urgent) > 0 {
		frame, q.urgent = append(q.urgent, q.items...), nil
	} else {
		frame = q.items
	}
	if len(q.items) > 0 {
		q.items, q.flows = make([]T, 0, min(len(q.items), 1024)), q.flows[:0]
	}
	q.length, q.encodedBytes = q.length-len(frame), q.encodedBytes-size
	q.quota.Release(size + len(frame)*ItemMemoryBytes)
	if q.length > 0 {
		q.signalReady()
	}
	return frame
}

// takeFairShares copies q.items to the backlog, and dequeues up to maxBytes, or one larger item.
func (q *Queue[T]) takeFairShares(maxBytes int) (frame []T, size int) {
	q.flows = append(q.flows, make([]Flow, len(q.items)-len(q.flows))...)
	for i, item := range q.items {
		q.backlog.pushItem(q.flows[i], item)
	}
	q.flows = nil
	addItem := func(item T) (itemBytes int, fits bool) {
		itemBytes = q.getSize(item) + itemOverhead
		if size > 0 && itemBytes > maxBytes-size {
			return 0, false
		}
		frame, size = append(frame, item), size+itemBytes
		return itemBytes, true
	}
	for len(q.urgent) > 0 {
		if _, fits := addItem(q.urgent[0]); !fits {
			return frame, size
		}
		popFront(&q.urgent)
	}
	q.backlog.popItems(addItem)
	return frame, size
}

// RunSendLoop sends frames until ctx ends or a send fails.
func (q *Queue[T]) RunSendLoop(ctx context.Context, send func([]T) error) error {
	for wasBatched := false; ; {
		select {
		case <-q.ready:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		// Yield so that runnable producers can add to this frame, but only if the previous frame had
		// more than one item. With one producer, yielding adds a wake-up and no batching.
		if wasBatched {
			runtime.Gosched()
		}
		frame := q.TakeFrame()
		wasBatched = len(frame) > 1
		if len(frame) > 0 {
			if err := send(frame); err != nil {
				return err
			}
		}
	}
}

// NewCommandQueue returns the queue for a stream's commands.
func NewCommandQueue(capacity int) *Queue[*pb.Command] {
	return New(NewFixedQuota(capacity), (*pb.Command).SizeVT)
}
