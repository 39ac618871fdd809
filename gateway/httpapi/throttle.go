package httpapi

import (
	"context"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/doyen/doyen/proto/leasetime"
)

// Rejecting a large body costs up to 1 ms of CPU, so clients that retry in a loop could use every CPU.
// Rejections above failuresPerSecond are therefore delayed.
const (
	failuresPerSecond = 50
	// retryAfter is the Retry-After header's value, and the upper bound of the random delay.
	retryAfter = time.Second
	// earlyRetryDelay is added if the connection's previous rejection was less than retryAfter ago.
	earlyRetryDelay = 3 * time.Second
	// maxUnthrottledValues is the value count up to which a small, invalid body is cheap to reject.
	maxUnthrottledValues = 64
)

// connectionState is shared by one connection's calls, which HTTP/1.1 serves in sequence.
type connectionState struct{ lastFailureTime time.Time }

type connectionStateKey struct{}

func attachConnectionState(ctx context.Context) context.Context {
	return context.WithValue(ctx, connectionStateKey{}, new(connectionState))
}

// isThrottled reports whether a failure with statusCode counts against failuresPerSecond.
func (u *usage) isThrottled(statusCode int) bool {
	if u.isLarge() {
		return statusCode < http.StatusInternalServerError
	}
	return statusCode == http.StatusRequestEntityTooLarge || statusCode == http.StatusBadRequest && u.valueCount > maxUnthrottledValues
}

// throttleFailure releases the call's reservation, and sleeps before a failure that exceeds the rate.
func (u *usage) throttleFailure(ctx context.Context, statusCode int) {
	u.release()
	if !u.isThrottled(statusCode) {
		return
	}
	connection, ok := ctx.Value(connectionStateKey{}).(*connectionState)
	if !ok { // NewHandler's caller owns the connections
		connection = new(connectionState)
	}
	if !u.failures.Allow() {
		delay := rand.N(retryAfter) // random, so that the retries are not simultaneous
		if u.startTime.Sub(connection.lastFailureTime) < retryAfter {
			delay += earlyRetryDelay
		}
		leasetime.Sleep(ctx, delay)
	}
	connection.lastFailureTime = time.Now()
}
