package pki

import (
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/doyen/doyen/proto/auth"
)

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectError(t testing.TB, err error, expectedText string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), expectedText) || strings.Contains(err.Error(), "\n") {
		t.Fatalf("got error %v, expected one line containing %q", err, expectedText)
	}
}

func createRoot(t testing.TB, setup Setup) string {
	t.Helper()
	root := filepath.Join(t.TempDir(), "certs")
	requireNoError(t, Init(root, setup))
	return root
}

func readFile(t testing.TB, path ...string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	requireNoError(t, err)
	return data
}

func writeFile(t testing.TB, data []byte, path ...string) {
	t.Helper()
	requireNoError(t, os.WriteFile(filepath.Join(path...), data, 0o600))
}

func loadCredentials(t testing.TB, path ...string) *auth.Credentials {
	t.Helper()
	c, err := auth.Load(filepath.Join(path...), nil)
	requireNoError(t, err)
	return c
}

// assertUnchanged fails the test if action modifies any file under root.
func assertUnchanged(t *testing.T, root string, action func()) {
	t.Helper()
	takeSnapshot := func() map[string]string {
		files := make(map[string]string)
		requireNoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			files[path] = ""
			if err == nil && !entry.IsDir() {
				files[path] = string(readFile(t, path))
			}
			return err
		}))
		return files
	}
	before := takeSnapshot()
	action()
	if !maps.Equal(before, takeSnapshot()) {
		t.Fatalf("files in %s changed", root)
	}
}
