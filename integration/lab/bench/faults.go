//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/doyen/doyen/integration/procs"
)

// replicaSet is the three replicas of a system under test.
type replicaSet interface {
	// waitForLeader waits until every member is ready, and returns the leader's index.
	waitForLeader(*trial) int
	getProcess(int) *procs.Process
	readTerm(*trial) float64
}

// pollForLeader polls all three members until one is the leader, and returns its index.
func pollForLeader(t *trial, description string, isLeader func(memberIndex int) bool) (leader int) {
	t.waitUntil(description, func() error {
		err := errors.New("no member is the leader")
		for i := range 3 {
			if isLeader(i) {
				leader, err = i, nil
			}
		}
		return err
	})
	return leader
}

// newElectionCounter returns a variant that counts the terms started since this call.
func newElectionCounter(t *trial, replicas replicaSet) []variant {
	initialTerm := replicas.readTerm(t)
	return []variant{{"terms begun during all the work above", func(m *measurement) { m.recordSample(replicas.readTerm(m.trial) - initialTerm) }}}
}

// newLeaderKillWorkload returns a workload that records the time from SIGKILL of the leader to the
// first grant requested after the kill. A new call starts every 5 ms, so that a call blocked on the
// killed leader does not inflate the result.
func newLeaderKillWorkload(replicas replicaSet) func(*measurement, lockStrategy) {
	return func(m *measurement, strategy lockStrategy) {
		m.runRounds(func() (pauseSeconds float64) {
			m.requireNoError(runTrial(m.ctx, m.settings, time.Minute, func(t *trial) {
				leader := replicas.getProcess(replicas.waitForLeader(t))
				lock := strategy.openLocker(t, sessionOptions{})
				lock.acquireAndRelease(t, newUniqueName())
				t.sleep(500*time.Millisecond + rand.N(500*time.Millisecond)) // Randomize the offset within the heartbeat interval.
				t.Cleanup(leader.Restart)
				killedAt := time.Now()
				leader.Kill()
				pauseSeconds = waitForFirstGrant(t, lock).Sub(killedAt).Seconds()
			}))
			return pauseSeconds
		})
		replicas.waitForLeader(m.trial)
	}
}

func waitForFirstGrant(t *trial, lock locker) time.Time {
	ctx, cancel := context.WithCancel(t.ctx)
	defer cancel()
	grantTimes := make(chan time.Time, 1)
	var once sync.Once
	for len(grantTimes) == 0 {
		t.goroutines.Go(func() {
			// Calls may fail while there is no leader. Closing the session releases the locks.
			if _, err := lock(ctx, newUniqueName()); err == nil {
				once.Do(func() { grantTimes <- time.Now() })
			}
		})
		t.sleep(5 * time.Millisecond)
	}
	return <-grantTimes
}

// measureTakeover records the median time from a holder's crash to the waiter's grant. Crash times
// are uniform over crashWindow, which covers every system's renewal interval.
func measureTakeover(m *measurement, strategy lockStrategy) {
	const holderCount, crashWindow = 32, 2 * time.Second
	waiters, delays := strategy.openLockers(m.trial, connectionCount), make([]float64, holderCount)
	m.runParallel(holderCount, holderCount, func(i int) {
		name, holderHost := newUniqueName(), new(faultyHost)
		heldLease := strategy.openLocker(m.trial, sessionOptions{index: i, ttl: crashTTL, host: holderHost}).mustAcquire(m.trial, name)
		crashTimes := make(chan time.Time, 1)
		m.goroutines.Go(func() {
			m.sleep(crashWindow/8 + crashWindow*time.Duration(i)/holderCount)
			crashTimes <- time.Now()
			holderHost.disconnect()
		})
		nextLease := waiters[i%connectionCount].mustAcquire(m.trial, name)
		// Only Doyen's leases have a client-side deadline to check.
		if validator, ok := heldLease.(interface{ Valid() bool }); len(crashTimes) == 0 || ok && validator.Valid() {
			m.Fatal("a lock was taken over while its holder's lease was valid")
		}
		delays[i] = time.Since(<-crashTimes).Seconds()
		m.requireNoError(nextLease.Release(m.ctx))
	})
	m.recordSample(computeMedian(delays))
	m.remark = fmt.Sprintf("%d crashes, from %s to %s", holderCount, unitSeconds.format(slices.Min(delays)), unitSeconds.format(slices.Max(delays)))
}
