package api

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

// waitTimeout is long enough for a loaded machine. No passing test waits for it to expire.
const waitTimeout = time.Minute

var longTTL = durationpb.New(time.Minute)

type syncBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *syncBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *syncBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

type cluster struct {
	t       testing.TB
	certs   string // empty for plaintext
	log     syncBuffer
	metrics prometheus.Gatherers
	core    *core.Node
	edges   []*edge.Node
}

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func waitUntil(t testing.TB, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitTimeout); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", description)
		}
	}
}

func expectCode(t testing.TB, err error, expected pb.Code) {
	t.Helper()
	if actual := errs.GetCode(errs.FromRPC(err)); actual != expected {
		t.Fatalf("got %v (%v), expected %v", actual, err, expected)
	}
}

func startCluster(t testing.TB, edgeCount int) *cluster { return (&cluster{t: t}).start(edgeCount) }

// startTLSCluster also issues the client "billing", which is limited to two prefixes.
func startTLSCluster(t testing.TB) *cluster {
	c := &cluster{t: t, certs: filepath.Join(t.TempDir(), "certs")}
	requireNoError(t, pki.Init(c.certs, pki.Setup{}))
	_, err := pki.IssueCertificate(c.certs, pki.Request{Name: "billing", Role: auth.Client, Prefixes: []string{"z/", "billing/"}})
	requireNoError(t, err)
	return c.start(1)
}

func (c *cluster) start(edges int) *cluster {
	var err error
	c.core, err = core.Start(c.t.Context(), core.Config{
		Name: "c1", Dir: c.t.TempDir(), Listen: "127.0.0.1:0", Raft: "127.0.0.1:0",
		Endpoint: c.loadEndpoint("core"), Logger: c.newLogger(), Metrics: c.newRegistry(),
	})
	requireNoError(c.t, err)
	c.t.Cleanup(c.core.Kill)
	waitUntil(c.t, "the core", func() bool { return c.core.Ready() == nil })
	for range edges {
		var seeds []string
		if len(c.edges) > 0 {
			seeds = []string{c.edges[0].GossipAddr()}
		}
		c.addEdge(seeds...)
	}
	return c
}

func (c *cluster) addEdge(seeds ...string) {
	node, err := edge.Start(c.t.Context(), edge.Config{
		Name: fmt.Sprint("e", len(c.edges)), HTTP: "127.0.0.1:0", Join: seeds, Core: []string{c.core.Addr()},
		Certs: c.getCertsDirectory("edge"), Logger: c.newLogger(), Metrics: c.newRegistry(),
	})
	requireNoError(c.t, err)
	c.t.Cleanup(node.Kill)
	c.edges = append(c.edges, node)
	admin := c.connectAs("admin", len(c.edges)-1)
	waitUntil(c.t, "the edge", func() bool {
		status := new(pb.StatusResponse)
		return admin.get("/v1/status", status) == nil && len(status.Problems) == 0 && status.Converged
	})
}

