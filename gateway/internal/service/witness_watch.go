package service

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/budget"
	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/retry"
)

const (
	// Each watched process is charged processWatchBytes, so an edge has at most 4,096 pidfds.
	processWatchBudgetBytes = 64 << 20
	processWatchBytes       = 16 << 10

	// processWatchLinger is how long a watch outlasts its call. An exiting process closes its sockets
	// before its pidfd becomes readable.
	processWatchLinger = 5 * time.Second
)

// Process is a local process whose exit the gateway can prove.
type Process interface {
	// WaitForExit returns true once the process has exited, and false after Close.
	WaitForExit() bool
	// Close is idempotent.
	Close()
}

// processWatches owns the goroutines that wait for appointing processes to exit.
type processWatches struct {
	ctx        context.Context
	cancel     context.CancelFunc
	goroutines sync.WaitGroup
	budget     *budget.Budget
}

func newProcessWatches(metrics prometheus.Registerer) *processWatches {
	w := &processWatches{budget: budget.New("witnessed_processes", processWatchBudgetBytes, metrics)}
	w.ctx, w.cancel = context.WithCancel(context.Background())
	return w
}

func (w *processWatches) close() {
	w.cancel()
	w.goroutines.Wait()
}

// AppointWitness reports with token when the caller's process, which openProcess returns, has exited. It
// calls confirm once it watches the process, and returns when ctx ends. The end of ctx is never reported.
func (s *Service) AppointWitness(ctx context.Context, caller auth.Caller, token []byte, openProcess func() (Process, error), confirm func() error) error {
	report := &pb.ReportExitRequest{Token: token}
	if err := command.Validate(&pb.Command{Op: &pb.Command_ReportExit{ReportExit: report}}, pb.Mode_FENCED); err != nil {
		return err
	}
	w, key := s.processWatches, budget.NewKey(caller.Name, generateRandomUint64())
	if !w.budget.TryAcquire(key, processWatchBytes, 1) {
		return w.budget.RecordRejection()
	}
	process, err := openProcess()
	if err != nil {
		w.budget.Release(key, processWatchBytes)
		return errs.New(pb.Code_INVALID, "%v", err)
	}
	watchCtx, endWatch := context.WithCancel(w.ctx)
	context.AfterFunc(watchCtx, process.Close)
	defer func() { time.AfterFunc(processWatchLinger, endWatch) }()
	w.goroutines.Go(func() {
		defer w.budget.Release(key, processWatchBytes)
		hasExited := process.WaitForExit()
		endWatch()
		if hasExited {
			s.reportExitWithRetry(w.ctx, caller, report)
		}
	})
	if err := confirm(); err != nil {
		return err
	}
	select {
	case <-ctx.Done():
	case <-watchCtx.Done():
	}
	return nil
}

// reportExitWithRetry gives up after the default maximum TTL, by which time the sessions have usually expired.
func (s *Service) reportExitWithRetry(ctx context.Context, caller auth.Caller, report *pb.ReportExitRequest) {
	ctx, cancel := context.WithTimeout(ctx, limits.DefaultMaxTTL)
	defer cancel()
	for backoff := new(retry.Backoff); ; {
		if _, err := s.ReportExit(ctx, caller, report); !errs.IsTransient(err) || !leasetime.Sleep(ctx, backoff.NextDelay()) {
			return
		}
	}
}
