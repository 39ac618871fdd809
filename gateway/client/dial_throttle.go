package client

import (
	"context"
	"time"

	"golang.org/x/time/rate"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/retry"
)

const (
	// maxRunQueueDelay is the scheduling delay above which the process is too busy for a burst of handshakes.
	maxRunQueueDelay        = 50 * time.Millisecond
	throttledDialBurst      = 32
	throttledDialsPerSecond = 10
)

var errDialThrottled = errs.New(pb.Code_OVERLOADED,
	"this process is short of CPU, and has reached its limit of %d new TLS connections a second; share one Client, or retry with backoff", throttledDialsPerSecond)

// dialThrottle delays the TLS handshakes of clients that hold nothing while the process is short of CPU.
// They would otherwise fill the run queue ahead of other clients' renewals.
type dialThrottle struct {
	measureRunQueue func() time.Duration
	limiter         *rate.Limiter
}

// processDialLimiter is shared by every Client, because the run queue is.
var processDialLimiter = rate.NewLimiter(throttledDialsPerSecond, throttledDialBurst)

// newDialThrottle returns a throttle that never delays a plaintext connection. Those are cheap enough
// that a burst of them ends sooner than a throttled sequence, because the servers batch its commands.
func newDialThrottle(usesTLS bool, load *loadEstimate) dialThrottle {
	if !usesTLS {
		return dialThrottle{measureRunQueue: func() time.Duration { return 0 }}
	}
	return dialThrottle{load.measureRunQueue, processDialLimiter}
}

// waitToDial blocks until a handshake may start, or isRequired returns false. It calls onDelay before each
// delay. It returns false if ctx has ended: gRPC would still connect for a cancelled call.
func (t dialThrottle) waitToDial(ctx context.Context, isRequired func() bool, onDelay func()) bool {
	var backoff retry.Backoff
	for ctx.Err() == nil && isRequired() && t.measureRunQueue() > maxRunQueueDelay && !t.limiter.Allow() {
		onDelay()
		leasetime.Sleep(ctx, backoff.NextDelay())
	}
	return ctx.Err() == nil
}
