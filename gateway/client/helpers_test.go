package client_test

import (
	"context"
	"errors"
	"iter"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/clienttest"
)

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectError(t testing.TB, actual, expected error) {
	t.Helper()
	if !errors.Is(actual, expected) {
		t.Fatalf("got %v, expected %v", actual, expected)
	}
}

// harness is a test cluster that runs in virtual time.
type harness struct {
	*clienttest.Cluster
	t *testing.T
}

func runInVirtualTime(t *testing.T, test func(*testing.T, harness)) {
	synctest.Test(t, func(t *testing.T) {
		h := harness{clienttest.New(), t}
		t.Cleanup(h.Close)
		// Renewal timers never stop, so synctest cannot detect a deadlocked test.
		watchdog := time.AfterFunc(10*time.Minute, func() { panic(t.Name() + " timed out after 10m of virtual time") })
		t.Cleanup(func() { watchdog.Stop() })
		test(t, h)
	})
}

// dialClient returns a client with the default TTL.
func (h harness) dialClient(name string) *client.Client {
	cfg := h.Config(name)
	cfg.TTL, cfg.Logger = 0, slog.New(slog.DiscardHandler)
	c, err := client.Dial(h.t.Context(), cfg)
	requireNoError(h.t, err)
	h.t.Cleanup(func() { c.Close() })
	return c
}

func (h harness) acquireLock(c *client.Client, name string, options ...client.LockOption) *client.Lease {
	h.t.Helper()
	lease, err := c.Lock(h.t.Context(), name, options...)
	requireNoError(h.t, err)
	return lease
}

// startCall runs call on a goroutine, and waits until it returns or blocks.
func startCall(call func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	synctest.Wait()
	return done
}

type handler = func(context.Context, *client.Partition) error

func newGroup(partitions int) client.Group { return client.Group{Name: "g", Partitions: partitions} }

func waitForCancel[T any](ctx context.Context, _ T) error {
	<-ctx.Done()
	return nil
}

func (h harness) startWorker(name string, g client.Group, handle handler) <-chan error {
	c := h.dialClient(name)
	return startCall(func() error { return c.Work(context.Background(), g, handle) })
}

// startReportingWorker starts a worker that reports each grant, and releases on a revoke.
func (h harness) startReportingWorker(name string, g client.Group) <-chan *client.Partition {
	granted := make(chan *client.Partition, 1024)
	h.startWorker(name, g, func(ctx context.Context, p *client.Partition) error {
		granted <- p
		return waitForCancel(ctx, p)
	})
	return granted
}

// pullEvents returns a function that waits for the next event of watch.
func pullEvents[T any](t *testing.T, watch iter.Seq2[T, error]) func() T {
	next, stop := iter.Pull2(watch)
	t.Cleanup(stop)
	return func() T {
		t.Helper()
		event, err, _ := next()
		requireNoError(t, err)
		return event
	}
}
