//go:build system

package witness

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/auth"
)

const (
	// A lease with longTTL ends only by a report, within a test.
	longTTL, shortTTL = time.Minute, 2 * time.Second

	exitReason, expiryReason = "a witness reported", "expired"
)

var inPIDNamespace = []string{"unshare", "--pid", "--fork", "--kill-child"}

type harness struct {
	*testing.T
	cluster   *procs.Cluster
	directory string
}

// newHarness starts a core and an edge with TLS. The edge, which has a socket, runs after edgePrefix.
func newHarness(t *testing.T, edgePrefix ...string) harness {
	directory, err := os.MkdirTemp("", "") // The path from t.TempDir is too long for a Unix socket.
	requireNoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(directory) })
	return harness{t, procs.Start(t, procs.Options{
		Cores: 1, Edges: 1, TLS: true, EdgeFlags: []string{"--socket", filepath.Join(directory, "edge.sock")},
		SelectHost: func(name string) procs.Host {
			return procs.Host{Prefix: map[string][]string{"e1": edgePrefix}[name]}
		},
	}), directory}
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (h harness) runCase(name string, test func(harness)) {
	h.Run(name, func(t *testing.T) { test(harness{t, h.cluster, h.directory}) })
}

func (h harness) getSocketAddress() string {
	return "unix://" + filepath.Join(h.directory, "edge.sock")
}

func (h harness) newConfig(name string, ttl time.Duration, action holderAction) holderConfig {
	return holderConfig{client.Config{Name: name, TTL: ttl, Timeout: procs.WaitTimeout, Witness: h.getSocketAddress(), Certs: h.cluster.GetCertsDirectory(auth.Client)}, action}
}

func (h harness) buildArgs(config holderConfig) []string {
	self, err := os.Executable()
	requireNoError(h.T, err)
	text, err := json.Marshal(config)
	requireNoError(h.T, err)
	return []string{self, holderArgument, string(text)}
}

func (h harness) startHolder(config holderConfig, prefix ...string) *procs.Process {
	holder := procs.Host{Prefix: prefix}.Start(h.T, h.buildArgs(config)...)
	holder.WaitForOutput("grant 1")
	return holder
}

// getHistory runs the CLI through the socket.
func (h harness) getHistory(lock string) string {
	cli := h.cluster.CLI()
	cli.T, cli.Gateways = h.T, h.getSocketAddress()
	return cli.MustRun("history", lock)
}

// waitForEnd waits until lock's history has reason. It fails if the history then has forbiddenReason.
func (h harness) waitForEnd(lock, reason string, forbiddenReasons ...string) {
	h.Helper()
	var history string
	procs.WaitUntil(h.T, "the end of the lease", func() error {
		history = h.getHistory(lock)
		for _, forbidden := range forbiddenReasons {
			if strings.Contains(history, forbidden) {
				h.Fatalf("the history has %q:\n%s", forbidden, history)
			}
		}
		if !strings.Contains(history, reason) {
			return fmt.Errorf("the history lacks %q:\n%s", reason, history)
		}
		return nil
	})
}

// startProxy forwards a Unix socket to the edge's. stop closes the listener and every connection.
func (h harness) startProxy(name string) (addr string, stop func()) {
	listener, err := net.Listen("unix", filepath.Join(h.directory, name))
	requireNoError(h.T, err)
	var acceptor, copiers sync.WaitGroup
	var conns []net.Conn
	acceptor.Go(func() {
		for inbound, err := listener.Accept(); err == nil; inbound, err = listener.Accept() {
			outbound, err := net.Dial("unix", filepath.Join(h.directory, "edge.sock"))
			if err != nil {
				h.Error(err)
				return
			}
			conns = append(conns, inbound, outbound)
			copiers.Go(func() { _, _ = io.Copy(inbound, outbound) })
			copiers.Go(func() { _, _ = io.Copy(outbound, inbound) })
		}
	})
	stop = sync.OnceFunc(func() {
		listener.Close()
		acceptor.Wait()
		for _, conn := range conns {
			conn.Close()
		}
		copiers.Wait()
	})
	h.Cleanup(stop)
	return "unix://" + listener.Addr().String(), stop
}

