package client_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/gateway/client"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestSaveAfterRevokeIsVisibleToNextOwner(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		h.startWorker("a", newGroup(1), func(ctx context.Context, p *client.Partition) error {
			<-ctx.Done()
			time.Sleep(15 * time.Second) // three TTLs
			if cause := context.Cause(ctx); !errors.Is(cause, client.ErrRevoked) || !p.Valid() {
				t.Errorf("the cause is %v; valid: %v; expected ErrRevoked and true", cause, p.Valid())
			}
			return p.Save([]byte("drained"))
		})
		successor := h.startReportingWorker("b", newGroup(1))
		requireNoError(t, h.Grant("g", "a"))
		requireNoError(t, h.Revoke("g#0"))
		p := <-successor
		if holder, clean := p.Previous(); string(p.Checkpoint()) != "drained" || holder != "a" || !clean || p.Rewound() {
			t.Fatalf("got %q from %q, clean: %v", p.Checkpoint(), holder, clean)
		}
	})
}

func TestHandlerExceedingHandoffTimeoutLosesPartition(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		g, slowPartitions := client.Group{Name: "g", Partitions: 1, HandoffTimeout: 3 * time.Second}, make(chan *client.Partition, 1)
		h.startWorker("a", g, func(_ context.Context, p *client.Partition) error {
			slowPartitions <- p
			<-t.Context().Done()
			return nil
		})
		successor := h.startReportingWorker("b", g)
		requireNoError(t, h.Grant("g", "a"))
		revoked, startTime := <-slowPartitions, time.Now()
		requireNoError(t, h.Revoke("g#0"))

		p := <-successor
		if _, clean := p.Previous(); clean || revoked.Valid() || time.Since(startTime) != g.HandoffTimeout {
			t.Fatalf("after %v, clean: %v, and the old lease is valid: %v", time.Since(startTime), clean, revoked.Valid())
		}
		expectError(t, context.Cause(revoked.Holding()), client.ErrLost)
		expectError(t, revoked.Save([]byte("late")), client.ErrLost)
	})
}

func TestHandlerFailureReleasesOnlyItsPartition(t *testing.T) {
	for name, failHandler := range map[string]func() error{
		"error": func() error { return errors.New("the disk\tis full\nand more") },
		"panic": func() error { panic("the disk is full") },
	} {
		t.Run(name, func(t *testing.T) {
			runInVirtualTime(t, func(t *testing.T, h harness) {
				healthy := make(chan *client.Partition, 1)
				workResult := h.startWorker("a", newGroup(2), func(ctx context.Context, p *client.Partition) error {
					if p.ID == 0 {
						return failHandler()
					}
					healthy <- p
					return waitForCancel(ctx, p)
				})
				successor := h.startReportingWorker("b", newGroup(2))
				requireNoError(t, h.Grant("g", "a"))
				p := <-successor
				if _, clean := p.Previous(); p.ID != 0 || clean || !(<-healthy).Valid() || len(workResult) > 0 {
					t.Fatalf("partition %d moved, clean: %v", p.ID, clean)
				}
				history, err := pb.NewGatewayClient(h.dialClient("admin").Conn()).History(t.Context(), &pb.HistoryRequest{Resource: "g#0"})
				requireNoError(t, err)
				if !slices.ContainsFunc(history.Changes, func(c *pb.Change) bool { return strings.Contains(c.Reason, "the disk is full") }) {
					t.Fatalf("history is %v, expected the handler's error", history)
				}
			})
		})
	}
}

func TestHandlerReturningImmediatelyIsRateLimited(t *testing.T) {
	for _, c := range []struct {
		result             error
		minCalls, maxCalls int
	}{{nil, 9, 11}, {errors.New("broken"), 5, 8}} {
		runInVirtualTime(t, func(t *testing.T, h harness) {
			calls := make(chan uint64, 1024)
			h.startWorker("a", newGroup(1), func(_ context.Context, p *client.Partition) error {
				calls <- p.Epoch()
				return c.result
			})
			requireNoError(t, h.Grant("g", "a"))
			time.Sleep(10 * time.Second)
			callCount := len(calls)
			if first := <-calls; callCount < c.minCalls || callCount > c.maxCalls || <-calls <= first {
				t.Fatalf("a handler that returns %v had %d calls, or the same epoch twice", c.result, callCount)
			}
		})
	}
}

