package integration

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

func TestProcessWorkPreparesNamedPartitionAndReportsLoad(t *testing.T) {
	t.Parallel()
	cli := procs.Start(t, procs.Options{Cores: 1, Edges: 1}).CLI()
	cli.MustRun("group", "set", "tenants", "--named")
	cli.MustRun("partition", "add", "tenants", "acme")
	holder := cli.Start("work", "tenants", "--name", "w1", "--ttl", "30s", "--address", "w1:80", "--", "sh", "-c",
		`"$0" load report 12.5 && "$0" heartbeat && echo "running $DOYEN_PARTITION_NAME as $DOYEN_RESOURCE"; exec sleep 300`, procs.GetBinaryPath(t, "doyen"))
	holder.WaitForOutput("running acme as tenants#acme")
	cli.MustRun("move", "tenants#acme", "w1", "--pin")
	procs.WaitUntil(t, "the worker's load", func() error {
		var workers []struct{ Load float64 }
		if err := cli.RunJSON(&workers, "workers", "tenants"); err != nil || math.Abs(workers[0].Load-12.5) < 0.01 {
			return err
		}
		return fmt.Errorf("got %+v", workers)
	})

	readyPath := filepath.Join(t.TempDir(), "ready")
	target := cli.Start("work", "tenants", "--name", "w2", "--ttl", "30s", "--prepare-timeout", "10m", "--prepare",
		`echo "preparing $DOYEN_PARTITION_NAME from $DOYEN_HOLDER at $DOYEN_HOLDER_ADDRESS"; until [ -e '`+readyPath+`' ]; do sleep 0.05; done`)
	procs.WaitUntil(t, "the move", func() error {
		return cli.RunJSON(new(struct{}), "move", "tenants#acme", "w2", "--pin", "--no-wait")
	})
	target.WaitForOutput("preparing acme from w1 at w1:80")
	var row struct{ Owner, Target string }
	if err := cli.RunJSON(&row, "locate", "tenants", "acme"); err != nil || row.Owner != "w1" || row.Target != "w2" {
		t.Fatalf("got %+v, %v; expected the owner w1 and the target w2", row, err)
	}
	if output := target.Stdout(); output != "" {
		t.Fatalf("the target printed %q before it was ready", output)
	}
	if err := os.WriteFile(readyPath, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	target.WaitForOutput(`{"event":"acquired","partition":0,"name":"acme","epoch":`)
}

func TestProcessWorkStopsCommandThatMissesProgressDeadline(t *testing.T) {
	t.Parallel()
	cli := procs.Start(t, procs.Options{Cores: 1, Edges: 1}).CLI()
	worker := cli.Start("work", "orders", "--partitions", "1", "--ttl", "30s", "--progress-deadline", "500ms", "--", "sleep", "300")
	const cause = "sleep sent no heartbeat for 500ms"
	worker.WaitForOutput(cause)
	procs.WaitUntil(t, "the cause in the history", func() error {
		if history := cli.MustRun("history", "orders#0"); !strings.Contains(history, cause) {
			return fmt.Errorf("got %q", history)
		}
		return nil
	})
}
