package placement

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	"github.com/doyen/doyen/proto/leasetime"
)

func newSlowPrepare(duration time.Duration) func(context.Context, *client.Preparation) error {
	return func(ctx context.Context, _ *client.Preparation) error {
		leasetime.Sleep(ctx, duration)
		return ctx.Err()
	}
}

// expectPreparedMoves checks the grants from index start.
func (f *fleet) expectPreparedMoves(start, expectedCount int) {
	f.T.Helper()
	moves := f.listGrants()[start:]
	moveCount := len(moves)
	if preparedCount := len(slices.DeleteFunc(moves, func(g *grant) bool { return !g.wasPrepared })); preparedCount != moveCount || moveCount != expectedCount {
		f.T.Errorf("%d of %d moves were prepared before the revoke, expected %d of %[3]d", preparedCount, moveCount, expectedCount)
	}
}

// startBlockedMove moves x from a to b, and returns once b's Prepare has been called. That call, and each
// later one, returns when its context ends or isReady is closed.
func (f *fleet) startBlockedMove(isReady <-chan struct{}) (a, b *worker, held *grant, move *client.Preparation) {
	f.T.Helper()
	moves := make(chan *client.Preparation, 16)
	f.group.Prepare = func(ctx context.Context, move *client.Preparation) error {
		moves <- move
		select {
		case <-isReady:
		case <-ctx.Done():
		}
		return ctx.Err()
	}
	a = f.startWorker("a", waitForRevoke)
	f.addNames("x")
	held = f.waitForGrant(10*time.Second, "a", "x")
	b = f.startWorker("b", waitForRevoke)
	f.movePartition("x", "b")
	f.WaitUntil("Prepare to be called", time.Second, func() bool { return len(moves) > 0 })
	return a, b, held, <-moves
}

func TestScaleUpPreparesEveryMove(t *testing.T) {
	runInBothModes(t, client.Group{Partitions: 48, Prepare: newSlowPrepare(2 * time.Second)}, func(f *fleet) {
		for _, name := range []string{"a", "b", "c"} {
			f.startWorker(name, waitForRevoke)
		}
		f.waitForCounts(15*time.Second, map[string]int{"a": 16, "b": 16, "c": 16})
		start := len(f.listGrants())
		f.startWorker("d", waitForRevoke)
		f.waitForCounts(5*time.Second, map[string]int{"a": 12, "b": 12, "c": 12, "d": 12})
		f.expectPreparedMoves(start, 12)
	})
}

func TestRollingDeployPreparesEveryMoveAndMovesEachPartitionOnce(t *testing.T) {
	runInBothModes(t, client.Group{Named: true, Prepare: newSlowPrepare(2 * time.Second)}, func(f *fleet) {
		var oldWorkers []*worker
		for i := range 4 {
			oldWorkers = append(oldWorkers, f.startWorker(fmt.Sprint("old", i), waitForRevoke))
		}
		f.addNames(listNames(64)...)
		f.waitForCounts(15*time.Second, map[string]int{"old0": 16, "old1": 16, "old2": 16, "old3": 16})
		start := len(f.listGrants())
		f.group.Worker.Revision = "next"
		for i, old := range oldWorkers {
			f.startWorker(fmt.Sprint("new", i), waitForRevoke)
			time.Sleep(3 * time.Second)
			f.RequireNoError(old.stop())
		}
		time.Sleep(time.Minute)
		f.waitForCounts(0, map[string]int{"new0": 16, "new1": 16, "new2": 16, "new3": 16})
		f.expectPreparedMoves(start, 64)
	})
}

func TestMoveProceedsAtPrepareTimeout(t *testing.T) {
	runInBothModes(t, client.Group{Named: true, PrepareTimeout: 4 * time.Second}, func(f *fleet) {
		_, b, held, move := f.startBlockedMove(nil)
		time.Sleep(3900 * time.Millisecond)
		f.RequireNoError(held.ctx.Err())
		f.waitForGrant(200*time.Millisecond, "b", "x")
		f.RequireNoError(move.Lifetime().Err())
		f.RequireNoError(b.stop())
		f.expectError(context.Cause(move.Lifetime()), client.ErrReleased)
	})
}

