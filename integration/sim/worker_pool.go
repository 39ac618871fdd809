package sim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/doyen/doyen/gateway/client"
)

// Ownership records one handler call, as the application observed it.
type Ownership struct {
	Worker             string
	Partition          int
	Epoch              uint64 // 0 for a claim
	Claim              string
	StartTime, EndTime time.Time // EndTime is zero until the handler returns
	Lost               bool
	isValid            func() bool
}

// WorkerPool runs a group's workers and records their ownerships. It fails the test if two
// workers hold a valid lease on one partition, or if an epoch does not increase.
type WorkerPool struct {
	cluster    *Cluster
	group      client.Group
	isTolerant bool

	mu         sync.Mutex
	ownerships []*Ownership
	merges     map[string][]client.Merge
}

// NewWorkerPool returns an empty pool for a fenced group.
func (c *Cluster) NewWorkerPool(group client.Group) *WorkerPool {
	return &WorkerPool{cluster: c, group: group, merges: map[string][]client.Merge{}}
}

// NewTolerantWorkerPool returns an empty pool for a tolerant group.
func (c *Cluster) NewTolerantWorkerPool(group client.Group) *WorkerPool {
	wp := c.NewWorkerPool(group)
	wp.isTolerant = true
	return wp
}

// Worker is one running call of Work.
type Worker struct {
	stop context.CancelFunc
	done chan struct{}
	err  error
}

// Stop cancels the worker's context, and returns the result of Work.
func (w *Worker) Stop() error {
	w.stop()
	return w.Wait()
}

// Wait returns the result of Work.
func (w *Worker) Wait() error {
	<-w.done
	return w.err
}

// Handler processes a partition in either mode. checkpoint and save are the grant's Checkpoint
// and Save methods.
type Handler func(ctx context.Context, partition int, checkpoint func() []byte, save func([]byte) error) error

// StartWorker starts a worker; spec.Name is required. A nil handler blocks until its context
// is cancelled.
func (wp *WorkerPool) StartWorker(cl *client.Client, spec client.Worker, handler Handler) *Worker {
	if handler == nil {
		handler = func(ctx context.Context, _ int, _ func() []byte, _ func([]byte) error) error {
			<-ctx.Done()
			return nil
		}
	}
	group := wp.group
	group.Worker = spec
	group.OnMerge = func(m client.Merge) {
		wp.mu.Lock()
		defer wp.mu.Unlock()
		wp.merges[spec.Name] = append(wp.merges[spec.Name], m)
	}
	ctx, stop := context.WithCancel(context.Background())
	w := &Worker{stop: stop, done: make(chan struct{})}
	wp.cluster.Go(func() {
		defer close(w.done)
		if wp.isTolerant {
			w.err = cl.WorkTolerant(ctx, group, func(ctx context.Context, c *client.Claim) error {
				defer wp.recordStart(&Ownership{Worker: spec.Name, Partition: c.ID, Claim: c.ClaimID(), isValid: c.Valid})(c.Holding())
				return handler(ctx, c.ID, c.Checkpoint, c.Save)
			})
			return
		}
		w.err = cl.Work(ctx, group, func(ctx context.Context, p *client.Partition) error {
			defer wp.recordStart(&Ownership{Worker: spec.Name, Partition: p.ID, Epoch: p.Epoch(), isValid: p.Valid})(p.Holding())
			return handler(ctx, p.ID, p.Checkpoint, p.Save)
		})
	})
	return w
}

func (wp *WorkerPool) recordStart(o *Ownership) (end func(holding context.Context)) {
	wp.mu.Lock()
	defer wp.mu.Unlock()
	for _, earlier := range wp.ownerships {
		if !wp.isTolerant && earlier.Partition == o.Partition && o.isValid() && (earlier.isValid() || earlier.Epoch >= o.Epoch) {
			wp.cluster.T.Errorf("partition %d was granted to %s with epoch %d, after %s with epoch %d (still valid: %v)",
				o.Partition, o.Worker, o.Epoch, earlier.Worker, earlier.Epoch, earlier.isValid())
		}
	}
	o.StartTime = time.Now()
	wp.ownerships = append(wp.ownerships, o)
	return func(holding context.Context) {
		wp.mu.Lock()
		defer wp.mu.Unlock()
		o.EndTime, o.Lost = time.Now(), errors.Is(context.Cause(holding), client.ErrLost)
	}
}

// ListOwnerships returns every handler call so far, in start order.
func (wp *WorkerPool) ListOwnerships() (list []Ownership) {
	wp.mu.Lock()
	defer wp.mu.Unlock()
	for _, o := range wp.ownerships {
		list = append(list, *o)
	}
	return list
}

// ListMerges returns the merge reports that worker has received.
func (wp *WorkerPool) ListMerges(worker string) []client.Merge {
	wp.mu.Lock()
	defer wp.mu.Unlock()
	return slices.Clone(wp.merges[worker])
}

// ListHeld returns the currently valid ownerships by partition.
func (wp *WorkerPool) ListHeld() map[int][]Ownership {
	held := map[int][]Ownership{}
	for _, o := range wp.ListOwnerships() {
		if o.EndTime.IsZero() && o.isValid() {
			held[o.Partition] = append(held[o.Partition], o)
		}
	}
	return held
}

// CountPartitions returns the number of partitions that each worker holds.
func (wp *WorkerPool) CountPartitions() map[string]int {
	counts := map[string]int{}
	for _, holders := range wp.ListHeld() {
		for _, o := range holders {
			counts[o.Worker]++
		}
	}
	return counts
}

// IsBalanced reports whether each partition has exactly one holder among workers, and their
// partition counts differ by at most one. Other workers are ignored.
func (wp *WorkerPool) IsBalanced(workers ...string) bool {
	seen, counts := map[int]bool{}, map[string]int{}
	for p, holders := range wp.ListHeld() {
		for _, o := range holders {
			if slices.Contains(workers, o.Worker) {
				if seen[p] {
					return false
				}
				seen[p] = true
				counts[o.Worker]++
			}
		}
	}
	loads := slices.Collect(maps.Values(counts))
	return len(seen) == wp.group.Partitions && len(loads) == min(len(workers), len(seen)) && slices.Max(loads)-slices.Min(loads) <= 1
}

// WaitForBalance waits until IsBalanced(workers...), and returns the elapsed time.
func (wp *WorkerPool) WaitForBalance(timeout time.Duration, workers ...string) time.Duration {
	wp.cluster.T.Helper()
	defer func() {
		if wp.cluster.T.Failed() {
			wp.cluster.T.Logf("partition counts of %s: %v", wp.group.Name, wp.CountPartitions())
		}
	}()
	return wp.cluster.WaitUntil(fmt.Sprint(workers, " to be balanced in ", wp.group.Name), timeout, func() bool { return wp.IsBalanced(workers...) })
}
