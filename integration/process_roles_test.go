package integration

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

func TestProcessLeadMovesToNextOldestMemberOfRole(t *testing.T) {
	t.Parallel()
	cluster := procs.Start(t, procs.Options{Edges: 1})
	older, younger := cluster.AddEdge("--role", "web, mailer", "--tag", "rack=r1,note=a=b"), cluster.AddEdge("--role", "mailer", "--no-lead")
	const expectedRow = `"roles":["mailer","web"],"tags":{"note":"a=b","rack":"r1"},"embedded":false`
	if listing := cluster.NewCLI(younger).MustRun("members", "--json"); !strings.Contains(strings.Join(strings.Fields(listing), ""), expectedRow) {
		t.Errorf("the members are %s, expected %s", listing, expectedRow)
	}
	logPath := filepath.Join(t.TempDir(), "log")
	const script = `trap 'echo stop $1 >> "$0"; exit' TERM; echo start $1 >> "$0"; echo leading; sleep 600 & wait`
	startLead := func(edge *procs.Server) *procs.Process {
		return cluster.NewCLI(edge).Start("lead", "--role", "mailer", "--", "sh", "-c", script, logPath, edge.Name)
	}
	second, first := startLead(younger), startLead(older)
	first.WaitForOutput("leading")
	older.Terminate()
	second.WaitForOutput("leading")
	if log, err := os.ReadFile(logPath); string(log) != "start e2\nstop e2\nstart e3\n" {
		t.Errorf("got log %q (%v), expected e2's command to stop before e3's starts", log, err)
	}
}

func TestProcessEdgeRefusesInvalidRolesAndTags(t *testing.T) {
	t.Parallel()
	for flag, cause := range map[string]string{
		"--role=a b":                             `the role "a b" is malformed`,
		"--role=" + strings.Repeat("r", 65):      "limit of 64",
		"--role=" + strings.Repeat("r,", 17):     "limit of 16",
		"--tag=rack":                             "KEY=VALUE",
		"--tag=a=1,a=2":                          "two values",
		"--tag==1":                               `the tag key "" is malformed`,
		"--tag=rack=" + strings.Repeat("v", 257): "limit of 256",
	} {
		result := procs.Host{}.Run(t, procs.GetBinaryPath(t, "doyen-edge"), "--listen", "127.0.0.1:0", "--gossip", "127.0.0.1:0", flag)
		if result.Code == 0 || !strings.Contains(result.Stderr, cause) {
			t.Errorf("%.40s returned %+v, expected a failure with %q", flag, result, cause)
		}
	}
}
