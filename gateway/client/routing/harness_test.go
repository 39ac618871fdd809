package routing_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/clienttest"
	"github.com/doyen/doyen/gateway/client/routing"
	"github.com/doyen/doyen/integration/simnet"
)

const (
	groupName      = "orders"
	partitionCount = 4
	callerIP       = "10.0.0.100"
)

// protocol is a way to make a call.
type protocol string

const (
	http1Get   protocol = "HTTP/1 GET"
	http1Post  protocol = "HTTP/1 POST"
	http2Get   protocol = "HTTP/2 GET"
	grpcUnary  protocol = "gRPC unary"
	grpcStream protocol = "gRPC stream"
)

func (p protocol) isGRPC() bool { return p == grpcUnary || p == grpcStream }

// harness has a test cluster, and a simulated network between a caller and the workers.
type harness struct {
	*testing.T
	protocol   protocol
	isTolerant bool
	group      client.Group
	cluster    *clienttest.Cluster
	network    *simnet.Network
	// onCall, if not nil, runs in each admitted call.
	onCall    func(ctx context.Context, w *worker, payload string) error
	callCount atomic.Int64
}

func runHarness(t *testing.T, p protocol, scenario func(*harness)) {
	synctest.Test(t, func(t *testing.T) {
		h := &harness{T: t, protocol: p, cluster: clienttest.New(), network: simnet.New(1), group: client.Group{Name: groupName, Partitions: partitionCount}}
		h.network.SetDefaultLink(simnet.Link{Delay: time.Millisecond})
		t.Cleanup(func() {
			h.cluster.Close()
			h.network.Heal()
			time.Sleep(time.Minute) // lets abandoned dials end
		})
		scenario(h)
	})
}

func runEachProtocol(t *testing.T, scenario func(*harness)) {
	for _, p := range []protocol{http1Get, http1Post, http2Get, grpcUnary, grpcStream} {
		t.Run(string(p), func(t *testing.T) { runHarness(t, p, scenario) })
	}
}

func (h *harness) requireNoError(err error) {
	h.Helper()
	if err != nil {
		h.Fatal(err)
	}
}

// worker serves calls. Its state for a partition is the partition's resource name.
type worker struct {
	testpb.UnimplementedTestServiceServer
	routing.Receiver[string]
	harness  *harness
	name, ip string
	sdk      *client.Client
}

func (w *worker) getOwner() client.Owner { return client.Owner{Worker: w.name, Address: w.ip + ":80"} }

func (h *harness) newWorker(index int) *worker {
	w := &worker{harness: h, name: fmt.Sprint("w", index), ip: fmt.Sprint("10.0.0.", index)}
	w.sdk = h.cluster.Client(w.name)
	h.network.Host(w.ip) // an existing host refuses connections until it listens
	group := h.group
	group.Worker.Address = w.getOwner().Address
	go func() {
		var err error
		if h.isTolerant {
			err = w.sdk.WorkTolerant(context.Background(), group, func(ctx context.Context, c *client.Claim) error { return w.ServeTolerant(ctx, c, c.Resource()) })
		} else {
			err = w.sdk.Work(context.Background(), group, func(ctx context.Context, p *client.Partition) error { return w.Serve(ctx, p, p.Resource()) })
		}
		if err != nil {
			h.Error(err)
		}
	}()
	return w
}

func (w *worker) listen() net.Listener {
	listener, err := w.harness.network.Host(w.ip).Listen(w.getOwner().Address)
	w.harness.requireNoError(err)
	return listener
}

func (w *worker) serveHTTP(handler http.Handler) {
	server := &http.Server{Handler: handler, Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	go server.Serve(w.listen()) //nolint:errcheck // it returns ErrServerClosed
	w.harness.Cleanup(func() { server.Close() })
}

// startWorker starts a worker and its server. The worker has no partition until grantPartitions.
func (h *harness) startWorker(index int) *worker {
	w := h.newWorker(index)
	if !h.protocol.isGRPC() {
		w.serveHTTP(w.Middleware(w))
		return w
	}
	w.serveGRPC(grpc.UnaryInterceptor(w.UnaryInterceptor()), grpc.StreamInterceptor(w.StreamInterceptor()))
	return w
}

func (h *harness) grantPartitions(w *worker) {
	h.Helper()
	h.requireNoError(h.cluster.Grant(groupName, w.name))
	synctest.Wait()
}

// handleCall returns the worker's name, the key, the state and the payload.
func (w *worker) handleCall(ctx context.Context, payload string) (_ string, err error) {
	request := w.Request(ctx)
	w.harness.callCount.Add(1)
	if w.harness.onCall != nil {
		err = w.harness.onCall(ctx, w, payload)
	}
	return formatReply(w, request.Key, request.State, payload), err
}

func formatReply(w *worker, key, state, payload string) string {
	return fmt.Sprintf("%s %q %s %s", w.name, key, state, payload)
}

func formatResource(key string) string {
	return fmt.Sprint(groupName, "#", client.PartitionOf(key, partitionCount))
}

func (w *worker) ServeHTTP(response http.ResponseWriter, request *http.Request) {
	reply, err := w.handleCall(request.Context(), request.FormValue("payload"))
	if err != nil {
		http.Error(response, err.Error(), http.StatusInternalServerError)
		return
	}
	fmt.Fprint(response, reply)
}

func (w *worker) UnaryCall(ctx context.Context, request *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	reply, err := w.handleCall(ctx, string(request.Payload.GetBody()))
	return &testpb.SimpleResponse{Payload: &testpb.Payload{Body: []byte(reply)}}, err
}

func (w *worker) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) error {
	for {
		request, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		reply, err := w.handleCall(stream.Context(), string(request.Payload.GetBody()))
		if err != nil {
			return err
		}
		if err := stream.Send(&testpb.StreamingOutputCallResponse{Payload: &testpb.Payload{Body: []byte(reply)}}); err != nil {
			return err
		}
	}
}

