//go:build system

package ops

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/procs"
)

// workload is a long-held lock, a fenced and a tolerant worker, and a loop of short-lived locks,
// all with the default TTL.
type workload struct {
	deployment *deployment
	holder     *procs.Process
	workers    []*procs.Worker
	cycleCount atomic.Int64
	failure    atomic.Pointer[error]
}

const partitionCount = 8

func (d *deployment) startWorkload() *workload {
	cli := d.newCLI("client")
	w := &workload{deployment: d, holder: cli.Start("lock", "held", "--", "sh", "-c", "echo $DOYEN_EPOCH; exec sleep 1000")}
	for _, mode := range []string{"fenced", "tolerant"} {
		w.workers = append(w.workers, cli.StartWorker(mode, mode, "--mode", mode, "--partitions", strconv.Itoa(partitionCount)))
	}
	for _, worker := range w.workers {
		procs.WaitForBalance(d.t, partitionCount, worker)
	}
	w.holder.WaitForOutput("\n")

	ctx := d.t.Context()
	sdk, err := client.Dial(ctx, client.Config{Gateways: strings.Split(cli.Gateways, ","), Certs: cli.Certs, Logger: slog.New(slog.DiscardHandler)})
	requireNoError(d.t, err)
	var lockLoops sync.WaitGroup
	for i := range 4 {
		lockLoops.Go(func() {
			err := w.runLockLoop(ctx, sdk, fmt.Sprint("busy", i/2))
			w.failure.CompareAndSwap(nil, &err)
		})
	}
	d.t.Cleanup(func() {
		lockLoops.Wait()
		sdk.Close()
	})
	return w
}

func (w *workload) runLockLoop(ctx context.Context, sdk *client.Client, lockName string) error {
	for lastEpoch := uint64(0); ; w.cycleCount.Add(1) {
		lease, err := sdk.Lock(ctx, lockName)
		if err != nil {
			return err
		}
		time.Sleep(20 * time.Millisecond)
		if !lease.Valid() || lease.Epoch() <= lastEpoch {
			return fmt.Errorf("%s has epoch %d after %d; valid: %v", lockName, lease.Epoch(), lastEpoch, lease.Valid())
		}
		lastEpoch = lease.Epoch()
		if err := lease.Release(ctx); err != nil {
			return err
		}
	}
}

// requireNoReassignment checks that every lease has its original holder and epoch, and that the
// lock loops make progress.
func (w *workload) requireNoReassignment() {
	t := w.deployment.t
	t.Helper()
	initialCount := w.cycleCount.Load()
	procs.WaitUntil(t, "10 more lock cycles", func() error {
		if failure := w.failure.Load(); failure != nil {
			t.Fatalf("a lock cycle failed: %v", *failure)
		}
		if w.cycleCount.Load() < initialCount+10 {
			return errors.New("fewer than 10 cycles completed")
		}
		return nil
	})
	cli := w.deployment.newCLI("admin")
	cli.MustRun("check", "held", strings.TrimSpace(w.holder.Stdout()))
	if !w.holder.IsRunning() {
		t.Fatalf("the lock's holder exited with %d", w.holder.Wait())
	}
	for _, worker := range w.workers {
		// The listing shows a lost lease even before the worker detects it.
		procs.WaitUntil(t, "the owners of "+worker.Name, func() error {
			var owners []struct {
				Partition int
				Owner     string
				Epoch     uint64
			}
			if err := cli.RunJSON(&owners, "owners", worker.Name); err != nil || len(owners) != partitionCount {
				return fmt.Errorf("%v, %v", owners, err)
			}
			for _, o := range owners {
				if o.Owner != worker.Name || o.Epoch != worker.ListHeld()[o.Partition].Epoch {
					return fmt.Errorf("unexpected owner or epoch: %+v", o)
				}
			}
			return nil
		})
		if !worker.IsRunning() || len(worker.ListEvents()) != partitionCount {
			t.Fatalf("the %s worker exited or had an ownership change:\n%s", worker.Name, worker.Stdout())
		}
	}
}
