package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

// ignoreSigtermScript ignores SIGTERM, and starts a child that also ignores SIGTERM. It writes the
// child's PID to the file $0.
const ignoreSigtermScript = `trap '' TERM; sleep 600 & echo $! > "$0"; echo started; wait`

// checkExitedScript exits 0 only if the process whose PID is in the file $0 has exited.
const checkExitedScript = `pid=$(cat "$0") && ! kill -0 "$pid"`

func expectResult(t *testing.T, actual procs.Result, code int, stdout, inStderr string) {
	t.Helper()
	if actual.Code != code || actual.Stdout != stdout || !strings.Contains(actual.Stderr, inStderr) {
		t.Errorf("got %+v; expected code %d, output %q and an error with %q", actual, code, stdout, inStderr)
	}
}

func expectExitCode(t *testing.T, p *procs.Process, code int) {
	t.Helper()
	if actual := p.Wait(); actual != code {
		t.Errorf("%q exited with %d; expected %d", p.Args, actual, code)
	}
}

func TestProcessesUnderLeases(t *testing.T) {
	t.Parallel()
	cluster := procs.Start(t, procs.Options{Cores: 1, Edges: 1, TLS: true})
	binaryPath := procs.GetBinaryPath(t, "doyen")
	run := func(name string, test func(*testing.T, procs.CLI)) {
		t.Run(name, func(t *testing.T) {
			cli := cluster.CLI()
			cli.T = t
			test(t, cli)
		})
	}

	run("arguments, streams and the exit code pass through", func(t *testing.T, cli procs.CLI) {
		script := `"$0" check "$DOYEN_RESOURCE" "$DOYEN_EPOCH" >/dev/null || exit 1; printf '%s|' "$DOYEN_RESOURCE" "$@"; echo oops >&2; exit 7`
		expectResult(t, cli.Run("lock", "a $(b)", "--", "sh", "-c", script, binaryPath, "x,y", "--", "--ttl", "", "\xff"), 7, "a $(b)|x,y|--|--ttl||\xff|", "oops")
		expectResult(t, cli.Run("lock", "a", "--", "sh", "-c", `echo in | "$0" lock b -- cat`, binaryPath), 0, "in\n", "")
	})

	run("settings may come from a file with CRLF", func(t *testing.T, cli procs.CLI) {
		cli.Host.Env = []string{"DOYEN_TTL=30s\r", "DOYEN_NAME=me\r", "OTHER=kept\r"}
		expectResult(t, cli.Run("lock", "crlf", "--", "printenv", "OTHER"), 0, "kept\r\n", "")
	})

	run("a held lock exits 75, and is free as soon as the child exits", func(t *testing.T, cli procs.CLI) {
		holder := cli.Start("lock", "held", "--name", "first", "--ttl", "60s", "--", "sh", "-c", `trap 'exit 9' INT; echo started; while sleep 0.1; do :; done`)
		holder.WaitForOutput("started")
		for _, wait := range []string{"0", "50ms"} {
			expectResult(t, cli.Run("lock", "held", "--wait", wait, "--", "echo", "ran"), 75, "", "first")
		}
		holder.Signal(syscall.SIGINT)
		expectExitCode(t, holder, 9)
		expectResult(t, cli.Run("lock", "held", "--wait", "0", "--", "echo", "ran"), 0, "ran\n", "")
	})

	run("a killed wrapper's process tree exits before the next grant", func(t *testing.T, cli procs.CLI) {
		pid := filepath.Join(t.TempDir(), "pid")
		holder := cli.Start("lock", "killed", "--ttl", "2s", "--", "sh", "-c", ignoreSigtermScript, pid)
		holder.WaitForOutput("started")
		expectResult(t, cli.Run("lock", "other", "--", "sh", "-c", checkExitedScript, pid), 1, "", "")
		holder.Kill()
		cli.MustRun("lock", "killed", "--", "sh", "-c", checkExitedScript, pid)
	})

	run("a paused wrapper's process tree exits before the next grant, and the wrapper exits 76", func(t *testing.T, cli procs.CLI) {
		pid := filepath.Join(t.TempDir(), "pid")
		holder := cli.Start("once", "stopped", "monday", "--ttl", "2s", "--", "sh", "-c", ignoreSigtermScript, pid)
		holder.WaitForOutput("started")
		holder.Pause()
		expectResult(t, cli.Run("once", "stopped", "monday", "--", "sh", "-c", checkExitedScript+" && echo ran", pid), 0, "ran\n", "")
		holder.Resume()
		expectExitCode(t, holder, 76)
	})

	run("a revoked lock exits 76", func(t *testing.T, cli procs.CLI) {
		holder := cli.Start("lock", "revoked", "--", "sh", "-c", "echo started; exec sleep 600")
		holder.WaitForOutput("started")
		cli.MustRun("revoke", "revoked")
		expectExitCode(t, holder, 76)
	})

	run("once runs a job once for each key, and again after a failure", func(t *testing.T, cli procs.CLI) {
		log := filepath.Join(t.TempDir(), "runs")
		expectResult(t, cli.Run("once", "invoices", "monday", "--", "sh", "-c", "exit 3"), 3, "", "")
		for _, key := range []string{"monday", "tuesday", "monday"} {
			var processes []*procs.Process
			for range 3 {
				processes = append(processes, cli.Start("once", "invoices", key, "--", "sh", "-c", `echo "$1" >> "$0"; sleep 0.1`, log, key))
			}
			for _, process := range processes {
				expectExitCode(t, process, 0)
			}
		}
		if runs, err := os.ReadFile(log); string(runs) != "monday\ntuesday\n" {
			t.Errorf("the runs were %q (%v)", runs, err)
		}
	})

	run("a checkpoint saved while finishing reaches the next child", func(t *testing.T, cli procs.CLI) {
		script := `trap 'printf "last of $DOYEN_PARTITION" | "$0" checkpoint save; exit' TERM
			head -c 4097 /dev/zero | "$0" checkpoint save 2>/dev/null && exit 1
			was=$("$0" checkpoint get) && "$0" checkpoint save first && echo "$DOYEN_RESOURCE was [$was], is [$("$0" checkpoint get)]"
			sleep 600 & wait`
		for _, expectedCheckpoints := range [][]string{{"", ""}, {"last of 0", "last of 1"}} {
			worker := cli.Start("work", "books", "--partitions", "2", "--", "sh", "-c", script, binaryPath)
			for p := range expectedCheckpoints {
				worker.WaitForOutput(fmt.Sprintf("books#%d was [%s], is [first]", p, expectedCheckpoints[p]))
			}
			worker.Signal(syscall.SIGTERM)
			expectExitCode(t, worker, 0)
		}
	})

	run("a killed worker leaves no socket behind", func(t *testing.T, cli procs.CLI) {
		tempDirectory, err := os.MkdirTemp("", "") // The path from t.TempDir is too long for a Unix socket.
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = os.RemoveAll(tempDirectory) })
		cli.Host.Env = []string{"TMPDIR=" + tempDirectory}
		worker := cli.Start("work", "sockets", "--partitions", "1", "--", "sh", "-c", `test -S "$DOYEN_CHECKPOINT_SOCKET" && echo "$DOYEN_CHECKPOINT_SOCKET"; exec sleep 600`)
		worker.WaitForOutput(tempDirectory)
		worker.Kill()
		procs.WaitUntil(t, "an empty directory", func() error {
			if remaining, err := os.ReadDir(tempDirectory); len(remaining) > 0 || err != nil {
				return fmt.Errorf("it holds %v (%v)", remaining, err)
			}
			return nil
		})
	})

	run("only a lease gives an epoch", func(t *testing.T, cli procs.CLI) {
		cli.Host.Env = []string{"DOYEN_EPOCH=outer"}
		const script = `echo "epoch ${DOYEN_EPOCH-none}."; exec sleep 600`
		fenced := cli.Start("work", "epochs", "--partitions", "1", "--", "sh", "-c", script)
		cli.Start("work", "claims", "--partitions", "1", "--mode", "Tolerant", "--", "sh", "-c", script).WaitForOutput("epoch none.")
		cli.Start("lead", "--", "sh", "-c", script).WaitForOutput("epoch none.")
		fenced.WaitForOutput("epoch ")
		cli.MustRun("check", "epochs#0", strings.Trim(fenced.Stdout(), "epoch .\n"))

		worker := cli.StartWorker("lines", "w1", "--partitions", "1", "--mode", "tolerant")
		procs.WaitForBalance(t, 1, worker)
		worker.Terminate()
		const rest = `","partition":0,"time":"[-\d]{10}T[:\d]{8}\.\d{9}Z"}\n`
		if !regexp.MustCompile(`^{"event":"acquired` + rest + `{"event":"released` + rest + `$`).MatchString(worker.Stdout()) {
			t.Errorf("a tolerant worker printed %q", worker.Stdout())
		}
	})

	run("a paused worker's loss timestamp precedes the next grant", func(t *testing.T, cli procs.CLI) {
		pid := filepath.Join(t.TempDir(), "pid")
		parent := cli.Start("work", "trees", "--partitions", "1", "--ttl", "2s", "--", "sh", "-c", ignoreSigtermScript, pid)
		paused := cli.StartWorker("pauses", "w1", "--partitions", "1", "--ttl", "2s")
		parent.WaitForOutput("started")
		procs.WaitForBalance(t, 1, paused)
		parent.Pause()
		paused.Pause()
		standby := cli.Start("work", "trees", "--", "sh", "-c", checkExitedScript+`; echo "status $?"; exec sleep 600`, pid)
		next := procs.WaitForBalance(t, 1, cli.StartWorker("pauses", "w2"))[0]
		standby.WaitForOutput("status")
		if standby.Stdout() != "status 0\n" {
			t.Error("the stopped worker's child outlived its lease")
		}
		paused.Resume()
		paused.WaitForOutput(`"lost"`)
		events := paused.ListEvents()
		lost := events[slices.IndexFunc(events, func(e procs.Event) bool { return e.Event == "lost" })]
		if !lost.Time.Before(next.Time) || lost.Epoch >= next.Epoch {
			t.Errorf("%+v does not precede %+v", lost, next)
		}
	})
}

