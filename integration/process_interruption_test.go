package integration

import (
	"fmt"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

func TestProcessOnceDoesNotRecordAfterSignalToProcessGroup(t *testing.T) {
	t.Parallel()
	cli := procs.Start(t, procs.Options{Cores: 1, Edges: 1}).CLI()
	expectUnrecorded := func(process *procs.Process) {
		if code := process.Wait(); code != 143 || !strings.Contains(process.Stderr(), "not recorded") {
			t.Errorf("%q: got exit code %d and stderr %q; expected 143 and an unrecorded key", process.Args, code, process.Stderr())
		}
	}
	// The observer joins the group after the command starts, and before the guardian forwards a signal
	// or reaps the command. Each script waits for one of those events.
	process := cli.Start("once", "job", "key", "--", "sh", "-c", `trap 'kill -TERM 0' USR1; `+exitZeroOnSignalScript)
	process.WaitForOutput("started")
	process.Signal(syscall.SIGUSR1)
	expectUnrecorded(process)
	expectUnrecorded(cli.Start("once", "job", "key", "--", "sh", "-c", `(trap 'exit 0' TERM; while kill -0 $$; do sleep 0.01; done; kill -TERM 0) &`))
	if output := cli.MustRun("once", "job", "key", "--grace", "1ms", "--", "echo", "ran"); output != "ran\n" {
		t.Errorf("the next run printed %q; expected it to run the command", output)
	}
}

func TestProcessLostLeaseReportDoesNotSuggestFlags(t *testing.T) {
	t.Parallel()
	cluster := procs.Start(t, procs.Options{Cores: 1, Edges: 1})
	const script = `trap '' TERM; echo started; sleep 60`
	lock := cluster.CLI().Start("lock", "job", "--ttl", "3s", "--", "sh", "-c", script)
	worker := cluster.CLI().Start("work", "orders", "--partitions", "1", "--ttl", "3s", "--", "sh", "-c", script)
	lock.WaitForOutput("started")
	worker.WaitForOutput("started")
	cluster.Cores[0].Kill()
	for _, process := range []*procs.Process{lock, worker} {
		procs.WaitUntil(t, "the report of SIGKILL", func() error {
			if !strings.Contains(process.Stderr(), "SIGKILL") {
				return fmt.Errorf("stderr is %q", process.Stderr())
			}
			return nil
		})
		if stderr := process.Stderr(); strings.Contains(stderr, "raise --") || !strings.Contains(stderr, "lost") {
			t.Errorf("stderr is %q; expected a lost lease, and no advice to raise a flag", stderr)
		}
	}
}

func TestProcessWorkReportsRewoundCheckpointAfterRestore(t *testing.T) {
	t.Parallel()
	const script = `echo "$DOYEN_PARTITION rewound=${DOYEN_REWOUND-unset}"; exec sleep 60`
	original, backupPath := procs.Start(t, procs.Options{Cores: 1, Edges: 1, CoreFlags: []string{"--max-ttl", "3s"}}), filepath.Join(t.TempDir(), "doyen.bak")
	original.CLI().MustRun("group", "set", "events", "--partitions", "1")
	worker := original.CLI().Start("work", "orders", "--partitions", "2", "--ttl", "3s", "--", "sh", "-c", script)
	worker.WaitForOutput("0 rewound=unset")
	worker.Terminate()
	original.CLI().MustRun("core", "backup", backupPath)

	cli := procs.Start(t, procs.Options{Cores: 1, Edges: 1, CoreFlags: []string{"--max-ttl", "3s", "--restore", backupPath}}).CLI()
	cli.Start("work", "events", "--ttl", "3s").WaitForOutput(`"rewound":true`)
	worker = cli.Start("work", "orders", "--ttl", "3s", "--", "sh", "-c", script)
	worker.WaitForOutput("0 rewound=1")
	worker.WaitForOutput("1 rewound=1")
	if stderr := worker.Stderr(); strings.Count(stderr, "come from a backup") != 1 {
		t.Errorf("stderr is %q; expected one warning for the group", stderr)
	}
}
