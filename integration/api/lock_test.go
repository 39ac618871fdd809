package api

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func (c *apiClient) waitForWaiterCount(n uint32) {
	c.t.Helper()
	waitUntil(c.t, fmt.Sprint(n, " waiters"), func() bool {
		list := new(pb.ListLocksResponse)
		requireNoError(c.t, c.get("/v1/locks", list))
		return list.Locks[0].Waiters == n
	})
}

func TestLockCallsMayBeRepeatedOnAnotherGateway(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 2)
	one, other := c.connectPlaintext(0), c.connectPlaintext(1)
	job, contender := one.openSession("job"), other.openSession("rival")
	request := &pb.AcquireLockRequest{Session: job, Name: "backup", RequestId: "1"}
	epoch, err := one.tryAcquire(request)
	requireNoError(t, err)
	if repeated, err := other.AcquireLock(t.Context(), request); err != nil || repeated.Epoch != epoch {
		t.Fatalf("the repeat got %v, %v; expected the epoch %d", repeated, err, epoch)
	}

	contested := fmt.Sprintf(`{"session":%q,"name":"backup","requestId":"1"}`, contender)
	if status, body, _ := other.sendRequest(other.newRequest("POST", "/v1/locks/acquire", contested)); status != http.StatusConflict {
		t.Fatalf("a held lock gave %d %s", status, body)
	}
	if _, err := other.tryAcquire(&pb.AcquireLockRequest{Session: contender, Name: "backup"}); err == nil || errs.FromError(err).Holder != "job" {
		t.Fatalf("the refusal does not name the holder: %v", err)
	}
	renewed := new(pb.RenewSessionResponse)
	requireNoError(t, other.post("/v1/sessions/renew", &pb.SessionRequest{Session: job}, renewed))
	if actual := renewed.HoldsFor.AsDuration(); actual != 57*time.Second {
		t.Fatalf("a minute's TTL holds for %v", actual)
	}

	if other.releaseLock(contender, "backup", epoch) || !other.releaseLock(job, "backup", epoch) {
		t.Fatal("only the holder should release")
	}
	_, err = one.tryAcquire(request)
	expectCode(t, err, pb.Code_FINISHED)
	next := one.acquireLock(job, "backup")
	if next <= epoch || one.releaseLock(job, "backup", epoch) {
		t.Fatalf("a late release of %d hit its successor %d", epoch, next)
	}
	for _, gateway := range []*apiClient{one, other} {
		requireNoError(t, gateway.post("/v1/sessions/close", &pb.SessionRequest{Session: job}, new(pb.Done)))
	}
	expectCode(t, one.post("/v1/sessions/renew", &pb.SessionRequest{Session: job}, renewed), pb.Code_SESSION_EXPIRED)
	other.acquireLock(contender, "backup")
}

func TestWaitersAreGrantedInOrderUnlessCancelled(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 2)
	one, other := c.connectPlaintext(0), c.connectPlaintext(1)
	job, first, second := one.openSession("job"), one.openSession("first"), one.openSession("second")
	epoch := one.acquireLock(job, "backup")

	_, err := other.tryAcquire(&pb.AcquireLockRequest{Session: first, Name: "backup", Wait: durationpb.New(50 * time.Millisecond)})
	expectCode(t, err, pb.Code_HELD)
	if errs.FromError(err).Holder != "job" {
		t.Fatalf("the timeout does not name the holder: %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		_, _ = other.AcquireLock(ctx, &pb.AcquireLockRequest{Session: first, Name: "backup", Wait: longTTL})
	}()
	one.waitForWaiterCount(1)
	cancel()
	one.waitForWaiterCount(0)

	startWaiter := func(gateway *apiClient, session string) chan uint64 {
		granted := make(chan uint64, 1)
		go func() {
			epoch, _ := gateway.tryAcquire(&pb.AcquireLockRequest{Session: session, Name: "backup", RequestId: "w", Wait: longTTL})
			granted <- epoch
		}()
		return granted
	}
	toFirst := startWaiter(other, first)
	one.waitForWaiterCount(1)
	toSecond := startWaiter(one, second)
	one.waitForWaiterCount(2)
	one.releaseLock(job, "backup", epoch)
	if actual := <-toFirst; actual <= epoch || !one.releaseLock(first, "backup", actual) {
		t.Fatalf("the first waiter got %d after %d", actual, epoch)
	}
	if actual := <-toSecond; actual <= epoch {
		t.Fatalf("the second waiter got %d after %d", actual, epoch)
	}
}

func TestWaiterFailsWhenDuplicateCallTimesOut(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 2)
	one, other := c.connectPlaintext(0), c.connectPlaintext(1)
	one.acquireLock(one.openSession("job"), "backup")
	session, ended := one.openSession("waiter"), make(chan error, 1)
	go func() {
		_, err := one.tryAcquire(&pb.AcquireLockRequest{Session: session, Name: "backup", RequestId: "1", Wait: durationpb.New(waitTimeout / 2)})
		ended <- err
	}()
	one.waitForWaiterCount(1)
	_, err := other.tryAcquire(&pb.AcquireLockRequest{Session: session, Name: "backup", RequestId: "1", Wait: durationpb.New(time.Millisecond)})
	expectCode(t, err, pb.Code_HELD)
	expectCode(t, <-ended, pb.Code_FINISHED)
}

func BenchmarkLockAndReleaseOverHTTP(b *testing.B) {
	gateway := startCluster(b, 1).connectPlaintext(0)
	var names atomic.Int64
	b.SetParallelism(16)
	b.ResetTimer()
	b.RunParallel(func(run *testing.PB) {
		name := fmt.Sprint("lock", names.Add(1))
		session := gateway.openSession(name)
		for run.Next() {
			gateway.releaseLock(session, name, gateway.acquireLock(session, name))
		}
	})
}
