package client_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/clienttest"
)

func newGroupWithAddress(address string, partitions int) client.Group {
	return client.Group{Name: "g", Partitions: partitions, Worker: client.Worker{Address: address}}
}

func TestWatchYieldsSnapshotThenChanges(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		nextEvent := pullEvents(t, h.dialClient("watcher").Watch(t.Context(), "g"))
		expectEvent := func(reset bool, owners ...client.Owner) {
			t.Helper()
			if e := nextEvent(); e.Reset != reset || e.Stale || !slices.Equal(e.Owners, owners) {
				t.Fatalf("got %+v, expected %+v", e, owners)
			}
		}
		expectEvent(true)
		granted := h.startReportingWorker("a", newGroupWithAddress("a:80", 2))
		expectEvent(true, client.Owner{Partition: 0}, client.Owner{Partition: 1})
		requireNoError(t, h.Grant("g", "a", 1))
		expectEvent(false, client.Owner{Partition: 1, Worker: "a", Address: "a:80", Epoch: (<-granted).Epoch()})
		requireNoError(t, h.Expire("a"))
		expectEvent(false, client.Owner{Partition: 1})
	})
}

func TestWatchEndsOnCancelOrClose(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		c := h.dialClient("watcher")
		startWatch := func(ctx context.Context) <-chan error {
			return startCall(func() (lastErr error) {
				for _, lastErr = range c.Watch(ctx, "g") {
				}
				return lastErr
			})
		}
		ctx, cancel := context.WithCancel(t.Context())
		cancelled, closed := startWatch(ctx), startWatch(t.Context())
		cancel()
		expectError(t, <-cancelled, context.Canceled)
		requireNoError(t, c.Close())
		expectError(t, <-closed, client.ErrClosed)
	})
}

func TestRouterLocateReturnsPartitionOwner(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		const partitions = 600 // several pages, the last one partially filled
		router, err := h.dialClient("router").Router(t.Context(), "g")
		requireNoError(t, err)
		defer router.Close()
		if o := router.Locate("key"); o.Partition != -1 {
			t.Fatalf("Locate without a group returned %+v, expected partition -1", o)
		}
		holders := map[int]client.Owner{}
		for _, name := range []string{"a", "b"} {
			granted := h.startReportingWorker(name, newGroupWithAddress(name+":80", partitions))
			requireNoError(t, h.Balance("g", name))
			for synctest.Wait(); len(granted) > 0; {
				p := <-granted
				holders[p.ID] = client.Owner{Partition: p.ID, Worker: name, Address: name + ":80", Epoch: p.Epoch()}
			}
			for i := range 3000 {
				key := fmt.Sprint("key", i)
				if actual, expected := router.Locate(key), holders[int(xxhash.Sum64String(key)%partitions)]; actual != expected || actual.Partition != client.PartitionOf(key, partitions) {
					t.Fatalf("%s routes to %+v, expected %+v", key, actual, expected)
				}
			}
		}
	})
}

func TestRouterDuringPartitionIsStaleThenRecovers(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		h.startReportingWorker("a", newGroup(1))
		h.startReportingWorker("b", newGroup(1))
		requireNoError(t, h.Grant("g", "a"))
		router, err := h.dialClient("router").Router(t.Context(), "g")
		requireNoError(t, err)
		expectRoute := func(worker string, stale bool) {
			t.Helper()
			time.Sleep(10 * time.Second)
			if router.Locate("key").Worker != worker || router.Stale() != stale {
				t.Fatalf("got %+v, stale: %v", router.Locate("key"), router.Stale())
			}
		}
		expectRoute("a", false)
		requireNoError(t, h.Split("router"))
		requireNoError(t, h.Grant("g", "b"))
		expectRoute("a", true)
		requireNoError(t, h.Merge())
		expectRoute("b", false)
	})
}

var ownerSink client.Owner

func newRouter(t testing.TB) *client.Router {
	cluster := clienttest.New()
	t.Cleanup(cluster.Close)
	c := cluster.Client("a")
	go func() {
		if err := c.Work(context.Background(), newGroupWithAddress("a:80", 1000), waitForCancel); err != nil {
			t.Error(err)
		}
	}()
	requireNoError(t, cluster.Grant("g", "a"))
	router, err := c.Router(t.Context(), "g")
	requireNoError(t, err)
	return router
}

func TestLocateAllocatesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		router := newRouter(t)
		synctest.Wait() // AllocsPerRun counts the allocations of every goroutine
		if n := testing.AllocsPerRun(1000, func() { ownerSink = router.Locate("customer-4711") }); n != 0 || ownerSink.Worker != "a" {
			t.Fatalf("Locate made %v allocations and returned %+v, expected 0 and worker a", n, ownerSink)
		}
	})
}

func BenchmarkLocate(b *testing.B) {
	router, keys := newRouter(b), make([]string, 1024)
	for i := range keys {
		keys[i] = fmt.Sprint("customer-", i)
	}
	b.Run("bare hash", func(b *testing.B) {
		for i := 0; b.Loop(); i++ {
			ownerSink.Partition = int(xxhash.Sum64String(keys[i%1024]) % 1000)
		}
	})
	b.Run("router", func(b *testing.B) {
		b.ReportAllocs()
		for i := 0; b.Loop(); i++ {
			ownerSink = router.Locate(keys[i%1024])
		}
	})
}