func TestRemovalDuringPreparationCancelsIt(t *testing.T) {
	runInBothModes(t, client.Group{Named: true}, func(f *fleet) {
		_, _, held, move := f.startBlockedMove(nil)
		f.RequireNoError(getError(f.admin.RemovePartitions(f.T.Context(), groupName, "x")))
		time.Sleep(100 * time.Millisecond)
		f.expectError(context.Cause(move.Lifetime()), client.ErrMoveCancelled)
		f.expectError(context.Cause(held.ctx), client.ErrRevoked)

		// The old preparation's timer must not affect the name that reuses its index.
		f.addNames("y")
		time.Sleep(time.Minute)
		if grants := f.listGrants(); len(grants) != 2 || grants[1].name != "y" || grants[1].ctx.Err() != nil {
			f.T.Errorf("there were %d grants, expected x and then a lasting y", len(grants))
		}
	})
}

func TestFailoverDuringPreparationDoesNotWait(t *testing.T) {
	runInBothModes(t, client.Group{Named: true}, func(f *fleet) {
		a, _, _, _ := f.startBlockedMove(nil)
		f.Net.Host(a.ip).Crash()
		f.waitForGrant(defaultTTL+time.Second, "b", "x")
	})
}

func TestTargetCrashDuringPreparationLeavesHolderUndisturbed(t *testing.T) {
	runInBothModes(t, client.Group{Named: true}, func(f *fleet) {
		_, b, held, _ := f.startBlockedMove(nil)
		f.Net.Host(b.ip).Crash()
		time.Sleep(time.Minute)
		f.RequireNoError(held.ctx.Err())
	})
}

func TestElectionDuringPreparationKeepsMoveWarm(t *testing.T) {
	runFleet(t, sim.Options{Cores: 3, Edges: 2}, client.Group{Named: true}, func(f *fleet) {
		isReady := make(chan struct{})
		_, _, held, move := f.startBlockedMove(isReady)
		f.KillCore(f.FindCoreLeader())
		time.Sleep(10 * time.Second)
		f.RequireNoError(errors.Join(held.ctx.Err(), move.Lifetime().Err()))
		f.StartCore(slices.Index(f.Cores, nil))
		time.Sleep(5 * time.Second)

		// Ready is sent while there is no leader.
		f.KillCore(f.FindCoreLeader())
		close(isReady)
		f.waitForGrant(defaultTTL, "b", "x")
		f.expectPreparedMoves(1, 1)
	})
}

func TestLeavingWorkerServesUntilTargetIsReady(t *testing.T) {
	runInBothModes(t, client.Group{Partitions: 2}, func(f *fleet) {
		a := f.startWorker("a", waitForRevoke) // it has no Prepare of its own
		f.waitForCounts(10*time.Second, map[string]int{"a": 2})
		f.group.Prepare = newSlowPrepare(12 * time.Second)
		f.startWorker("b", waitForRevoke)
		f.waitForCounts(15*time.Second, map[string]int{"a": 1, "b": 1})
		f.RequireNoError(a.stop())
		f.waitForCounts(time.Second, map[string]int{"b": 2})
		f.expectPreparedMoves(2, 2)
	})
}

func TestLeavingWorkerStopsWithoutAuthority(t *testing.T) {
	for name, delay := range map[string]time.Duration{"before the leave": 0, "during preparation": time.Second} {
		t.Run(name, func(t *testing.T) {
			runInBothModes(t, client.Group{Named: true}, func(f *fleet) {
				a, _, held, _ := f.startBlockedMove(nil)
				if delay > 0 {
					a.cancel()
					time.Sleep(delay)
				}
				f.Net.Host(a.ip).Crash()
				a.cancel()
				f.WaitUntil("the handler's context to end", defaultTTL, func() bool { return held.ctx.Err() != nil })
				f.expectError(context.Cause(held.ctx), client.ErrRevoked)
				f.WaitUntil("Work to return", 2*defaultTTL, func() bool { return len(a.result) > 0 })
			})
		})
	}
}