// fixedLocator returns one owner for every key.
type fixedLocator struct {
	mu    sync.Mutex
	owner client.Owner
}

func (l *fixedLocator) Locate(string) client.Owner {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.owner
}

// setOwnerAfter simulates a router that learns of a move after delay.
func (l *fixedLocator) setOwnerAfter(delay time.Duration, owner client.Owner) {
	time.AfterFunc(delay, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.owner = owner
	})
}

func (h *harness) newRouter() *client.Router {
	sdk := h.cluster.Client("caller")
	newRouter := sdk.Router
	if h.isTolerant {
		newRouter = sdk.TolerantRouter
	}
	router, err := newRouter(h.Context(), groupName)
	h.requireNoError(err)
	return router
}

func (h *harness) newBaseTransport() *http.Transport {
	base := &http.Transport{ExpectContinueTimeout: time.Second, DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
		return h.network.Host(callerIP).Dial(ctx, address)
	}}
	if h.protocol == http2Get {
		base.Protocols = new(http.Protocols)
		base.Protocols.SetUnencryptedHTTP2(true)
	}
	h.Cleanup(base.CloseIdleConnections)
	return base
}

func (h *harness) listDialOptions() []grpc.DialOption {
	return []grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithContextDialer(h.network.Host(callerIP).Dial)}
}

func (h *harness) newClientConn(sender routing.Sender, options ...grpc.DialOption) *grpc.ClientConn {
	conn, err := sender.NewClientConn(groupName, append(h.listDialOptions(), options...)...)
	h.requireNoError(err)
	h.Cleanup(func() { conn.Close() })
	return conn
}

// caller makes one call, and returns its reply.
type caller func(ctx context.Context, payload string) (string, error)

func (h *harness) newCaller(sender routing.Sender) caller {
	if h.protocol.isGRPC() {
		return h.newGRPCCaller(h.newClientConn(sender))
	}
	return h.newHTTPCaller(sender.NewTransport(h.newBaseTransport()))
}

func (h *harness) newGRPCCaller(conn *grpc.ClientConn) caller {
	service := testpb.NewTestServiceClient(conn)
	return func(ctx context.Context, payload string) (string, error) {
		if h.protocol == grpcUnary {
			response, err := service.UnaryCall(ctx, &testpb.SimpleRequest{Payload: &testpb.Payload{Body: []byte(payload)}})
			return string(response.GetPayload().GetBody()), err
		}
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := service.FullDuplexCall(ctx)
		if err != nil {
			return "", err
		}
		_ = stream.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: []byte(payload)}}) // Recv returns the cause of a failure
		response, err := stream.Recv()
		return string(response.GetPayload().GetBody()), err
	}
}

func (h *harness) newHTTPCaller(transport http.RoundTripper) caller {
	return func(ctx context.Context, payload string) (string, error) {
		method := http.MethodGet
		if h.protocol == http1Post {
			method = http.MethodPost
		}
		request, err := http.NewRequestWithContext(ctx, method, "http://orders/?payload="+url.QueryEscape(payload), nil)
		if err != nil {
			return "", err
		}
		return readResponse(transport.RoundTrip(request))
	}
}

func readResponse(response *http.Response, err error) (string, error) {
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("status %d: %s", response.StatusCode, body)
	}
	return string(body), err
}

// requireReply makes a call for key, and requires that w answers it.
func (h *harness) requireReply(call caller, key string, w *worker) {
	h.Helper()
	reply, err := call(routing.WithKey(h.Context(), key), "payload")
	if expected := formatReply(w, key, formatResource(key), "payload"); err != nil || reply != expected {
		h.Fatalf("the call returned %q and %v, expected %q", reply, err, expected)
	}
}

func (h *harness) requireCallCount(expected int64) {
	h.Helper()
	if count := h.callCount.Load(); count != expected {
		h.Errorf("handlers ran %d calls, expected %d", count, expected)
	}
}
