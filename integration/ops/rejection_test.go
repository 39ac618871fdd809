//go:build system

package ops

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/auth"
)

func TestSystemInvalidBackupsCredentialsAndPeersAreRejectedWithCause(t *testing.T) {
	t.Parallel()
	c := procs.Start(t, procs.Options{Cores: 1, Edges: 1, TLS: true})
	cli, dir, certsDir := c.CLI(), t.TempDir(), filepath.Dir(c.GetCertsDirectory(auth.Admin))
	worker := cli.StartWorker("orders", "w", "--partitions", "2")
	procs.WaitForBalance(t, 2, worker)
	expandArgs := func(line string) []string {
		return strings.Fields(strings.NewReplacer("DIR", dir, "CERTS", certsDir, "CORE", c.Cores[0].Addr, "SEED", c.Edges[0].Gossip).Replace(line))
	}
	for _, line := range []string{
		"certs issue CERTS expired-core --role core --valid-for 1s",
		"certs issue CERTS expired-admin --role admin --valid-for 1s",
		"certs init DIR/staging --cluster staging",
		"certs init DIR/namesake",
		"core backup DIR/whole",
	} {
		cli.MustRun(expandArgs(line)...)
	}
	expiry := time.After(2 * time.Second)
	backup := []byte(readFile(t, dir, "whole"))
	requireNoError(t, os.WriteFile(dir+"/truncated", backup[:len(backup)-10], 0o600))
	requireNoError(t, os.WriteFile(dir+"/text", []byte("This file is long enough, but holds only prose.\n"), 0o600))
	backup[len(backup)-1]++
	requireNoError(t, os.WriteFile(dir+"/damaged", backup, 0o600))
	requireNoError(t, os.CopyFS(dir+"/wrong-key", os.DirFS(certsDir+"/edge")))
	runCommand(t, expandArgs("cp DIR/namesake/edge/gossip.keys DIR/wrong-key")...)
	<-expiry

	// A later flag overrides an earlier one.
	const core, edge = "doyen-core --name c9 --data DIR/data --listen 127.0.0.1:0 --raft 127.0.0.1:0 ", "doyen-edge --listen 127.0.0.1:0 --gossip 127.0.0.1:0 "
	statusCommand := "doyen status --timeout 2s --gateway " + cli.Gateways
	buildCommand := func(line string) []string {
		args := expandArgs(line)
		args[0] = procs.GetBinaryPath(t, args[0])
		return args
	}
	for line, cause := range map[string]string{
		core + "--restore DIR/truncated":               "backup is truncated",
		core + "--restore DIR/damaged":                 "backup is damaged",
		core + "--restore DIR/text":                    "not a Doyen backup",
		core + "--restore DIR/whole --cluster staging": `backup of cluster "doyen", not "staging"`,
		core + "--certs CERTS/expired-core":            "expired at",
		core + "--certs CERTS/edge":                    "has role edge",
		core + "--certs CERTS/core --cluster staging":  `for cluster "doyen", not "staging"`,
		edge + "--certs CERTS/client":                  "has the role client",
		core + "--listen 0.0.0.0:0":                    "--certs",
		core + "--raft 0.0.0.0:0":                      "--certs",
		edge + "--listen 0.0.0.0:0":                    "--certs",
		edge + "--gossip 0.0.0.0:0":                    "--certs",
		edge + "--http 0.0.0.0:0":                      "--certs",
		statusCommand:                                  "pass --certs",
		statusCommand + " --certs CERTS/expired-admin": "expired at",
		statusCommand + " --certs DIR/staging/admin":   "belongs to cluster 'doyen', not 'staging'",
		statusCommand + " --certs DIR/namesake/admin":  "is not trusted by ca.crt",
	} {
		if result := (procs.Host{}).Run(t, buildCommand(line)...); result.Code <= 0 || strings.Count(result.Stderr, "\n") != 1 || !strings.Contains(result.Stderr, cause) {
			t.Errorf("%s: got %+v, expected one line with %q", line, result, cause)
		}
	}
	if _, err := os.Stat(dir + "/data"); !os.IsNotExist(err) {
		t.Errorf("a rejected start created its data directory: %v", err)
	}

	// These servers retry instead of exiting, because the misconfiguration may be on the peer.
	for line, cause := range map[string]string{
		core + "--certs DIR/staging/core --peers CORE": "belongs to cluster 'doyen', not 'staging'",
		edge + "--certs DIR/staging/edge --join SEED":  `cluster "doyen", not "staging"`,
		edge + "--certs DIR/wrong-key --join SEED":     "gossip key",
	} {
		metricsAddr := procs.ReserveAddr(t)
		rejectedServer := procs.Host{}.Start(t, buildCommand(line+" --metrics "+metricsAddr)...)
		procs.WaitForPage(t, "http://"+metricsAddr+"/readyz", http.StatusServiceUnavailable, cause)
		rejectedServer.WaitForOutput(strings.ReplaceAll(cause, `"`, `\"`))
		rejectedServer.Kill()
	}

	var edges, cores []struct{ Name string }
	requireNoError(t, cli.RunJSON(&edges, "members"))
	requireNoError(t, cli.RunJSON(&cores, "core", "members"))
	if len(edges) != 1 || len(cores) != 1 || len(worker.ListEvents()) != 2 {
		t.Errorf("the cluster now has the edges %v and the cores %v, and its worker logged %v", edges, cores, worker.ListEvents())
	}
}
