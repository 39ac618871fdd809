package integration

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

// waitForPage polls path on the server's --metrics listener until it has status and contains
// text.
func waitForPage(t *testing.T, s *procs.Server, path string, status int, text string) {
	t.Helper()
	procs.WaitForPage(t, "http://"+s.Metrics+path, status, text)
}

func TestProcessesReportHealthAndStopGracefully(t *testing.T) {
	t.Parallel()
	selectHostWithEnv := func(string) procs.Host {
		return procs.Host{Env: []string{"DOYEN_LOG_FORMAT=JSON", "DOYEN_INSECURE=false\r"}}
	}
	c := procs.Start(t, procs.Options{Cores: 2, Edges: 2, CoreFlags: []string{"--pprof"}, SelectHost: selectHostWithEnv})
	core, edge := c.Cores[0], c.Edges[1]
	for _, s := range []*procs.Server{core, edge} {
		s.Signal(syscall.SIGHUP)
		waitForPage(t, s, "/readyz", http.StatusOK, "ok")
		waitForPage(t, s, "/metrics", http.StatusOK, "\ngo_goroutines ")
		waitForPage(t, s, "/metrics", http.StatusOK, "\ndoyen_")
		s.WaitForOutput(`"level":"INFO"`)
	}
	waitForPage(t, core, "/debug/pprof/heap?debug=1", http.StatusOK, "heap profile")
	waitForPage(t, edge, "/debug/pprof/heap", http.StatusNotFound, "")

	for _, s := range []*procs.Server{c.Edges[0], c.Cores[1]} {
		s.Signal(syscall.SIGTERM)
		expectExitCode(t, s.Process, 0)
	}
	if members := c.CLI().MustRun("members"); c.WaitForGossipLeader() != edge || strings.Contains(members, "failed") {
		t.Errorf("an edge that was terminated did not leave:\n%s", members)
	}
	waitForPage(t, core, "/readyz", http.StatusServiceUnavailable, "")
	waitForPage(t, core, "/healthz", http.StatusOK, "ok")
	waitForPage(t, edge, "/readyz", http.StatusOK, "ok")
}

func TestProcessDemoMovesPartitionsAndRemovesTempFiles(t *testing.T) {
	t.Parallel()
	tempDirectory := t.TempDir()
	cli := procs.CLI{T: t, Gateways: procs.ReserveAddr(t), Host: procs.Host{Env: []string{"TMPDIR=" + tempDirectory}}}
	dev := cli.Start("dev", "--demo", "--listen", cli.Gateways, "--http", "127.0.0.1:0")
	dev.WaitForOutput("Ctrl-C")

	var owners []listedOwner
	if err := cli.RunJSON(&owners, "owners", "orders"); err != nil {
		t.Fatal(err)
	}
	moves := regexp.MustCompile(`partition (\d+) +w2 -> (w\d) +epoch (\d+) -> (\d+) +resumes after order [1-9]`).FindAllStringSubmatch(dev.Stdout(), -1)
	if len(moves) != len(owners)/3 || len(moves) == 0 {
		t.Fatalf("the demo shows %d moves among %d partitions", len(moves), len(owners))
	}
	for _, move := range moves {
		p, _ := strconv.Atoi(move[1])
		old, _ := strconv.ParseUint(move[3], 10, 64)
		if now := owners[p]; now.Owner != move[2] || fmt.Sprint(now.Epoch) != move[4] || now.Epoch <= old {
			t.Errorf("the demo shows %q, and the cluster has %+v", move[0], now)
		}
	}

	_, suggestions, _ := strings.Cut(dev.Stdout(), "another terminal:")
	for line := range strings.Lines(suggestions) {
		if line = strings.TrimSpace(line); strings.HasPrefix(line, dev.Args[0]) {
			shell := procs.Host{Env: []string{"DOYEN_GATEWAY=" + cli.Gateways}}.Start(t, "sh", "-c", "exec "+line)
			if strings.Contains(line, " work ") {
				shell.WaitForOutput("acquired")
				shell.Signal(syscall.SIGINT)
			}
			expectExitCode(t, shell, 0)
		}
	}
	if !strings.Contains(suggestions, dev.Args[0]+" status") {
		t.Errorf("the demo suggests %q", suggestions)
	}

	dev.Signal(syscall.SIGINT)
	expectExitCode(t, dev, 0)
	if remaining, err := os.ReadDir(tempDirectory); len(remaining) != 0 || err != nil || dev.Stderr() != "" {
		t.Errorf("the demo left %v behind (%v), and logged %q", remaining, err, dev.Stderr())
	}
}

func TestProcessDevWithDataFlagPersistsState(t *testing.T) {
	t.Parallel()
	cli := procs.CLI{T: t, Gateways: procs.ReserveAddr(t)}
	dir := t.TempDir()
	for _, expected := range []string{"ran\n", ""} {
		dev := cli.Start("dev", "--data", dir, "--listen", cli.Gateways, "--http", "127.0.0.1:0")
		dev.WaitForOutput("Ctrl-C")
		expectResult(t, cli.Run("once", "job", "key", "--", "echo", "ran"), 0, expected, "")
		dev.Signal(syscall.SIGTERM)
		expectExitCode(t, dev, 0)
	}
}
