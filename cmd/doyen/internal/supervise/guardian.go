package supervise

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/doyen/doyen/proto/leasetime"
)

// guardianName is the guardian's argv[0]. It omits "doyen", so that `pkill -f doyen` does not kill
// the guardians.
const guardianName = "lease-guardian"

// killReportDelay is how long a process may survive SIGKILL before reportKillFailure is called.
const killReportDelay = time.Second

// guardian is the parent process of one child, and enforces the child's deadlines.
type guardian struct {
	childPID int // also the ID of the child's process group
	exitCode int
	state    stopState
	terminal terminal
	cgroup   *cgroup // nil unless a cgroup is delegated

	observer   signalObserver
	stopSignal syscall.Signal // the stop signal that terminated the observer, or 0

	groupEmpty       bool                    // the child's process group is empty, so its ID may have been reused
	terminatedGroups map[int]bool            // process groups that were sent SIGTERM
	forwardedSignals map[syscall.Signal]bool // signals that were forwarded to the child
}

// superviseTree starts the child that launchRequest describes, and returns when its tree has exited.
func superviseTree(launchRequest request, requests <-chan request, onStart func(child int)) report {
	defer os.RemoveAll(launchRequest.Launch.TempDirectory) //nolint:errcheck // What is left is harmless.
	treeCgroup := createCgroup()
	defer treeCgroup.remove()
	if leasetime.Uptime() >= launchRequest.Deadlines.Term {
		return report{Done: true, Result: Result{Code: signalExitCode(syscall.SIGTERM), Lost: true}}
	}
	childSignals := make(chan os.Signal, 1)
	signal.Notify(childSignals, syscall.SIGCHLD)
	child, err := launchRequest.Launch.startChild(treeCgroup)
	if err != nil {
		errno := syscall.EINVAL
		errors.As(err, &errno)
		return report{Done: true, StartErrno: errno}
	}
	onStart(child)
	g := guardian{
		childPID:         child,
		state:            stopState{deadlines: launchRequest.Deadlines, grace: launchRequest.Grace},
		terminal:         terminal{jobControlEnabled: launchRequest.Launch.AllowTerminal, wrapperGroup: launchRequest.Launch.WrapperGroup, childGroup: child},
		cgroup:           treeCgroup,
		terminatedGroups: map[int]bool{},
		forwardedSignals: map[syscall.Signal]bool{},
	}
	if launchRequest.Launch.ObserveSignals {
		g.observer = startObserver(child)
	}
	timedOut := g.waitForTree(requests, childSignals)
	if timedOut {
		g.killTree(requests, childSignals)
	}
	g.terminal.restoreForeground()
	return report{Done: true, Result: Result{Code: g.exitCode, Lost: g.state.leaseLost, Killed: timedOut, StopSignal: g.stopSignal}}
}

func (l *launchSpec) startChild(treeCgroup *cgroup) (int, error) {
	if err := adoptOrphans(); err != nil {
		return 0, err
	}
	// Shells ignore SIGTTIN and SIGTTOU inside $(...). A child that inherited this disposition would get
	// EIO from the terminal instead of stopping. A caught signal is reset to its default in the child.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGTTIN, syscall.SIGTTOU)
	attributes := &syscall.ProcAttr{
		Env:   l.Env,
		Files: []uintptr{0, 1, 2}, // other descriptors are inherited with the same numbers
		Sys:   buildChildAttributes(treeCgroup),
	}
	killGroupOnExit := prepareGroupKill()
	child, err := syscall.ForkExec(l.Path, l.Args, attributes)
	if err != nil && treeCgroup != nil { // A seccomp filter may deny clone3, which UseCgroupFD requires.
		attributes.Sys = buildChildAttributes(nil)
		child, err = syscall.ForkExec(l.Path, l.Args, attributes)
	}
	if err == nil {
		killGroupOnExit(child)
	}
	for i := range l.ExtraFileCount {
		syscall.Close(firstExtraFD + i) // so that the peer reads EOF when the child closes its descriptor
	}
	return child, err
}

// waitForTree returns false when every process of the tree has exited, and true
// when the grace period or the lease ends first.
func (g *guardian) waitForTree(requests <-chan request, childSignals <-chan os.Signal) (timedOut bool) {
	for g.reapChildren() {
		now := leasetime.Uptime()
		nextAction, next := g.state.selectAction(now)
		if nextAction == actionKill {
			return true
		}
		if g.state.stopping {
			g.terminateGroups()
		}
		select {
		case <-time.After(min(next-now, 2*maxHeartbeatInterval)): // Go's timers do not advance during system suspend.
		case <-childSignals:
		case req, open := <-requests:
			if open {
				g.applyRequest(req)
			} else {
				g.state.stopRequested, requests = true, nil
			}
		}
	}
	return false
}

func (g *guardian) applyRequest(req request) {
	g.state.deadlines, g.state.grace = req.Deadlines, req.Grace
	g.state.stopRequested = g.state.stopRequested || req.Stop
	if req.SentAt < req.Deadlines.Term {
		g.terminal.resumeChild(req.SentAt)
	}
	if req.Signal != 0 {
		g.forwardSignal(req.Signal)
	}
}

