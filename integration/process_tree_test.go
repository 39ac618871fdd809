package integration

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/procs"
)

// exitZeroOnSignalScript is a job that handles each stop signal by exiting 0.
const exitZeroOnSignalScript = `trap 'exit 0' TERM INT HUP QUIT; ulimit -c 0; echo started; while :; do sleep 0.05; done`

func TestProcessTreeSupervision(t *testing.T) {
	t.Parallel()
	cluster := procs.Start(t, procs.Options{Cores: 1, Edges: 1})
	binaryPath := procs.GetBinaryPath(t, "doyen")
	runCase := func(name string, test func(*testing.T, procs.CLI)) {
		t.Run(name, func(t *testing.T) {
			cli := cluster.CLI()
			cli.T = t
			test(t, cli)
		})
	}
	wrappers := [][]string{{"lock", "tree"}, {"once", "tree", "key"}, {"lead"}}

	runCase("descendants finish under the lease", func(t *testing.T, cli procs.CLI) {
		const script = `(sleep 0.3; [ -z "$DOYEN_EPOCH" ] || "$0" check "$DOYEN_RESOURCE" "$DOYEN_EPOCH" >/dev/null && echo finished) &`
		for _, wrapper := range wrappers {
			expectResult(t, cli.Run(slices.Concat(wrapper, []string{"--", "sh", "-c", script, binaryPath})...), 0, "finished\n", "")
		}
		cli.Start("work", "descendants", "--partitions", "1", "--", "sh", "-c", script, binaryPath).WaitForOutput("finished")
	})

	runCase("a forced kill is a failure", func(t *testing.T, cli procs.CLI) {
		for _, wrapper := range [][]string{{"lock", "forced"}, {"once", "forced", "key"}, {"lead"}} {
			for script, expectedCode := range map[string]int{"sleep 60 &": 137, "sleep 60 & exit 3": 3} {
				expectResult(t, cli.Run(slices.Concat(wrapper, []string{"--grace", "100ms", "--", "sh", "-c", script})...), expectedCode, "", "SIGKILL")
			}
		}
		expectResult(t, cli.Run("once", "forced", "key", "--", "echo", "ran"), 0, "ran\n", "")
	})

	runCase("a forced kill is not a clean hand-off", func(t *testing.T, cli procs.CLI) {
		worker := cli.Start("work", "unclean", "--partitions", "1", "--grace", "200ms", "--", "sh", "-c", `(trap '' TERM; echo started; sleep 60) & wait`)
		worker.WaitForOutput("started")
		if code := worker.Terminate(); code != 0 || !strings.Contains(worker.Stderr(), "SIGKILL") {
			t.Errorf("got exit code %d and stderr %q, expected 0 and a report of SIGKILL", code, worker.Stderr())
		}
		if history := cli.MustRun("history", "unclean#0", "--json"); !strings.Contains(history, "SIGKILL") {
			t.Errorf("the history does not report SIGKILL: %s", history)
		}
	})

	runCase("descendants of a stopped command get SIGTERM", func(t *testing.T, cli procs.CLI) {
		const descendant = `trap 'sleep 0.2; echo flushed; exit' TERM; (echo started; exec sleep 60) & wait`
		launchers := []string{"sh"}
		if runtime.GOOS == "linux" {
			launchers = append(launchers, "setsid sh")
		}
		for _, launcher := range launchers {
			for _, wrapper := range [][]string{{"lock", "stop"}, {"lead"}, {"work", "stop", "--partitions", "1"}} {
				process := cli.Start(slices.Concat(wrapper, []string{"--", "sh", "-c", launcher + ` -c "$0" & wait`, descendant})...)
				process.WaitForOutput("started")
				process.Terminate()
				if process.Stdout() != "started\nflushed\n" || strings.Contains(process.Stderr(), "SIGKILL") {
					t.Errorf("%s with %s: got stdout %q and stderr %q", wrapper[0], launcher, process.Stdout(), process.Stderr())
				}
			}
		}
	})

	runCase("once does not record a stopped run", func(t *testing.T, cli procs.CLI) {
		for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGQUIT} {
			process := cli.Start("once", "signalled", signal.String(), "--", "sh", "-c", exitZeroOnSignalScript)
			process.WaitForOutput("started")
			process.Signal(signal)
			expectExitCode(t, process, 128+int(signal))
			expectResult(t, cli.Run("once", "signalled", signal.String(), "--", "echo", "ran"), 0, "ran\n", "")
		}
		process := cli.Start("once", "signalled", "revoked", "--", "sh", "-c", exitZeroOnSignalScript)
		process.WaitForOutput("started")
		cli.MustRun("revoke", "signalled")
		expectExitCode(t, process, 76)
		expectResult(t, cli.Run("once", "signalled", "revoked", "--", "echo", "ran"), 0, "ran\n", "")
	})

	runCase("only clear erases a checkpoint", func(t *testing.T, cli procs.CLI) {
		const script = `"$0" checkpoint save 42; "$0" checkpoint save $unset; printf "$? "; "$0" checkpoint save ""; printf "$? "
			printf "[$("$0" checkpoint get)] "; "$0" checkpoint clear; echo "$? [$("$0" checkpoint get)] done"; exec sleep 60`
		worker := cli.Start("work", "clear", "--partitions", "1", "--", "sh", "-c", script, binaryPath)
		worker.WaitForOutput("done")
		if expected := "2 2 [42] 0 [] done\n"; worker.Stdout() != expected {
			t.Errorf("got %q, expected %q", worker.Stdout(), expected)
		}
	})

	runCase("a descendant saves a checkpoint in the grace period", func(t *testing.T, cli procs.CLI) {
		const script = `(trap 'sleep 0.3; "$0" checkpoint save last; exit' TERM; echo "started at [$("$0" checkpoint get)]"; sleep 60 & wait) & wait`
		for _, expected := range []string{"started at []\n", "started at [last]\n"} {
			worker := cli.Start("work", "late", "--partitions", "1", "--", "sh", "-c", script, binaryPath)
			worker.WaitForOutput("started")
			worker.Terminate()
			if worker.Stdout() != expected {
				t.Errorf("got %q, expected %q", worker.Stdout(), expected)
			}
		}
	})

	runCase("work follows the current hand-off timeout", func(t *testing.T, cli procs.CLI) {
		const script = `trap 'sleep 2; echo finished; exit' TERM; echo started; sleep 60 & wait`
		// The 4 s handoffTimeout is less than TTL/20 (3 s) plus the script's 2 s of cleanup.
		for _, handoffTimeout := range []string{"60s", "4s"} {
			group := "handoff-" + handoffTimeout
			worker := cli.Start("work", group, "--partitions", "1", "--ttl", "60s", "--handoff-timeout", "1s", "--", "sh", "-c", script)
			worker.WaitForOutput("started")
			cli.MustRun("group", "set", group, "--handoff-timeout", handoffTimeout)
			cli.MustRun("revoke", group+"#0")
			procs.WaitUntil(t, "the next run", func() error {
				if strings.Count(worker.Stdout(), "started") < 2 {
					return fmt.Errorf("stdout is %q", worker.Stdout())
				}
				return nil
			})
			if !strings.HasPrefix(worker.Stdout(), "started\nfinished\n") {
				t.Errorf("with a hand-off timeout of %s, got %q", handoffTimeout, worker.Stdout())
			}
		}
	})

	runCase("a nested wrapper inherits no lease variable", func(t *testing.T, cli procs.CLI) {
		cli.Host.Env = []string{"DOYEN_GROUP_EPOCH=outer", "DOYEN_PARTITION=outer", "DOYEN_EPOCH=outer", "DOYEN_RESOURCE=outer"}
		for _, wrapper := range [][]string{
			{"lock", "nested"}, {"once", "nested", "key"}, {"lead"},
			{"work", "nested-fenced", "--partitions", "1"}, {"work", "nested-tolerant", "--partitions", "1", "--mode", "tolerant"},
		} {
			process := cli.Start(slices.Concat(wrapper, []string{"--", "sh", "-c", `env | grep '^DOYEN_.*=outer'; echo done`})...)
			process.WaitForOutput("done")
			if strings.Contains(process.Stdout(), "outer") {
				t.Errorf("%q passed on %q", wrapper, process.Stdout())
			}
		}
	})

	runCase("the group epoch matches the SDK's", func(t *testing.T, cli procs.CLI) {
		cli.MustRun("group", "set", "epoch", "--partitions", "1")
		cli.MustRun("group", "resize", "epoch", "2")
		expected := getGroupEpoch(t, cluster, "epoch")
		if expected == 0 {
			t.Fatal("the SDK reports no group epoch after a resize")
		}
		worker := cli.Start("work", "epoch", "--", "sh", "-c", `echo "[${DOYEN_GROUP_EPOCH-0}]"; exec sleep 60`)
		worker.WaitForOutput(fmt.Sprintf("[%d]", expected))
		worker.Terminate()
		cli.StartWorker("epoch", "w1").WaitForOutput(fmt.Sprintf(`"group_epoch":%d`, expected))
	})

	runCase("a waiting wrapper survives a reload and stops on SIGQUIT", func(t *testing.T, cli procs.CLI) {
		if terminal, err := os.Open("/dev/tty"); err == nil {
			terminal.Close()
			t.Skip("with a controlling terminal, SIGHUP is a hangup")
		}
		cli.Start("lock", "standby", "--", "sh", "-c", exitZeroOnSignalScript).WaitForOutput("started")
		cli.Start("work", "standby", "--partitions", "1", "--", "sh", "-c", exitZeroOnSignalScript).WaitForOutput("started")
		standbyLock, standbyWorker := cli.Start("lock", "standby", "--", "true"), cli.Start("work", "standby", "--name", "idle", "--", "true")
		procs.WaitUntil(t, "both standbys", func() error {
			var locks []struct{ Waiters int }
			if err := cli.RunJSON(&locks, "locks", "standby"); err != nil || locks[0].Waiters == 0 || !strings.Contains(cli.MustRun("workers", "standby"), "idle") {
				return fmt.Errorf("the locks are %v (%v)", locks, err)
			}
			return nil
		})
		standbyLock.Signal(syscall.SIGHUP)
		standbyWorker.Signal(syscall.SIGHUP)
		time.Sleep(200 * time.Millisecond) // long enough for SIGHUP to terminate a process that does not handle it
		if !standbyLock.IsRunning() || !standbyWorker.IsRunning() {
			t.Fatalf("after SIGHUP, lock is running: %v; work is running: %v", standbyLock.IsRunning(), standbyWorker.IsRunning())
		}
		standbyLock.Signal(syscall.SIGQUIT)
		expectExitCode(t, standbyLock, 131)
	})
}

