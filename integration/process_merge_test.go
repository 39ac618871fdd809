package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

func TestProcessWorkMergesCheckpointsOrLeavesReportPending(t *testing.T) {
	t.Parallel()
	// Two clusters that have never met stand for the sides of a network partition.
	sides := []*procs.Cluster{procs.Start(t, procs.Options{Edges: 1}), procs.Start(t, procs.Options{Edges: 1})}
	const script = `checkpoint=$("$0" checkpoint get); [ -n "$checkpoint" ] || "$0" checkpoint save "$1"; echo "started from [$checkpoint]"; exec sleep 300`
	var mergingWorkers []*procs.Process
	for i, side := range sides {
		startWorker := func(group string, flags ...string) *procs.Process {
			args := append([]string{"work", group, "--mode", "tolerant", "--partitions", "1", "--ttl", "30s", "--name", fmt.Sprint("w", i)}, flags...)
			worker := side.CLI().Start(append(args, "--", "sh", "-c", script, procs.GetBinaryPath(t, "doyen"), fmt.Sprint("side-", i))...)
			worker.WaitForOutput("started from []")
			return worker
		}
		mergingWorkers = append(mergingWorkers, startWorker("merging", "--merge", `{ cat "$1"; echo; cat "$2"; } | sort -u | xargs`))
		startWorker("plain")
	}

	sides[0].AddEdge("--join", sides[1].Edges[0].Gossip)
	mergingWorkers[0].WaitForOutput("started from [side-0 side-1]")
	cli := sides[0].CLI()
	waitForPending := func(expected string) {
		procs.WaitUntil(t, "the pending reports", func() error {
			var rows []struct{ Group string }
			if err := cli.RunJSON(&rows, "overlaps", "--pending"); err != nil || fmt.Sprint(rows) == expected {
				return err
			}
			return fmt.Errorf("got %v, expected %s", rows, expected)
		})
	}
	waitForPending("[{plain}]")
	if output := cli.MustRun("overlaps", "plain", "--acknowledge"); !strings.Contains(output, "acknowledged") {
		t.Errorf("--acknowledge printed %q", output)
	}
	waitForPending("[]")
}
