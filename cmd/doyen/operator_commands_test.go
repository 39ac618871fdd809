package main

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/transport"
)

func TestDrainWithoutGroupWaitsForAllGroups(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	release := make(chan struct{})
	r.startWorker("w1", "orders", 4, "fenced", release)
	r.startWorker("w1", "doors", 2, "tolerant", release)
	r.waitForOwnedCount("orders", "fenced", "w1", 4)
	r.waitForOwnedCount("doors", "tolerant", "w1", 2)

	r.expectOutput([]string{"drain", "w1", "--group", "orders", "--no-wait"}, "Draining w1 in orders.")
	r.expectError(1, "w1 still holds 4 partitions", "drain", "orders", "w1", "--wait", "1ns")
	stopped := r.startCommand("drain", "w1")
	r.waitForText(&stopped.stderr, "w1 still holds 6 partitions")
	stopped.stop(signalError(syscall.SIGINT))
	if r.waitForExit(stopped).code != 130 {
		t.Errorf("an interrupted drain exited %d", stopped.code)
	}
	drain := r.startCommand("drain", "w1")
	r.waitForText(&drain.stderr, "w1 still holds")
	close(release)
	if r.waitForExit(drain).code != 0 || drain.stdout.String() != "Drained w1 in doors.\nDrained w1 in orders.\n" {
		t.Errorf("drain exited %d with %q and %q", drain.code, &drain.stdout, &drain.stderr)
	}
	r.expectOutput([]string{"workers"}, "doors w1 drained 0", "orders w1 drained 0")

	r.mustRun("undrain", "orders", "w1")
	r.waitForOwnedCount("orders", "fenced", "w1", 4)
	r.expectOutput([]string{"workers", "doors"}, "doors w1 drained 0")
}

func TestPlanPredictsMovesAfterThaw(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	r.startWorker("w1", "orders", 8, "fenced", nil)
	r.waitForOwnedCount("orders", "fenced", "w1", 8)
	r.expectOutput([]string{"plan", "orders", "--add", " w2 ,"}, "w1 8 4 w2 0 4", "4 partitions would move")
	if p := r.getObject("plan", "orders", "--remove", "w1"); p.getUint("unowned") != 8 {
		t.Errorf("the plan is %v", p)
	}
	r.expectError(2, "weight", "plan", "orders", "--add", "w2", "--weight", "0")
	r.expectError(1, "no worker", "plan", "orders", "--remove", "w9")

	r.mustRun("freeze", "orders")
	r.startWorker("w2", "orders", 8, "fenced", nil)
	r.waitForOwnedCount("orders", "fenced", "w2", 0)
	r.expectOutput([]string{"groups"}, "orders fenced 8 2 8 0 frozen")
	r.mustRun("thaw", "orders")
	r.waitForOwnedCount("orders", "fenced", "w2", 4)
}

func TestGroupResizeAndDeleteWaitForRelease(t *testing.T) {
	t.Parallel()
	for _, m := range []string{"fenced", "tolerant"} {
		t.Run(m, func(t *testing.T) {
			t.Parallel()
			r := newHarness(t)
			release := make(chan struct{})
			r.mustRun("group", "set", "orders2", "--partitions", "1", "--mode", m)
			r.startWorker("w1", "orders", 2, m, release)
			r.waitForOwnedCount("orders", m, "w1", 2)
			r.expectError(2, "multiple", "group", "resize", "orders", "3")
			resize := r.startCommand("group", "resize", "orders", "6")
			r.waitForText(&resize.stderr, "orders has 2 partitions still held")
			close(release)
			if r.waitForExit(resize).code != 0 || len(r.getList("owners", "orders")) != 6 {
				t.Errorf("resize exited %d with %q", resize.code, &resize.stderr)
			}
			r.waitForOwnedCount("orders", m, "w1", 6)
			r.expectOutput([]string{"revoke", "orders#5"}, "Asked w1")
			r.mustRun("group", "delete", "orders")
			if remaining := r.getList("groups"); len(remaining) != 1 || remaining[0]["name"] != "orders2" {
				t.Errorf("the groups are %v", remaining)
			}
		})
	}
}

func TestGroupSetKeepsOmittedRules(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	r.mustRun("group", "set", "orders", "--partitions", "4", "--require", "ssd, gpu", "--return-delay", "30s")
	r.expectOutput([]string{"group", "set", "orders", "--max-moves", "2"}, "Require gpu,ssd", "Max moves 2", "Return delay 30s")
	r.expectOutput([]string{"group", "set", "orders", "--require-nothing", "--return-delay", "0"}, "Require -", "Max moves 2", "Return delay 0s")
}

