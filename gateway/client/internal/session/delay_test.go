package session

import (
	"slices"
	"testing"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestHedgeDelayFollowsLatencyAndLoadWithinTTL(t *testing.T) {
	const ms = time.Millisecond
	for _, test := range []struct {
		ttl, latency, extra time.Duration
		jitter              float64
		lowest, highest     time.Duration
	}{
		{5 * time.Second, 100 * ms, 0, 0, 500 * ms, 500 * ms},
		{5 * time.Second, 100 * ms, 0, 0.8, 600 * ms, 600 * ms},
		{5 * time.Second, 900 * ms, 0, 0, 900 * ms, 1000 * ms},
		{5 * time.Second, 100 * ms, 700 * ms, 0, 1200 * ms, 1200 * ms},
		{5 * time.Second, 3 * time.Second, 1500 * ms, 0.999, 1900 * ms, 2000 * ms},
		{time.Second, 900 * ms, 1500 * ms, 0.999, 500 * ms, 500 * ms},
	} {
		m := New(Config{TTL: test.ttl, Jitter: test.jitter})
		m.deadline = test.ttl
		m.addOwnership("x", 1)
		m.SetExtraHedgeDelay(test.extra)
		for range 50 {
			m.latency.addSample(test.latency)
		}
		if delay := m.computeHedgeDelay(); delay < test.lowest || delay > test.highest {
			t.Errorf("%+v: the hedge delay is %v", test, delay)
		}
	}
}

func TestHedgeDelayDoublesForEachSilentStream(t *testing.T) {
	m := New(fencedConfig)
	for _, expected := range []time.Duration{minHedgeDelay, time.Second, 2 * time.Second, 2 * time.Second} {
		m.OpenStream(Time{}, Credentials{1, 1})
		if delay := m.computeHedgeDelay(); delay != expected {
			t.Errorf("the hedge delay is %v, expected %v", delay, expected)
		}
	}
}

func TestRetryIntervalDoublesAndResetsAfterSuccess(t *testing.T) {
	m := New(fencedConfig)
	var intervals []int64
	for _, idleTime := range []time.Duration{0, 0, 0, 0, 0, time.Second} {
		m.now.Lease = m.nextRetry + idleTime
		m.scheduleNextRetry()
		intervals = append(intervals, (m.nextRetry - m.now.Lease).Milliseconds())
	}
	if expected := []int64{100, 200, 400, 800, 800, 100}; !slices.Equal(intervals, expected) {
		t.Errorf("the intervals are %v ms, expected %v", intervals, expected)
	}
}

func TestAttachDelaysSeparateRenewalOnlyUnderLoad(t *testing.T) {
	const ms = time.Millisecond
	for _, test := range []struct {
		extra, remaining, expected time.Duration
		isWorker                   bool
	}{
		{0, 3000 * ms, 0, false},
		{700 * ms, 3000 * ms, 700 * ms, false},
		{1500 * ms, 400 * ms, 200 * ms, false},
		{1500 * ms, 3000 * ms, 0, true},
	} {
		m, start := New(fencedConfig), Time{Lease: time.Minute}
		m.credentials, m.isSessionRequired, m.deadline = Credentials{1, 1}, true, start.Lease+test.remaining
		if test.isWorker {
			m.AddWorker(start, new(Worker), &pb.Join{Group: "g"})
		}
		m.SetExtraHedgeDelay(test.extra)
		m.OpenStream(start, Credentials{2, 2})
		now := start
		for delay := m.Tick(now); len(listSorted(m.calls, func(c *Call) bool { return c.command.GetRenew() != nil })) == 0; delay = m.Tick(now) {
			now.Lease += delay
		}
		if delay := now.Lease - start.Lease; delay != test.expected {
			t.Errorf("%+v: the renewal was sent after %v", test, delay)
		}
	}
}
