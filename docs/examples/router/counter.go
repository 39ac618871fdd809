package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"time"

	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/routing"
)

const (
	groupName      = "hits"
	partitionCount = 64
	// lingerDuration is how long an instance serves after its last release. Routers that lag then
	// get refusals, which they retry, and not broken connections, which they must not retry.
	lingerDuration  = 2 * time.Second
	shutdownTimeout = 30 * time.Second
)

// counter is one instance of the service.
type counter struct {
	name     string
	receiver routing.Receiver[*shard]
	shards   shardStore
}

// serve handles requests until ctx is done, and then hands off this instance's partitions.
func serve(ctx context.Context, node *edge.Node, listener net.Listener, base *http.Transport, revision string) error {
	if err := node.WaitConverged(ctx); err != nil {
		return err
	}
	router, err := node.Client().TolerantRouter(ctx, groupName)
	if err != nil {
		return err
	}
	defer router.Close()
	defer base.CloseIdleConnections()
	c := &counter{name: node.Self().Name, shards: shardStore{transport: base}}

	mux := http.NewServeMux()
	mux.Handle("POST /hits/{key}", newProxy(routing.Sender{Router: router}.NewTransport(base)))
	mux.Handle("POST /owner/hits", c.receiver.Middleware(http.HandlerFunc(c.handleHit)))
	mux.HandleFunc("GET /shards/{partition}", c.shards.handleExport)
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	defer server.Close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		_ = server.Serve(listener) // An instance that cannot serve must not own partitions.
		stop()
	}()

	group := client.Group{
		Name: groupName, Partitions: partitionCount, Prepare: c.shards.prepareShard,
		Worker: client.Worker{Address: listener.Addr().String(), Revision: revision},
	}
	if err := node.Client().WorkTolerant(ctx, group, c.holdPartition); err != nil {
		return err
	}
	time.Sleep(lingerDuration)
	shutdownContext, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	return server.Shutdown(shutdownContext)
}

// holdPartition serves a partition's counts while this instance has the claim.
func (c *counter) holdPartition(ctx context.Context, claim *client.Claim) error {
	s := c.shards.openShard(ctx, claim)
	defer c.shards.closeShard(claim.ID, s)
	return c.receiver.ServeTolerant(ctx, claim, s)
}

// handleHit runs only at the key's owner, which releases the partition only after it returns.
func (c *counter) handleHit(w http.ResponseWriter, r *http.Request) {
	request := c.receiver.Request(r.Context())
	fmt.Fprintln(w, c.name, request.State.incrementCount(request.Key))
}

// newProxy returns a handler that forwards a hit to its key's owner, for callers without the SDK.
func newProxy(transport http.RoundTripper) http.Handler {
	return &httputil.ReverseProxy{
		Transport: transport,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out = r.Out.WithContext(routing.WithKey(r.Out.Context(), r.In.PathValue("key")))
			r.Out.URL = &url.URL{Scheme: "http", Path: "/owner/hits"}
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			slog.Error("a hit failed", "error", err)
			http.Error(w, err.Error(), http.StatusBadGateway)
		},
	}
}
