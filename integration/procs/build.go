// Package procs runs Doyen's binaries for a test: clusters, commands and workers, on loopback
// or under a command prefix such as `ip netns exec`. Every process is killed when the test
// ends, and its output is logged if the test fails. The package writes to the test's
// directories and to bin/test. It is not stable API.
package procs

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
)

const module = "github.com/doyen/doyen"

// GetBinaryPath returns the path of doyen, doyen-core or doyen-edge. The first call
// builds all three.
func GetBinaryPath(t testing.TB, name string) string {
	t.Helper()
	dir, err := buildBinaries()
	requireNoError(t, err)
	return filepath.Join(dir, name)
}

// findBinary returns the path of name in directory, or GetBinaryPath(name) if directory is "".
func findBinary(t testing.TB, directory, name string) string {
	t.Helper()
	if directory == "" {
		return GetBinaryPath(t, name)
	}
	return filepath.Join(directory, name)
}

var buildBinaries = sync.OnceValues(func() (string, error) {
	output, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", module).Output()
	if err != nil {
		return "", fmt.Errorf("finding the source of %s: %w", module, err)
	}
	root := strings.TrimSpace(string(output))
	// Read the source directories, so that a change to them invalidates go test's result cache.
	for _, source := range []string{"cmd", "core", "edge", "gateway", "proto"} {
		if err := filepath.WalkDir(filepath.Join(root, source), func(_ string, _ fs.DirEntry, err error) error { return err }); err != nil {
			return "", err
		}
	}
	// Test binaries share the output directory under a file lock, so only the first test binary runs the
	// linker.
	dir := filepath.Join(root, "bin", "test")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	lockFile, err := os.Open(dir)
	if err != nil {
		return "", err
	}
	defer lockFile.Close()
	if err := syscall.Flock(int(lockFile.Fd()), syscall.LOCK_EX); err != nil {
		return "", err
	}
	build := exec.Command("go", "build", "-buildvcs=false", "-o", dir+"/", "./cmd/doyen", "./cmd/doyen-core", "./cmd/doyen-edge")
	// With GOTMPDIR on the same file system, go build replaces each binary by an atomic rename.
	build.Dir, build.Env = root, append(os.Environ(), "GOTMPDIR="+dir, "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building the binaries: %w\n%s", err, output)
	}
	return dir, nil
})

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
