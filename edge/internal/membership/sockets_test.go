package membership

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestInvalidConfigReturnsSingleLineError(t *testing.T) {
	boundNode, err := Start(Config{Gateway: "127.0.0.1:1"})
	requireNoError(t, err)
	defer boundNode.Close()
	for expected, cfg := range map[string]Config{
		"timing profile":         {Profile: "moon"},
		"not HOST:PORT":          {Join: []string{"127.0.0.1"}},
		"zone":                   {Zone: strings.Repeat("z", 257)},
		"edge":                   {Name: "a\nb"},
		"cluster":                {Cluster: strings.Repeat("c", 256)},
		"address already in use": {Gossip: boundNode.GossipAddr()},
	} {
		cfg.Gateway = "127.0.0.1:1"
		if _, err := Start(cfg); err == nil || !strings.Contains(err.Error(), expected) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, expected one line with %q", err, expected)
		}
	}
}

// The cluster runs on real sockets in a child process, which is paused for longer than any
// membership timeout.
func TestProcessPauseCausesNoLeaderChange(t *testing.T) {
	const role = "MEMBERSHIP_TEST_CHILD"
	if os.Getenv(role) != "" {
		runStalledCluster(t)
		return
	}
	t.Parallel()
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.timeout=2m", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), role+"=1")
	input, err := child.StdinPipe()
	requireNoError(t, err)
	pipe, err := child.StdoutPipe()
	requireNoError(t, err)
	requireNoError(t, child.Start())
	output := bufio.NewReader(pipe)
	line, _ := output.ReadString('\n')
	if line == "ready\n" {
		requireNoError(t, child.Process.Signal(syscall.SIGSTOP))
		time.Sleep((failureTimeoutTicks + 2) * LAN.heartbeatInterval())
		requireNoError(t, child.Process.Signal(syscall.SIGCONT))
	}
	input.Close()
	delay, _ := io.ReadAll(output)
	if err := child.Wait(); err != nil || line != "ready\n" {
		t.Fatalf("%v\n%s%s", err, line, delay)
	}
}

// startLoopbackCluster forms a cluster on real sockets.
func startLoopbackCluster(t testing.TB, count int) *cluster {
	c := &cluster{t: t}
	var join []string
	for range count {
		cfg := Config{Join: join}
		listener, err := cfg.Endpoint.Listen("127.0.0.1:0")
		requireNoError(t, err)
		cfg.Gateway = listener.Addr().String()
		e := &edge{server: cfg.Endpoint.NewServer()}
		e.Node, err = Start(cfg)
		requireNoError(t, err)
		e.Register(e.server)
		go func() { _ = e.server.Serve(listener) }() // Serve returns after Stop.
		t.Cleanup(e.server.Stop)
		t.Cleanup(e.Close)
		c.edges, join = append(c.edges, e), []string{e.GossipAddr()}
		c.waitForConvergence(time.Minute, c.edges...)
	}
	return c
}

func runStalledCluster(t *testing.T) {
	c := startLoopbackCluster(t, 3)
	before := len(c.edges[0].RecentEvents()) + len(c.edges[1].RecentEvents()) + len(c.edges[2].RecentEvents())
	fmt.Println("ready")
	_, err := io.ReadAll(os.Stdin)
	requireNoError(t, err)
	time.Sleep(4 * LAN.heartbeatInterval())
	c.waitForConvergence(time.Minute, c.edges...)
	if after := len(c.edges[0].RecentEvents()) + len(c.edges[1].RecentEvents()) + len(c.edges[2].RecentEvents()); after != before {
		t.Errorf("the stall caused %d events; the successor saw %+v", after-before, c.edges[1].RecentEvents())
	}
}

// BenchmarkLeaderStabilityUnderCPULoad counts the leader changes that 50 healthy edges observe in
// real time. Each iteration lasts one second; run it with -benchtime 10m.
func BenchmarkLeaderStabilityUnderCPULoad(b *testing.B) {
	c := startLoopbackCluster(b, 50)
	for range 2 * runtime.GOMAXPROCS(0) {
		go func() {
			for work := make([]byte, 1<<16); b.Context().Err() == nil; {
				work[0] = sha256.Sum256(work)[0]
			}
		}()
	}
	for b.Loop() {
		time.Sleep(time.Second)
	}
	var changes uint64
	for _, e := range c.edges {
		changes += e.Stats().LeaderChanges
	}
	b.ReportMetric(float64(changes), "doyen-changes")
	b.ReportMetric(float64(len(c.edges[0].listEventMembers(Failed))), "failures")
}
