//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/doyen/doyen/proto/leasetime"
)

// trial owns the processes, connections and goroutines of one measurement, and is canceled by its
// first error. It implements the testing.TB methods that package procs calls, so that benchmarks
// and tests share the cluster setup code.
type trial struct {
	testing.TB
	*settings
	ctx        context.Context
	cancel     context.CancelCauseFunc
	goroutines sync.WaitGroup

	mu       sync.Mutex // protects the fields below
	err      error
	cleanups []func()
}

// runTrial runs body in a new trial, runs its cleanups, and returns the first error.
func runTrial(ctx context.Context, s *settings, timeout time.Duration, body func(*trial)) error {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("trial timed out after %v", timeout))
	defer cancel()
	t := &trial{settings: s}
	t.ctx, t.cancel = context.WithCancelCause(ctx)
	finished := false
	runInGoroutine(func() {
		t.requireNoError(t.ctx.Err())
		body(t)
		finished = true
	})
	if !finished || t.ctx.Err() != nil {
		t.recordFailure(context.Cause(t.ctx))
	}
	t.cancel(errTrialEnded)
	t.goroutines.Wait()
	for _, cleanup := range slices.Backward(t.cleanups) {
		runInGoroutine(cleanup)
	}
	return t.err
}

var errTrialEnded = errors.New("the trial has ended")

// runInGoroutine runs f and waits, isolating the caller from a runtime.Goexit in f.
func runInGoroutine(f func()) { runConcurrently(1, func(int) { f() }) }

// runConcurrently runs f(0) to f(n-1) on n goroutines and waits for all of them.
func runConcurrently(n int, f func(i int)) {
	var goroutines sync.WaitGroup
	for i := range n {
		goroutines.Go(func() { f(i) })
	}
	goroutines.Wait()
}

// runParallel runs f(0) to f(n-1) on at most concurrency goroutines, and terminates the calling
// goroutine if the trial fails.
func (t *trial) runParallel(n, concurrency int, f func(i int)) {
	var nextIndex atomic.Int64
	runConcurrently(min(n, concurrency), func(int) {
		for i := int(nextIndex.Add(1)) - 1; i < n && t.ctx.Err() == nil; i = int(nextIndex.Add(1)) - 1 {
			f(i)
		}
	})
	t.requireNoError(t.ctx.Err())
}

// recordFailure cancels the trial and stores the first cause. It ignores errors after the trial has
// ended, because cancellation causes them.
func (t *trial) recordFailure(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cancel(err)
	if cause := context.Cause(t.ctx); !errors.Is(cause, errTrialEnded) {
		t.err = cause
	}
}

// requireNoError fails the trial and terminates the calling goroutine if err is non-nil.
func (t *trial) requireNoError(err error) {
	if err != nil {
		t.recordFailure(err)
		runtime.Goexit()
	}
}

// sleep waits for d, and terminates the calling goroutine if the trial is canceled first.
func (t *trial) sleep(d time.Duration) {
	if !leasetime.Sleep(t.ctx, d) {
		t.requireNoError(t.ctx.Err())
	}
}

// waitUntil polls condition until it returns nil. The interval is only 10 ms, because callers time
// the wait.
func (t *trial) waitUntil(description string, condition func() error) {
	const timeout = 2 * time.Minute
	for startTime := time.Now(); ; t.sleep(10 * time.Millisecond) {
		err := condition()
		if err == nil {
			return
		}
		if time.Since(startTime) > timeout {
			t.Fatalf("timed out after %v waiting for %s: %v", timeout, description, err)
		}
	}
}

func (t *trial) Helper()                           {}
func (t *trial) Fatal(args ...any)                 { t.requireNoError(errors.New(fmt.Sprint(args...))) }
func (t *trial) Fatalf(format string, args ...any) { t.requireNoError(fmt.Errorf(format, args...)) }
func (t *trial) Logf(format string, args ...any)   { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (t *trial) Failed() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.err != nil
}

func (t *trial) Cleanup(f func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cleanups = append(t.cleanups, f)
}

func (t *trial) TempDir() string {
	dir, err := os.MkdirTemp(t.Data, "bench-")
	t.requireNoError(err)
	t.Cleanup(func() {
		if err := os.RemoveAll(dir); err != nil {
			slog.Warn("cannot remove a data directory", "cause", err)
		}
	})
	return dir
}

var nameCounter atomic.Int64

// newUniqueName returns a lock, group or worker name that is unique in this process.
func newUniqueName() string { return fmt.Sprint("n", nameCounter.Add(1)) }

// measureSeconds returns the duration of f in seconds.
func measureSeconds(f func()) float64 {
	startTime := time.Now()
	f()
	return time.Since(startTime).Seconds()
}

// computeQuantile returns the q-quantile of samples by the nearest-rank method.
func computeQuantile(samples []float64, q float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return sorted[max(0, int(math.Ceil(q*float64(len(sorted))))-1)]
}

func computeMedian(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
