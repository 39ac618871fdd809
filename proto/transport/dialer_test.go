package transport

import (
	"context"
	"io"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestHedgedDialerReturnsFirstConnectionAndDiscardsOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var discarded []string
		startTime := time.Now()
		conn, ok := HedgedDialer[string]{
			Stagger: time.Second,
			Discard: func(conn string) { discarded = append(discarded, conn) },
			Connect: func(_ context.Context, addr string, _ func(error)) (string, bool) {
				if addr == "slow" {
					time.Sleep(time.Minute)
				} else if elapsed := time.Since(startTime); elapsed != time.Second {
					t.Errorf("%s started after %v, expected 1s", addr, elapsed)
				}
				return addr, true
			},
		}.Dial(t.Context(), []string{"slow", "fast", "unused"})
		if !ok || conn != "fast" || !slices.Equal(discarded, []string{"slow"}) {
			t.Errorf("got %q and discarded %q, expected fast and slow", conn, discarded)
		}
	})
}

func TestHedgedDialerSequentialFailsAfterEveryAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errorCount, startTime := 0, time.Now()
		_, ok := HedgedDialer[string]{
			Stagger: Sequential,
			OnError: func(error) { errorCount++ },
			Connect: func(_ context.Context, _ string, reportError func(error)) (string, bool) {
				time.Sleep(time.Hour)
				reportError(io.EOF)
				return "", false
			},
		}.Dial(t.Context(), []string{"a", "b", "c"})
		if elapsed := time.Since(startTime); ok || errorCount != 3 || elapsed != 3*time.Hour {
			t.Errorf("got %v with %d errors after %v, expected false with 3 after 3h", ok, errorCount, elapsed)
		}
	})
}
