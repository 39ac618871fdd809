package supervise

import (
	"testing"
	"time"
)

// simulateSignalTimes simulates the wrapper and the guardian with a lease that is renewed every
// ttl/5, except during an outage that starts just before a renewal. termAt or killAt is 0 if its
// signal was not sent.
func simulateSignalTimes(ttl, outage time.Duration) (termAt, killAt, leaseEnd time.Duration) {
	var now, nextRenewal, nextHeartbeat time.Duration
	lease := Lease{TTL: ttl, Remaining: func() time.Duration { return max(0, leaseEnd-now) }}
	c := stopState{grace: DefaultGrace}
	for ; now < 4*ttl; now += time.Millisecond {
		if now >= nextHeartbeat {
			if now == 0 {
				leaseEnd = ttl * 95 / 100
			}
			d, interval := lease.computeDeadlines(now, c.grace)
			c.deadlines, nextHeartbeat = d, now+interval
		}
		if now >= nextRenewal && (now < ttl || now >= ttl+outage) {
			leaseEnd, nextRenewal = now+ttl*95/100, now+ttl/5
		}
		switch nextAction, _ := c.selectAction(now); nextAction {
		case actionTerminate:
			termAt = now
		case actionKill:
			return termAt, now, leaseEnd
		}
	}
	return termAt, 0, leaseEnd
}

func TestDeadlinesOutageOfHalfTTLSendsNoSignal(t *testing.T) {
	for _, ttl := range []time.Duration{time.Second, 5 * time.Second, time.Minute} {
		for outage := time.Duration(0); outage <= ttl/2; outage += ttl / 100 {
			if termAt, killAt, _ := simulateSignalTimes(ttl, outage); termAt != 0 || killAt != 0 {
				t.Fatalf("TTL %v, outage %v: SIGTERM at %v, SIGKILL at %v", ttl, outage, termAt, killAt)
			}
		}
	}
}

func TestDeadlinesLongOutageKillsBeforeLeaseExpiry(t *testing.T) {
	for _, ttl := range []time.Duration{time.Second, 5 * time.Second, time.Minute} {
		termAt, killAt, end := simulateSignalTimes(ttl, time.Hour)
		if end-termAt != ttl/5 || end-killAt != ttl/20 {
			t.Errorf("TTL %v: SIGTERM at %v, SIGKILL at %v, lease ends at %v", ttl, termAt, killAt, end)
		}
	}
}

func TestStopStateRenewalAfterSIGTERMKeepsGraceDeadline(t *testing.T) {
	c := stopState{Term: 10, Kill: 12, grace: 5}
	expectAction := func(now time.Duration, nextAction action, next time.Duration) {
		t.Helper()
		if actualAction, actualDeadline := c.selectAction(now); actualAction != nextAction || actualDeadline != next {
			t.Fatalf("at %d: got action %d until %d, expected %d until %d", now, actualAction, actualDeadline, nextAction, next)
		}
	}
	expectAction(9, actionWait, 10)
	expectAction(10, actionTerminate, 12)
	c.deadlines, c.stopRequested = deadlines{Term: 100, Kill: 102}, true
	expectAction(11, actionWait, 15)
	expectAction(15, actionKill, 15)
	if !c.leaseLost {
		t.Fatal("leaseLost is false after the renewal, expected true")
	}
}

func TestStopStateResumeAfterDeadlineKillsImmediately(t *testing.T) {
	c := stopState{Term: 10, Kill: 12, grace: 5}
	if nextAction, _ := c.selectAction(1000); nextAction != actionKill || !c.leaseLost {
		t.Fatalf("got action %d, lost %v", nextAction, c.leaseLost)
	}
}
