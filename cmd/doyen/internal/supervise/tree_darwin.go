package supervise

import (
	"os"
	"os/exec"
	"syscall"
	"time"
)

// macOS reparents orphans to launchd, so the tree is the child's process group.

func findSelfExecutable() (string, error) { return os.Executable() }

const adoptsOrphans = false

func adoptOrphans() error { return nil }

func listChildren() []int { return nil }

func startOrphanReaper() {}

func prepareGroupKill() (killGroupOnExit func(group int)) { return func(int) {} }

// cgroup is always nil on macOS.
type cgroup struct{}

func createCgroup() *cgroup { return nil }

func (*cgroup) kill() {}

func (*cgroup) remove() {}

func buildChildAttributes(*cgroup) *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

func startRegistered(guardian *exec.Cmd) error { return guardian.Start() }

func unregisterGuardian(int) {}

// killDescendants is a no-op, because on macOS the tree is only the child's process group.
func killDescendants() error { return nil }

// killOrphanedTree kills the tree of a killed guardian, and waits until it has exited.
func killOrphanedTree(_, group int) {
	for group != 0 && syscall.Kill(-group, syscall.SIGKILL) == nil {
		time.Sleep(time.Millisecond)
	}
}
