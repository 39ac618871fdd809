// Package supervise runs a command so that its whole process tree exits before its lease can be
// reassigned. It manages processes, signals, the terminal and a temporary directory, and has no
// dependency on the cluster.
//
// There are three processes, each in its own process group, so that stopping or killing one group
// leaves another running:
//
//	wrapper    the caller: holds the lease and keeps sending deadlines
//	guardian   this binary, re-executed: enforces the last deadlines that it received
//	child      the command and its descendants
//
// A command has finished when every process of its tree has exited. The grace period starts at the
// child's exit or at SIGTERM, whichever is first. Processes that remain at its end get SIGKILL.
//
// If the guardian is killed, Linux kills the child's process group and the wrapper kills the rest.
// These processes can survive:
//
//   - processes that the user may not signal, unless a cgroup is delegated; Run
//     reports those and waits for them
//   - descendants outside the child's group, if wrapper and guardian both die; in
//     a delegated cgroup, the next guardian there kills them before it starts
//   - likewise descendants in the child's group, if both die after the child's exec
//     and before the guardian's next two fcntl calls; see prepareGroupKill
//   - on macOS, descendants outside the child's group, and the whole tree if
//     wrapper and guardian both die
//
// On Linux, a guardian with an Appointment, or a Witness, reports when the wrapper and its trees have
// exited. On macOS neither does, because no process can prove that a tree has exited.
//
// The wrapper must start no other processes after its first Prepare: they would be indistinguishable
// from the orphans of a killed guardian.
package supervise

import (
	"encoding/gob"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// DefaultGrace is the grace period if neither Command.GracePeriod nor Lease.HandoffTimeout is set.
const DefaultGrace = 10 * time.Second

// Command configures the child process.
type Command struct {
	// Args is the program, looked up in PATH, and its arguments.
	Args []string

	// The streams and ExtraFiles are as in exec.Cmd: nil is the null device,
	// and extra files start at descriptor 3. The caller may close its extra
	// files once Prepare returns. Only a child with a Stdin may use the terminal
	// for input, so leave it nil when several run at once.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	ExtraFiles     []*os.File

	// GracePeriod is the maximum time from Run's SIGTERM, or from the child's exit, to SIGKILL. An expiring
	// lease shortens it. Zero selects Lease.HandoffTimeout if that is set, and otherwise DefaultGrace.
	GracePeriod time.Duration

	// HandledSignals are not forwarded. A caller that cancels Run's context on a signal must list the
	// signal here; otherwise the child is signalled twice.
	HandledSignals []os.Signal

	// TempDirectory, if set, is removed by the guardian after the tree exits, so that it is removed even
	// if the wrapper is killed.
	TempDirectory string

	// ObserveSignals makes Result.StopSignal also report a stop signal that was sent to the child's
	// process group. It starts one additional process, the signalObserver.
	ObserveSignals bool

	// Appointment, if set, makes the guardian the wrapper's witness from Prepare until Close, which Run
	// then does not call. The wrapper must run no other command.
	Appointment *Appointment

	// Witness, if set, does not report while this command's tree may be running.
	Witness *Witness
}

// Process is a started guardian that can run its command once. It is not safe for concurrent use.
type Process struct {
	command  Command
	path     string
	guardian *exec.Cmd
	signals  chan os.Signal // subscribed in Prepare, so that no signal is lost just before Run

	requestPipe, reportPipe *os.File
	requestEncoder          *gob.Encoder
	treeID                  int64 // identifies the tree to Command.Witness
	closeOnce               sync.Once
}

// Prepare checks the command, failing with a *StartError if it cannot be run, and starts its
// guardian. Call Prepare before acquiring the lease, so that guardian startup overlaps the
// acquisition, and then call Run or Close.
func Prepare(c Command) (*Process, error) {
	path, err := findExecutable(c.Args)
	if err != nil {
		return nil, err
	}
	p := &Process{command: c, path: path, signals: make(chan os.Signal, len(forwardableSignals))}
	if err := p.start(guardianName); err != nil {
		return nil, fmt.Errorf("cannot start the guardian process for %q: %w", c.Args[0], err)
	}
	subscribeSignals(p.signals, c.HandledSignals)
	return p, nil
}

// start executes this binary with name as its argv[0], and sends it the setup request.
func (p *Process) start(name string) error {
	if err := p.executeSelf(name); err != nil {
		p.requestPipe.Close()
		p.reportPipe.Close()
		return err
	}
	if w := p.command.Witness; w != nil {
		p.treeID = w.lastTreeID.Add(1)
	}
	setup := &setupSpec{WrapperPID: os.Getpid(), Appointment: p.command.Appointment, TreeID: p.treeID}
	_ = p.requestEncoder.Encode(request{Setup: setup}) // Run detects the guardian's exit as EOF on the report pipe.
	return nil
}

func (p *Process) executeSelf(name string) error {
	self, err := findSelfExecutable()
	if err != nil {
		return err
	}
	var requests, reports *os.File
	requests, p.requestPipe, err = os.Pipe()
	if err != nil {
		return err
	}
	defer requests.Close()
	p.reportPipe, reports, err = os.Pipe()
	if err != nil {
		return err
	}
	defer reports.Close()
	p.requestEncoder = gob.NewEncoder(p.requestPipe)

	p.guardian = &exec.Cmd{
		Path:        self,
		Args:        []string{name},
		Env:         []string{"GOMAXPROCS=1"}, // the child's environment is in the launch request
		Stdin:       p.command.Stdin,
		Stdout:      p.command.Stdout,
		Stderr:      p.command.Stderr,
		SysProcAttr: &syscall.SysProcAttr{Setpgid: true},
	}
	// The pipes must not replace a descriptor that the wrapper inherited, such as a shell's 3>file,
	// because the child expects that descriptor at the same number.
	files := slices.Clone(p.command.ExtraFiles)
	pipes := []*os.File{requests, reports}
	if w := p.command.Witness; w != nil {
		pipes = append(pipes, w.events)
	}
	for _, pipe := range pipes {
		for isInherited(firstExtraFD + len(files)) {
			fd, err := unix.FcntlInt(uintptr(firstExtraFD+len(files)), unix.F_DUPFD_CLOEXEC, firstExtraFD)
			if err != nil {
				return err
			}
			file := os.NewFile(uintptr(fd), "inherited")
			defer file.Close()
			files = append(files, file)
		}
		p.guardian.Args = append(p.guardian.Args, strconv.Itoa(firstExtraFD+len(files)))
		files = append(files, pipe)
	}
	p.guardian.ExtraFiles = files
	return startRegistered(p.guardian)
}

const firstExtraFD = 3

func isInherited(fd int) bool {
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
	return err == nil && flags&unix.FD_CLOEXEC == 0
}

// Close kills the guardian and waits for it. It is idempotent, and may be called after Run.
func (p *Process) Close() {
	p.closeOnce.Do(func() {
		// The guardian has no children here, so it can be killed even during startup.
		_ = p.guardian.Process.Kill()
		_ = p.guardian.Wait()
		unregisterGuardian(p.guardian.Process.Pid)
		p.requestPipe.Close()
		p.reportPipe.Close()
		signal.Stop(p.signals)
	})
}
