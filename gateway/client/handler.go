package client

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"time"
	"unicode"

	"github.com/doyen/doyen/gateway/client/internal/session"
	"github.com/doyen/doyen/proto/batch"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
)

const (
	// The partition of a failed handler is released after a backoff, which doubles
	// with each consecutive failure on any worker.
	minBackoff = 100 * time.Millisecond
	maxBackoff = 30 * time.Second
	// backoffResetDuration is the run time after which a failure gets minBackoff.
	backoffResetDuration = time.Minute
	// minRestartInterval limits the call rate of a handler that returns nil immediately.
	minRestartInterval = time.Second
)

var errPreviousHandlerRunning = errors.New("the handler for an earlier lease has not returned")

func computeBackoff(failureCount uint32, runDuration time.Duration) time.Duration {
	if runDuration >= backoffResetDuration {
		return minBackoff
	}
	return min(minBackoff<<min(failureCount, 16), maxBackoff)
}

// startHandler runs the handler for state on a new goroutine. It requires driver.mu. previous is
// the partition's last ownership if its handler has not finished, and otherwise nil. preparation may be nil.
func (w *worker) startHandler(state, previous *session.Ownership, preparation *session.Preparation) {
	p := &partitionOwnership{ownership: w.driver.newOwnership(state), worker: w}
	if preparation != nil {
		p.preparation = preparation.Handle.(*Preparation)
		p.preparation.cancelCall(errMoveGranted)
	}
	p.workContext.parent, p.holdingContext.parent = w.valuesContext, w.valuesContext
	p.handlerDone = make(chan struct{})
	var previousDone chan struct{}
	if previous != nil {
		previousDone = previous.Handle.(*ownership).handlerDone
	}
	go p.runHandler(p.workContext.getContext(), previousDone) // runCallbacks waits for FinishHandler
}

// runHandler calls the handler, and then releases the partition. It waits for
// previousDone, so that a worker never runs two handlers for one partition.
func (p *partitionOwnership) runHandler(ctx context.Context, previousDone <-chan struct{}) {
	w, d := p.worker, p.driver
	defer context.AfterFunc(p.Holding(), func() { batch.SendSignal(w.changes) })()

	err := p.waitForPreviousHandler(ctx, previousDone)
	startTime := time.Now()
	reason, detail := pb.Reason_UNUSED, ""
	if err == nil && ctx.Err() == nil && w.memberContext.Err() == nil {
		reason, err = pb.Reason_RELEASED, p.callHandler(ctx)
	}
	wasCancelled := ctx.Err() != nil
	if p.preparation != nil {
		p.preparation.endLifetime(ErrReleased)
	}
	if errors.Is(err, ErrStalled) { // the handler enforces its own deadline, or returns its context's cause
		reason, detail = pb.Reason_STALLED, summarizeError(err)
	} else if err != nil && !(wasCancelled && isCancellation(err)) {
		reason, detail = pb.Reason_HANDLER_FAILED, summarizeError(err)
		d.client.cfg.Logger.Error("doyen: a handler failed", "resource", p.state.Resource, "error", err)
		leasetime.Sleep(ctx, computeBackoff(p.state.Grant.Failures, time.Since(startTime)))
	}
	d.mu.Lock()
	d.machine.Release(d.readClocks(), p.state, reason, detail)
	if w.state.State == session.Working {
		d.flushAndUnlock()
	} else {
		_ = p.unlockAndWaitForRelease(context.Background()) // runCallbacks reports an incomplete leave
	}

	if previousDone != nil {
		<-previousDone
	}
	if !wasCancelled && (err == nil || reason == pb.Reason_STALLED) {
		leasetime.Sleep(w.memberContext, minRestartInterval-time.Since(startTime))
	}
	d.mu.Lock()
	defer d.flushAndUnlock()
	d.machine.FinishHandler(&w.state, p.state)
	close(p.handlerDone)
}

func (p *partitionOwnership) waitForPreviousHandler(ctx context.Context, previousDone <-chan struct{}) error {
	if previousDone == nil {
		return nil
	}
	select {
	case <-previousDone:
	case <-ctx.Done():
	case <-time.After(minRestartInterval + p.HandoffTimeout()):
		return errPreviousHandlerRunning
	}
	return nil
}

func (p *partitionOwnership) callHandler(ctx context.Context) error {
	p.submitEvent(p.driver.machine.BeginHandler)
	defer p.submitEvent(p.driver.machine.EndHandler)
	defer p.startProgressTimer()()
	return recoverPanic(func() error { return p.worker.handler(ctx, p) })
}

func (p *partitionOwnership) submitEvent(event func(session.Time, *session.Ownership)) {
	p.driver.mu.Lock()
	defer p.driver.flushAndUnlock()
	event(p.driver.readClocks(), p.state)
}

// recoverPanic returns a panic of callback as an error.
func recoverPanic(callback func() error) (err error) {
	defer func() {
		if panicValue := recover(); panicValue != nil {
			err = fmt.Errorf("panic: %v\n%s", panicValue, debug.Stack())
		}
	}()
	return callback()
}

// isCancellation reports whether err is only the result of the handler's context ending.
func isCancellation(err error) bool {
	return errors.Is(err, context.Canceled) || errors.Is(err, ErrRevoked) || errors.Is(err, ErrLost)
}

// summarizeError returns err's first line, sanitized and truncated to limits.DetailBytes.
func summarizeError(err error) string {
	line, _, _ := strings.Cut(err.Error(), "\n")
	line = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, line)
	return strings.ToValidUTF8(line[:min(len(line), limits.DetailBytes)], "")
}
