package main

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/doyen/doyen/proto/auth"
)

func TestCertsIssueAllowsOnlyExplicitPrefixes(t *testing.T) {
	t.Parallel()
	r, root := &harness{t: t}, filepath.Join(t.TempDir(), "certs")
	r.mustRun("certs", "init", root)
	r.expectError(2, "--all-names", "certs", "issue", root, "unstated")
	r.expectError(2, "billing-eu", "certs", "issue", root, "ambiguous", "--prefix", "reports/,billing")
	r.expectError(2, "not a pattern", "certs", "issue", root, "pattern", "--prefix", "billing/*")
	r.expectError(2, "contradicts", "certs", "issue", root, "both", "--prefix", "billing/", "--all-names")
	r.expectError(2, "every name", "certs", "issue", root, "empty", "--raw-prefix", "")
	r.mustRun("certs", "issue", root, "all", "--all-names")
	r.mustRun("certs", "issue", root, "mixed", "--prefix", "a/,b-", "--raw-prefix", "nightly")
	r.mustRun("certs", "issue", root, "alice", "--role", "admin")

	r.expectError(1, "takes hosts", "certs", "renew", root, "all", "--host", "doyen.example.com")
	r.mustRun("certs", "renew", root, "--host", "doyen.example.com")
	for name, expected := range map[string][]string{"all": nil, "mixed": {"a/", "b-", "nightly"}} {
		credentials, err := auth.Load(filepath.Join(root, name), nil)
		if prefixes := credentials.Identity().Prefixes; err != nil || !slices.Equal(prefixes, expected) {
			t.Errorf("after renewal, %s has the prefixes %q (%v); expected %q", name, prefixes, err, expected)
		}
	}
}

func TestCoreBackupReplacesOnlySameClusterBackup(t *testing.T) {
	t.Parallel()
	original, recreated, path := newHarness(t), newHarness(t), filepath.Join(t.TempDir(), "doyen.bak")
	writeFile := func(text string) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	requireRefusal := func(r *harness, cause string) {
		t.Helper()
		before, _ := os.ReadFile(path)
		r.expectError(1, cause, "core", "backup", path)
		if after, err := os.ReadFile(path); err != nil || !slices.Equal(before, after) {
			t.Errorf("a refusal for %q changed the file (%v)", cause, err)
		}
	}
	writeFile("")
	original.mustRun("core", "backup", path)
	original.mustRun("core", "backup", path)
	requireRefusal(recreated, "a backup of cluster id")
	recreated.mustRun("core", "backup", path, "--force")
	recreated.mustRun("core", "backup", path)

	for text, cause := range map[string]string{"notes\n": "not a Doyen backup", "DOYENBAK": "truncated", "DOYENBAK\x00\x00\x00\x09": "newer format"} {
		writeFile(text)
		requireRefusal(original, cause)
	}
	original.mustRun("core", "backup", path, "--force")
}

func TestCoreBackupWritesSymlinkTarget(t *testing.T) {
	t.Parallel()
	r, directory := newHarness(t), t.TempDir()
	for name, target := range map[string]string{"link.bak": "target.bak", "absolute.bak": filepath.Join(directory, "link.bak"), "loop.bak": "loop.bak"} {
		if err := os.Symlink(target, filepath.Join(directory, name)); err != nil {
			t.Fatal(err)
		}
	}
	targetPath := filepath.Join(directory, "target.bak")
	for _, name := range []string{"link.bak", "absolute.bak"} { // The target is missing at first, and then empty.
		r.mustRun("core", "backup", filepath.Join(directory, name))
		if _, err := os.Readlink(filepath.Join(directory, name)); err != nil {
			t.Errorf("%s was replaced: %v", name, err)
		}
		if content, err := os.ReadFile(targetPath); len(content) == 0 {
			t.Errorf("the target of %s was not written (%v)", name, err)
		}
		if err := os.Truncate(targetPath, 0); err != nil {
			t.Fatal(err)
		}
	}
	r.expectError(1, "symbolic links", "core", "backup", filepath.Join(directory, "loop.bak"))
}
