//go:build system

package upgrade

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/procs"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// waitForFormat waits until the core leader reports the expected ledger format.
func waitForFormat(c *procs.Cluster, expected uint32) {
	c.T.Helper()
	cli := c.CLI()
	sdk, err := client.New(client.Config{Gateways: strings.Split(cli.Gateways, ","), Certs: cli.Certs})
	requireNoError(c.T, err)
	defer sdk.Close()
	procs.WaitUntil(c.T, fmt.Sprint("ledger format ", expected), func() error {
		members, err := pb.NewCoreClient(sdk.Conn()).CoreMembers(c.T.Context(), new(pb.CoreMembersRequest))
		if err == nil && members.Format != expected {
			return fmt.Errorf("the format is %d", members.Format)
		}
		return err
	})
}

// waitForProgress waits until `oldsdk load` has completed more of each operation.
func waitForProgress(t *testing.T, load *procs.Process) {
	t.Helper()
	offset := len(load.Stdout())
	procs.WaitUntil(t, "the load to make progress", func() error {
		if !load.IsRunning() {
			t.Fatalf("the load exited with %d: %s", load.Wait(), load.Stderr())
		}
		output := load.Stdout()[offset:]
		for _, operation := range []string{"saved", "cycled", "watched"} {
			if count := strings.Count(output, operation); count < 20 {
				return fmt.Errorf("%q was printed %d times, expected 20", operation, count)
			}
		}
		return nil
	})
}

func TestSystemRollingUpgradeUnderLoadLosesNoLease(t *testing.T) {
	t.Parallel()
	c := startOldCluster(t, procs.Options{Cores: 3, Edges: 3})
	fixtures := createFixtures(c)
	load := startOldSDK(c, "load", "before")
	waitForProgress(t, load)
	oldCore, newCore, newEdge := c.Cores[0].Args[0], procs.GetBinaryPath(t, "doyen-core"), procs.GetBinaryPath(t, "doyen-edge")
	replaceBinary := func(server *procs.Server, binary string, expectedFormat uint32) {
		t.Logf("restarting %s with %s", server.Name, binary)
		if code := server.Terminate(); code != 0 {
			t.Fatalf("%s exited with %d on SIGTERM, expected 0", server.Name, code)
		}
		server.Args[0] = binary
		server.Restart()
		procs.WaitForPage(t, "http://"+server.Metrics+"/readyz", http.StatusOK, "")
		c.WaitUntilReady()
		waitForProgress(t, load)
		waitForFormat(c, expectedFormat)
	}

	replaceBinary(c.Cores[0], newCore, 1)
	replaceBinary(c.Cores[1], newCore, 1)
	// The core that rolls back must have entries that a new leader wrote.
	for c.WaitForCoreLeader() == c.Cores[2] {
		replaceBinary(c.Cores[2], oldCore, 1)
	}
	rolledBack := c.WaitForCoreLeader()
	// After a crash the journal may hold entries, so the old binary must refuse until a clean stop.
	rolledBack.Kill()
	expectRefusal(t, rolledBack, oldCore, "layout 2")
	rolledBack.Args[0] = newCore
	rolledBack.Restart()
	procs.WaitForPage(t, "http://"+rolledBack.Metrics+"/readyz", http.StatusOK, "")
	c.WaitUntilReady()
	replaceBinary(rolledBack, oldCore, 1)
	replaceBinary(rolledBack, newCore, 1)
	replaceBinary(c.Cores[2], newCore, 2)
	for _, edge := range c.Edges {
		replaceBinary(edge, newEdge, 2)
	}

	for _, f := range fixtures {
		f.assertLeasesKept()
		f.assertDataKept()
	}
	if grantCount := strings.Count(load.Stdout(), "granted"); grantCount != 4 || !load.IsRunning() {
		t.Errorf("the load has had %d grants of 4 partitions; running: %v", grantCount, load.IsRunning())
	}

	// Old clients that start after the upgrade must also work, on state that the new servers create.
	waitForProgress(t, startOldSDK(c, "load", "after"))
	created := createFixture(c, "new")
	created.assertDataKept()
	oldCLI, newCLI := c.CLI(), getNewCLI(c)
	procs.WaitForBalance(t, 2, oldCLI.StartWorker("sensors", "old", "--partitions", "2", "--mode", "tolerant"), newCLI.StartWorker("sensors", "new", "--partitions", "2", "--mode", "tolerant"))
	for _, command := range []string{"status", "members", "explain new-orders#0", "locate new-orders key", "undrain new-orders drained", "thaw new-rules", "group delete new-rules"} {
		oldCLI.MustRun(strings.Fields(command)...)
	}
	oldCLI.MustRun("core", "backup", filepath.Join(t.TempDir(), "backup"))
	newCLI.MustRun("status")

	// At format 2 the old binary must refuse the directory.
	c.Cores[0].Terminate()
	expectRefusal(t, c.Cores[0], oldCore, "format 2")
}

// expectRefusal starts a stopped core with binary, and expects it to fail with cause.
func expectRefusal(t *testing.T, core *procs.Server, binary, cause string) {
	t.Helper()
	core.Args[0] = binary
	offset := len(core.Stderr())
	core.Restart()
	if code := core.Wait(); code == 0 || !strings.Contains(core.Stderr()[offset:], cause) {
		t.Errorf("the old core exited with %d and %q, expected a refusal of %s", code, core.Stderr()[offset:], cause)
	}
}

func TestSystemKilledWrapperOnOldClusterExpiresByTTL(t *testing.T) {
	t.Parallel()
	cli := getNewCLI(startOldCluster(t, procs.Options{Cores: 1, Edges: 1}))
	holder := cli.Start("lock", "job", "--ttl", "2s", "--", "sh", "-c", "echo started; exec sleep 600")
	holder.WaitForOutput("started")
	holder.Kill()
	cli.MustRun("lock", "job", "--", "true")
	if history := cli.MustRun("history", "job"); !strings.Contains(history, "expired") {
		t.Errorf("the history has no expiry:\n%s", history)
	}
}

func TestSystemOldDataDirectoryAndBackupLoadWithoutDataLoss(t *testing.T) {
	t.Parallel()
	// The grant blackout after a restore lasts for --max-ttl.
	c := startOldCluster(t, procs.Options{Cores: 1, Edges: 1, CoreFlags: []string{"--max-ttl", "5s"}})
	fixtures, core, edge := createFixtures(c), c.Cores[0], c.Edges[0]
	backupFile := filepath.Join(t.TempDir(), "backup")
	c.CLI().MustRun("core", "backup", backupFile)

	core.Args[0] = procs.GetBinaryPath(t, "doyen-core")
	core.Restart() // Restart sends SIGKILL first.
	c.WaitUntilReady()
	edge.Args[0] = procs.GetBinaryPath(t, "doyen-edge")
	edge.Restart()
	c.WaitUntilReady()
	waitForFormat(c, 2)
	for _, f := range fixtures {
		f.assertLeasesKept()
		f.assertDataKept()
	}

	t.Log("restoring the backup")
	core.Kill()
	requireNoError(t, os.RemoveAll(core.Dir))
	core.Args = append(core.Args, "--restore", backupFile)
	core.Restart()
	c.WaitUntilReady()
	waitForFormat(c, 2)
	for _, f := range fixtures {
		f.assertDataKept()
		if code := f.holder.Wait(); code != 76 {
			t.Errorf("`doyen lock` exited with %d after the restore, expected 76", code)
		}
	}
}
