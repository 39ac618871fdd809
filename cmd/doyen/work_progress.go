package main

import (
	"fmt"
	"sync"
	"time"

	"github.com/doyen/doyen/gateway/client"
)

// computeStopMargin returns the time from a missed progress deadline to the end of the lease. It equals
// the margin at which supervise sends SIGTERM, so the child gets SIGTERM at the deadline, and SIGKILL
// before the SDK releases the partition.
func computeStopMargin(ttl time.Duration) time.Duration { return ttl / 5 }

// stallError is the result of a command that missed its progress deadline. It matches client.ErrStalled.
type stallError struct {
	program  string
	deadline time.Duration
}

func (e stallError) Error() string {
	return fmt.Sprintf("%s sent no heartbeat for %v, so it was stopped", e.program, e.deadline)
}

func (stallError) Unwrap() error { return client.ErrStalled }

// childPartition is the control.Partition of one child. It enforces --progress-deadline by shortening
// the lease that the child's guardian sees, so the child is stopped even if doyen is.
type childPartition struct {
	ownership
	progressDeadline time.Duration // 0 for none
	stopMargin       time.Duration

	mu            sync.Mutex
	lastHeartbeat time.Time
}

func newChildPartition(owned ownership, progressDeadline, stopMargin time.Duration) *childPartition {
	p := &childPartition{ownership: owned, progressDeadline: progressDeadline, stopMargin: stopMargin, lastHeartbeat: time.Now()}
	owned.Heartbeat() // follows lastHeartbeat, so that the SDK's deadline is the later one
	return p
}

func (p *childPartition) getTimeSinceHeartbeat() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Since(p.lastHeartbeat)
}

// hasMissedDeadline stays true once it is true, because Heartbeat then fails.
func (p *childPartition) hasMissedDeadline() bool {
	return p.progressDeadline > 0 && p.getTimeSinceHeartbeat() >= p.progressDeadline
}

// getRemaining returns the time until the lease ends if there is no further renewal or heartbeat.
func (p *childPartition) getRemaining() time.Duration {
	if p.progressDeadline == 0 {
		return p.Remaining()
	}
	return max(0, min(p.Remaining(), p.progressDeadline+p.stopMargin-p.getTimeSinceHeartbeat()))
}

// Heartbeat restarts the progress deadline, unless it has been missed or ownership has ended.
func (p *childPartition) Heartbeat() error {
	if p.hasMissedDeadline() {
		return client.ErrStalled
	}
	if p.Remaining() == 0 {
		return client.ErrLost
	}
	p.mu.Lock()
	p.lastHeartbeat = time.Now()
	p.mu.Unlock()
	p.ownership.Heartbeat()
	return nil
}

// ReportLoad fails with client.ErrLost after ownership ends, where the SDK's method has no effect.
func (p *childPartition) ReportLoad(load float64) error {
	if p.Remaining() == 0 {
		return client.ErrLost
	}
	return p.ownership.ReportLoad(load)
}
