package main

import (
	"context"
	"encoding/json"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
)

// testTimeout is long, so that CPU contention fails no test.
const testTimeout = time.Minute

var discardLogger = slog.New(slog.DiscardHandler)

// harness runs commands in this process, against real servers on loopback.
type harness struct {
	t     *testing.T
	core  *core.Node
	edge  *edge.Node
	flags []string // prepended to each command's arguments
}

func newHarness(t *testing.T) *harness {
	r := &harness{t: t}
	r.startCore(core.Config{})
	r.edge = r.startEdge(edge.Config{Name: "e1", Core: []string{r.core.Addr()}})
	r.flags = []string{"--gateway", r.edge.Addr(), "--timeout", testTimeout.String()}
	r.waitForHealthy()
	return r
}

func (r *harness) startCore(cfg core.Config) {
	cfg.Name, cfg.Dir, cfg.Listen, cfg.Raft = "c1", r.t.TempDir(), "127.0.0.1:0", "127.0.0.1:0"
	node, err := core.Start(context.Background(), cfg)
	if err != nil {
		r.t.Fatal(err)
	}
	r.core = node
	r.t.Cleanup(func() { _ = node.Close() })
}

func (r *harness) startEdge(cfg edge.Config) *edge.Node {
	cfg.Logger = discardLogger
	node, err := edge.Start(context.Background(), cfg)
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { _ = node.Close() })
	return node
}

func (r *harness) waitForHealthy() {
	r.waitUntil("the cluster is healthy", func() bool { return r.runCommand("status").code == 0 })
}

// withFlags returns a copy of the harness that prepends flags to each command.
func (r *harness) withFlags(flags ...string) *harness {
	other := *r
	other.flags = flags
	return &other
}

func (r *harness) waitUntil(description string, condition func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(testTimeout); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("timed out waiting until %s", description)
		}
	}
}

// syncBuffer is a buffer that is safe for concurrent reads and writes.
type syncBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (s *syncBuffer) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func (s *syncBuffer) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

// invocation is one run of a command. code is set once done is closed.
type invocation struct {
	stdout, stderr syncBuffer
	code           int
	done           chan struct{}
	stop           context.CancelCauseFunc
}

func (r *harness) startCommand(args ...string) *invocation {
	ctx, stop := context.WithCancelCause(context.Background())
	call := &invocation{done: make(chan struct{}), stop: stop}
	go func() {
		defer close(call.done)
		call.code = runCommandLine(ctx, append(append([]string{}, r.flags...), args...), streams{nil, &call.stdout, &call.stderr})
	}()
	r.t.Cleanup(func() { stop(nil); <-call.done })
	return call
}

func (r *harness) waitForExit(call *invocation) *invocation {
	r.t.Helper()
	select {
	case <-call.done:
	case <-time.After(2 * testTimeout):
		r.t.Fatalf("the command did not exit; stderr is %q", &call.stderr)
	}
	return call
}

func (r *harness) runCommand(args ...string) *invocation {
	return r.waitForExit(r.startCommand(args...))
}

func (r *harness) waitForText(out *syncBuffer, text string) {
	r.t.Helper()
	r.waitUntil("the output has "+text, func() bool { return strings.Contains(out.String(), text) })
}

// mustRun runs a command that must succeed, and returns what it printed.
func (r *harness) mustRun(args ...string) string {
	r.t.Helper()
	call := r.runCommand(args...)
	if call.code != 0 {
		r.t.Fatalf("%q exited %d: %s", args, call.code, &call.stderr)
	}
	return call.stdout.String()
}

// expectOutput runs args, and checks that stdout contains each of texts, ignoring repeated whitespace.
func (r *harness) expectOutput(args []string, texts ...string) {
	r.t.Helper()
	out := r.mustRun(args...)
	for _, text := range texts {
		if !strings.Contains(strings.Join(strings.Fields(out), " "), text) {
			r.t.Errorf("%q printed no %q:\n%s", args, text, out)
		}
	}
}

// expectError runs args, and checks that the command exits with code and writes one line to stderr
// that contains cause.
func (r *harness) expectError(code int, cause string, args ...string) {
	r.t.Helper()
	call := r.runCommand(args...)
	if output := call.stderr.String(); call.code != code || !strings.Contains(output, cause) || strings.Count(output, "\n") != 1 {
		r.t.Errorf("%q exited %d with %q; expected %d and one line with %q", args, call.code, output, code, cause)
	}
}

// jsonObject is untyped JSON, so that tests check the field names.
type jsonObject map[string]any

func (o jsonObject) getUint(key string) uint64 { return uint64(o[key].(float64)) }

func decodeJSON[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %q", err, text)
	}
	return value
}

func (r *harness) getList(args ...string) []jsonObject {
	r.t.Helper()
	return decodeJSON[[]jsonObject](r.t, r.mustRun(append(args, "--json")...))
}

func (r *harness) getObject(args ...string) jsonObject {
	r.t.Helper()
	return decodeJSON[jsonObject](r.t, r.mustRun(append(args, "--json")...))
}

func (r *harness) dialClient(name string) *client.Client {
	c, err := client.Dial(r.t.Context(), client.Config{Gateways: []string{r.edge.Addr()}, Name: name, TTL: 30 * time.Second, Timeout: testTimeout, Logger: discardLogger})
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { _ = c.Close() })
	return c
}

// startWorker starts a worker. If release is not nil, the worker keeps revoked partitions until
// release is closed.
func (r *harness) startWorker(name, group string, partitions int, m string, release chan struct{}) {
	c := r.dialClient(name)
	spec := client.Group{Name: group, Partitions: partitions, RebalanceDelay: 10 * time.Millisecond, Worker: client.Worker{Address: name + ":80"}}
	hold := func(ctx context.Context) error {
		<-ctx.Done()
		if release != nil {
			select {
			case <-release:
			case <-r.t.Context().Done():
			}
		}
		return nil
	}
	go func() { // Client.Close stops Work and waits for it.
		if m == "tolerant" {
			_ = c.WorkTolerant(r.t.Context(), spec, func(ctx context.Context, _ *client.Claim) error { return hold(ctx) })
		} else {
			_ = c.Work(r.t.Context(), spec, func(ctx context.Context, _ *client.Partition) error { return hold(ctx) })
		}
	}()
}

func (r *harness) waitForOwnedCount(group, m, worker string, owned uint64) {
	r.t.Helper()
	r.waitUntil(worker+" has its share of "+group, func() bool {
		for _, w := range r.getList("workers", "--mode", m) {
			if w["group"] == group && w["name"] == worker {
				return w.getUint("owned") == owned
			}
		}
		return false
	})
}
