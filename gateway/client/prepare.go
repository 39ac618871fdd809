package client

import (
	"context"
	"errors"
	"time"

	"github.com/doyen/doyen/gateway/client/internal/session"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/retry"
)

var errMoveGranted = errors.New("the partition was granted before Prepare returned")

// Preparation is a planned move of one partition to this worker: see Group.Prepare.
type Preparation struct {
	ID       int    // see Partition.ID
	Name     string // "" unless the group is named
	Resource string
	// Holder is the worker that owns the partition now, and HolderAddress its Worker.Address.
	Holder, HolderAddress string

	lifetime    context.Context
	endLifetime context.CancelCauseFunc
	cancelCall  context.CancelCauseFunc
}

// Lifetime returns a context that ends when the prepared state is no longer needed: with ErrMoveCancelled
// if the move is cancelled, and otherwise with ErrReleased when the partition's handler has returned.
func (p *Preparation) Lifetime() context.Context { return p.lifetime }

// startPreparation runs Group.Prepare for state on a new goroutine. It requires driver.mu.
func (w *worker) startPreparation(state *session.Preparation) {
	d, move := w.driver, state.Move
	p := &Preparation{ID: int(move.Partition), Name: move.Name, Resource: state.Resource, Holder: move.Holder, HolderAddress: move.HolderAddress}
	p.lifetime, p.endLifetime = context.WithCancelCause(w.valuesContext)
	var ctx context.Context
	ctx, p.cancelCall = context.WithCancelCause(p.lifetime)
	state.Handle = p
	timeout := w.state.GetPrepareTimeout()
	go func() { // runCallbacks waits for FinishPreparation
		isReady := w.callPrepare(ctx, p, timeout)
		d.mu.Lock()
		defer d.flushAndUnlock()
		d.machine.FinishPreparation(d.readClocks(), &w.state, state, isReady)
	}()
}

// callPrepare repeats Group.Prepare until it succeeds, timeout passes or ctx ends.
func (w *worker) callPrepare(ctx context.Context, p *Preparation, timeout time.Duration) (isReady bool) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for backoff := new(retry.Backoff); ctx.Err() == nil; leasetime.Sleep(ctx, backoff.NextDelay()) {
		err := recoverPanic(func() error { return w.group.Prepare(ctx, p) })
		if err == nil {
			return true
		}
		if !errors.Is(context.Cause(ctx), ErrMoveCancelled) {
			w.driver.client.cfg.Logger.Warn("doyen: Prepare failed", "resource", p.Resource, "error", err)
		}
	}
	return false
}