func TestWorkCancellationHandsOffAndKeepsLocks(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		c := h.dialClient("a")
		lease := h.acquireLock(c, "x")
		ctx, cancel := context.WithCancel(t.Context())
		workResult := startCall(func() error {
			return c.Work(ctx, newGroup(1), func(ctx context.Context, _ *client.Partition) error {
				<-ctx.Done()
				return ctx.Err()
			})
		})
		successor := h.startReportingWorker("b", newGroup(1))
		requireNoError(t, h.Grant("g", "a"))
		cancel()
		requireNoError(t, <-workResult)
		if _, clean := (<-successor).Previous(); !clean || !lease.Valid() {
			t.Fatalf("clean: %v; the lock is valid: %v", clean, lease.Valid())
		}
	})
}

func TestOnHeirReportsPartitionsGrantedAtFailover(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		g, standbyReports := newGroup(9), make(chan []int, 16)
		g.OnHeir = func(partitions []int) { standbyReports <- partitions }
		grantsA := h.startReportingWorker("a", newGroup(9))
		grantsB := h.startReportingWorker("b", g)
		requireNoError(t, h.Balance("g", "a", "b"))
		synctest.Wait()
		drainGrants := func(granted <-chan *client.Partition) (ids []int) {
			for len(granted) > 0 {
				ids = append(ids, (<-granted).ID)
			}
			slices.Sort(ids)
			return ids
		}
		drainGrants(grantsB)
		predicted := <-standbyReports
		requireNoError(t, h.Expire("a"))
		synctest.Wait()
		if held, inherited := drainGrants(grantsA), drainGrants(grantsB); len(held) < 4 || !slices.Equal(predicted, held) || !slices.Equal(inherited, held) {
			t.Fatalf("a held %v; OnHeir of b reported %v and inherited %v", held, predicted, inherited)
		}
		if remaining := <-standbyReports; len(remaining) > 0 {
			t.Fatalf("b is still the standby for %v, expected none", remaining)
		}
	})
}

func TestOnMergeIsCalledForBothHolders(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		joinGroup := func(name string) (<-chan *client.Claim, <-chan client.Merge) {
			c, g, claims, merges := h.dialClient(name), newGroup(1), make(chan *client.Claim, 4), make(chan client.Merge, 4)
			g.OnMerge = func(m client.Merge) { merges <- m }
			startCall(func() error {
				return c.WorkTolerant(context.Background(), g, func(ctx context.Context, claim *client.Claim) error {
					claims <- claim
					return waitForCancel(ctx, claim)
				})
			})
			return claims, merges
		}
		claimsA, mergesA := joinGroup("a")
		claimsB, mergesB := joinGroup("b")
		requireNoError(t, h.Grant("g", "a"))
		older := <-claimsA
		requireNoError(t, h.Split("b"))
		requireNoError(t, h.Grant("g", "b"))
		newer := <-claimsB
		requireNoError(t, newer.Save([]byte("b's count")))
		time.Sleep(40 * time.Second)
		if !older.Valid() || !newer.Valid() {
			t.Fatal("a claim ended during the network partition, expected both to be valid")
		}
		requireNoError(t, h.Merge())

		expectMerge := func(m client.Merge, kept bool, other string, ownClaim, otherClaim *client.Claim) {
			t.Helper()
			if m.Kept != kept || ownClaim.Valid() != kept || m.Other != other || m.Claim != ownClaim.ClaimID() || m.OtherClaim != otherClaim.ClaimID() ||
				m.Overlap.Round(time.Second) != 40*time.Second || string(m.LoserCheckpoint) != "b's count" {
				t.Errorf("the report about %s is %+v", other, m)
			}
		}
		expectMerge(<-mergesA, true, "b", older, newer)
		expectMerge(<-mergesB, false, "a", newer, older)
		expectError(t, context.Cause(newer.Holding()), client.ErrLost)
		time.Sleep(time.Minute)
		if len(mergesA)+len(mergesB) > 0 {
			t.Error("OnMerge was called again, expected one call per worker")
		}
	})
}
