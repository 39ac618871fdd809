package procs

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// WaitTimeout bounds each wait in this package. It is long enough for a loaded machine.
const WaitTimeout = time.Minute

// WaitUntil polls condition until it returns nil. After WaitTimeout it fails the test with
// description and the last error.
func WaitUntil(t testing.TB, description string, condition func() error) {
	t.Helper()
	deadline := time.Now().Add(WaitTimeout)
	for pollInterval := 5 * time.Millisecond; ; pollInterval = min(2*pollInterval, 100*time.Millisecond) {
		err := condition()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s: %v", WaitTimeout, description, err)
		}
		time.Sleep(pollInterval)
	}
}

// Host is where a process runs. The zero value is this machine's loopback.
type Host struct {
	// Prefix is prepended to the command, as in `ip netns exec NAME`. It must exec the command
	// without forking, so that signals reach it.
	Prefix []string
	// IP is the servers' listen address.
	IP string
	// Env adds NAME=value to the environment, which has no other DOYEN_ variable.
	Env []string
}

// Process is a program that a test started. It is not safe for concurrent use.
type Process struct {
	// Args is the whole command. Change it before Restart to change flags.
	Args []string

	t      testing.TB
	env    []string
	dir    string // holds the stdout and stderr files, which persist across restarts
	cmd    *exec.Cmd
	exited chan struct{}
}

// Start runs args in the background, and kills the process when the test ends.
func (h Host) Start(t testing.TB, args ...string) *Process {
	t.Helper()
	p := h.startProcess(t, args)
	t.Cleanup(func() {
		p.Kill()
		if t.Failed() {
			t.Logf("%s\n%s%s", strings.Join(p.Args, " "), getLastLines(p.Stdout(), 15), getLastLines(p.Stderr(), 60))
		}
	})
	return p
}

// Result is the exit code and output of a command.
type Result struct {
	Code           int
	Stdout, Stderr string
}

// Run runs a program and waits for it to exit.
func (h Host) Run(t testing.TB, args ...string) Result {
	t.Helper()
	p := h.startProcess(t, args)
	defer p.Kill()
	return Result{p.Wait(), p.Stdout(), p.Stderr()}
}

func (h Host) startProcess(t testing.TB, args []string) *Process {
	t.Helper()
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "DOYEN_") })
	p := &Process{Args: slices.Concat(h.Prefix, args), t: t, env: append(inherited, h.Env...), dir: t.TempDir()}
	p.Restart()
	return p
}

// Restart kills the process if it is running, and starts it again.
func (p *Process) Restart() {
	p.t.Helper()
	p.Kill()
	stdout, stderr := p.openOutput("stdout"), p.openOutput("stderr")
	defer stdout.Close()
	defer stderr.Close()
	cmd := exec.Command(p.Args[0], p.Args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = p.env, stdout, stderr, newProcessAttributes()
	started, exited := make(chan error), make(chan struct{})
	go func() {
		defer close(exited)
		runtime.LockOSThread() // Pdeathsig is delivered when the starting thread exits.
		forkMutex.RLock()
		err := cmd.Start()
		forkMutex.RUnlock()
		started <- err
		if err == nil {
			_ = cmd.Wait() // Process.Wait reads the exit code from cmd.ProcessState.
		}
	}()
	requireNoError(p.t, <-started)
	p.cmd, p.exited = cmd, exited
}

func (p *Process) openOutput(stream string) *os.File {
	p.t.Helper()
	file, err := os.OpenFile(filepath.Join(p.dir, stream), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	requireNoError(p.t, err)
	return file
}

// PID returns the process ID, which changes at each Restart.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// IsRunning reports whether the process has started and not exited.
func (p *Process) IsRunning() bool {
	select {
	case <-p.exited:
		return false
	default:
		return p.cmd != nil
	}
}

// Signal sends signal to the process, but not to its children.
func (p *Process) Signal(signal os.Signal) {
	p.t.Helper()
	requireNoError(p.t, p.cmd.Process.Signal(signal))
}

// Pause sends SIGSTOP.
func (p *Process) Pause() { p.Signal(syscall.SIGSTOP) }

// Resume sends SIGCONT.
func (p *Process) Resume() { p.Signal(syscall.SIGCONT) }

// Kill sends SIGKILL and waits for the exit. It is idempotent.
func (p *Process) Kill() {
	if p.IsRunning() {
		_ = p.cmd.Process.Kill() // The process may have just exited.
		<-p.exited
	}
}

// Terminate sends SIGTERM, and returns the exit code.
func (p *Process) Terminate() int {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait()
}

// Wait returns the exit code, which is -1 if a signal ended the process.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(WaitTimeout):
		p.t.Fatalf("%q is still running after %v:\n%s", p.Args, WaitTimeout, getLastLines(p.Stderr(), 60))
	}
	return p.cmd.ProcessState.ExitCode()
}

// Stdout returns the standard output of the process and its children.
func (p *Process) Stdout() string { return p.readOutput("stdout") }

// Stderr returns the standard error of the process and its children.
func (p *Process) Stderr() string { return p.readOutput("stderr") }

// WaitForOutput waits for text to appear on either stream.
func (p *Process) WaitForOutput(text string) {
	p.t.Helper()
	WaitUntil(p.t, fmt.Sprintf("the output %q", text), func() error {
		isRunning := p.IsRunning()
		if strings.Contains(p.Stdout(), text) || strings.Contains(p.Stderr(), text) {
			return nil
		}
		if !isRunning {
			p.t.Fatalf("%q exited with %d and never printed %q", p.Args, p.Wait(), text)
		}
		return fmt.Errorf("%q has not printed it", p.Args)
	})
}

func (p *Process) readOutput(stream string) string {
	p.t.Helper()
	text, err := os.ReadFile(filepath.Join(p.dir, stream))
	requireNoError(p.t, err)
	return string(text)
}

func getLastLines(text string, lineCount int) string {
	lines := slices.Collect(strings.Lines(text))
	return strings.Join(lines[max(0, len(lines)-lineCount):], "")
}

// WaitForPage polls url until the response has the given status and contains text. It returns
// the body.
func WaitForPage(t testing.TB, url string, status int, text string) (page string) {
	t.Helper()
	WaitUntil(t, url, func() error {
		response, err := http.Get(url)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		page = string(body)
		if err == nil && (response.StatusCode != status || !strings.Contains(page, text)) {
			return fmt.Errorf("%s: %.200s", response.Status, page)
		}
		return err
	})
	return page
}
