//go:build linux

// Package servers starts real PostgreSQL and Redis servers for a test. Each listens on a free
// loopback port, stores its files in a temporary directory and stops during test cleanup. It
// requires Debian's postgresql and redis-server packages. It is not stable API.
package servers

import (
	"bytes"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/doyen/doyen/integration/procs"
)

const (
	startTimeout = 2 * time.Minute
	stopTimeout  = 30 * time.Second
)

// StartPostgres starts an empty server with default durability and returns a superuser URL.
func StartPostgres(t testing.TB) string {
	t.Helper()
	s := newSandbox(t)
	binDir, dataDir := findPostgresBinDir(t), filepath.Join(s.dir, "data")
	initdb := s.newCommand(filepath.Join(binDir, "initdb"), "--pgdata", dataDir, "--username", "postgres", "--auth", "trust", "--encoding", "UTF8", "--no-sync")
	if output, err := initdb.CombinedOutput(); err != nil {
		t.Fatalf("initdb: %v\n%s", err, output)
	}
	addr := s.startServer(t, "database system is ready to accept connections", syscall.SIGQUIT, func(port string) *exec.Cmd {
		return s.newCommand(filepath.Join(binDir, "postgres"), "-D", dataDir, "-h", "127.0.0.1", "-p", port, "-k", "")
	})
	return "postgres://postgres@" + addr + "/postgres?sslmode=disable"
}

// StartRedis starts an empty Redis server with persistence disabled, and returns its address. flags
// are passed to redis-server and override that default.
func StartRedis(t testing.TB, flags ...string) string {
	t.Helper()
	s := newSandbox(t)
	return s.startServer(t, "Ready to accept connections", syscall.SIGTERM, func(port string) *exec.Cmd {
		return s.newCommand("redis-server", append([]string{"--bind", "127.0.0.1", "--port", port, "--save", ""}, flags...)...)
	})
}

// findPostgresBinDir returns the directory of the server binaries, which is not on Debian's PATH.
func findPostgresBinDir(t testing.TB) string {
	t.Helper()
	matches, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb") // The pattern is well formed.
	if len(matches) == 0 {
		t.Fatal("PostgreSQL is not in /usr/lib/postgresql; install the package postgresql")
	}
	return filepath.Dir(matches[len(matches)-1])
}

// sandbox is a server's working directory and user.
type sandbox struct {
	dir        string
	credential *syscall.Credential // nil selects the current user
}

// newSandbox selects the user nobody when running as root, because PostgreSQL rejects root. It
// avoids t.TempDir, which that user cannot access.
func newSandbox(t testing.TB) sandbox {
	t.Helper()
	dir, err := os.MkdirTemp("", "doyen-server-")
	requireNoError(t, err)
	t.Cleanup(func() { requireNoError(t, os.RemoveAll(dir)) })
	if os.Geteuid() != 0 {
		return sandbox{dir: dir}
	}
	nobody, err := user.Lookup("nobody")
	requireNoError(t, err)
	uid, err := strconv.Atoi(nobody.Uid)
	requireNoError(t, err)
	gid, err := strconv.Atoi(nobody.Gid)
	requireNoError(t, err)
	requireNoError(t, os.Chown(dir, uid, gid))
	return sandbox{dir, &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}
}

func (s sandbox) newCommand(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Dir = s.dir
	cmd.Env = []string{"LC_ALL=C", "PATH=" + os.Getenv("PATH")}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: s.credential}
	return cmd
}

// startServer starts a server and returns its address. It detects readiness from the log, because
// another process may have bound the port first. In that case the server exits and is restarted on
// another port.
func (s sandbox) startServer(t testing.TB, readyMessage string, stopSignal syscall.Signal, newCommand func(port string) *exec.Cmd) string {
	t.Helper()
	var output []byte
	for range 3 {
		logFile, err := os.CreateTemp(s.dir, "log-")
		requireNoError(t, err)
		addr := procs.ReserveAddr(t)
		_, port, err := net.SplitHostPort(addr)
		requireNoError(t, err)
		cmd := newCommand(port)
		cmd.Stdout, cmd.Stderr = logFile, logFile
		exited := startProcess(t, cmd, stopSignal)
		requireNoError(t, logFile.Close())
		for deadline, running := time.After(startTimeout), true; running; {
			select {
			case <-exited:
				running = false
			case <-deadline:
				t.Fatalf("%s did not start in %s:\n%s", cmd.Path, startTimeout, output)
			case <-time.After(20 * time.Millisecond):
			}
			output, err = os.ReadFile(logFile.Name())
			requireNoError(t, err)
			if running && bytes.Contains(output, []byte(readyMessage)) {
				return addr
			}
		}
	}
	t.Fatalf("the server exited during each of 3 start attempts:\n%s", output)
	return ""
}

// startProcess runs cmd until test cleanup or the exit of the test process. The returned channel is
// closed when cmd exits.
func startProcess(t testing.TB, cmd *exec.Cmd, stopSignal syscall.Signal) <-chan struct{} {
	t.Helper()
	cmd.SysProcAttr.Pdeathsig = stopSignal
	started, exited := make(chan error), make(chan struct{})
	go func() {
		defer close(exited)
		runtime.LockOSThread() // The kernel sends Pdeathsig when this thread exits.
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // The server's log contains the exit cause.
		}
	}()
	requireNoError(t, <-started)
	t.Cleanup(func() {
		_ = cmd.Process.Signal(stopSignal) // The process may already have exited.
		select {
		case <-exited:
		case <-time.After(stopTimeout):
			t.Errorf("%s ignored %s; killing it: %v", cmd.Path, stopSignal, cmd.Process.Kill())
			<-exited
		}
	})
	return exited
}

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
