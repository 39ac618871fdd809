package supervise

import (
	"bytes"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

func TestRunPropagatesExitCode(t *testing.T) {
	for script, code := range map[string]int{"true": 0, "exit 42": 42, "kill -KILL $$": 137, "kill -TERM $$": 143} {
		startSupervised(t.Context(), t, script, 0, Lease{}).expectResult(Result{Code: code})
	}
}

func TestRunForwardsStreamsArgumentsEnvironmentAndFiles(t *testing.T) {
	t.Setenv("KEPT", "kept")
	t.Setenv("CHANGED", "old")
	t.Setenv("REMOVED", "old")
	t.Setenv("GOMAXPROCS", "7")
	extra, w := newOutput(t)
	var stdout, stderr bytes.Buffer
	script := `cat; printf '|%s' "$1" $KEPT $CHANGED ${REMOVED-unset} $GOMAXPROCS; echo err >&2; echo extra >&3`
	p := must(Prepare(Command{
		Args:  append(buildShellArgs(script), "sh", "a \xff $b"),
		Stdin: strings.NewReader("in"), Stdout: &stdout, Stderr: &stderr, ExtraFiles: []*os.File{w},
	}))
	w.Close()
	result := must(p.Run(t.Context(), Lease{}, "CHANGED=new", "REMOVED"))
	if result != (Result{}) || stdout.String() != "in|a \xff $b|kept|new|unset|7" || stderr.String() != "err\n" {
		t.Fatalf("got %+v, stdout %q, stderr %q", result, &stdout, &stderr)
	}
	extra.expectLine("extra")
	extra.expectEOF()
}

func TestRunForwardsOnlyInheritedDescriptors(t *testing.T) {
	extra, w := newOutput(t)
	script := `echo three >&3; echo five >&5; for fd in 4 6 7 8 9; do (true >&$fd) 2>/dev/null && echo "$fd is open"; done; true`
	wrapper := startWrapper(t, "unleased", script, w, nil, w)
	w.Close()
	extra.expectLine("three")
	extra.expectLine("five")
	wrapper.expectEOF()
	wrapper.expectExit(0)
}

func TestRunInvalidExecutableReturnsStartError(t *testing.T) {
	writeScript := func(text string, mode os.FileMode) string {
		path := filepath.Join(t.TempDir(), "job")
		if err := os.WriteFile(path, []byte(text), mode); err != nil {
			t.Fatal(err)
		}
		return path
	}
	for _, test := range []struct {
		name, text string
		code       int
		failsCheck bool
	}{
		{"no-such-command", "full path", 127, true},
		{"/no/such/file", "no such file", 127, true},
		{writeScript("#!/bin/sh\n", 0o644), "permission denied", 126, true},
		{t.TempDir(), "is a directory", 126, true},
		{writeScript("#!/no/such/shell\n", 0o755), "#! line", 127, false},
		{writeScript("echo hi\n", 0o755), "#!/bin/sh", 126, false},
	} {
		if failsCheck := Check([]string{test.name}) != nil; failsCheck != test.failsCheck {
			t.Errorf("%s: Check failed is %v, expected %v", test.name, failsCheck, test.failsCheck)
		}
		p, err := Prepare(Command{Args: []string{test.name}})
		if err == nil {
			_, err = p.Run(t.Context(), Lease{})
		}
		var startErr *StartError
		if !errors.As(err, &startErr) || startErr.ExitCode() != test.code || !strings.Contains(err.Error(), test.text) {
			t.Errorf("%s: got %v, expected code %d and %q", test.name, err, test.code, test.text)
		}
	}
}

func TestRunAfterCloseCancelOrLeaseLossStartsNoChild(t *testing.T) {
	out, w := newOutput(t)
	prepare := func() *Process { return must(Prepare(Command{Args: buildShellArgs("echo ran"), Stdout: w})) }
	p := prepare()
	p.Close()
	p.Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := prepare().Run(ctx, Lease{}); !errors.Is(err, context.Canceled) {
		t.Errorf("cancelled beforehand: %v", err)
	}
	expiringLease := Lease{TTL: time.Minute, Remaining: func() time.Duration { return time.Second }}
	if result := must(prepare().Run(t.Context(), expiringLease)); !result.Lost {
		t.Errorf("expiring lease: %+v", result)
	}
	w.Close()
	out.expectEOF()
}

func TestRunCancelAllowsGracefulExit(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	r := startSupervised(ctx, t, `trap 'sleep 0.3; echo drained; exit 3' TERM; echo ready; `+idleScript, time.Minute, Lease{})
	r.expectLine("ready")
	cancel()
	r.expectLine("drained")
	r.expectResult(Result{Code: 3})
}

func TestRunIgnoredSIGTERMKillsAfterGracePeriod(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	r := startSupervised(ctx, t, `trap '' TERM; echo ready; sleep 60`, 200*time.Millisecond, Lease{})
	r.expectLine("ready")
	start := time.Now()
	cancel()
	r.expectResult(Result{Code: 137, Killed: true})
	if elapsed := time.Since(start); elapsed < 200*time.Millisecond {
		t.Fatalf("killed after only %v", elapsed)
	}
}

func TestRunExpiringLeaseTerminatesAndLostLeaseKills(t *testing.T) {
	var remaining atomic.Int64
	remaining.Store(int64(50 * time.Second))
	lease := Lease{TTL: time.Minute, Remaining: func() time.Duration { return time.Duration(remaining.Load()) }}
	r := startSupervised(t.Context(), t, `trap 'echo term' TERM; echo ready; `+idleScript, time.Minute, lease)
	r.expectLine("ready")
	remaining.Store(int64(11 * time.Second))
	r.expectLine("term")
	remaining.Store(0)
	r.expectResult(Result{Code: 137, Lost: true, Killed: true})
	r.expectEOF()
}

func TestRunForwardsWrapperGroupSignalsOnce(t *testing.T) {
	w := startWrapper(t, "unleased", `for s in INT TERM HUP QUIT USR1 USR2; do trap "echo $s" $s; done
		trap 'exit 9' WINCH; ulimit -c 0; echo ready; `+idleScript)
	w.expectLine("ready")
	for name, sig := range map[string]syscall.Signal{
		"INT": syscall.SIGINT, "TERM": syscall.SIGTERM, "HUP": syscall.SIGHUP,
		"QUIT": syscall.SIGQUIT, "USR1": syscall.SIGUSR1, "USR2": syscall.SIGUSR2,
	} {
		w.signalGroup(sig)
		w.expectLine(name)
	}
	w.signalGroup(syscall.SIGWINCH)
	w.expectEOF()
	w.expectExit(9)
}

func TestRunHandledSignalIsNotForwarded(t *testing.T) {
	out, w := newOutput(t)
	p := must(Prepare(Command{
		Args:   buildShellArgs(`trap 'echo USR1' USR1; trap 'exit 9' USR2; echo ready; ` + idleScript),
		Stdout: w, HandledSignals: []os.Signal{syscall.SIGUSR1},
	}))
	w.Close()
	r := supervisedRun{out, make(chan Result, 1)}
	go func() { r.result <- must(p.Run(t.Context(), Lease{})) }()
	r.expectLine("ready")
	_, _ = syscall.Kill(os.Getpid(), syscall.SIGUSR1), syscall.Kill(os.Getpid(), syscall.SIGUSR2)
	r.expectResult(Result{Code: 9})
	r.expectEOF()
}

func TestRunIgnoredSIGHUPIsInherited(t *testing.T) {
	w := startProcess(t, append(buildShellArgs(`trap '' HUP; exec "$0" unleased 'kill -HUP $$; echo survived'`), must(os.Executable())))
	w.expectLine("survived")
	w.expectExit(0)
}

func TestRunCancelStopsConcurrentChildren(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var runs []supervisedRun
	for range 32 {
		runs = append(runs, startSupervised(ctx, t, `echo ready; exec sleep 60`, 0, Lease{}))
	}
	for _, r := range runs {
		r.expectLine("ready")
	}
	cancel()
	for _, r := range runs {
		r.expectResult(Result{Code: 143})
	}
}

func BenchmarkRunTrue(b *testing.B) {
	b.Run("supervised", func(b *testing.B) {
		for b.Loop() {
			must(must(Prepare(Command{Args: []string{"true"}})).Run(b.Context(), Lease{}))
		}
	})
	b.Run("direct", func(b *testing.B) {
		for b.Loop() {
			if err := exec.Command("true").Run(); err != nil {
				b.Fatal(err)
			}
		}
	})
}
