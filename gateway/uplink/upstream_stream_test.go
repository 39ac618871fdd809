package uplink

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/watch"
)

func TestCheckHealthPollsOnlyWithPendingCallOrRestriction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := New(Config{})
		defer u.Close()
		upstream, timer := u.getStream(), time.NewTimer(time.Hour)
		expectNextCheck := func(expected time.Duration) {
			t.Helper()
			startTime := time.Now()
			if delay := (<-timer.C).Sub(startTime); delay != expected {
				t.Fatalf("the next check was after %v, expected %v", delay, expected)
			}
		}
		expectSuspect := func(mustPoll, expected bool) {
			t.Helper()
			if isSuspect, _ := upstream.checkHealth(timer, mustPoll); isSuspect != expected {
				t.Fatalf("isSuspect is %t, expected %t", isSuspect, expected)
			}
		}

		upstream.lastFrameTime = time.Now()
		expectSuspect(false, false)
		expectNextCheck(watch.HeartbeatInterval + suspectTimeout)
		expectSuspect(false, true) // The heartbeat is late.
		expectNextCheck(healthCheckInterval)

		upstream.lastFrameTime = time.Now()
		expectSuspect(true, false)
		expectNextCheck(healthCheckInterval)

		expectSuspect(false, false)
		substream := &Substream{upstream: upstream, key: budget.NewKey("caller", 1)}
		substream.Submit(&pb.Command{Call: 1, Op: &pb.Command_Probe{Probe: new(pb.Probe)}})
		expectNextCheck(healthCheckInterval)
		expectSuspect(false, false)
		expectNextCheck(healthCheckInterval)
		expectSuspect(false, true) // The reply is late.
	})
}
