package supervise

import (
	"encoding/gob"
	"io"
	"os"
	"strconv"
	"syscall"
	"time"
)

// initializationDelay is how long an appointed process defers the initialization that a report needs. A
// short command ends before it, and the failover of a long one does not wait for it.
const initializationDelay = 25 * time.Millisecond

// provenAppointments is nil except in a guardian or a witness. It receives when the wrapper and its
// trees have exited.
var provenAppointments chan *Appointment

// init runs a guardian, a witness or an observer, and then returns only in an appointed process. This
// package does not import net, so it is initialized before gRPC and the servers. Skipping their
// initialization shortens the start of every command, and shrinks every other guardian.
func init() {
	if len(os.Args) == 1 && os.Args[0] == observerName {
		runObserver()
	}
	if len(os.Args) < 3 || os.Args[0] != guardianName && os.Args[0] != witnessName {
		return
	}
	provenAppointments = make(chan *Appointment, 1)
	appointed := make(chan struct{})
	go func() {
		appointment := serveWrapper(appointed)
		if appointment == nil {
			os.Exit(0)
		}
		provenAppointments <- appointment
	}()
	<-appointed
	time.Sleep(initializationDelay)
}

// Main must be called first in main. In an appointed process it never returns, and calls reportExit once
// the wrapper and its trees have exited. As PID 1 it starts reaping orphans.
func Main(reportExit func(*Appointment)) {
	if provenAppointments != nil {
		appointment := <-provenAppointments
		closeStandardStreams()
		reportExit(appointment)
		os.Exit(0)
	}
	if os.Getpid() == 1 {
		startOrphanReaper()
	}
}

// serveWrapper is the main function of a guardian or a witness. If it receives an appointment, it closes
// appointed, and returns the appointment once the wrapper and its trees are proven to have exited.
func serveWrapper(appointed chan<- struct{}) *Appointment {
	// Signals for the child arrive as requests. Discard signals that are sent directly to this process,
	// for example by a service manager that signals every process.
	CatchSignals()
	requests, reports := receiveMessages[request](openInheritedPipe(os.Args[1])), gob.NewEncoder(openInheritedPipe(os.Args[2]))
	setup := (<-requests).Setup
	if setup == nil {
		return nil
	}
	isAppointed := setup.Appointment != nil && adoptsOrphans
	if isAppointed {
		close(appointed)
	}
	if os.Args[0] == guardianName {
		runGuardian(setup.TreeID, requests, reports)
	} else if !waitForTrees(os.Stdin) {
		return nil
	}
	if !isAppointed {
		return nil
	}
	for isOpen := true; isOpen; {
		_, isOpen = <-requests
	}
	if !waitForWrapperExit(setup.WrapperPID) {
		return nil
	}
	return setup.Appointment
}

// runGuardian returns when the command's tree has exited, or can no longer be started.
func runGuardian(treeID int64, requests <-chan request, reports *gob.Encoder) {
	events := io.Discard
	if treeID != 0 {
		events = openInheritedPipe(os.Args[3])
	}
	// A write fails only if its reader has exited, and the tree must be supervised regardless.
	result := report{Done: true}
	if launchRequest, ok := <-requests; ok {
		result = superviseTree(launchRequest, requests, func(child int) { _ = reports.Encode(report{ChildPID: child}) })
	}
	_ = writeTreeEvent(events, -treeID) // first, because the wrapper kills the guardian when it has the result
	_ = reports.Encode(result)
}

func openInheritedPipe(arg string) *os.File {
	fd, err := strconv.Atoi(arg)
	if err != nil {
		os.Exit(2)
	}
	syscall.CloseOnExec(fd)
	_ = syscall.SetNonblock(fd, true) // An optimization: a blocking read would occupy a thread.
	return os.NewFile(uintptr(fd), "wrapper")
}
