//go:build linux

package main

import (
	"context"
	"fmt"
	"os/exec"
	"sync/atomic"
	"time"
)

// The workloads in this file and in faults.go are shared by all systems.

const (
	connectionCount = 4
	httpCallerCount = 64
	dialConcurrency = 16
)

type lease interface{ Release(context.Context) error }

type releaseFunc func(context.Context) error

func (f releaseFunc) Release(ctx context.Context) error { return f(ctx) }

// locker acquires locks on one session and connection, and blocks while the lock is held.
type locker func(ctx context.Context, name string) (lease, error)

// sessionOptions configures a client session.
type sessionOptions struct {
	index int           // the connection index for routingPolicy
	ttl   time.Duration // 0 selects the system's default
	host  *faultyHost   // nil disables fault injection
}

// lockStrategy is one implementation of locking on one system.
type lockStrategy struct {
	name       string
	openLocker func(*trial, sessionOptions) locker
}

// buildVariants returns one variant of runWorkload per strategy.
func buildVariants(runWorkload func(*measurement, lockStrategy), strategies ...lockStrategy) (variants []variant) {
	for _, strategy := range strategies {
		variants = append(variants, variant{strategy.name, func(m *measurement) { runWorkload(m, strategy) }})
	}
	return variants
}

func (strategy lockStrategy) openLockers(t *trial, sessionCount int) []locker {
	lockers := make([]locker, sessionCount)
	t.runParallel(sessionCount, dialConcurrency, func(i int) { lockers[i] = strategy.openLocker(t, sessionOptions{index: i}) })
	return lockers
}

func (lock locker) mustAcquire(t *trial, name string) lease {
	held, err := lock(t.ctx, name)
	t.requireNoError(err)
	return held
}

func (lock locker) acquireAndRelease(t *trial, name string) {
	t.requireNoError(lock.mustAcquire(t, name).Release(t.ctx))
}

// generateLoad loops call on callerCount goroutines until observe returns, and counts the calls
// that return true. It waits for in-flight calls, so that none overlaps the next trial.
func generateLoad(t *trial, callerCount int, call func(callerIndex int) bool, observe func(completedCount *atomic.Int64)) {
	var completedCount atomic.Int64
	var stopped atomic.Bool
	t.runParallel(callerCount+1, callerCount+1, func(i int) {
		if i == callerCount {
			defer stopped.Store(true)
			observe(&completedCount)
		}
		for i < callerCount && !stopped.Load() {
			if call(i) {
				completedCount.Add(1)
			}
		}
	})
}

// measureRate returns the increase of counter per second over window.
func measureRate(t *trial, counter *atomic.Int64, window time.Duration) float64 {
	initialCount := counter.Load()
	elapsedSeconds := measureSeconds(func() { t.sleep(window) })
	return float64(counter.Load()-initialCount) / elapsedSeconds
}

// measureThroughput records calls per second, after a warm-up of a quarter of a round.
func measureThroughput(m *measurement, callerCount int, call func(callerIndex int) bool) {
	generateLoad(m.trial, callerCount, call, func(completedCount *atomic.Int64) {
		m.sleep(m.Duration / 4)
		m.runRounds(func() float64 { return measureRate(m.trial, completedCount, m.Duration) })
		if completedCount.Load() == 0 {
			m.Fatal("no call completed")
		}
	})
}

// measureLatency records the median duration of sequential calls.
func measureLatency(m *measurement, call func()) {
	call()
	m.runRounds(func() float64 {
		var samples []float64
		for startTime := time.Now(); len(samples) == 0 || time.Since(startTime) < m.Duration; {
			samples = append(samples, measureSeconds(call))
		}
		return computeMedian(samples)
	})
}

// newLockCycler returns a function that acquires and releases a distinct lock per caller.
func newLockCycler(t *trial, strategy lockStrategy, callerCount, clientCount int) func(callerIndex int) bool {
	lockers, names := strategy.openLockers(t, clientCount), make([]string, callerCount)
	for i := range names {
		names[i] = newUniqueName()
	}
	return func(i int) bool {
		lockers[i%clientCount].acquireAndRelease(t, names[i])
		return true
	}
}

func newThroughputWorkload(callerCount, clientCount int) func(*measurement, lockStrategy) {
	return func(m *measurement, strategy lockStrategy) {
		measureThroughput(m, callerCount, newLockCycler(m.trial, strategy, callerCount, clientCount))
	}
}

func measureSingleCaller(m *measurement, strategy lockStrategy) {
	lock, name := strategy.openLocker(m.trial, sessionOptions{}), newUniqueName()
	measureLatency(m, func() { lock.acquireAndRelease(m.trial, name) })
}

