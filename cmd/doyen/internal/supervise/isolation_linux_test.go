//go:build system

package supervise

import (
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// firstHostUID is the host UID for UID 0 of a test's user namespace. It belongs to no account.
const firstHostUID = 1_900_000_000

// startWithAttributes starts an unleased wrapper whose two output streams share a pipe.
func startWithAttributes(t *testing.T, script string, stdin *os.File, attributes *syscall.SysProcAttr) wrapper {
	out, writer := newOutput(t)
	defer writer.Close()
	cmd := exec.Command("/proc/self/exe", "unleased", script) // Another UID cannot traverse the build directory.
	cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = "/", stdin, writer, writer, attributes
	startCommand(t, cmd)
	return wrapper{out, cmd}
}

// createUserNamespaceAttributes describes UID 1 of a new user namespace, which may
// change its UID but may not signal other users, like a user with sudo.
func createUserNamespaceAttributes(t *testing.T) *syscall.SysProcAttr {
	requireUnshare(t, "--user")
	mappings := []syscall.SysProcIDMap{{HostID: firstHostUID, Size: 3}}
	return &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWUSER, UidMappings: mappings, GidMappings: mappings,
		Credential: &syscall.Credential{Uid: 1, Gid: 1, NoSetGroups: true}, AmbientCaps: []uintptr{unix.CAP_SETUID},
	}
}

func requireUnshare(t *testing.T, flags ...string) {
	if output, err := exec.Command("unshare", append(flags, "true")...).CombinedOutput(); err != nil || os.Geteuid() != 0 {
		t.Fatalf("this test needs root and `unshare %s`: %v %s", strings.Join(flags, " "), err, output)
	}
}

// createTestCgroup returns a new child of the test process's cgroup v2.
func createTestCgroup(t *testing.T) *os.File {
	_, currentPath, _ := strings.Cut(string(must(os.ReadFile("/proc/self/cgroup"))), "0::")
	mount := "/sys/fs/cgroup"
	if _, err := os.Stat(mount + "/unified"); err == nil {
		mount += "/unified"
	}
	path := filepath.Join(mount, strings.TrimSpace(currentPath), "doyen-test-"+rand.Text())
	if _, err := os.Stat(filepath.Join(mount, "cgroup.controllers")); err != nil {
		t.Fatalf("this test needs cgroup v2: %v", err)
	}
	if err := os.Mkdir(path, 0o755); err != nil {
		t.Fatalf("this test needs to create a cgroup: %v", err)
	}
	directory := must(os.Open(path))
	t.Cleanup(func() {
		defer directory.Close()
		_ = os.WriteFile(filepath.Join(path, "cgroup.kill"), []byte("1"), 0) // On failure, waitUntil times out.
		waitUntil(t, "the test cgroup is removed", func() bool {
			for _, child := range listChildCgroups(directory) {
				_ = unix.Rmdir(child) // On failure, the Rmdir of path fails too.
			}
			return unix.Rmdir(path) == nil
		})
	})
	return directory
}

func listChildCgroups(directory *os.File) (paths []string) {
	for _, file := range must(filepath.Glob(filepath.Join(directory.Name(), "*", "cgroup.procs"))) {
		paths = append(paths, filepath.Dir(file))
	}
	return paths
}

// changeUIDScript is a child that changes to UID 2, and runs until its standard input closes.
const changeUIDScript = `exec 3<&0; setpriv --reuid 2 sh -c 'echo $$; exec cat' <&3 & until grep -q '^Uid:.2' /proc/$!/status; do sleep 0.01; done`

func createStdinPipe(t *testing.T) (reader, writer *os.File) {
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { reader.Close(); writer.Close() })
	return reader, writer
}

func TestFailedKillIsReported(t *testing.T) {
	stdin, stdinWriter := createStdinPipe(t)
	w := startWithAttributes(t, changeUIDScript, stdin, createUserNamespaceAttributes(t))
	pid := w.readLine()
	if line := w.readLine(); !strings.Contains(line, "PID "+pid+": operation not permitted") {
		t.Fatalf("got %q, expected a report that names PID %s", line, pid)
	}
	if hasExited(w.cmd.Process.Pid) {
		t.Fatal("the wrapper exited while its descendant was running")
	}
	stdinWriter.Close()
	w.expectEOF()
}

