//go:build system

package upgrade

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

// oldCommit is the last commit with ledger format 1.
const oldCommit = "3775bcd"

// buildOldRelease returns a directory with oldCommit's three binaries and testdata/oldsdk. Later
// runs reuse the directory until testdata/oldsdk changes.
var buildOldRelease = sync.OnceValues(func() (string, error) {
	program, err := os.ReadFile("testdata/oldsdk/main.go")
	if err != nil {
		return "", err
	}
	outputDirectory, err := filepath.Abs(fmt.Sprintf("../../bin/test/%s-%.4x", oldCommit, sha256.Sum256(program)))
	if err != nil {
		return "", err
	}
	if _, err := os.Stat(filepath.Join(outputDirectory, "complete")); err == nil {
		return outputDirectory, nil
	}
	sourceDirectory, err := os.MkdirTemp("", "doyen-"+oldCommit+"-")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(sourceDirectory) }()
	archive := filepath.Join(sourceDirectory, "source.tar")
	if output, err := exec.Command("git", "-C", "../..", "archive", "--output", archive, oldCommit).CombinedOutput(); err != nil {
		return "", fmt.Errorf("reading commit %s: %w: %sin a shallow clone, run `git fetch --unshallow`", oldCommit, err, output)
	}
	if err := os.CopyFS(filepath.Join(sourceDirectory, "cmd"), os.DirFS("testdata")); err != nil {
		return "", err
	}
	for _, args := range [][]string{
		{"tar", "-xf", archive},
		{"go", "build", "-buildvcs=false", "-o", outputDirectory + "/", "./cmd/doyen", "./cmd/doyen-core", "./cmd/doyen-edge", "./cmd/oldsdk"},
	} {
		command := exec.Command(args[0], args[1:]...)
		command.Dir, command.Env = sourceDirectory, append(os.Environ(), "CGO_ENABLED=0")
		if output, err := command.CombinedOutput(); err != nil {
			return "", fmt.Errorf("running %q: %w\n%s", args, err, output)
		}
	}
	return outputDirectory, os.WriteFile(filepath.Join(outputDirectory, "complete"), nil, 0o600)
})

// startOldCluster starts oldCommit's servers, with certificates from its CLI. The
// cluster's CLI method runs that CLI too.
func startOldCluster(t *testing.T, options procs.Options) *procs.Cluster {
	t.Helper()
	directory, err := buildOldRelease()
	requireNoError(t, err)
	procs.GetBinaryPath(t, "doyen") // compile first, so that the CPU load cannot expire a lease
	options.TLS, options.BinaryDirectory = true, directory
	return procs.Start(t, options)
}

func getNewCLI(c *procs.Cluster) procs.CLI {
	cli := c.CLI()
	cli.BinaryDirectory = ""
	return cli
}

func startOldSDK(c *procs.Cluster, args ...string) *procs.Process {
	cli := c.CLI()
	host := procs.Host{Env: []string{"DOYEN_GATEWAY=" + cli.Gateways, "DOYEN_CERTS=" + cli.Certs}}
	return host.Start(c.T, append([]string{filepath.Join(cli.BinaryDirectory, "oldsdk")}, args...)...)
}

func runOldSDK(c *procs.Cluster, args ...string) (stdout string) {
	c.T.Helper()
	process := startOldSDK(c, args...)
	if code := process.Wait(); code != 0 {
		c.T.Fatalf("oldsdk %q exited with %d", args, code)
	}
	return process.Stdout()
}

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