func (c *cluster) newLogger() *slog.Logger {
	return slog.New(slog.NewTextHandler(&c.log, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

func (c *cluster) newRegistry() *prometheus.Registry {
	registry := prometheus.NewRegistry()
	c.metrics = append(c.metrics, registry)
	return registry
}

func (c *cluster) getCertsDirectory(name string) string {
	if c.certs == "" || name == "" {
		return ""
	}
	return filepath.Join(c.certs, name)
}

func (c *cluster) loadEndpoint(name string) transport.Endpoint {
	credentials, err := auth.Load(c.getCertsDirectory(name), nil)
	requireNoError(c.t, err)
	return transport.Endpoint{Credentials: credentials}
}

// apiClient connects to one edge as one identity, over gRPC and HTTP.
type apiClient struct {
	pb.GatewayClient
	t    testing.TB
	conn *grpc.ClientConn
	http *http.Client
	url  string
}

func (c *cluster) connectPlaintext(edge int) *apiClient { return c.connectAs("", edge) }

func (c *cluster) connectAs(name string, edge int) *apiClient {
	endpoint, node := c.loadEndpoint(name), c.edges[edge]
	conn, err := endpoint.Connect(node.Addr())
	requireNoError(c.t, err)
	httpTransport, scheme := &http.Transport{MaxIdleConnsPerHost: 256}, "http://"
	if endpoint.Credentials != nil {
		httpTransport.TLSClientConfig, scheme = endpoint.Credentials.ClientTLS(), "https://"
	}
	c.t.Cleanup(func() { conn.Close(); httpTransport.CloseIdleConnections() })
	return &apiClient{pb.NewGatewayClient(conn), c.t, conn, &http.Client{Transport: httpTransport, Timeout: waitTimeout}, scheme + node.HTTPAddr()}
}

func (c *apiClient) newRequest(method, path, body string) *http.Request {
	r, err := http.NewRequestWithContext(c.t.Context(), method, c.url+path, strings.NewReader(body))
	requireNoError(c.t, err)
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded") // as curl -d sends
	return r
}

func (c *apiClient) sendRequest(r *http.Request) (status int, body []byte, err error) {
	response, err := c.http.Do(r)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	body, err = io.ReadAll(response.Body)
	return response.StatusCode, body, err
}

// callJSON decodes the response into target, or returns the error that the body describes.
func (c *apiClient) callJSON(r *http.Request, target proto.Message) error {
	status, body, err := c.sendRequest(r)
	switch {
	case err != nil:
		return err
	case len(body) > 1<<20:
		return fmt.Errorf("the response has %d bytes", len(body))
	case status == http.StatusOK:
		return protojson.Unmarshal(body, target)
	}
	e := new(pb.Error)
	return cmp.Or[error](protojson.Unmarshal(body, e), &errs.Error{Code: e.Code, Message: e.Message, Holder: e.Holder})
}

func (c *apiClient) get(path string, target proto.Message) error {
	return c.callJSON(c.newRequest("GET", path, ""), target)
}

func (c *apiClient) post(path string, request, target proto.Message) error {
	return c.callJSON(c.newRequest("POST", path, protojson.MarshalOptions{}.Format(request)), target)
}

func (c *apiClient) openSession(name string) string {
	c.t.Helper()
	opened := new(pb.OpenSessionResponse)
	requireNoError(c.t, c.post("/v1/sessions", &pb.OpenSessionRequest{Name: name, Ttl: longTTL}, opened))
	return opened.Session
}

func (c *apiClient) tryAcquire(request *pb.AcquireLockRequest) (uint64, error) {
	grant := new(pb.AcquireLockResponse)
	err := c.post("/v1/locks/acquire", request, grant)
	return grant.Epoch, err
}

func (c *apiClient) acquireLock(session, name string) uint64 {
	c.t.Helper()
	epoch, err := c.tryAcquire(&pb.AcquireLockRequest{Session: session, Name: name})
	requireNoError(c.t, err)
	return epoch
}

func (c *apiClient) releaseLock(session, name string, epoch uint64) bool {
	c.t.Helper()
	response := new(pb.ReleaseLockResponse)
	requireNoError(c.t, c.post("/v1/locks/release", &pb.ReleaseLockRequest{Session: session, Name: name, Epoch: epoch}, response))
	return response.Released
}

// openWatch opens a stream, and returns a function that reads its next message.
func (c *apiClient) openWatch(path string) func(target proto.Message) {
	c.t.Helper()
	response, err := c.http.Do(c.newRequest("GET", path, ""))
	requireNoError(c.t, err)
	c.t.Cleanup(func() { response.Body.Close() })
	if response.StatusCode != http.StatusOK {
		c.t.Fatalf("%s: %s", path, response.Status)
	}
	lines := json.NewDecoder(response.Body)
	return func(target proto.Message) {
		c.t.Helper()
		var line struct{ Result json.RawMessage }
		requireNoError(c.t, lines.Decode(&line))
		requireNoError(c.t, protojson.Unmarshal(bytes.TrimSpace(line.Result), target))
	}
}
