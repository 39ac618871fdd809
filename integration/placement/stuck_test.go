package placement

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/leasetime"
)

// newBlockedHandler returns a handler that ignores its context until unblock is called.
func newBlockedHandler() (blocked handler, unblock func()) {
	unblocked, unblock := context.WithCancel(context.Background())
	return func(ctx context.Context, g *grant) error {
		<-unblocked.Done()
		return sendHeartbeats(ctx, g)
	}, unblock
}

func sendHeartbeats(ctx context.Context, g *grant) error {
	for leasetime.Sleep(ctx, time.Second) {
		g.Heartbeat()
	}
	return nil
}

// expectNoGrants fails the test if any partition is granted within duration.
func (f *fleet) expectNoGrants(duration time.Duration) {
	f.T.Helper()
	start := len(f.listGrants())
	time.Sleep(duration)
	if grants := f.listGrants()[start:]; len(grants) > 0 {
		f.T.Fatalf("%d partitions were granted, the first to %s; expected none", len(grants), grants[0].worker)
	}
}

func TestEvictedWorkerGetsNothingUntilItsHandlersReturn(t *testing.T) {
	runInBothModes(t, client.Group{Partitions: 256}, func(f *fleet) {
		blocked, unblock := newBlockedHandler()
		defer unblock()
		f.startWorker("stuck", blocked)
		f.startWorker("healthy", waitForRevoke)
		f.waitForCounts(10*time.Second, map[string]int{"stuck": 128, "healthy": 128})
		sessionCount, err := f.admin.EvictWorker(f.T.Context(), groupName, "stuck")
		if err != nil || sessionCount != 1 {
			f.T.Fatalf("evicted %d sessions with the error %v, expected 1", sessionCount, err)
		}
		f.waitForCounts(defaultTTL+100*time.Millisecond, map[string]int{"healthy": 256})
		f.expectNoGrants(time.Minute)
		f.expectError(f.admin.MovePartition(f.T.Context(), formatResource("0"), "stuck"), client.ErrWorkerIneligible)
		unblock()
		f.waitForCounts(15*time.Second, map[string]int{"stuck": 128, "healthy": 128})
	})
}

func TestStalledHandlerLosesOnlyItsPartition(t *testing.T) {
	runInBothModes(t, client.Group{Named: true, ProgressDeadline: 10 * time.Second}, func(f *fleet) {
		blocked, unblock := newBlockedHandler()
		defer unblock()
		f.startWorker("a", func(ctx context.Context, g *grant) error {
			if g.name == "hung" {
				return blocked(ctx, g)
			}
			return sendHeartbeats(ctx, g)
		})
		f.addNames("hung", "live")
		hung, live := f.waitForGrant(10*time.Second, "a", "hung"), f.waitForGrant(time.Second, "a", "live")
		<-hung.ctx.Done()
		if cause := context.Cause(hung.ctx); !errors.Is(cause, client.ErrStalled) || !errors.Is(cause, client.ErrLost) || hung.Valid() || time.Since(hung.startTime) != f.group.ProgressDeadline {
			f.T.Fatalf("the context ended with %v after %v, expected ErrStalled at the deadline", cause, time.Since(hung.startTime))
		}

		// The only worker is stuck, so new and stalled partitions wait for another.
		f.addNames("new")
		f.expectNoGrants(20 * time.Second)
		f.startWorker("b", sendHeartbeats)
		f.waitForCounts(5*time.Second, map[string]int{"a": 1, "b": 2})
		f.expectNoGrants(time.Minute)
		f.RequireNoError(live.ctx.Err())

		unblock()
		f.addNames("later")
		f.waitForCounts(time.Minute, map[string]int{"a": 2, "b": 2})
	})
}

func TestWorkerThatOverrunsHandoffIsNotRefilled(t *testing.T) {
	runInBothModes(t, client.Group{Partitions: 4, HandoffTimeout: 2 * time.Second}, func(f *fleet) {
		blocked, unblock := newBlockedHandler()
		defer unblock()
		f.startWorker("a", blocked)
		f.waitForCounts(10*time.Second, map[string]int{"a": 4})
		b := f.startWorker("b", waitForRevoke)
		f.waitForCounts(5*time.Second, map[string]int{"a": 2, "b": 2})
		f.RequireNoError(b.stop())
		f.expectNoGrants(time.Minute)
		unblock()
		f.waitForCounts(5*time.Second, map[string]int{"a": 4})
	})
}

func TestEvictionOfPreparingTargetCancelsMove(t *testing.T) {
	runInBothModes(t, client.Group{Named: true}, func(f *fleet) {
		_, _, held, move := f.startBlockedMove(nil)
		f.RequireNoError(getError(f.admin.EvictWorker(f.T.Context(), "", "b")))
		time.Sleep(time.Second)
		f.expectError(context.Cause(move.Lifetime()), client.ErrMoveCancelled)
		f.RequireNoError(held.ctx.Err())
	})
}
