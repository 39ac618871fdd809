package routing_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/routing"
)

func TestMovesUnderLoadFailNoCallAndRunEachOnce(t *testing.T) {
	for _, isTolerant := range []bool{false, true} {
		t.Run(fmt.Sprint("tolerant=", isTolerant), func(t *testing.T) {
			runEachProtocol(t, func(h *harness) {
				h.isTolerant = isTolerant
				var runningWorkers sync.Map // by the payload of a call in flight
				h.onCall = func(ctx context.Context, w *worker, payload string) error {
					runningWorkers.Store(payload, [2]string{w.Request(ctx).State, w.name})
					defer runningWorkers.Delete(payload)
					for _, value := range runningWorkers.Range {
						if other := value.([2]string); other[0] == w.Request(ctx).State && other[1] != w.name {
							h.Errorf("%s admitted a call for %s while %s had one in flight", w.name, other[0], other[1])
						}
					}
					time.Sleep(100 * time.Millisecond)
					return ctx.Err()
				}
				workers := []*worker{h.startWorker(1), h.startWorker(2)}
				h.grantPartitions(workers[0])
				call := h.newCaller(routing.Sender{Router: h.newRouter()})

				const callCount = 100
				var calls sync.WaitGroup
				for i := range callCount {
					calls.Go(func() {
						time.Sleep(time.Duration(i) * 10 * time.Millisecond)
						if _, err := call(routing.WithKey(h.Context(), fmt.Sprint("key", i)), fmt.Sprint(i)); err != nil {
							h.Errorf("call %d failed: %v", i, err)
						}
					})
				}
				for i := range 3 {
					time.Sleep(150 * time.Millisecond)
					h.grantPartitions(workers[(i+1)%2])
				}
				calls.Wait()
				h.requireCallCount(callCount)
				h.requireReply(call, "key", workers[1])
			})
		})
	}
}

func TestAnyKeyReachesItsPartition(t *testing.T) {
	runEachProtocol(t, func(h *harness) {
		w := h.startWorker(1)
		h.grantPartitions(w)
		call := h.newCaller(routing.Sender{Router: h.newRouter()})
		for _, key := range []string{"", " padded ", "a/b+c%2F,d", "line\r\nbreak", "\xff\x00", "ключ"} {
			h.requireReply(call, key, w)
		}
	})
}

func TestCallThatDidNotRunIsRetriedAtNewOwner(t *testing.T) {
	for name, getStaleOwner := range map[string]func(*harness) client.Owner{
		"no owner":           func(*harness) client.Owner { return client.Owner{} },
		"unknown partition":  func(*harness) client.Owner { return client.Owner{Partition: -1} },
		"refused by owner":   func(h *harness) client.Owner { return h.startWorker(2).getOwner() },
		"connection refused": func(h *harness) client.Owner { return h.newWorker(2).getOwner() },
		"unreachable machine": func(h *harness) client.Owner {
			w := h.startWorker(2)
			h.network.Partition([]string{w.ip}, []string{callerIP})
			return w.getOwner()
		},
	} {
		t.Run(name, func(t *testing.T) {
			runEachProtocol(t, func(h *harness) {
				w := h.startWorker(1)
				h.grantPartitions(w)
				locator := &fixedLocator{owner: getStaleOwner(h)}
				locator.setOwnerAfter(time.Second, w.getOwner())
				startTime := time.Now()
				h.requireReply(h.newCaller(routing.Sender{Router: locator}), "key", w)
				h.requireCallCount(1)
				if elapsed := time.Since(startTime); elapsed > 1500*time.Millisecond {
					h.Errorf("the call took %v of virtual time, expected at most 500ms more than the router's lag of 1s", elapsed)
				}
			})
		})
	}
}

// The first call makes the connection a reused one, on which net/http would repeat a GET.
func TestCallThatLosesItsConnectionIsNotRetried(t *testing.T) {
	runEachProtocol(t, func(h *harness) {
		h.onCall = func(_ context.Context, w *worker, payload string) error {
			if payload == "reset" {
				h.network.ResetConns(callerIP, w.ip)
			}
			return nil
		}
		w := h.startWorker(1)
		h.grantPartitions(w)
		call := h.newCaller(routing.Sender{Router: h.newRouter()})
		h.requireReply(call, "key", w)
		if _, err := call(routing.WithKey(h.Context(), "key"), "reset"); err == nil || errors.Is(err, routing.ErrNotDelivered) {
			h.Errorf("the call returned %v, expected an error that does not match ErrNotDelivered", err)
		}
		h.requireCallCount(2)
		h.requireReply(call, "key", w)
	})
}

func TestUndeliverableCallFailsWithCause(t *testing.T) {
	const senderTimeout = 5 * time.Second
	runEachProtocol(t, func(h *harness) {
		refusing, unreachable := h.startWorker(1), h.startWorker(2)
		h.network.Partition([]string{unreachable.ip}, []string{callerIP})
		for _, test := range []struct {
			owner                    client.Owner
			timeout, expectedElapsed time.Duration
			expectedText             string
			expectedCode             codes.Code
			expectedError            error
		}{
			{client.Owner{}, time.Hour, senderTimeout, "has no owner", codes.Unavailable, routing.ErrNotDelivered},
			{client.Owner{}, time.Second, time.Second, "has no owner", codes.DeadlineExceeded, context.DeadlineExceeded},
			{client.Owner{Worker: "w9"}, time.Hour, senderTimeout, "no Worker.Address", codes.Unavailable, routing.ErrNotDelivered},
			{client.Owner{Partition: -1}, time.Hour, 2 * time.Second, "not found", codes.NotFound, client.ErrNotFound},
			{refusing.getOwner(), time.Hour, senderTimeout, "does not hold the partition", codes.Unavailable, routing.ErrNotDelivered},
			{unreachable.getOwner(), time.Hour, senderTimeout, `"w2" at 10.0.0.2:80`, codes.Unavailable, routing.ErrNotDelivered},
		} {
			ctx, cancel := context.WithTimeout(routing.WithKey(h.Context(), "key"), test.timeout)
			startTime := time.Now()
			_, err := h.newCaller(routing.Sender{Router: &fixedLocator{owner: test.owner}, Timeout: senderTimeout})(ctx, "")
			cancel()
			if !errors.Is(err, routing.ErrNotDelivered) || !errors.Is(err, test.expectedError) || status.Code(err) != test.expectedCode || !strings.Contains(err.Error(), test.expectedText) {
				h.Errorf("the call returned %v with code %v, expected %+v", err, status.Code(err), test)
			}
			if elapsed := time.Since(startTime); (elapsed - test.expectedElapsed).Abs() > 300*time.Millisecond {
				h.Errorf("the call failed after %v of virtual time, expected %+v", elapsed, test)
			}
		}
		h.requireCallCount(0)
	})
}

func TestTimeoutDoesNotLimitAcceptedCall(t *testing.T) {
	runEachProtocol(t, func(h *harness) {
		h.onCall = func(context.Context, *worker, string) error { time.Sleep(10 * time.Second); return nil }
		w := h.startWorker(1)
		h.grantPartitions(w)
		h.requireReply(h.newCaller(routing.Sender{Router: h.newRouter(), Timeout: time.Second}), "key", w)
	})
}

func TestCallWithoutKeyFailsAtSender(t *testing.T) {
	runEachProtocol(t, func(h *harness) {
		if _, err := h.newCaller(routing.Sender{Router: new(fixedLocator)})(h.Context(), ""); err == nil || !strings.Contains(err.Error(), "routing.WithKey") {
			h.Errorf("the call returned %v, expected advice to use routing.WithKey", err)
		}
	})
}
