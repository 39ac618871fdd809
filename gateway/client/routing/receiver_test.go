package routing_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/routing"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// startCall starts a call, and returns once its handler is running.
func (h *harness) startCall() (result <-chan error) {
	call, errs := h.newCaller(routing.Sender{Router: h.newRouter()}), make(chan error, 1)
	go func() {
		_, err := call(routing.WithKey(h.Context(), "key"), "")
		errs <- err
	}()
	time.Sleep(time.Second)
	h.requireCallCount(1)
	return errs
}

func TestDrainingEndsLongCallBeforeRelease(t *testing.T) {
	runEachProtocol(t, func(h *harness) {
		h.onCall = func(ctx context.Context, w *worker, _ string) error {
			<-w.Request(ctx).Draining
			return ctx.Err()
		}
		first, second := h.startWorker(1), h.startWorker(2)
		h.grantPartitions(first)
		result, startTime := h.startCall(), time.Now()
		h.grantPartitions(second)
		h.requireNoError(<-result)
		if elapsed := time.Since(startTime); elapsed > time.Second {
			h.Errorf("the move took %v of virtual time, expected no wait for the hand-off timeout", elapsed)
		}
	})
}

func TestLossOfOwnershipCancelsCall(t *testing.T) {
	for name, endOwnership := range map[string]func(h *harness) error{
		"expiry":           func(h *harness) error { return h.cluster.Expire("w1") },
		"hand-off timeout": func(h *harness) error { return h.cluster.Grant(groupName, "w2") },
	} {
		t.Run(name, func(t *testing.T) {
			runEachProtocol(t, func(h *harness) {
				h.onCall = func(ctx context.Context, _ *worker, _ string) error {
					<-ctx.Done()
					return context.Cause(ctx)
				}
				h.grantPartitions(h.startWorker(1))
				h.startWorker(2)
				result := h.startCall()
				h.requireNoError(endOwnership(h))
				if err := <-result; err == nil || !strings.Contains(err.Error(), client.ErrLost.Error()) {
					h.Errorf("the call returned %v, expected the handler's cause %v", err, client.ErrLost)
				}
				h.requireCallCount(1)
			})
		})
	}
}

func TestReceiverUsesPartitionCountAfterResize(t *testing.T) {
	runHarness(t, http1Post, func(h *harness) {
		w := h.startWorker(1)
		h.grantPartitions(w)
		call := h.newCaller(routing.Sender{Router: h.newRouter()})
		_, err := pb.NewGatewayClient(w.sdk.Conn()).ResizeGroup(h.Context(), &pb.ResizeGroupRequest{Group: groupName, Partitions: 2 * partitionCount})
		h.requireNoError(err)
		time.Sleep(time.Second)
		h.grantPartitions(w)
		for i := range 20 {
			key := fmt.Sprint("key", i)
			expected := formatReply(w, key, fmt.Sprint(groupName, "#", client.PartitionOf(key, 2*partitionCount)), "")
			if reply, err := call(routing.WithKey(h.Context(), key), ""); err != nil || reply != expected {
				h.Errorf("the call returned %q and %v, expected %q", reply, err, expected)
			}
		}
	})
}

func TestRequestPanicsOutsideAdmittedCall(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("Request returned for a context that the Receiver did not admit")
		}
	}()
	new(routing.Receiver[int]).Request(t.Context())
}
