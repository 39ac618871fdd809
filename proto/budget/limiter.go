package budget

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/semaphore"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

// Limiter bounds the number of concurrent calls. Calls wait in arrival order, for a limited time.
type Limiter struct {
	slots      *semaphore.Weighted
	maxWait    time.Duration
	rejection  *errs.Error
	rejections prometheus.Counter
}

// NewLimiter returns a limiter of slotCount concurrent calls. name identifies it in errors, and is
// the "limit" label of its metric. registry may be nil.
func NewLimiter(name string, slotCount int, maxWait time.Duration, registry prometheus.Registerer) *Limiter {
	return &Limiter{
		slots: semaphore.NewWeighted(int64(slotCount)), maxWait: maxWait,
		rejection: errs.New(pb.Code_OVERLOADED, "the server's %s limit of %d concurrent calls had no free slot for %v; retry with backoff", name, slotCount, maxWait),
		rejections: promauto.With(registry).NewCounter(prometheus.CounterOpts{
			Name: "doyen_concurrency_refusals_total", Help: "Calls refused by a concurrency limit.", ConstLabels: prometheus.Labels{"limit": name},
		}),
	}
}

// Acquire waits for a slot, which the caller must release. It returns OVERLOADED after maxWait.
func (l *Limiter) Acquire(ctx context.Context) error {
	if l.slots.TryAcquire(1) {
		return nil
	}
	waitContext, cancel := context.WithTimeout(ctx, l.maxWait)
	defer cancel()
	if l.slots.Acquire(waitContext, 1) == nil {
		return nil
	}
	if ctx.Err() != nil {
		return errs.FromError(context.Cause(ctx))
	}
	l.rejections.Inc()
	return l.rejection
}

// Release returns a slot.
func (l *Limiter) Release() { l.slots.Release(1) }
