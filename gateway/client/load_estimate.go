package client

import (
	"context"
	"runtime"
	"sync"
	"time"

	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
)

const (
	// localDelayHalfLife is how fast the estimate forgets a late timer.
	localDelayHalfLife = 2 * time.Second
	// A call is scheduled many times, so it is delayed by a multiple of one timer's lateness.
	timerLatenessFactor = 8
)

// loadEstimate is the time by which load lengthens every delay of reconnection. A slow answer from a
// loaded gateway, or to a process that is short of CPU, is no sign of failure, and more dials would
// slow it further. It is safe for concurrent use.
type loadEstimate struct {
	mu             sync.Mutex
	gatewayDelay   time.Duration
	localDelay     time.Duration
	localDelayTime time.Time
}

// recordGatewayHint records a gateway's extra_hedge_millis.
func (e *loadEstimate) recordGatewayHint(millis uint32) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.gatewayDelay = time.Duration(millis) * time.Millisecond
}

// recordTimer records that a timer for dueTime has just woken its goroutine.
func (e *loadEstimate) recordTimer(dueTime time.Time) {
	delay := min(timerLatenessFactor*time.Since(dueTime), 4*limits.MaxExtraHedgeDelay)
	e.mu.Lock()
	defer e.mu.Unlock()
	if delay > e.computeLocalDelay() {
		e.localDelay, e.localDelayTime = delay, time.Now()
	}
}

// measureRunQueue records and returns how long this process takes to run a runnable goroutine. A timer alone
// understates that, because the scheduler runs its goroutine next.
func (e *loadEstimate) measureRunQueue() time.Duration {
	startTime := time.Now()
	runtime.Gosched()
	e.recordTimer(startTime)
	return time.Since(startTime)
}

// isShortOfCPU reports whether a reply may be waiting to be read, and a dial would take seconds. A hedge
// is then postponed.
func (e *loadEstimate) isShortOfCPU() bool { return e.measureRunQueue() > 100*time.Millisecond }

func (e *loadEstimate) computeLocalDelay() time.Duration {
	return e.localDelay >> (time.Since(e.localDelayTime) / localDelayHalfLife)
}

func (e *loadEstimate) getExtraDelay() time.Duration {
	e.mu.Lock()
	defer e.mu.Unlock()
	return min(max(e.gatewayDelay, e.computeLocalDelay()), limits.MaxExtraHedgeDelay)
}

// sleep waits for duration, and then for extraFactor times the extra delay. It returns false if ctx ends first.
func (e *loadEstimate) sleep(ctx context.Context, duration time.Duration, extraFactor int) bool {
	dueTime := time.Now().Add(duration)
	if !leasetime.Sleep(ctx, duration) {
		return false
	}
	e.recordTimer(dueTime)
	e.measureRunQueue()
	return leasetime.Sleep(ctx, addJitter(time.Duration(extraFactor)*e.getExtraDelay()))
}