func TestProcessLeadRunsOnlyOnGossipLeader(t *testing.T) {
	t.Parallel()
	c := procs.Start(t, procs.Options{Edges: 2})
	const script = `trap 'echo stopped; exit' TERM; echo leading; sleep 600 & wait`
	older, newer := c.NewCLI(c.Edges[0]).Start("lead", "--", "sh", "-c", script), c.NewCLI(c.Edges[1]).Start("lead", "--", "sh", "-c", script)
	withQuorum := c.NewCLI(c.Edges[0]).Start("lead", "--quorum", "3", "--", "echo", "leading")
	older.WaitForOutput("leading")
	expectResult(t, c.NewCLI(c.Edges[0]).Run("lead", "--", "sh", "-c", "exit 4"), 4, "", "")
	if earlyOutput := newer.Stdout() + withQuorum.Stdout(); earlyOutput != "" {
		t.Fatalf("a command ran beside a follower, or without its quorum: %q", earlyOutput)
	}

	c.Edges[0].Pause()
	older.WaitForOutput("stopped")
	newer.WaitForOutput("leading")
	c.Edges[0].Resume()
	newer.WaitForOutput("stopped")
	older.WaitForOutput("leading\nstopped\nleading")

	c.AddEdge()
	withQuorum.WaitForOutput("leading")
	expectExitCode(t, withQuorum, 0)
}
