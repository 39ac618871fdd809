package supervise

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	// testTimeout bounds each wait. It expires only in a failing test.
	testTimeout = 30 * time.Second

	// The test wrapper's lease is renewed while the wrapper runs. After the last heartbeat, SIGTERM is
	// sent in 2 s, and SIGKILL 1 s before the lease expires.
	wrapperTTL       = 20 * time.Second
	wrapperRemaining = 6 * time.Second

	exitLost, exitError = 76, 70

	// idleScript runs for 60 s, in short sleeps so that traps run promptly.
	idleScript = `i=0; while [ $i -lt 600 ]; do i=$((i+1)); sleep 0.1; done`
)

func TestMain(m *testing.M) {
	Main(nil) // No test here appoints a witness.
	if len(os.Args) > 2 && (os.Args[1] == "leased" || os.Args[1] == "unleased") {
		syscall.Exit(runTestWrapper(os.Args[1] == "leased", os.Args[2])) // os.Exit sleeps under the race detector
	}
	// Children must not inherit signals that nohup or a shell left ignored.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU)
	for _, sig := range []os.Signal{syscall.SIGINT, syscall.SIGHUP} {
		if signal.Ignored(sig) {
			signal.Notify(make(chan os.Signal, 1), sig)
		}
	}
	os.Exit(m.Run())
}

// runTestWrapper is a minimal substitute for the doyen command.
func runTestWrapper(leased bool, script string) int {
	command, lease := Command{Args: buildShellArgs(script), Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, GracePeriod: time.Second}, Lease{}
	command.ObserveSignals = os.Getenv("OBSERVE_SIGNALS") != ""
	if leased {
		command.GracePeriod, lease = time.Minute, Lease{TTL: wrapperTTL, Remaining: func() time.Duration { return wrapperRemaining }}
	}
	result, err := must(Prepare(command)).Run(context.Background(), lease)
	switch {
	case err != nil:
		fmt.Println(err)
		return exitError
	case result.Lost:
		return exitLost
	case command.ObserveSignals:
		fmt.Println("stop signal", int(result.StopSignal))
	}
	return result.Code
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func buildShellArgs(script string) []string { return []string{"sh", "-c", script} }

// output is a pipe that a process tree writes to. It reaches EOF when every process has exited.
type output struct {
	t     *testing.T
	file  *os.File
	lines *bufio.Reader
}

func newOutput(t *testing.T) (output, *os.File) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	return readOutput(t, r), w
}

func readOutput(t *testing.T, r *os.File) output {
	t.Cleanup(func() { r.Close() })
	if err := r.SetReadDeadline(time.Now().Add(testTimeout)); err != nil {
		t.Fatal(err)
	}
	return output{t, r, bufio.NewReader(r)}
}

func (o output) readLine() string {
	o.t.Helper()
	line, err := o.lines.ReadString('\n')
	if err != nil {
		o.t.Fatalf("failed to read a line after %q: %v", line, err)
	}
	return strings.TrimSpace(line)
}

func (o output) expectLine(line string) {
	o.t.Helper()
	if got := o.readLine(); got != line {
		o.t.Fatalf("got line %q, expected %q", got, line)
	}
}

func (o output) expectEOF() {
	o.t.Helper()
	if rest, err := io.ReadAll(o.lines); len(rest) > 0 || err != nil {
		o.t.Fatalf("expected EOF, got %q, %v", rest, err)
	}
}

// expectImmediateEOF checks for EOF without blocking: every writer must have exited already.
func (o output) expectImmediateEOF() {
	o.t.Helper()
	n, err := 0, error(nil)
	_ = must(o.file.SyscallConn()).Control(func(fd uintptr) { n, err = syscall.Read(int(fd), make([]byte, 1)) })
	if n != 0 || err != nil || o.lines.Buffered() > 0 {
		o.t.Fatalf("a process is still running, or wrote more: read returned %d, %v", n, err)
	}
}

// wrapper is a wrapper process that leads its own process group.
type wrapper struct {
	output
	cmd *exec.Cmd
}

func startWrapper(t *testing.T, kind, script string, extra ...*os.File) wrapper {
	return startProcess(t, []string{must(os.Executable()), kind, script}, extra...)
}

func startProcess(t *testing.T, args []string, extra ...*os.File) wrapper {
	out, w := newOutput(t)
	defer w.Close()
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = w, os.Stderr, extra
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	startCommand(t, cmd)
	return wrapper{out, cmd}
}

func startCommand(t *testing.T, cmd *exec.Cmd) {
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
}

func (w wrapper) signalGroup(sig syscall.Signal) {
	if err := syscall.Kill(-w.cmd.Process.Pid, sig); err != nil {
		w.t.Fatal(err)
	}
}

func (w wrapper) expectExit(code int) {
	w.t.Helper()
	timer := time.AfterFunc(testTimeout, func() { _ = w.cmd.Process.Kill() })
	defer timer.Stop()
	if err := w.cmd.Wait(); w.cmd.ProcessState.ExitCode() != code {
		w.t.Fatalf("the wrapper exited with %v, expected exit code %d", err, code)
	}
}

// supervisedRun is a script that the test process supervises.
type supervisedRun struct {
	output
	result chan Result
}

func startSupervised(ctx context.Context, t *testing.T, script string, grace time.Duration, lease Lease) supervisedRun {
	out, w := newOutput(t)
	defer w.Close()
	p := must(Prepare(Command{Args: buildShellArgs(script), Stdout: w, GracePeriod: grace}))
	r := supervisedRun{out, make(chan Result, 1)}
	go func() { r.result <- must(p.Run(ctx, lease)) }()
	return r
}

func (r supervisedRun) expectResult(expected Result) {
	r.t.Helper()
	select {
	case got := <-r.result:
		if got != expected {
			r.t.Fatalf("got %+v, expected %+v", got, expected)
		}
	case <-time.After(testTimeout):
		r.t.Fatal("Run did not return")
	}
}
