package demo

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/resource"
)

const (
	fencedGroup      = "orders"
	tolerantGroup    = "sensors"
	sampleLock       = "report"
	partitionCount   = 12
	orderInterval    = 500 * time.Millisecond
	lockHoldDuration = 10 * time.Second
)

// ownershipRecord is a worker's local record of a partition that it owns.
type ownershipRecord struct {
	worker            string
	epoch             resource.Epoch
	initialCheckpoint int // the checkpoint value at the time of the grant
}

// worker has its own client, sessions and host, like a separate process. It joins both groups, and
// contends for sampleLock.
type worker struct {
	name string
	host *host
	sdk  *client.Client
	stop func() // releases all partitions and waits, like SIGTERM to `doyen work`
	// startJob runs job on a new goroutine, with a context that stop cancels.
	startJob func(job func(context.Context) error)

	mu         sync.Mutex
	leases     map[int]ownershipRecord
	claimCount int
}

// workerPool manages the sample workers. It is not safe for concurrent use.
type workerPool struct {
	cluster      *Cluster
	workers      []*worker // the running workers, oldest first
	startedCount int
	stopGroup    sync.WaitGroup
	tenants      *tenantSet // nil until startTenants
}

func (c *workerPool) startWorker(ctx context.Context) (*worker, error) {
	var gateways []string
	for i := range c.cluster.Edges {
		gateways = append(gateways, c.cluster.Edges[(c.startedCount+i)%len(c.cluster.Edges)].Addr())
	}
	c.startedCount++
	w := &worker{name: fmt.Sprint("w", c.startedCount), host: c.cluster.network.newHost(), leases: map[int]ownershipRecord{}}
	var err error
	w.sdk, err = client.Dial(ctx, client.Config{Gateways: gateways, Name: w.name, Logger: c.cluster.log, Host: w.host})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	var jobGroup sync.WaitGroup
	w.startJob = func(job func(context.Context) error) {
		jobGroup.Go(func() {
			if err := job(ctx); err != nil && ctx.Err() == nil {
				c.cluster.log.Error("a sample worker stopped", "worker", w.name, "cause", err)
			}
		})
	}
	w.startJob(func(ctx context.Context) error {
		return w.sdk.Work(ctx, client.Group{Name: fencedGroup, Partitions: partitionCount}, w.countOrders)
	})
	w.startJob(func(ctx context.Context) error {
		return w.sdk.WorkTolerant(ctx, client.Group{Name: tolerantGroup, Partitions: partitionCount}, w.holdClaim)
	})
	w.startJob(func(ctx context.Context) error { w.runLockLoop(ctx); return nil })
	if c.tenants != nil {
		w.joinTenants(c.tenants)
	}
	w.stop = func() {
		cancel()
		_ = w.sdk.Close() // If Close fails, the leases expire after the TTL.
		jobGroup.Wait()
	}
	c.workers = append(c.workers, w)
	return w, nil
}

// startTenants makes the present and future workers join namedGroup. It is idempotent.
func (c *workerPool) startTenants() *tenantSet {
	if c.tenants == nil {
		c.tenants = new(tenantSet)
		for _, w := range c.workers {
			w.joinTenants(c.tenants)
		}
	}
	return c.tenants
}

func (w *worker) joinTenants(tenants *tenantSet) {
	w.startJob(func(ctx context.Context) error { return tenants.work(ctx, w.sdk) })
}

func (w *worker) withLock(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

func (w *worker) countOwned() (leases, claims int) {
	w.withLock(func() { leases, claims = len(w.leases), w.claimCount })
	return leases, claims
}

func (w *worker) countOrders(ctx context.Context, p *client.Partition) error {
	orderCount, _ := strconv.Atoi(string(p.Checkpoint())) // An empty checkpoint parses as 0.
	epoch := resource.Epoch(p.Epoch())
	w.withLock(func() {
		w.leases[p.ID] = ownershipRecord{worker: w.name, epoch: epoch, initialCheckpoint: orderCount}
	})
	defer w.withLock(func() { maps.DeleteFunc(w.leases, func(_ int, t ownershipRecord) bool { return t.epoch == epoch }) })
	for {
		orderCount++
		if err := p.Save([]byte(strconv.Itoa(orderCount))); err != nil || !leasetime.Sleep(ctx, orderInterval) {
			return err
		}
	}
}

func (w *worker) holdClaim(ctx context.Context, _ *client.Claim) error {
	w.withLock(func() { w.claimCount++ })
	defer w.withLock(func() { w.claimCount-- })
	<-ctx.Done()
	return nil
}

func (w *worker) runLockLoop(ctx context.Context) {
	for leasetime.Sleep(ctx, orderInterval) {
		if lease, err := w.sdk.Lock(ctx, sampleLock); err == nil { // Lock fails while the core is unreachable.
			leasetime.Sleep(lease.Context(), lockHoldDuration)
			_ = lease.Release(ctx) // A lost lease needs no release.
		}
	}
}

// removeWorker removes the worker at index i from the pool, without stopping it.
func (c *workerPool) removeWorker(i int) *worker {
	w := c.workers[i]
	c.workers = slices.Delete(c.workers, i, i+1)
	return w
}

// killOldest simulates a crash of the oldest worker, which sends no release.
func (c *workerPool) killOldest() *worker {
	w := c.removeWorker(0)
	w.host.crash()
	c.stopGroup.Go(w.stop)
	return w
}

func (c *workerPool) close() {
	for _, w := range c.workers {
		c.stopGroup.Go(w.stop)
	}
	c.stopGroup.Wait()
}

// listOwnership merges the workers' records for fencedGroup, by partition.
func (c *workerPool) listOwnership() map[int]ownershipRecord {
	all := map[int]ownershipRecord{}
	for _, w := range c.workers {
		w.withLock(func() { maps.Copy(all, w.leases) })
	}
	return all
}

// waitForBalance waits until the workers share every fenced partition evenly.
func (c *workerPool) waitForBalance(ctx context.Context) (records map[int]ownershipRecord, err error) {
	err = waitUntil(ctx, func() error {
		records = c.listOwnership()
		partitionCounts := make(map[string]int)
		for _, t := range records {
			partitionCounts[t.worker]++
		}
		counts := slices.Sorted(maps.Values(partitionCounts))
		if len(records) != partitionCount || len(counts) != len(c.workers) || counts[len(counts)-1]-counts[0] > 1 {
			return fmt.Errorf("the sample workers hold %v of %d partitions; stop any other workers in %q", partitionCounts, partitionCount, fencedGroup)
		}
		return nil
	})
	return records, err
}
