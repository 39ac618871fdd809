package integration

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

func TestProcessGracefulEdgeStopEndsLeadFirst(t *testing.T) {
	t.Parallel()
	cluster := procs.Start(t, procs.Options{Edges: 2})
	logPath := filepath.Join(t.TempDir(), "log")
	// The 4 s cleanup exceeds the 2.5 s timeout of `doyen lead` for an unresponsive edge.
	const script = `trap 'sleep 4; echo stop >> "$0"; exit' TERM; echo start >> "$0"; echo leading; sleep 60 & wait`
	first := cluster.NewCLI(cluster.Edges[0]).Start("lead", "--", "sh", "-c", script, logPath)
	second := cluster.NewCLI(cluster.Edges[1]).Start("lead", "--grace", "100ms", "--", "sh", "-c", script, logPath)
	first.WaitForOutput("leading")
	worker := cluster.NewCLI(cluster.Edges[1]).StartWorker("doors", "w1", "--partitions", "1", "--mode", "tolerant")
	procs.WaitForBalance(t, 1, worker)

	if code := cluster.Edges[0].Terminate(); code != 0 {
		t.Errorf("the edge exited with %d, expected 0", code)
	}
	second.WaitForOutput("leading")
	if log, err := os.ReadFile(logPath); string(log) != "start\nstop\nstart\n" {
		t.Errorf("got log %q (%v), expected the first command to stop before the second starts", log, err)
	}
	if events := worker.ListEvents(); len(events) != 1 {
		t.Errorf("the tolerant worker has more than one event: %+v", events)
	}
}

func TestProcessRoleLeaderOutlivesGracefulEdgeStop(t *testing.T) {
	t.Parallel()
	cluster := procs.Start(t, procs.Options{Edges: 1, EdgeFlags: []string{"--role", "mail"}})
	leader := cluster.CLI().Start("lead", "--role", "mail", "--", "sh", "-c", `echo "leading $(cat "$0")"; exec sleep 300`, writeTemporaryFile(t, "first"))
	leader.WaitForOutput("leading first")
	cluster.Edges[0].Terminate()
	if err := os.WriteFile(leader.Args[len(leader.Args)-1], []byte("again"), 0o600); err != nil {
		t.Fatal(err)
	}
	cluster.Edges[0].Restart()
	leader.WaitForOutput("leading again")
}

func writeTemporaryFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}
