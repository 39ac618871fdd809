package httpapi

import (
	"cmp"
	"context"
	"net/http"
	"runtime"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/doyen/doyen/gateway/internal/syncgroup"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/budget"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

const (
	bodyBudgetBytes              = 64 << 20
	connectionShare budget.Share = 3
	// readBytesPerSecond, for each decoder, spreads out a burst of large bodies.
	readBytesPerSecond = 64 << 20
)

// admission limits the memory and CPU that large bodies use. Other calls bypass it.
type admission struct {
	bodies, polls       *budget.Budget
	decoders            *semaphore.Weighted // the budget bounds the number of waiters
	readBytes, failures *rate.Limiter
}

func newAdmission(registry prometheus.Registerer) *admission {
	decoderCount := max(1, runtime.GOMAXPROCS(0)/4)
	return &admission{
		bodies:    budget.New("http_bodies", bodyBudgetBytes, registry),
		polls:     budget.New("http_polls", bodyBudgetBytes, registry),
		decoders:  semaphore.NewWeighted(int64(decoderCount)),
		readBytes: rate.NewLimiter(rate.Limit(decoderCount*readBytesPerSecond), limits.MessageBytes),
		failures:  rate.NewLimiter(failuresPerSecond, failuresPerSecond),
	}
}

// usage is what one call has reserved. Only the goroutine that serves the call uses it.
type usage struct {
	*admission
	request    *http.Request
	startTime  time.Time
	bodyBytes  int
	valueCount int            // in the body
	budget     *budget.Budget // bodies or polls; nil until the call tries to reserve memory
	key        budget.Key
	sharedLine encodedJSON // the stream's current line, if it is already encoded
}

type usageKey struct{}

func (a *admission) newUsage(r *http.Request) *usage {
	return &usage{admission: a, request: r, startTime: time.Now()}
}

func getUsage(ctx context.Context) *usage { return ctx.Value(usageKey{}).(*usage) }

func (u *usage) isLarge() bool { return u.budget != nil }

// reserveBody sets the call's reservation to size, for a body of at least bodyLength bytes. If the budget
// for bodies refuses a poll that renews leases, it uses the budget for polls. Only then does it call
// readPrefix, which returns the start of the body.
func (u *usage) reserveBody(size, bodyLength int, readPrefix func() []byte) *errs.Error {
	ctx := u.request.Context()
	tenant := cmp.Or(auth.FromContext(ctx).Name, parseHost(u.request.RemoteAddr)) // without TLS, the client's host
	if u.budget == nil {
		u.budget, u.key = u.bodies, budget.NewConnectionKey(ctx, tenant)
	}
	if u.budget == u.bodies && u.tryResize(size) {
		return nil
	}
	if u.request.URL.Path == pollPath && bodyLength <= syncgroup.MaxPollBytes {
		if key, isRenewal := syncgroup.GetPollKey(tenant, findCursor(readPrefix()), bodyLength); isRenewal {
			u.release()
			u.budget, u.key = u.polls, key
			if u.tryResize(size) {
				return nil
			}
		}
	}
	return u.budget.RecordRejection()
}

// tryResize sets the reservation in u.budget to size. Only an increase can fail.
func (u *usage) tryResize(size int) bool {
	if size > u.bodyBytes && !u.budget.TryAcquire(u.key, size-u.bodyBytes, connectionShare) {
		return false
	}
	if size < u.bodyBytes {
		u.budget.Release(u.key, u.bodyBytes-size)
	}
	u.bodyBytes = size
	return true
}

func (u *usage) release() { u.tryResize(0) }
