package supervise

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	cgroupPrefix = "doyen-tree-"

	// cgroupRemoveTimeout bounds the wait for a killed cgroup to become empty.
	cgroupRemoveTimeout = time.Second
)

// cgroup is the cgroup v2 of one process tree. Unlike kill(2), its cgroup.kill reaches processes
// that have changed their UID. The methods are no-ops on a nil receiver.
type cgroup struct {
	directory *os.File // flocked by its guardian, so an unlocked cgroup is stale
}

// findDelegatedCgroup returns the directory of this process's cgroup v2, or "" if the cgroup is not
// delegated. Write access does not imply delegation: root can write to cgroups that the service
// manager owns.
func findDelegatedCgroup() string {
	memberships, _ := os.ReadFile("/proc/self/cgroup") // A kernel without cgroups has no such file.
	_, path, found := strings.Cut("\n"+string(memberships), "\n0::")
	path, _, _ = strings.Cut(path, "\n")
	if !found || strings.HasPrefix(path, "/..") { // A path under "/.." is outside this cgroup namespace.
		return ""
	}
	for _, mount := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified"} {
		var filesystem unix.Statfs_t
		if unix.Statfs(mount, &filesystem) != nil || filesystem.Type != unix.CGROUP2_SUPER_MAGIC {
			continue
		}
		if directory := filepath.Join(mount, path); isDelegated(directory) {
			return directory
		}
	}
	return ""
}

// isDelegated accepts systemd's extended attribute for Delegate=yes, and the kernel's convention that
// an unprivileged user owns the cgroup but not its parent.
func isDelegated(directory string) bool {
	for _, attribute := range []string{"user.delegate", "trusted.delegate"} {
		value := make([]byte, 1)
		if _, err := unix.Getxattr(directory, attribute, value); err == nil && value[0] == '1' {
			return true
		}
	}
	return os.Geteuid() != 0 && isOwnedByCurrentUser(directory) && !isOwnedByCurrentUser(filepath.Dir(directory))
}

func isOwnedByCurrentUser(path string) bool {
	var stat unix.Stat_t
	return unix.Stat(path, &stat) == nil && int(stat.Uid) == os.Geteuid()
}

// createCgroup returns a new child of the delegated cgroup, or nil if no cgroup is delegated or the
// kernel has no cgroup.kill (before Linux 5.14).
func createCgroup() *cgroup {
	parent := findDelegatedCgroup()
	if parent == "" {
		return nil
	}
	removeStaleCgroups(parent)
	// Another guardian may remove the new cgroup as stale before lockCgroup locks it, so retry.
	for range 10 {
		path := filepath.Join(parent, cgroupPrefix+rand.Text())
		if os.Mkdir(path, 0o755) != nil {
			return nil
		}
		if created := lockCgroup(path); created != nil {
			if unix.Access(filepath.Join(path, "cgroup.kill"), unix.W_OK) == nil {
				return created
			}
			created.remove()
		}
	}
	return nil
}

// lockCgroup returns nil if path does not exist, or another process has locked it.
func lockCgroup(path string) *cgroup {
	directory, err := os.Open(path)
	if err != nil {
		return nil
	}
	if unix.Flock(int(directory.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		directory.Close()
		return nil
	}
	return &cgroup{directory}
}

// removeStaleCgroups kills the trees below parent whose guardians have exited.
func removeStaleCgroups(parent string) {
	entries, _ := os.ReadDir(parent) // If parent is "", entries is empty.
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), cgroupPrefix) {
			stale := lockCgroup(filepath.Join(parent, entry.Name()))
			stale.kill()
			stale.remove()
		}
	}
}

func (c *cgroup) kill() {
	if c != nil {
		// The caller reports processes that survive.
		_ = os.WriteFile(filepath.Join(c.directory.Name(), "cgroup.kill"), []byte("1"), 0)
	}
}

// remove deletes and unlocks the cgroup. After a failure, removeStaleCgroups retries.
func (c *cgroup) remove() {
	if c == nil {
		return
	}
	defer c.directory.Close()
	deadline := time.Now().Add(cgroupRemoveTimeout)
	for errors.Is(removeCgroupDirectory(c.directory.Name()), unix.EBUSY) && time.Now().Before(deadline) {
		time.Sleep(time.Millisecond)
	}
}

// removeCgroupDirectory also removes cgroups that the command created below path.
func removeCgroupDirectory(path string) error {
	entries, _ := os.ReadDir(path) // Rmdir reports the failure.
	for _, entry := range entries {
		if entry.IsDir() {
			_ = removeCgroupDirectory(filepath.Join(path, entry.Name())) // The parent's Rmdir then fails too.
		}
	}
	return unix.Rmdir(path)
}
