package supervise

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// findSelfExecutable returns a path to the running binary that stays valid after an upgrade replaces
// its file.
func findSelfExecutable() (string, error) { return "/proc/self/exe", nil }

// adoptsOrphans is true if the guardian is a subreaper, so that having no children implies having no
// descendants.
const adoptsOrphans = true

// adoptOrphans makes this process a subreaper, so detached descendants are reparented to it.
func adoptOrphans() error { return unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) }

// buildChildAttributes sets Pdeathsig, which kills the child when the thread that started it exits.
// No goroutine of a guardian exits while locked to a thread, so the thread exits only with the
// guardian.
func buildChildAttributes(treeCgroup *cgroup) *syscall.SysProcAttr {
	attributes := &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if treeCgroup != nil {
		attributes.UseCgroupFD, attributes.CgroupFD = true, int(treeCgroup.directory.Fd())
	}
	return attributes
}

// prepareGroupKill returns a function that makes the kernel send SIGKILL to group when this process
// exits, even if the wrapper is killed at the same time. Both ends of a pipe get SIGKILL as their
// O_ASYNC signal, so closing either end raises the signal on the other. Errors are ignored, because
// this is only a fallback.
//
// The group exists only after the fork, so the child can run before killGroupOnExit does. Everything
// that does not need the group's ID is done here, to shorten that interval.
func prepareGroupKill() (killGroupOnExit func(group int)) {
	var pipeFDs [2]int
	if unix.Pipe2(pipeFDs[:], unix.O_CLOEXEC) != nil {
		return func(int) {}
	}
	for _, fd := range pipeFDs {
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETSIG, int(unix.SIGKILL))
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_ASYNC)
	}
	return func(group int) {
		for _, fd := range pipeFDs {
			_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETOWN, -group)
		}
	}
}

// listChildren returns the PIDs of this process's children, including adopted orphans.
func listChildren() []int {
	const anyChild = unix.WEXITED | unix.WNOHANG | unix.WNOWAIT | unix.WALL
	if errors.Is(unix.Waitid(unix.P_ALL, 0, new(unix.Siginfo), anyChild, nil), unix.ECHILD) {
		return nil // without reading a file for each thread
	}
	return newChildLister()(os.Getpid())
}

// killDescendants sends SIGKILL to a guardian's whole tree, and returns the first failure.
func killDescendants() error {
	listChildrenOf := newChildLister()
	return killTrees(listChildrenOf(os.Getpid()), listChildrenOf)
}

func killTrees(roots []int, listChildrenOf func(int) []int) (failure error) {
	for _, pid := range roots {
		children := listChildrenOf(pid)
		if err := syscall.Kill(pid, syscall.SIGKILL); failure == nil && errors.Is(err, syscall.EPERM) {
			failure = fmt.Errorf("PID %d: %w", pid, err)
		}
		failure = cmp.Or(failure, killTrees(children, listChildrenOf))
	}
	return failure
}

// childRegistry records the wrapper's children that are not orphans of a killed guardian: its
// guardians, and children that predate the first guardian, as after `job & exec doyen`.
var childRegistry struct {
	sync.Mutex // held from a guardian's start until its registration
	pids       map[int]int
	guardians  map[int]bool // the PIDs that Process.Close reaps
}

func startRegistered(guardian *exec.Cmd) error {
	childRegistry.Lock()
	defer childRegistry.Unlock()
	if childRegistry.pids == nil {
		if err := adoptOrphans(); err != nil {
			return err
		}
		childRegistry.pids, childRegistry.guardians = map[int]int{}, map[int]bool{}
		for _, pid := range listChildren() {
			childRegistry.pids[pid]++
		}
	}
	if err := guardian.Start(); err != nil {
		return err
	}
	childRegistry.pids[guardian.Process.Pid]++
	childRegistry.guardians[guardian.Process.Pid] = true
	return nil
}

func unregisterGuardian(guardian int) {
	childRegistry.Lock()
	defer childRegistry.Unlock()
	childRegistry.pids[guardian]--
	if childRegistry.pids[guardian] == 0 {
		delete(childRegistry.pids, guardian)
		delete(childRegistry.guardians, guardian)
	}
}

// startOrphanReaper reaps, for the life of the process, every child that is not
// a guardian. PID 1 adopts the orphans of its whole namespace.
func startOrphanReaper() {
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	go func() {
		for {
			reapOrphans()
			<-exits
		}
	}()
}

func reapOrphans() {
	childRegistry.Lock()
	defer childRegistry.Unlock()
	for _, pid := range listChildren() {
		if childRegistry.guardians[pid] {
			continue
		}
		if exited, _ := syscall.Wait4(pid, nil, syscall.WNOHANG, nil); exited == pid {
			delete(childRegistry.pids, pid)
		}
	}
}

// killOrphanedTree kills the tree of a killed guardian, which the wrapper has adopted, and waits until
// it has exited.
func killOrphanedTree(guardian, _ int) {
	// An exiting process closes its pipes before its children are reparented.
	for errors.Is(unix.Waitid(unix.P_PID, guardian, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
	}
	removeStaleCgroups(findDelegatedCgroup())
	reportTimer := time.After(killReportDelay)
	for backoff := time.Millisecond; ; backoff = min(2*backoff, maxHeartbeatInterval) {
		found, failure := killUnregistered()
		if !found {
			return
		}
		select {
		case <-time.After(backoff):
		case <-reportTimer:
			reportKillFailure(failure)
		}
	}
}

func killUnregistered() (found bool, failure error) {
	childRegistry.Lock()
	defer childRegistry.Unlock()
	listChildrenOf := newChildLister()
	unregistered := slices.DeleteFunc(listChildrenOf(os.Getpid()), func(pid int) bool { return childRegistry.pids[pid] > 0 })
	failure = killTrees(unregistered, listChildrenOf)
	for _, pid := range unregistered {
		_, _ = syscall.Wait4(pid, nil, syscall.WNOHANG, nil)
	}
	return len(unregistered) > 0, failure
}

// newChildLister returns a function that lists a process's children. It prefers the kernel's optional
// children files to a scan of /proc, because hundreds of guardians may call it concurrently.
func newChildLister() func(pid int) []int {
	if _, err := os.Stat("/proc/thread-self/children"); err == nil {
		return readChildLists
	}
	return scanParents()
}

func readChildLists(pid int) []int {
	var children []int
	lists, _ := filepath.Glob("/proc/" + strconv.Itoa(pid) + "/task/*/children")
	for _, list := range lists {
		text, _ := os.ReadFile(list) // The thread may have exited.
		for field := range bytes.FieldsSeq(text) {
			if child, err := strconv.Atoi(string(field)); err == nil {
				children = append(children, child)
			}
		}
	}
	return children
}

func scanParents() func(pid int) []int {
	children := map[string][]int{}
	files, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, file := range files {
		// The format is "pid (name) state parent ...", where name may contain any character.
		text, _ := os.ReadFile(file)
		fields := bytes.Fields(text[bytes.LastIndexByte(text, ')')+1:])
		if pid, err := strconv.Atoi(filepath.Base(filepath.Dir(file))); err == nil && len(fields) > 1 {
			children[string(fields[1])] = append(children[string(fields[1])], pid)
		}
	}
	return func(pid int) []int { return children[strconv.Itoa(pid)] }
}
