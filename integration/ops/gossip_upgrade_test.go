//go:build system

package ops

import (
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

const lastCommitWithoutSubkeys = "3775bcd"

// buildCommit returns a directory with the binaries of commit.
func buildCommit(t *testing.T, commit string) string {
	const script = `git -C ../.. archive "$0" | tar -x -C "$1" && CGO_ENABLED=0 go build -C "$1" -buildvcs=false -o bin/ ./cmd/...`
	sourceDir := t.TempDir()
	if output, err := exec.CommandContext(t.Context(), "bash", "-o", "pipefail", "-c", script, commit, sourceDir).CombinedOutput(); err != nil {
		t.Fatalf("building commit %s (a shallow clone needs `git fetch --unshallow`): %v\n%s", commit, err, output)
	}
	return filepath.Join(sourceDir, "bin")
}

// requireOneMembership waits until three edges are up in every view, and checks that there is one
// gossip leader and that no edge has dropped a gossip message.
func (d *deployment) requireOneMembership() {
	d.t.Helper()
	doyenCount := 0
	for n := 1; n <= 3; n++ {
		d.waitForPage(n, edgeUnit, "/metrics", http.StatusOK, "\n"+`doyen_edge_members{status="up"} 3`)
		page := d.waitForPage(n, edgeUnit, "/metrics", http.StatusOK, "\ndoyen_edge_converged 1\n")
		doyenCount += strings.Count(page, "\ndoyen_edge_is_doyen 1\n")
		unexpected := regexp.MustCompile(`(?m)^doyen_edge_(gossip_dropped_total\{.*\}|members\{status="failed"\}) [1-9].*`)
		if series := unexpected.FindAllString(page, -1); series != nil {
			d.t.Errorf("edge %d exports %q", n, series)
		}
	}
	if doyenCount != 1 {
		d.t.Errorf("%d edges report being the gossip leader, expected 1", doyenCount)
	}
}

func TestSystemRollingUpgradeToGossipSubkeysKeepsMembership(t *testing.T) {
	d := newDeployment(t)
	earlierDir, currentDir := buildCommit(t, lastCommitWithoutSubkeys), filepath.Dir(procs.GetBinaryPath(t, edgeUnit))
	selectRelease := func(dir string) {
		for _, name := range binaryNames {
			runCommand(t, "ln", "-sf", filepath.Join(dir, name), d.getPath("release", name))
		}
	}
	for _, unit := range []string{coreUnit, edgeUnit} { // The earlier release accepts only one --metrics address.
		runCommand(t, "sed", "-i", `s/,127.0.0.1:[0-9]*//`, d.getPath("release/deploy/systemd", unit+".service"))
	}
	selectRelease(earlierDir)
	d.runProcedure("Deploy")
	activeLoad := d.startWorkload()
	restartEdge := func(n int, dir string) {
		selectRelease(dir)
		d.runShell(fmt.Sprintf("push_release 10.0.0.%[1]d; on 10.0.0.%[1]d systemctl restart doyen-edge; ready edge 10.0.0.%[1]d", n))
		d.requireOneMembership()
	}
	for _, step := range []struct {
		machine int
		dir     string
	}{{3, currentDir}, {2, currentDir}, {3, earlierDir}, {3, currentDir}, {1, currentDir}} {
		restartEdge(step.machine, step.dir)
		d.runProcedure("The gossip key")
		d.requireOneMembership()
		activeLoad.requireNoReassignment()
	}
}