// getGroupEpoch joins group through the SDK, and returns the group epoch of its first grant.
func getGroupEpoch(t *testing.T, cluster *procs.Cluster, group string) uint64 {
	sdk, err := client.Dial(t.Context(), client.Config{Gateways: []string{procs.JoinAddrs(cluster.Edges...)}})
	if err != nil {
		t.Fatal(err)
	}
	defer sdk.Close()
	ctx, cancel := context.WithTimeout(t.Context(), procs.WaitTimeout)
	defer cancel()
	var groupEpoch atomic.Uint64
	if err := sdk.Work(ctx, client.Group{Name: group}, func(_ context.Context, p *client.Partition) error {
		groupEpoch.Store(p.Token().GroupEpoch)
		cancel()
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	return groupEpoch.Load()
}

func TestProcessExplicitWaitRetriesThroughOutage(t *testing.T) {
	t.Parallel()
	cluster := procs.Start(t, procs.Options{Cores: 1, Edges: 1})
	cli := cluster.CLI()
	for _, server := range []*procs.Server{cluster.Cores[0], cluster.Edges[0]} {
		server.Kill()
		expectResult(t, cli.Run("lock", "outage", "--timeout", "200ms", "--wait", "300ms", "--", "echo", "ran"), 69, "", "")
		process := cli.Start("lock", "outage", "--timeout", "300ms", "--wait", "10m", "--", "echo", "ran")
		time.Sleep(1500 * time.Millisecond) // The outage is several times longer than --timeout.
		server.Restart()
		expectExitCode(t, process, 0)
	}
}
