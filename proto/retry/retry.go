// Package retry repeats calls that a server refused as OVERLOADED. It is not stable API.
package retry

import (
	"context"
	"math/rand/v2"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
)

const (
	minDelay = 100 * time.Millisecond
	maxDelay = 2 * time.Second
)

// Backoff produces exponential delays with jitter. The zero value starts at the shortest delay.
type Backoff struct{ meanDelay time.Duration }

// NextDelay returns 50% to 150% of a mean that doubles from minDelay to maxDelay.
func (b *Backoff) NextDelay() time.Duration {
	b.meanDelay = min(max(minDelay, 2*b.meanDelay), maxDelay)
	return b.meanDelay/2 + rand.N(b.meanDelay)
}

// IsOverloaded reports whether err is a refusal that should be retried with a Backoff.
func IsOverloaded(err error) bool { return errs.GetCode(err) == pb.Code_OVERLOADED }

// CallWithBackoff repeats call while it returns OVERLOADED. It returns that refusal if ctx ends during a
// delay, or if the next attempt would start after timeout.
func CallWithBackoff(ctx context.Context, timeout time.Duration, call func() error) error {
	deadline := time.Now().Add(timeout)
	var backoff Backoff
	for {
		err := call()
		if !IsOverloaded(err) {
			return err
		}
		if delay := backoff.NextDelay(); delay >= time.Until(deadline) || !leasetime.Sleep(ctx, delay) {
			return err
		}
	}
}