func TestSystemEdgeInAnotherPIDNamespaceReportsOnlyProvenExit(t *testing.T) {
	t.Parallel()
	h := newHarness(t, inPIDNamespace...)

	h.runCase("a holder in its own PID and network namespaces", func(h harness) {
		holder := h.startHolder(h.newConfig("isolated", longTTL, keepLock), append(inPIDNamespace, "--net")...)
		holder.WaitForOutput("to PID 1.")
		holder.Kill()
		h.waitForEnd("isolated", exitReason, expiryReason)
	})

	h.runCase("a reused PID", func(h harness) {
		first, second := h.buildArgs(h.newConfig("first", longTTL, killSelf)), h.buildArgs(h.newConfig("second", longTTL, keepLock))
		const script = `"$0" "$1" "$2"; echo 1 > /proc/sys/kernel/ns_last_pid; "$0" "$1" "$3"; exit`
		holders := procs.Host{Prefix: inPIDNamespace}.Start(h.T, "sh", "-c", script, first[0], first[1], first[2], second[2])
		holders.WaitForOutput("first to PID 2.")
		holders.WaitForOutput("second to PID 2.")
		h.waitForEnd("first", exitReason, expiryReason)
		h.waitForEnd("second", "granted", exitReason, expiryReason)
	})

	h.runCase("an exit with the sockets open in a child", func(h harness) {
		holder := h.startHolder(h.newConfig("inherited", longTTL, shareSockets))
		var child int
		_, err := fmt.Sscan(holder.Stdout(), &child)
		requireNoError(h.T, err)
		defer func() { requireNoError(h.T, syscall.Kill(child, syscall.SIGKILL)) }()
		holder.Kill()
		h.waitForEnd("inherited", exitReason, expiryReason)
	})

	h.runCase("closed sockets and SIGSTOP, then an exit in a new session", func(h harness) {
		h.startHolder(h.newConfig("closed", shortTTL, closeSockets))
		stopped := h.startHolder(h.newConfig("stopped", shortTTL, keepLock))
		stopped.Pause()
		h.waitForEnd("closed", expiryReason, exitReason)
		h.waitForEnd("stopped", expiryReason, exitReason)
		stopped.Resume()
		stopped.WaitForOutput("grant 2")
		stopped.Kill()
		h.waitForEnd("stopped", exitReason)
	})

	h.runCase("a proxy as the witness", func(h harness) {
		config := h.newConfig("proxied", longTTL, keepLock)
		config.Client.Witness, _ = h.startProxy("witness-proxy.sock")
		if result := (procs.Host{}).Run(h.T, h.buildArgs(config)...); result.Code == 0 || !strings.Contains(result.Stderr, "is a proxy") {
			h.Errorf("got %+v, expected Dial to refuse the proxy", result)
		}
	})

	h.runCase("a proxy's reset, then an exit on another gateway address", func(h harness) {
		config := h.newConfig("moved", longTTL, keepLock)
		proxy, stopProxy := h.startProxy("gateway-proxy.sock")
		config.Client.Gateways = []string{proxy, h.cluster.Edges[0].Addr}
		holder := h.startHolder(config)
		stopProxy()
		h.waitForEnd("moved", "granted", exitReason, expiryReason)
		holder.Kill()
		h.waitForEnd("moved", exitReason, expiryReason)
	})
}

func TestSystemRestartedEdgeIsAppointedAgain(t *testing.T) {
	t.Parallel()
	h := newHarness(t)
	edge := h.cluster.Edges[0]
	survivor, unwitnessed := h.startHolder(h.newConfig("survivor", longTTL, keepLock)), h.startHolder(h.newConfig("unwitnessed", shortTTL, keepLock))
	edge.Kill() // leaves a stale socket
	unwitnessed.Kill()
	survivor.WaitForOutput("has no witness")
	edge.Restart()
	procs.WaitForPage(t, "http://"+edge.Metrics+"/metrics", http.StatusOK, `doyen_budget_used_bytes{budget="witnessed_processes"} 16384`)
	h.cluster.WaitUntilReady()
	h.waitForEnd("unwitnessed", expiryReason, exitReason)
	h.waitForEnd("survivor", "granted", exitReason, expiryReason)
	survivor.Kill()
	h.waitForEnd("survivor", exitReason, expiryReason)
}