func TestDelegatedCgroupKillsDescendantWithAnotherUID(t *testing.T) {
	attributes, directory := createUserNamespaceAttributes(t), createTestCgroup(t)
	for _, name := range []string{".", "cgroup.procs"} {
		if err := os.Chown(filepath.Join(directory.Name(), name), firstHostUID+1, firstHostUID+1); err != nil {
			t.Fatal(err)
		}
	}
	attributes.UseCgroupFD, attributes.CgroupFD = true, int(directory.Fd())
	stdin, _ := createStdinPipe(t)
	w := startWithAttributes(t, changeUIDScript, stdin, attributes)
	w.readLine()
	w.expectEOF()
	if remaining := listChildCgroups(directory); len(remaining) > 0 {
		t.Errorf("cgroups were not removed: %q", remaining)
	}
}

func TestCgroupIsUsedOnlyIfDelegated(t *testing.T) {
	directory := createTestCgroup(t)
	attributes := &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(directory.Fd())}
	const printCgroup = `sed -n 's|^0::.*/||p' /proc/self/cgroup`
	startWithAttributes(t, printCgroup, nil, attributes).expectLine(filepath.Base(directory.Name()))

	if err := unix.Setxattr(directory.Name(), "user.delegate", []byte("1"), 0); err != nil {
		t.Fatalf("this test needs extended attributes on cgroups: %v", err)
	}
	const detach = `echo $PPID; setsid sh -c 'echo $$; exec sleep 60' & wait`
	running, killed := startWithAttributes(t, detach, nil, attributes), startWithAttributes(t, detach, nil, attributes)
	running.readLine()
	runningPID := must(strconv.Atoi(running.readLine()))
	guardianPID, stalePID := must(strconv.Atoi(killed.readLine())), must(strconv.Atoi(killed.readLine()))
	killWrapperAndGuardian(t, killed, guardianPID)

	startWithAttributes(t, `echo started`, nil, attributes).expectLine("started")
	waitUntil(t, "the stale descendant exits", func() bool { return hasExited(stalePID) })
	if hasExited(runningPID) {
		t.Error("the tree of a running wrapper was killed")
	}
}

func TestWrapperAsPID1ReapsOrphans(t *testing.T) {
	requireUnshare(t, "--pid", "--fork", "--mount-proc")
	// The first sleep becomes a child of the wrapper, as an orphan of `docker exec` would.
	const script = `sleep 0.2 & exec "$0" unleased "while [ -e /proc/$! ]; do sleep 0.05; done; exit 7"`
	w := startProcess(t, []string{"unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", script, must(os.Executable())})
	w.expectExit(7)
}

func TestCtrlZAsPID1StopsNoOtherProcess(t *testing.T) {
	requireUnshare(t, "--pid", "--fork", "--mount-proc")
	// In the new namespace, PID 1 leads the terminal's session, as in `docker run -it`.
	const container = `export monitor='trap "echo unexpected SIGTSTP" TSTP; echo monitoring; while :; do sleep 0.05; done'
		exec unshare --pid --kill-child --mount-proc setsid --ctty sh -c 'setsid sh -c "$monitor" & exec "$0" unleased "$1"' "$0" "$1"`
	c := startConsole(t, `trap '' HUP; `+container, readTwoLinesScript)
	c.waitForLine("monitoring")
	c.sendKeys("one\n")
	c.waitForLine("child got one")
	c.sendKeys("\x1a")
	time.Sleep(500 * time.Millisecond) // A signalled monitor prints within 50ms.
	c.sendKeys("two\n")
	for line := ""; !strings.HasSuffix(line, "child got two"); {
		line = c.readLine()
		if strings.Contains(line, "unexpected") {
			t.Fatal("Ctrl-Z signalled a process outside the command's tree")
		}
	}
}
