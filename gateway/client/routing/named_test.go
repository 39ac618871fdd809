package routing_test

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/routing"
)

func TestNamedGroupRoutesByNameAndNotByIndex(t *testing.T) {
	for _, isTolerant := range []bool{false, true} {
		t.Run(fmt.Sprint("tolerant=", isTolerant), func(t *testing.T) {
			runEachProtocol(t, func(h *harness) {
				h.isTolerant, h.group = isTolerant, client.Group{Name: groupName, Named: true}
				w := h.startWorker(1)
				h.requireNoError(h.cluster.Balance(groupName, w.name))
				_, err := w.sdk.AddPartitions(h.Context(), groupName, "acme", "42")
				h.requireNoError(err)
				h.grantPartitions(w)
				call := h.newCaller(routing.Sender{Router: h.newRouter()})
				for _, name := range []string{"acme", "42"} {
					if reply, err := call(routing.WithKey(h.Context(), name), ""); err != nil || reply != formatReply(w, name, groupName+"#"+name, "") {
						h.Errorf("the call for %q returned %q and %v, expected that partition's state", name, reply, err)
					}
				}

				_, err = w.sdk.RemovePartitions(h.Context(), groupName, "acme")
				h.requireNoError(err)
				synctest.Wait()
				staleCall := h.newCaller(routing.Sender{Router: &fixedLocator{owner: w.getOwner()}, Timeout: time.Second})
				for _, name := range []string{"acme", "0", "1", ""} {
					if _, err := call(routing.WithKey(h.Context(), name), ""); !errors.Is(err, client.ErrNotFound) {
						h.Errorf("the call for %q returned %v, expected ErrNotFound", name, err)
					}
					if _, err := staleCall(routing.WithKey(h.Context(), name), ""); !errors.Is(err, routing.ErrNotDelivered) {
						h.Errorf("the call for %q through a stale router returned %v, expected ErrNotDelivered", name, err)
					}
				}
				h.requireCallCount(2)
			})
		})
	}
}
