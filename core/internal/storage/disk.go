package storage

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/doyen/doyen/proto/batch"
	"github.com/doyen/doyen/proto/leasetime"
)

const (
	// stallTimeout is the maximum duration of one write. It leaves the next leader time to renew sessions
	// with the default TTL before they expire at their holders.
	stallTimeout  = 2 * time.Second
	retryInterval = 250 * time.Millisecond
)

// ErrStopped is the only error that Disk.Write returns.
var ErrStopped = errors.New("the log is closed")

// Disk runs writes and tracks stalls and failures.
//
// A failed write is retried until it succeeds, which also detects recovery. Raft never receives the error,
// which would make it panic or misreport its log. Meanwhile Fault excludes the core from Raft.
type Disk struct {
	path      string
	wrapWrite func(write func() error) error
	onWrite   func(time.Duration, error)
	ctx       context.Context
	// Stop makes every pending and later Write return ErrStopped.
	Stop         context.CancelFunc
	faultChanges chan struct{}

	mu             sync.Mutex
	writes         map[*pendingWrite]struct{} // in progress
	permanentFault error
}

type pendingWrite struct{ fault error }

// NewDisk returns a Disk for the directory at path. wrapWrite, if not nil, runs each attempt, and
// onWrite receives its duration and result.
func NewDisk(path string, wrapWrite func(func() error) error, onWrite func(time.Duration, error)) *Disk {
	if wrapWrite == nil {
		wrapWrite = func(write func() error) error { return write() }
	}
	d := &Disk{path: path, wrapWrite: wrapWrite, onWrite: onWrite, faultChanges: make(chan struct{}, 1), writes: map[*pendingWrite]struct{}{}}
	d.ctx, d.Stop = context.WithCancel(context.Background())
	return d
}

// Write calls operation until it succeeds or Stop is called.
func (d *Disk) Write(operation func() error) error {
	w := new(pendingWrite)
	d.mu.Lock()
	d.writes[w] = struct{}{}
	d.mu.Unlock()
	defer d.updateWrite(w, func() { delete(d.writes, w) })
	stallTimer := time.AfterFunc(stallTimeout, func() {
		d.updateWrite(w, func() {
			if w.fault == nil {
				w.fault = fmt.Errorf("the disk of %s has stalled: a write has taken over %v; check the device", d.path, stallTimeout)
			}
		})
	})
	defer stallTimer.Stop()

	for d.ctx.Err() == nil {
		start := time.Now()
		err := d.wrapWrite(operation)
		d.onWrite(time.Since(start), err)
		if err == nil {
			return nil
		}
		d.updateWrite(w, func() { w.fault = d.describeFailure(err) })
		leasetime.Sleep(d.ctx, retryInterval)
	}
	return ErrStopped
}

// WriteOnce calls operation once, even after Stop.
func (d *Disk) WriteOnce(operation func() error) error {
	if err := d.wrapWrite(operation); err != nil {
		return fmt.Errorf("cannot write to %s: %w", d.path, err)
	}
	return nil
}

func (d *Disk) describeFailure(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return fmt.Errorf("the disk of %s is full (%w): free some space and the core will resume", d.path, err)
	}
	return fmt.Errorf("the disk of %s is failing (%w): repair it, or replace this core", d.path, err)
}

func (d *Disk) updateWrite(w *pendingWrite, mutate func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	mutate()
	if w.fault != nil {
		d.notifyFaultChange()
	}
}

func (d *Disk) notifyFaultChange() { batch.SendSignal(d.faultChanges) }

// Disable sets a fault that lasts until restart, for data in a format that this release cannot apply.
func (d *Disk) Disable(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.permanentFault = fmt.Errorf("the cluster's data %w: upgrade this core", cause)
	d.notifyFaultChange()
}

// Fault returns the reason that writes are not completing, or nil.
func (d *Disk) Fault() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for w := range d.writes {
		if w.fault != nil {
			return w.fault
		}
	}
	return d.permanentFault
}

// FaultChanges signals, to one receiver, that Fault may have changed.
func (d *Disk) FaultChanges() <-chan struct{} { return d.faultChanges }

// IsWriting reports whether a write is in progress.
func (d *Disk) IsWriting() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.writes) > 0
}