func (g *guardian) forwardSignal(sig syscall.Signal) {
	g.forwardedSignals[sig] = true
	switch exited := g.state.childExited; {
	case exited && (sig == syscall.SIGINT || sig == syscall.SIGTERM):
		g.state.stopRequested = true
	case exited, sig == syscall.SIGINT, sig == syscall.SIGQUIT, sig == syscall.SIGWINCH:
		g.signalGroup(sig) // A terminal signals the whole process group.
	default:
		_ = syscall.Kill(g.childPID, sig) // Like kill(1), signal only the child: its descendants may not handle sig.
	}
}

// signalGroup sends sig to the child's process group, and to the child if it has left the group.
func (g *guardian) signalGroup(sig syscall.Signal) {
	if !g.groupEmpty {
		_ = syscall.Kill(-g.childPID, sig)
	}
	if g.state.childExited {
		return
	}
	if group, err := syscall.Getpgid(g.childPID); err == nil && group != g.childPID {
		_ = syscall.Kill(g.childPID, sig)
	}
}

// terminateGroups sends SIGTERM, once each, to the process groups of the child and of adopted
// orphans. Any other group has a parent process in the tree that can stop it. SIGCONT follows,
// because a stopped process cannot handle SIGTERM.
func (g *guardian) terminateGroups() {
	if !g.terminatedGroups[g.childPID] {
		g.terminatedGroups[g.childPID] = true
		g.signalGroup(syscall.SIGTERM)
		g.signalGroup(syscall.SIGCONT)
	}
	for _, pid := range listChildren() {
		group, err := syscall.Getpgid(pid)
		// Skip groups 0 and 1: kill(2) interprets 0 as the caller's group, and -1 as every process.
		if err != nil || pid == g.childPID || group <= 1 || group == g.terminal.wrapperGroup || g.terminatedGroups[group] {
			continue
		}
		g.terminatedGroups[group] = true
		_ = syscall.Kill(-group, syscall.SIGTERM)
		_ = syscall.Kill(-group, syscall.SIGCONT)
	}
}

// reapChildren reaps exited children, and reports whether any process of the tree remains.
func (g *guardian) reapChildren() bool {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG|syscall.WUNTRACED, nil)
		switch exited := g.state.childExited; {
		case pid == 0 && exited && g.observer.pid != 0 && len(listChildren()) <= 1: // Only the observer remains.
			g.stopObserver()
		case pid <= 0:
			g.groupEmpty = g.groupEmpty || exited && errors.Is(syscall.Kill(-g.childPID, 0), syscall.ESRCH)
			return !errors.Is(err, syscall.ECHILD) || !adoptsOrphans && !g.groupEmpty
		case pid == g.observer.pid:
			g.recordObserverStatus(status)
		case exited && status.Stopped():
			if group, _ := syscall.Getpgid(pid); group == g.childPID { // On error, group is -1.
				g.terminal.handleChildStop(status.StopSignal(), g.state.stopping)
			}
		case exited || pid != g.childPID:
		case status.Exited() || status.Signaled():
			g.recordChildExit(status)
		default:
			g.terminal.handleChildStop(status.StopSignal(), g.state.stopping)
		}
	}
}

// recordChildExit starts the descendants' grace period. They get SIGTERM only if the child received
// a stop signal: otherwise they may still be writing the command's output.
func (g *guardian) recordChildExit(status syscall.WaitStatus) {
	g.state.childExited, g.exitCode = true, status.ExitStatus()
	if status.Signaled() {
		g.exitCode = signalExitCode(status.Signal())
	}
	if g.forwardedSignals[syscall.SIGINT] || g.forwardedSignals[syscall.SIGTERM] || status.Signaled() && g.forwardedSignals[status.Signal()] {
		g.state.stopRequested = true
	}
}

// killTree returns when no process remains. It loops because a process may fork between being listed
// and being killed.
func (g *guardian) killTree(requests <-chan request, childSignals <-chan os.Signal) {
	reportTimer := time.After(killReportDelay)
	for backoff := time.Millisecond; ; backoff = min(2*backoff, maxHeartbeatInterval) {
		g.cgroup.kill()
		g.signalGroup(syscall.SIGKILL)
		failure := killDescendants()
		if !g.reapChildren() {
			return
		}
		select {
		case <-childSignals:
		case <-time.After(backoff):
		case <-reportTimer:
			signal.Ignore(syscall.SIGTTOU) // The guardian writes from a background process group.
			reportKillFailure(failure)
		case _, open := <-requests: // Drain requests, because a full pipe would block the wrapper.
			if !open {
				requests = nil
			}
		}
	}
}

// reportKillFailure writes to standard error without blocking. cause may be nil. The guardian writes
// the message itself, because the wrapper may have exited.
func reportKillFailure(cause error) {
	if cause == nil {
		cause = errors.New("a process has not exited")
	}
	message := fmt.Appendf(nil, "doyen: SIGKILL failed to end the command's process tree (%v); it can overlap the next holder, so end it manually\n", cause)
	// Unlike os.Stderr.Write, syscall.Write does not terminate the process on EPIPE.
	go func() { _, _ = syscall.Write(syscall.Stderr, message) }()
}
