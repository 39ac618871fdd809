package supervise

import (
	"os"
	"os/signal"
	"runtime"
	"slices"
	"syscall"
)

// observerName is the argv[0] of a signal observer.
const observerName = "signal-observer"

// signalObserver is an idle member of the child's process group. A stop signal to that group, such
// as Ctrl-C while the child is in the foreground, reaches neither the wrapper nor the guardian, so
// the guardian reads it from the observer's exit status.
type signalObserver struct {
	pid   int      // 0 if no observer is running
	stdin *os.File // the observer exits when stdin is closed
}

// runObserver is the observer's main function. The kernel prefers to deliver a signal to the main
// thread, so a pending signal is handled before Read returns.
func runObserver() {
	runtime.LockOSThread()
	_, _ = os.Stdin.Read(make([]byte, 1)) // Read returns at EOF.
	syscall.Exit(0)
}

// startObserver starts an observer in group. On failure it returns the zero value, and the command
// runs without an observer.
func startObserver(group int) signalObserver {
	path, pathErr := findSelfExecutable()
	reader, writer, err := os.Pipe()
	if pathErr != nil || err != nil {
		return signalObserver{}
	}
	defer reader.Close()
	// The observer inherits the ignored disposition. If job control stopped the observer before its
	// exec, ForkExec would block.
	signal.Ignore(syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU)
	pid, _ := syscall.ForkExec(path, []string{observerName}, &syscall.ProcAttr{ // On error, pid is 0.
		Env:   os.Environ(),
		Files: slices.Repeat([]uintptr{reader.Fd()}, 3),
		Sys:   &syscall.SysProcAttr{Setpgid: true, Pgid: group},
	})
	return signalObserver{pid, writer}
}

// stopObserver ends the observer and records its exit status.
func (g *guardian) stopObserver() {
	g.observer.stdin.Close()
	_ = syscall.Kill(g.observer.pid, syscall.SIGCONT)
	var status syscall.WaitStatus
	_, _ = syscall.Wait4(g.observer.pid, &status, syscall.WUNTRACED, nil) // On error, status is a normal exit.
	g.recordObserverStatus(status)
}

// recordObserverStatus sets stopSignal, unless the guardian itself is stopping the tree.
func (g *guardian) recordObserverStatus(status syscall.WaitStatus) {
	if status.Stopped() {
		return
	}
	g.observer.pid = 0
	sig := status.Signal()
	if status.ExitStatus() == 2 { // the Go runtime's response to SIGQUIT
		sig = syscall.SIGQUIT
	}
	if !g.state.stopping && slices.Contains(stopSignals, sig) {
		g.stopSignal = sig
	}
}
