package integration

import (
	"context"
	"net/http"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/integration/sim"
)

// A synctest bubble detects leaks too, but only after its network is shut down. This test uses
// real sockets, so only Close can end a goroutine.
func TestCloseLeaksNoGoroutine(t *testing.T) {
	requireNoError := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), procs.WaitTimeout)
	defer cancel()
	before := goleak.IgnoreCurrent()

	coreNode, err := core.Start(ctx, core.Config{Name: "c1", Dir: t.TempDir(), Listen: "127.0.0.1:0", Raft: "127.0.0.1:0", Logger: sim.NewLogger("c1")})
	requireNoError(err)
	start := func(name string, join ...string) *edge.Node {
		node, err := edge.Start(ctx, edge.Config{Name: name, HTTP: "127.0.0.1:0", Join: join, Core: []string{coreNode.Addr()}, Logger: sim.NewLogger(name)})
		requireNoError(err)
		requireNoError(node.WaitConverged(ctx))
		return node
	}
	gossipLeader := start("e1")
	follower := start("e2", gossipLeader.GossipAddr())
	sdk, err := client.Dial(ctx, client.Config{Gateways: []string{follower.Addr()}, Timeout: procs.WaitTimeout, Logger: sim.NewLogger("w1")})
	requireNoError(err)

	// Each of the following calls is still in progress when its client or edge closes.
	var calls, handlersStarted sync.WaitGroup
	newBlockingHandler := func(onStart func()) func(context.Context) error {
		return func(ctx context.Context) error { onStart(); <-ctx.Done(); return nil }
	}
	handlersStarted.Add(3)
	fenced, tolerant := newBlockingHandler(sync.OnceFunc(handlersStarted.Done)), newBlockingHandler(sync.OnceFunc(handlersStarted.Done))
	group := client.Group{Name: "orders", Partitions: 2}
	calls.Go(func() {
		_ = sdk.Work(context.Background(), group, func(ctx context.Context, _ *client.Partition) error { return fenced(ctx) })
	})
	calls.Go(func() {
		_ = sdk.WorkTolerant(context.Background(), group, func(ctx context.Context, _ *client.Claim) error { return tolerant(ctx) })
	})
	calls.Go(func() {
		_ = gossipLeader.Lead(context.Background(), newBlockingHandler(sync.OnceFunc(handlersStarted.Done)))
	})
	_, err = sdk.Lock(ctx, "backup")
	requireNoError(err)
	calls.Go(func() { _, _ = gossipLeader.Client().Lock(context.Background(), "backup") })
	handlersStarted.Wait()
	router, err := sdk.Router(ctx, group.Name)
	requireNoError(err)
	httpTransport := &http.Transport{DisableKeepAlives: true}
	watch, err := (&http.Client{Transport: httpTransport}).Get("http://" + follower.HTTPAddr() + "/v1/watch?lock=backup")
	requireNoError(err)
	if watch.StatusCode != http.StatusOK {
		t.Errorf("the watch got %s", watch.Status)
	}

	router.Close()
	for _, closer := range []func() error{sdk.Close, follower.Close, gossipLeader.Close, coreNode.Close} {
		requireNoError(closer())
	}
	requireNoError(watch.Body.Close())
	calls.Wait()
	procs.WaitUntil(t, "every goroutine to end", func() error { return goleak.Find(before) })
}
