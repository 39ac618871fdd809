package supervise

import (
	"errors"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doyen/doyen/proto/leasetime"
)

// stopDelay is the time allowed for the wrapper to stop after a stop signal.
const stopDelay = 100 * time.Millisecond

// terminal implements job control for the child, whose process group the user's shell does not manage.
//
// The child's group becomes the foreground group only after it stops on SIGTTIN or SIGTTOU. An earlier
// switch would move the rest of a pipeline to the background, and hide Ctrl-C from a script that runs
// the wrapper.
type terminal struct {
	jobControlEnabled        bool
	wrapperGroup, childGroup int

	childInForeground bool
	suspendedAt       time.Duration // when the wrapper was suspended with the child, or zero
}

// handleChildStop moves a child that needs the terminal to the foreground. After Ctrl-Z, or if the
// whole job is in the background, it suspends the wrapper too, so that the shell sees a stopped job,
// unless stopping is true.
func (t *terminal) handleChildStop(sig syscall.Signal, stopping bool) {
	if !t.jobControlEnabled {
		return
	}
	needsTerminal := sig == syscall.SIGTTIN || sig == syscall.SIGTTOU
	withTerminal(func(tty, foreground int) {
		switch {
		case needsTerminal && (foreground == t.wrapperGroup || foreground == t.childGroup):
			t.childInForeground = true
			setForeground(tty, t.childGroup)
			_ = syscall.Kill(-t.childGroup, syscall.SIGCONT)
		case stopping:
		case needsTerminal:
			t.suspendWrapper(sig)
		case foreground == t.childGroup:
			t.restoreForeground()
			t.suspendWrapper(syscall.SIGTSTP)
		}
	})
}

func (t *terminal) suspendWrapper(sig syscall.Signal) {
	// In a container the group may be 1, or 0 if it is outside the PID namespace.
	// kill(2) reads -1 as every process, and 0 as the guardian's own group.
	if t.wrapperGroup > 1 {
		_ = syscall.Kill(-t.wrapperGroup, sig)
	}
	t.suspendedAt = leasetime.Uptime()
}

// resumeChild continues a suspended child if heartbeatTime shows that the wrapper is running: it was
// resumed, or its process group is orphaned and it never stopped.
func (t *terminal) resumeChild(heartbeatTime time.Duration) {
	if t.suspendedAt != 0 && heartbeatTime > t.suspendedAt+stopDelay {
		t.suspendedAt = 0
		_ = syscall.Kill(-t.childGroup, syscall.SIGCONT)
	}
}

// restoreForeground returns the terminal to the wrapper's process group, unless a shell has changed
// the foreground group in the meantime.
func (t *terminal) restoreForeground() {
	if !t.childInForeground {
		return
	}
	t.childInForeground = false
	withTerminal(func(tty, foreground int) {
		if foreground == t.childGroup || errors.Is(syscall.Kill(-foreground, 0), syscall.ESRCH) {
			setForeground(tty, t.wrapperGroup)
		}
	})
}

// HasTerminal reports whether the process has a controlling terminal.
func HasTerminal() (found bool) {
	withTerminal(func(int, int) { found = true })
	return found
}

// withTerminal calls callback with the controlling terminal and its foreground group, if there is one.
func withTerminal(callback func(tty, foreground int)) {
	tty, err := unix.Open("/dev/tty", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(tty)
	if foreground, err := unix.IoctlGetInt(tty, unix.TIOCGPGRP); err == nil {
		callback(tty, foreground)
	}
}

func setForeground(tty, group int) {
	// TIOCSPGRP raises SIGTTOU in a background process such as the guardian. The child has already
	// started, so it does not inherit the disposition.
	signal.Ignore(syscall.SIGTTOU)
	_ = unix.IoctlSetPointerInt(tty, unix.TIOCSPGRP, group) // fails only if the group or terminal no longer exists
}
