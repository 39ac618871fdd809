package httpapi

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/doyen/doyen/proto/limits"
)

func TestRejectionsAboveRateAreDelayedMostForEarlyRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		handler := newAPIHandler(newLocalConn(nil), nil)
		handler.readBytes.SetLimit(rate.Inf) // so that only the failure rate causes a delay
		measureRejection := func(connCtx context.Context, body string) time.Duration {
			startTime, recorder := time.Now(), httptest.NewRecorder()
			handler.ServeHTTP(recorder, httptest.NewRequestWithContext(connCtx, http.MethodPost, "/v1/groups/sync", strings.NewReader(body)))
			if recorder.Code != http.StatusBadRequest {
				t.Fatalf("got status %d, expected 400", recorder.Code)
			}
			return time.Since(startTime)
		}
		largeBody, connCtx := strings.Repeat("[", 2*smallBodyBytes), attachConnectionState(t.Context())
		for i := range failuresPerSecond {
			if delay := measureRejection(connCtx, largeBody); delay != 0 {
				t.Fatalf("rejection %d was delayed by %v", i, delay)
			}
		}
		if delay := measureRejection(connCtx, "{"); delay != 0 {
			t.Errorf("a small body was delayed by %v", delay)
		}
		if delay := measureRejection(connCtx, largeBody); delay < earlyRetryDelay {
			t.Errorf("an early retry was delayed by %v, expected at least %v", delay, earlyRetryDelay)
		}
		time.Sleep(retryAfter)
		handler.failures.AllowN(time.Now(), failuresPerSecond)
		if delay := measureRejection(connCtx, largeBody); delay >= retryAfter {
			t.Errorf("a retry after Retry-After was delayed by %v", delay)
		}
	})
}

func TestLargeBodiesAreReadAtLimitedRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		handler, startTime := newAPIHandler(newLocalConn(nil), nil), time.Now()
		body := strings.Repeat("[", limits.MessageBytes)
		for range 9 {
			handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/v1/groups/sync", strings.NewReader(body)))
		}
		expected := time.Duration(8 * limits.MessageBytes / float64(handler.readBytes.Limit()) * float64(time.Second))
		if elapsed := time.Since(startTime); elapsed < expected-time.Microsecond {
			t.Errorf("9 bodies took %v of virtual time, expected %v", elapsed, expected)
		}
	})
}
