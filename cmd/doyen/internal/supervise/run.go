package supervise

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/doyen/doyen/proto/leasetime"
)

// forwardableSignals are the signals that the wrapper forwards. The child has its own process group,
// so it receives a signal to the wrapper's group only once.
var forwardableSignals = []os.Signal{
	syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT,
	syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGWINCH,
}

var stopSignals = []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT}

// subscribeSignals subscribes to forwardableSignals, minus except. It skips a signal that is ignored,
// as under nohup, so that the child inherits that disposition.
func subscribeSignals(signals chan<- os.Signal, except []os.Signal) {
	for _, sig := range forwardableSignals {
		if !signal.Ignored(sig) && !slices.Contains(except, sig) {
			signal.Notify(signals, sig)
		}
	}
}

// CatchSignals prevents forwardableSignals from terminating the process while no command runs, so that
// a reload SIGHUP does not terminate a standby. It cannot be undone.
func CatchSignals() { subscribeSignals(make(chan os.Signal, 1), nil) }

// Result describes how a child exited.
type Result struct {
	// Code is the exit code, or 128 plus the signal that ended the child.
	Code int

	// Lost is true if the lease neared expiry, so the child was stopped or never started. With no lease,
	// it is true if unleasedHeartbeatTimeout expired.
	Lost bool

	// Killed is true if the child or a descendant was still running at the end of the grace period or the
	// lease, and was sent SIGKILL. Code may still be 0.
	Killed bool

	// StopSignal is the last SIGINT, SIGTERM, SIGHUP or SIGQUIT that was forwarded
	// or observed (see Command.ObserveSignals), or 0. A child that handles one may
	// exit 0 with its work incomplete.
	StopSignal syscall.Signal
}

// Run runs the command and returns when its whole tree has exited, with or without an error.
// Descendants that outlive the child get the grace period to finish. Cancelling ctx sends SIGTERM to
// the child's process group, and SIGKILL to the tree after the grace period; that is an error only if
// ctx was cancelled before the call.
//
// The child gets the wrapper's environment, changed by env: NAME=value sets a
// variable and a bare NAME removes it.
func (p *Process) Run(ctx context.Context, lease Lease, env ...string) (Result, error) {
	if p.command.Appointment == nil {
		defer p.Close()
	}
	if err := ctx.Err(); err != nil {
		return Result{}, err
	}
	if lease.Remaining != nil && lease.TTL <= 0 {
		return Result{}, fmt.Errorf("a lease needs a positive TTL, not %v", lease.TTL)
	}
	for len(p.signals) > 0 { // Before the child starts, SIGINT and SIGTERM cancel the run; other signals are discarded.
		if sig := (<-p.signals).(syscall.Signal); sig == syscall.SIGINT || sig == syscall.SIGTERM {
			return Result{Code: signalExitCode(sig)}, nil
		}
	}

	p.command.Witness.recordTreeEvent(p.treeID)
	nextRequest := request{Launch: &launchSpec{
		Path:           p.path,
		Args:           p.command.Args,
		Env:            applyEnvChanges(os.Environ(), env),
		ExtraFileCount: len(p.command.ExtraFiles),
		WrapperGroup:   syscall.Getpgrp(),
		AllowTerminal:  p.command.Stdin != nil,
		TempDirectory:  p.command.TempDirectory,
		ObserveSignals: p.command.ObserveSignals,
	}}
	reports, cancelled, child := receiveMessages[report](p.reportPipe), ctx.Done(), 0
	var stopSignal syscall.Signal
	for {
		interval := p.sendRequest(nextRequest, lease)
		nextRequest = request{}
		select {
		case <-time.After(interval):
		case sig := <-p.signals:
			nextRequest.Signal = sig.(syscall.Signal)
			if slices.Contains(stopSignals, nextRequest.Signal) {
				stopSignal = nextRequest.Signal
			}
		case <-cancelled:
			nextRequest.Stop, cancelled = true, nil
		case r, alive := <-reports:
			switch {
			case !alive:
				return p.handleGuardianExit(child)
			case r.StartErrno != 0:
				err := &StartError{Name: p.command.Args[0], Err: r.StartErrno}
				return Result{Code: err.ExitCode()}, err
			case r.Done:
				r.Result.StopSignal = cmp.Or(stopSignal, r.Result.StopSignal)
				return r.Result, nil
			}
			child = r.ChildPID
		}
	}
}

// sendRequest sends req with current deadlines, and returns the interval until the next heartbeat.
func (p *Process) sendRequest(req request, lease Lease) (interval time.Duration) {
	req.SentAt = leasetime.Uptime()
	req.Grace = lease.resolveGrace(p.command.GracePeriod)
	req.Deadlines, interval = lease.computeDeadlines(req.SentAt, req.Grace)
	// A guardian in the stopped state would neither enforce deadlines nor read the pipe.
	_ = p.guardian.Process.Signal(syscall.SIGCONT)
	_ = p.requestEncoder.Encode(req) // Run detects the guardian's exit as EOF on the report pipe.
	return interval
}

func (p *Process) handleGuardianExit(child int) (Result, error) {
	killOrphanedTree(p.guardian.Process.Pid, child)
	p.command.Witness.recordTreeEvent(-p.treeID)
	p.Close()
	return Result{Code: signalExitCode(syscall.SIGKILL), Killed: true},
		fmt.Errorf("killed %q because its guardian process ended (%v); look for what killed that, such as a lack of memory",
			p.command.Args[0], p.guardian.ProcessState)
}

func signalExitCode(sig syscall.Signal) int { return 128 + int(sig) }
