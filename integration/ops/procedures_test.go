//go:build system

package ops

import (
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

func TestSystemEveryManualProcedureHasTest(t *testing.T) {
	files, err := filepath.Glob("*_test.go")
	requireNoError(t, err)
	var source string
	for _, file := range files {
		source += readFile(t, file)
	}
	for heading := range parseProcedures(t) {
		if heading != preambleHeading && !strings.Contains(source, "d.runProcedure("+strconv.Quote(heading)) {
			t.Errorf("no test runs procedure %q", heading)
		}
	}
}

func TestSystemUpgradeRestartsAllServersWithoutLeaseLoss(t *testing.T) {
	d := startDeployment(t)
	activeLoad := d.startWorkload()
	nextReleaseDir, err := filepath.EvalSymlinks(t.TempDir())
	requireNoError(t, err)
	for _, name := range binaryNames {
		runCommand(t, "cp", procs.GetBinaryPath(t, name), nextReleaseDir)
		runCommand(t, "ln", "-sf", filepath.Join(nextReleaseDir, name), d.getPath("release", name))
	}
	d.runProcedure("Upgrade")
	for key, p := range d.servers {
		if executable, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", p.PID())); executable != filepath.Join(nextReleaseDir, key.unit) {
			t.Errorf("%v runs %q (%v)", key, executable, err)
		}
	}
	activeLoad.requireNoReassignment()
}

func TestSystemMembershipChangesUnderLoadKeepLeases(t *testing.T) {
	d := startDeployment(t)
	activeLoad := d.startWorkload()
	d.runProcedure("Grow")
	d.requireVoters(1, 2, 3, 4, 5)
	d.requireVerifiedClients(4, 5)
	activeLoad.requireNoReassignment()

	d.runProcedure("Shrink")
	d.requireVoters(1, 2, 3)
	activeLoad.requireNoReassignment()

	d.resetMachine(3)
	d.runProcedure("Replace a machine")
	d.requireVoters(1, 2, 6)
	d.requireVerifiedClients(6)
	activeLoad.requireNoReassignment()
}

// startCheckpointWorker starts a worker that prints each grant's epoch and stored checkpoint, and
// then saves checkpoint.
func (d *deployment) startCheckpointWorker(checkpoint string) *procs.Process {
	script := `echo "$DOYEN_EPOCH resumes from [$("$0" checkpoint get)]"; "$0" checkpoint save $1 && echo checkpoint-stored && exec sleep 1000`
	worker := d.newCLI("client").Start("work", "saved", "--partitions", "1", "--", "sh", "-c", script, procs.GetBinaryPath(d.t, "doyen"), checkpoint)
	worker.WaitForOutput("checkpoint-stored\n")
	return worker
}

// requireHigherEpochs checks that the lock was lost, and that the fenced worker reacquired every
// partition with a higher epoch than in previouslyHeld.
func (w *workload) requireHigherEpochs(previouslyHeld map[int]procs.Event) {
	t := w.deployment.t
	t.Helper()
	if code := w.holder.Wait(); code != 76 {
		t.Errorf("the lock's holder exited with %d", code)
	}
	procs.WaitUntil(t, "higher epochs", func() error {
		held := w.workers[0].ListHeld()
		maps.DeleteFunc(held, func(p int, current procs.Event) bool { return current.Epoch <= previouslyHeld[p].Epoch })
		if len(held) < partitionCount {
			return fmt.Errorf("only partitions %v have higher epochs", held)
		}
		return nil
	})
	w.deployment.requireVoters(1, 2, 3)
}

func TestSystemRestoreFromBackupGrantsHigherEpochs(t *testing.T) {
	d := startDeployment(t)
	activeLoad := d.startWorkload()
	d.startCheckpointWorker("before").Terminate()
	d.runProcedure("Back up")
	activeLoad.requireNoReassignment()
	worker := d.startCheckpointWorker("after")
	var epoch uint64
	_, err := fmt.Sscan(worker.Stdout(), &epoch)
	requireNoError(t, err)
	worker.Terminate()

	previouslyHeld := activeLoad.workers[0].ListHeld()
	d.runProcedure("Restore")
	d.runShell("roll core") // The restored cores must be able to restart.
	activeLoad.requireHigherEpochs(previouslyHeld)
	var resumedEpoch uint64
	output := d.startCheckpointWorker("again").Stdout()
	if _, err := fmt.Sscanf(output, "%d resumes from [before]", &resumedEpoch); err != nil || resumedEpoch <= epoch {
		t.Errorf("after epoch %d, the worker printed %q", epoch, output)
	}
}

func TestSystemRecoveryAfterQuorumLossKeepsLatestCheckpoint(t *testing.T) {
	d := startDeployment(t)
	activeLoad := d.startWorkload()
	d.startCheckpointWorker("latest").Terminate()
	previouslyHeld := activeLoad.workers[0].ListHeld()
	d.runShell("on 10.0.0.2 systemctl restart doyen-core", "ready core 10.0.0.2") // A ready core has caught up with the log.
	d.resetMachine(1)
	d.resetMachine(3)

	d.waitForPage(2, coreUnit, "/readyz", http.StatusServiceUnavailable, "")
	d.waitForPage(2, edgeUnit, "/metrics", http.StatusOK, "\ndoyen_edge_core_reachable 0\n")
	procs.WaitForBalance(t, 2, d.newCLI("client").StartWorker("coreless", "w", "--mode", "tolerant", "--partitions", "2", "--timeout", "30s"))
	d.waitForPage(2, edgeUnit, "/readyz", http.StatusOK, "ok")

	d.runProcedure("Recover from a lost majority", "provision 10.0.0.1 10.0.0.3", "configure")
	activeLoad.requireHigherEpochs(previouslyHeld)
	if output := d.startCheckpointWorker("again").Stdout(); !strings.Contains(output, "resumes from [latest]") {
		t.Errorf("the worker printed %q", output)
	}
}
