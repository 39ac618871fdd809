package fanout

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/doyen/doyen/proto/leasetime"
)

const (
	// bulkBytesPerCPUSecond limits large revisions. Without it, hundreds of watchers that copy a cached
	// snapshot to their sockets are all runnable, and a lock call waits behind each of them.
	bulkBytesPerCPUSecond = 96 << 20
	// maxBurst is how much unused time a pacer accumulates.
	maxBurst = 20 * time.Millisecond
)

// pacer is a token bucket that serves callers in arrival order. Unlike with rate.Limiter, a caller that
// is cancelled while it waits consumes nothing, so retries cannot starve the others.
type pacer struct {
	bytesPerSecond int
	turn           *semaphore.Weighted // guards nextTime
	nextTime       time.Time
}

func newPacer(bytesPerSecond int) *pacer {
	return &pacer{bytesPerSecond: bytesPerSecond, turn: semaphore.NewWeighted(1)}
}

// acquireBytes blocks until the earlier callers' bytes are within the rate, and then charges size bytes.
func (p *pacer) acquireBytes(ctx context.Context, size int) error {
	if p.turn.Acquire(ctx, 1) != nil {
		return context.Cause(ctx)
	}
	defer p.turn.Release(1)
	if delay := time.Until(p.nextTime); delay < -maxBurst {
		p.nextTime = time.Now().Add(-maxBurst)
	} else if delay > 0 && !leasetime.Sleep(ctx, delay) {
		return context.Cause(ctx)
	}
	p.nextTime = p.nextTime.Add(time.Duration(size) * time.Second / time.Duration(p.bytesPerSecond))
	return nil
}