// callRecorder records each call for replay, to simulate delayed delivery by a gateway.
type callRecorder struct {
	grpc.ClientConnInterface
	replays []func() error
}

func (r *callRecorder) Invoke(ctx context.Context, method string, request, reply any, _ ...grpc.CallOption) error {
	r.replays = append(r.replays, func() error {
		return r.ClientConnInterface.Invoke(context.WithoutCancel(ctx), method, request, proto.Clone(reply.(proto.Message)))
	})
	return r.ClientConnInterface.Invoke(ctx, method, request, reply)
}

func TestCommandReplayDoesNotRevertLaterCommand(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	r.startWorker("w1", "orders", 1, "fenced", nil)
	r.waitForOwnedCount("orders", "fenced", "w1", 1)
	r.mustRun("group", "set", "spare", "--partitions", "1")
	conn := r.dialClient("operator").Conn()
	for _, c := range []struct{ first, next, query, expected string }{
		{"freeze spare", "thaw spare", "group set spare --max-moves 1", "Frozen no"},
		{"group set spare --max-moves 7", "group set spare --max-moves 9", "group set spare --return-delay 0", "Max moves 9"},
		{"group delete spare", "group set spare --partitions 3", "groups", "spare fenced 3"},
		{"drain w1", "undrain w1", "workers", "w1 active"},
		{"undrain w1", "drain w1", "workers", "w1 drained"},
	} {
		command, g, err := parseArgs(strings.Fields(c.first+" --timeout 1m"), streams{})
		if err != nil {
			t.Fatal(err)
		}
		g.streams = streams{nil, io.Discard, io.Discard}
		api, sent := newAPIClient(g), &callRecorder{ClientConnInterface: conn}
		api.current = &serverConn{ClientConnInterface: sent}
		command.BindTo(t.Context(), (*context.Context)(nil))
		if err := command.Run(g, api); err != nil {
			t.Fatal(err)
		}
		r.mustRun(strings.Fields(c.next)...)
		for _, replay := range sent.replays {
			if err := replay(); err != nil {
				t.Fatal(err)
			}
		}
		r.expectOutput(strings.Fields(c.query), c.expected)
	}
}

func TestCoreRemoveUpdatesMembership(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	second, err := core.Start(t.Context(), core.Config{Name: "c2", Dir: t.TempDir(), Listen: "127.0.0.1:0", Raft: "127.0.0.1:0", Peers: []string{r.core.Addr()}})
	if err != nil {
		t.Fatal(err)
	}
	defer second.Kill()
	r.waitUntil("the second core votes", func() bool { return second.Ready() == nil })
	r.expectOutput([]string{"core", "members"}, "c2 voter")

	r.expectOutput([]string{"core", "remove", "c2"}, "Removed the core c2.")
	second.Kill()
	if remaining := r.getList("core", "members"); len(remaining) != 1 || remaining[0]["name"] != "c1" {
		t.Errorf("the cores are %v", remaining)
	}
	r.mustRun("group", "set", "orders", "--partitions", "1") // one core is now a majority
	r.expectError(1, "only voter", "core", "remove", "c1")
}

func TestCommandInvalidInputFailsWithoutStateChange(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	r.mustRun("group", "set", "orders", "--partitions", "4")
	before := r.mustRun("groups", "--json")
	for _, c := range []struct {
		code        int
		cause, line string
	}{
		{2, "doyen --help", "ownerz"},
		{2, "doyen owners --help", "owners"},
		{2, "doyen group resize --help", "group resize orders many"},
		{2, "not a mode", "owners orders --mode loose"},
		{2, "--timeout", "status --timeout 0"},
		{2, "port", "status --gateway 127.0.0.1:99999"},
		{2, "missing", "status --certs " + filepath.Join(t.TempDir(), "missing")},
		{2, "'#'", "owners orders#1"},
		{2, "use 0 to 3", "history orders#x"},
		{2, "control character", "explain a\x1b[2J"},
		{2, "UTF-8", "locate orders \xff"},
		{2, "limit", "owners " + strings.Repeat("x", 257)},
		{2, "epoch", "check x soon"},
		{2, "only one", "watch orders --lock x"},
		{2, "too many", "drain a b c"},
		{2, "negative", "group delete orders --wait=-1s"},
		{2, "no rule", "group set orders"},
		{2, "at least 1", "group set orders --max-moves 0"},
		{2, "at least 1", "group set new --partitions 0"},
		{2, "limit", "group set new --partitions 100001"},
		{2, "quorum", "group set orders --quorum 3"},
		{2, "out of range", "group set orders --return-delay=-1s"},
		{2, "multiple", "group resize orders 0"},
		{1, "doyen group resize", "group set orders --partitions 8"},
		{1, "doyen groups", "owners nope"},
		{1, "doyen groups", "freeze nope"},
		{1, "doyen groups", "group delete nope"},
		{1, "doyen workers", "drain nobody"},
	} {
		r.expectError(c.code, c.cause, strings.Split(c.line, " ")...)
	}
	if after := r.mustRun("groups", "--json"); after != before {
		t.Errorf("the groups changed from %s to %s", before, after)
	}
}