// measureReads records the rate of 256 callers that share connectionCount readers.
func measureReads(m *measurement, newReader func(connectionIndex int) func()) {
	var readers []func()
	for i := range connectionCount {
		readers = append(readers, newReader(i))
	}
	measureThroughput(m, 256, func(i int) bool {
		readers[i%connectionCount]()
		return true
	})
}

// measureContention records the rate at which one lock changes holder.
func measureContention(m *measurement, strategy lockStrategy) {
	const sessionCount = 16
	lockers, name := strategy.openLockers(m.trial, sessionCount), newUniqueName()
	var holderCount, lastHolder atomic.Int64
	holdLock := func(i int, holdDuration time.Duration) (holderChanged bool) {
		held := lockers[i].mustAcquire(m.trial, name)
		if holderCount.Add(1) != 1 {
			m.Fatal("two sessions held the lock at once")
		}
		holderChanged = lastHolder.Swap(int64(i)) != int64(i)
		time.Sleep(holdDuration)
		holderCount.Add(-1)
		m.requireNoError(held.Release(m.ctx))
		return holderChanged
	}
	// An empty critical section would not detect a second holder, so each session first holds the
	// lock for longer than the grant latency.
	m.runParallel(sessionCount, sessionCount, func(i int) { holdLock(i, 10*time.Millisecond) })
	measureThroughput(m, sessionCount, func(i int) bool { return holdLock(i, 0) })
}

// newIdleVariant returns a variant that records the CPU usage of replicas with no client.
func newIdleVariant(name string, replicas replicaSet) []variant {
	return []variant{{name, func(m *measurement) {
		m.sleep(m.Duration) // Start-up work ends.
		m.runRounds(func() float64 {
			return sumCPU(measureUsageRates(m.trial, m.Duration, replicas.getProcess(0), replicas.getProcess(1), replicas.getProcess(2)))
		})
	}}}
}

func measureCommand(m *measurement, program string, args ...string) {
	measureLatency(m, func() {
		if output, err := exec.CommandContext(m.ctx, program, args...).CombinedOutput(); err != nil {
			m.Fatalf("%s: %v: %s", program, err, output)
		}
	})
}

// routingPartitionCount is a variable so that the compiler cannot optimize the baseline's modulo,
// which Locate computes at run time.
var routingPartitionCount = 256

func generateRoutingKeys() []string {
	keys := make([]string, 1024)
	for i := range keys {
		keys[i] = fmt.Sprintf("customer-%07d", i)
	}
	return keys
}

// measurePerKey times findPartition over a batch of keys, because one call is too short to time.
func measurePerKey(m *measurement, findPartition func(key string) int) {
	keys := generateRoutingKeys()
	measureLatency(m, func() {
		for _, key := range keys {
			if p := findPartition(key); p < 0 {
				m.Fatalf("key %s maps to negative partition %d", key, p)
			}
		}
	})
	for i := range m.samples {
		m.samples[i] /= float64(len(keys))
	}
}

// watchFunc calls notify(false) once the watch is established, and then calls notify on each
// ownership change until the trial ends.
type watchFunc func(name string, notify func(held bool))

// measureFanOut records the p99 latency from requesting an ownership change to its delivery to a
// watcher. Each watcher has its own client. One change is in flight at a time.
func measureFanOut(m *measurement, lock locker, newWatcher func(index int) watchFunc) {
	type watchEvent struct {
		held       bool
		receivedAt time.Time
	}
	watcherCount, name := m.scaleCount(1000), newUniqueName()
	events := make(chan watchEvent, watcherCount)
	m.runParallel(watcherCount, dialConcurrency, func(i int) {
		watch := newWatcher(i)
		m.goroutines.Go(func() {
			watch(name, func(held bool) {
				select {
				case events <- watchEvent{held, time.Now()}:
				case <-m.ctx.Done():
				}
			})
		})
	})
	var delays []float64
	measureChange := func(held bool, requestChange func()) {
		requestedAt := time.Now()
		requestChange()
		for range watcherCount {
			select {
			case event := <-events:
				if event.held != held {
					m.Fatalf("a watcher received held=%t, expected %t", event.held, held)
				}
				delays = append(delays, event.receivedAt.Sub(requestedAt).Seconds())
			case <-m.ctx.Done():
				m.requireNoError(m.ctx.Err())
			}
		}
	}
	measureChange(false, func() {})
	m.sleep(200 * time.Millisecond) // etcd syncs new watchers every 100 ms.
	m.runRounds(func() float64 {
		delays = nil
		for startTime := time.Now(); len(delays) == 0 || time.Since(startTime) < m.Duration; {
			var held lease
			measureChange(true, func() { held = lock.mustAcquire(m.trial, name) })
			measureChange(false, func() { m.requireNoError(held.Release(m.ctx)) })
		}
		return computeQuantile(delays, 0.99)
	})
}
