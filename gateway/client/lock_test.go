package client_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/gateway/client"
)

func TestLockConcurrentCallsOnOneClientAreExclusive(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		c := h.dialClient("a")
		var holderCount atomic.Int32
		var highestEpoch atomic.Uint64
		var goroutines sync.WaitGroup
		for range 8 {
			goroutines.Go(func() {
				for range 10 {
					lease, err := c.Lock(t.Context(), "x")
					if err != nil {
						t.Error(err)
						return
					}
					if holderCount.Add(1) != 1 || highestEpoch.Swap(lease.Epoch()) >= lease.Epoch() {
						t.Error("a lease overlapped another, or its epoch did not increase")
					}
					time.Sleep(time.Millisecond)
					holderCount.Add(-1)
					if err := lease.Release(t.Context()); err != nil {
						t.Error(err)
					}
				}
			})
		}
		goroutines.Wait()
	})
}

func TestLockWaitersAcquireInFIFOOrder(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		first := h.acquireLock(h.dialClient("first"), "x")
		order, expected := make(chan string, 3), []string{"c", "a", "b"}
		for _, name := range expected {
			c := h.dialClient(name)
			startCall(func() error {
				lease, err := c.Lock(t.Context(), "x")
				if err != nil {
					return err
				}
				order <- name
				return lease.Release(t.Context())
			})
		}
		time.Sleep(time.Minute) // exceeds Timeout and the TTL
		requireNoError(t, first.Release(t.Context()))
		if actual := []string{<-order, <-order, <-order}; !slices.Equal(actual, expected) {
			t.Fatalf("order is %v, expected %v", actual, expected)
		}
	})
}

func TestTryLockOnHeldLockReturnsHolder(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		a := h.dialClient("a")
		h.acquireLock(a, "x")
		for _, c := range []*client.Client{a, h.dialClient("b")} {
			_, err := c.TryLock(t.Context(), "x")
			expectError(t, err, client.ErrHeld)
			if client.Holder(err) != "a" {
				t.Fatalf("holder is %q, expected a", client.Holder(err))
			}
		}
	})
}

func TestLockCancellationLeaksNoLease(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		a, b := h.dialClient("a"), h.dialClient("b")
		for iteration := range 150 {
			lease, err := a.TryLock(t.Context(), "x")
			requireNoError(t, err)
			ctx, cancel := context.WithCancel(t.Context())
			lockResult := startCall(func() error {
				lease, err := b.Lock(ctx, "x")
				if err != nil {
					return err
				}
				return lease.Release(t.Context())
			})
			// The cancellation precedes the grant, races with it, or occurs while it is in flight.
			switch iteration % 3 {
			case 0:
				cancel()
				synctest.Wait()
			case 1:
				go cancel()
			}
			requireNoError(t, lease.Release(t.Context()))
			cancel()
			if err := <-lockResult; err != nil || iteration%3 == 0 {
				expectError(t, err, context.Canceled)
			}
			synctest.Wait()
		}
		requireNoError(t, getError(a.TryLock(t.Context(), "x")))
	})
}

func TestLeaseRemainsValidAfterLockContextEnds(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		c := h.dialClient("a")
		ctx, cancel := context.WithCancel(t.Context())
		lease, err := c.Lock(ctx, "x")
		requireNoError(t, err)
		cancel()
		time.Sleep(time.Minute)
		if isCurrent, err := c.Check(t.Context(), "x", lease.Epoch()); err != nil || !isCurrent || !lease.Valid() || !lease.Ended().IsZero() {
			t.Fatalf("current: %v, valid: %v, %v", isCurrent, lease.Valid(), err)
		}

		requireNoError(t, lease.Release(t.Context()))
		requireNoError(t, lease.Release(t.Context()))
		expectError(t, context.Cause(lease.Context()), client.ErrReleased)
		if isCurrent, err := c.Check(t.Context(), "x", lease.Epoch()); err != nil || isCurrent || lease.Valid() || !lease.Ended().Equal(time.Now()) {
			t.Fatalf("current: %v, valid: %v, ended: %v, %v", isCurrent, lease.Valid(), lease.Ended(), err)
		}
	})
}

func TestLeaseAfterRevokeRemainsValidUntilRelease(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		lease, b := h.acquireLock(h.dialClient("a"), "x"), h.dialClient("b")
		requireNoError(t, h.Revoke("x"))
		time.Sleep(10 * time.Second)
		expectError(t, context.Cause(lease.Context()), client.ErrRevoked)
		expectError(t, getError(b.TryLock(t.Context(), "x")), client.ErrHeld)
		requireNoError(t, lease.Holding().Err())
		requireNoError(t, lease.Release(t.Context()))
		requireNoError(t, getError(b.TryLock(t.Context(), "x")))
	})
}

func TestLockWaiterRetriesAfterSessionExpiry(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		lease, b := h.acquireLock(h.dialClient("a"), "x"), h.dialClient("b")
		lockResult := startCall(func() error { return getError(b.Lock(t.Context(), "x")) })
		requireNoError(t, h.Expire("b"))
		time.Sleep(time.Second)
		requireNoError(t, lease.Release(t.Context()))
		requireNoError(t, <-lockResult)
	})
}

func TestWatchLockReportsEachHolderAndValue(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		nextEvent := pullEvents(t, h.dialClient("observer").WatchLock(t.Context(), "leader"))
		expectHolder := func(holder, value string, epoch uint64) {
			t.Helper()
			if e := nextEvent(); e.Holder != holder || string(e.Value) != value || e.Epoch != epoch || e.Stale {
				t.Fatalf("got %+v, expected %s", e, holder)
			}
		}
		expectHolder("", "", 0)
		first := h.acquireLock(h.dialClient("a"), "leader", client.WithValue([]byte("a:80")))
		expectHolder("a", "a:80", first.Epoch())

		var second *client.Lease
		b := h.dialClient("b")
		elected := startCall(func() (err error) {
			second, err = b.Lock(t.Context(), "leader", client.WithValue([]byte("b:80")))
			return err
		})
		requireNoError(t, h.Expire("a"))
		requireNoError(t, <-elected)
		expectHolder("b", "b:80", second.Epoch())
		requireNoError(t, second.Release(t.Context()))
		expectHolder("", "", 0)
	})
}

func TestRecordedKeyIsVisibleToLaterHoldersOfSameLock(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		expectRecorded := func(lease *client.Lease, key string, expected bool) {
			t.Helper()
			if actual, err := lease.Recorded(t.Context(), key); err != nil || actual != expected {
				t.Fatalf("%s under %s: %v, %v", key, lease.Resource(), actual, err)
			}
		}
		first := h.acquireLock(h.dialClient("a"), "job")
		expectRecorded(first, "monday", false)
		expectRecorded(first, "monday", false) // Recorded does not record the key
		requireNoError(t, first.Record(t.Context(), "monday"))
		requireNoError(t, first.Record(t.Context(), "monday"))
		expectError(t, first.Record(t.Context(), ""), client.ErrInvalid)
		requireNoError(t, h.Expire("a"))
		if err := first.Record(t.Context(), "tuesday"); !errors.Is(err, client.ErrLost) || errors.Is(err, client.ErrOutcomeUnknown) {
			t.Fatalf("Record on a lost lease returned %v, expected only ErrLost", err)
		}

		b := h.dialClient("b")
		second := h.acquireLock(b, "job")
		expectRecorded(second, "monday", true)
		expectRecorded(second, "tuesday", false)
		expectRecorded(h.acquireLock(b, "other job"), "monday", false)
	})
}
