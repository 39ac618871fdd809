package main

import (
	"context"
	"fmt"
	"time"

	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
)

const (
	pollInterval     = 100 * time.Millisecond
	progressInterval = time.Second
	// outageTimeout is how long polling tolerates transient errors. It covers two elections.
	outageTimeout = 15 * time.Second
)

// waitFlags bound the wait for a change that requires holders to release partitions.
type waitFlags struct {
	Wait   *time.Duration `placeholder:"D" help:"Stop waiting after this long, and fail. By default, wait until it is done."`
	NoWait bool           `help:"Return once the change has begun, as does --wait 0."`
}

func (f waitFlags) validateWait() error {
	if f.Wait != nil && *f.Wait < 0 {
		return usageErrorf("--wait cannot be negative; use a time such as 2m")
	}
	return nil
}

func (f waitFlags) shouldWait() bool { return !f.NoWait && (f.Wait == nil || *f.Wait > 0) }

// waitForCompletion calls poll until pending is "", and prints pending to standard error as progress.
func (f waitFlags) waitForCompletion(ctx context.Context, g *globals, poll func() (pending string, err error)) error {
	start := time.Now()
	lastResponseAt, printedAt, printed := start, time.Time{}, ""
	for {
		pending, err := poll()
		now := time.Now()
		switch {
		case err == nil && pending == "":
			return nil
		case err == nil:
			lastResponseAt = now
		case ctx.Err() == nil && errs.IsTransient(err) && now.Sub(lastResponseAt) < outageTimeout:
			pending = "the cluster does not answer"
		default:
			return fmt.Errorf("the change has begun, but cannot be followed: %w", err)
		}
		if f.Wait != nil && now.Sub(start) >= *f.Wait {
			return fmt.Errorf("after %v, %s; the change goes on, so repeat the command to wait longer", *f.Wait, pending)
		}
		if pending != printed && now.Sub(printedAt) >= progressInterval {
			printedAt, printed = now, pending
			_ = writeLine(g.stderr, "Waiting: %s.", pending) // A failure to print progress does not stop the wait.
		}
		if !leasetime.Sleep(ctx, pollInterval) {
			return context.Cause(ctx)
		}
	}
}
