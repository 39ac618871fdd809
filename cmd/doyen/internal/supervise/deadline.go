package supervise

import (
	"cmp"
	"time"
)

const (
	// unleasedHeartbeatTimeout is the time from the last heartbeat to SIGTERM, for a child with no lease.
	unleasedHeartbeatTimeout = 5 * time.Second

	maxHeartbeatInterval = 250 * time.Millisecond

	// minHandoffMargin is the lower bound that HandoffTimeout can set on the margin between SIGKILL and
	// lease expiry.
	minHandoffMargin = 250 * time.Millisecond
)

// Lease describes the lease that covers the child. The zero value means no lease.
type Lease struct {
	// Remaining returns the lease's guaranteed remaining time, on the suspend-aware clock. It must not
	// block. Zero kills the child immediately, so for a scheduled release it must decrease to zero
	// gradually.
	Remaining func() time.Duration

	// TTL scales the margins: SIGTERM is sent when TTL/5 remains, and SIGKILL when TTL/20 remains.
	TTL time.Duration

	// HandoffTimeout, if set, returns the current limit on the time from a revoke
	// to the end of the lease. It is the grace period of a Command that sets none.
	HandoffTimeout func() time.Duration
}

// resolveGrace returns the current grace period, given Command.GracePeriod.
func (l Lease) resolveGrace(configured time.Duration) time.Duration {
	if configured == 0 && l.HandoffTimeout != nil {
		return l.HandoffTimeout()
	}
	return cmp.Or(configured, DefaultGrace)
}

// deadlines are absolute values of leasetime.Uptime, which every process on a machine shares, so a
// delayed request cannot extend a deadline.
type deadlines struct{ Term, Kill time.Duration }

// computeDeadlines returns the deadlines and the interval until the next heartbeat. The caller reads
// now first, so a pause before Remaining can only make the deadlines earlier.
//
// A healthy lease keeps 70% of its TTL, so half a TTL of outage sends no signal:
// 2.5 s by default, which covers an election or a change of gateway.
func (l Lease) computeDeadlines(now, grace time.Duration) (deadlines, time.Duration) {
	if l.Remaining == nil {
		return deadlines{Term: now + unleasedHeartbeatTimeout, Kill: now + unleasedHeartbeatTimeout + grace}, maxHeartbeatInterval
	}
	remaining := l.Remaining()
	interval := min(l.TTL/20, maxHeartbeatInterval)
	if remaining < l.TTL/2 {
		interval /= 10 // A late renewal must reach the guardian before Term.
	}
	killMargin := l.TTL / 20
	if l.HandoffTimeout != nil { // For a long TTL, TTL/20 could exceed the hand-off timeout.
		killMargin = min(killMargin, max(l.HandoffTimeout()/20, minHandoffMargin))
	}
	return deadlines{Term: now + remaining - l.TTL/5, Kill: now + remaining - killMargin}, interval
}

// stopState decides when a process tree is signalled.
type stopState struct {
	deadlines
	grace time.Duration

	stopRequested bool          // the wrapper requested a stop, or has exited
	childExited   bool          // only descendants remain
	stopping      bool          // SIGTERM has been sent
	graceDeadline time.Duration // set by SIGTERM or the child's exit, whichever is first
	leaseLost     bool          // the Term deadline passed while the tree was running
}

type action int

const (
	actionWait action = iota
	actionTerminate
	actionKill
)

// selectAction returns the action to take at now, and the time of the next call. It returns
// actionTerminate at most once; a later renewal delays SIGKILL, but does not cancel the stop.
func (c *stopState) selectAction(now time.Duration) (action, time.Duration) {
	c.leaseLost = c.leaseLost || now >= c.Term
	nextAction := actionWait
	if !c.stopping && (c.stopRequested || c.leaseLost) {
		nextAction, c.stopping = actionTerminate, true
	}
	if !c.stopping && !c.childExited {
		return actionWait, c.Term
	}
	c.graceDeadline = cmp.Or(c.graceDeadline, now+c.grace)
	end := min(c.Kill, c.graceDeadline)
	if !c.stopping {
		end = min(end, c.Term)
	}
	if now >= end {
		return actionKill, now
	}
	return nextAction, end
}