func TestCertsAuthorizeCallsAndRotateOnline(t *testing.T) {
	t.Parallel()
	r, dir := &harness{t: t}, filepath.Join(t.TempDir(), "certs")
	r.mustRun("certs", "init", dir, "--host", "doyen.example.com")
	r.expectError(1, "never overwritten", "certs", "init", dir)
	r.mustRun("certs", "issue", dir, "billing", "--role", "client", "--prefix", "billing/")
	r.expectError(2, "role", "certs", "issue", dir, "x", "--role", "root")
	r.expectError(2, "every name", "certs", "issue", dir, "x", "--prefix", " ")
	r.expectError(2, "every name", "certs", "issue", dir, "x", "--prefix", "")

	credentials, err := auth.Load(filepath.Join(dir, "core"), discardLogger)
	if err != nil {
		t.Fatal(err)
	}
	r.startCore(core.Config{Endpoint: transport.Endpoint{Credentials: credentials}})
	r.edge = r.startEdge(edge.Config{Core: []string{r.core.Addr()}, Certs: filepath.Join(dir, "edge")})
	as := func(name string) *harness {
		return r.withFlags("--gateway", r.edge.Addr(), "--certs", filepath.Join(dir, name))
	}
	admin, billing := as("admin"), as("billing")
	admin.waitForHealthy()
	admin.mustRun("group", "set", "billing/invoices", "--partitions", "1")
	admin.mustRun("core", "members", "--core", r.core.Addr())
	billing.mustRun("owners", "billing/invoices")
	billing.expectError(1, "billing/", "owners", "orders")
	billing.expectError(1, "admin", "freeze", "billing/invoices")
	r.withFlags("--gateway", r.edge.Addr()).expectError(69, "--certs", "status")

	r.expectError(1, "certs ca add", "certs", "ca", "drop", dir)
	r.expectError(1, "certs gossip add", "certs", "gossip", "use", dir)
	for _, step := range []struct{ words, changes string }{
		{"renew", "tls.key"}, {"ca add", "ca.crt"}, {"renew", "tls.crt"}, {"ca drop", "ca.crt"},
		{"gossip add", "gossip.keys"}, {"gossip use", "gossip.keys"}, {"gossip drop", "gossip.keys"},
	} {
		file := filepath.Join(dir, "edge", step.changes)
		before, _ := os.ReadFile(file)
		r.mustRun(append(strings.Fields("certs "+step.words), dir)...)
		if after, _ := os.ReadFile(file); len(after) == 0 || string(after) == string(before) {
			t.Errorf("certs %s did not change %s", step.words, step.changes)
		}
		admin.waitForHealthy()
	}
	r.expectOutput([]string{"certs", "renew", dir, "billing"}, "Renewed "+filepath.Join(dir, "billing")+".")
	r.expectOutput([]string{"certs", "renew", dir, "admin, billing,", "core"}, filepath.Join(dir, "admin"), filepath.Join(dir, "billing"), filepath.Join(dir, "core"))
	r.expectError(1, "no credentials named", "certs", "renew", dir, "")
}

func TestUndrainFindsDrainedWorkerThatHasStopped(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	r.startWorker("w1", "orders", 1, "fenced", nil)
	r.waitForOwnedCount("orders", "fenced", "w1", 1)
	ctx, cancel := context.WithCancel(t.Context())
	stopped := make(chan error)
	go func() {
		stopped <- r.dialClient("w2").Work(ctx, client.Group{Name: "orders"}, func(ctx context.Context, _ *client.Partition) error { <-ctx.Done(); return nil })
	}()
	r.waitUntil("w2 has joined", func() bool { return len(r.getList("workers")) == 2 })
	r.mustRun("drain", "w2")
	cancel()
	if err := <-stopped; err != nil {
		t.Fatal(err)
	}
	r.expectOutput([]string{"undrain", "w2"}, "Undrained w2 in orders.")
	r.expectError(1, "no worker", "undrain", "w2")
}
