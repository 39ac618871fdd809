//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
)

// workerGroup runs the workers of one group. It times handoffs from inside their handlers, and
// fails the trial if a partition has two valid holders.
type workerGroup struct {
	t       *trial
	cluster *doyenCluster
	name    string

	mu            sync.Mutex        // protects the fields below and each worker's counters
	ownership     []ownershipRecord // indexed by partition
	handoffGaps   []float64         // seconds from a handler's return to the next handler's start
	lastStartedAt time.Time         // start time of the most recent handler
}

type ownershipRecord struct {
	partition  *client.Partition
	returnedAt time.Time
}

type worker struct {
	faultyHost
	client         *client.Client
	cancel         context.CancelFunc
	handlerCount   int // running handlers
	lostLeaseCount int // leases that ended with ErrLost
}

func (d *doyenCluster) newWorkerGroup(t *trial, partitionCount int) *workerGroup {
	return &workerGroup{t: t, cluster: d, name: newUniqueName(), ownership: make([]ownershipRecord, partitionCount)}
}

// startWorker starts a worker with a dedicated connection and session.
func (g *workerGroup) startWorker(zone int) *worker {
	w := new(worker)
	w.client = g.cluster.dial(g.t, sessionOptions{host: &w.faultyHost})
	ctx, cancel := context.WithCancel(g.t.ctx)
	w.cancel = cancel
	group := client.Group{Name: g.name, Partitions: len(g.ownership), Worker: client.Worker{Name: newUniqueName(), Zone: fmt.Sprint("z", zone)}}
	g.t.goroutines.Go(func() {
		g.t.requireNoError(w.client.Work(ctx, group, func(ctx context.Context, p *client.Partition) error {
			g.recordHandlerStart(w, p)
			<-ctx.Done()
			g.recordHandlerReturn(w, p, context.Cause(ctx))
			return nil
		}))
	})
	return w
}

func (g *workerGroup) recordHandlerStart(w *worker, p *client.Partition) {
	now := time.Now()
	g.mu.Lock()
	defer g.mu.Unlock()
	previous := g.ownership[p.ID]
	if previous.partition != nil && previous.partition.Valid() && p.Valid() {
		g.t.recordFailure(fmt.Errorf("%s had two valid holders", p.Resource()))
	}
	if !previous.returnedAt.IsZero() {
		g.handoffGaps = append(g.handoffGaps, now.Sub(previous.returnedAt).Seconds())
	}
	g.ownership[p.ID], g.lastStartedAt = ownershipRecord{partition: p}, now
	w.handlerCount++
}

func (g *workerGroup) recordHandlerReturn(w *worker, p *client.Partition, cause error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ownership[p.ID].partition == p {
		g.ownership[p.ID].returnedAt = time.Now()
	}
	if errors.Is(cause, client.ErrLost) {
		w.lostLeaseCount++
	}
	w.handlerCount--
}

// waitForOwnership waits until workers own all partitions, each with at least minShare, and returns
// the start time of the last handler.
func (g *workerGroup) waitForOwnership(minShare int, workers ...*worker) (lastStartedAt time.Time) {
	g.t.waitUntil("every partition to be owned", func() error {
		g.mu.Lock()
		defer g.mu.Unlock()
		total, smallestShare := 0, len(g.ownership)
		for _, w := range workers {
			total, smallestShare = total+w.handlerCount, min(smallestShare, w.handlerCount)
		}
		lastStartedAt = g.lastStartedAt
		if total != len(g.ownership) || smallestShare < minShare {
			return fmt.Errorf("%d of %d partitions are owned, and the smallest share is %d", total, len(g.ownership), smallestShare)
		}
		return nil
	})
	return lastStartedAt
}

// collectStats returns and resets the handoff gaps, and sums the lost leases of workers.
func (g *workerGroup) collectStats(workers ...*worker) (gaps []float64, lostLeaseCount int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, w := range workers {
		lostLeaseCount += w.lostLeaseCount
	}
	gaps, g.handoffGaps = g.handoffGaps, nil
	return gaps, lostLeaseCount
}

func (d *doyenCluster) measureHandoff(m *measurement) {
	const partitionCount = 64
	g := d.newWorkerGroup(m.trial, partitionCount)
	first := g.startWorker(0)
	g.waitForOwnership(0, first)
	m.runRounds(func() float64 {
		second := g.startWorker(0)
		g.waitForOwnership(partitionCount/2, first, second)
		second.cancel()
		g.waitForOwnership(0, first)
		gaps, lostLeaseCount := g.collectStats(first, second)
		if len(gaps) != partitionCount || lostLeaseCount > 0 {
			m.Fatalf("%d partitions moved and %d leases were lost, expected %d and 0", len(gaps), lostLeaseCount, partitionCount)
		}
		return computeMedian(gaps)
	})
}

// measureFailover crashes one worker in each of 16 groups, at offsets spread over the renewal
// interval, and records the longest time until all partitions are reassigned.
func (d *doyenCluster) measureFailover(m *measurement) {
	const groupCount, partitionCount = 16, 32
	delays := make([]float64, groupCount)
	m.runParallel(groupCount, groupCount, func(i int) {
		g := d.newWorkerGroup(m.trial, partitionCount)
		crashedWorker, survivingWorker := g.startWorker(0), g.startWorker(1)
		g.waitForOwnership(partitionCount/2, crashedWorker, survivingWorker)
		m.sleep(renewalInterval * time.Duration(i) / groupCount)
		crashedAt := time.Now()
		crashedWorker.disconnect()
		delays[i] = g.waitForOwnership(0, survivingWorker).Sub(crashedAt).Seconds()
	})
	m.recordSample(slices.Max(delays))
	m.remark = fmt.Sprintf("%d crashes; the median is %s", groupCount, unitSeconds.format(computeMedian(delays)))
}

// newRouter returns a Router for a new group in which every partition has an owner.
func (d *doyenCluster) newRouter(t *trial) *client.Router {
	g := d.newWorkerGroup(t, routingPartitionCount)
	w := g.startWorker(0)
	g.waitForOwnership(0, w)
	router, err := w.client.Router(t.ctx, g.name)
	t.requireNoError(err)
	for _, key := range generateRoutingKeys() {
		if owner := router.Locate(key); owner.Worker == "" || owner.Partition != client.PartitionOf(key, routingPartitionCount) {
			t.Fatalf("Locate(%q) returned %+v, expected an owner of the key's partition", key, owner)
		}
	}
	return router
}

func (d *doyenCluster) measureLocate(m *measurement) {
	router := d.newRouter(m.trial)
	measurePerKey(m, func(key string) int { return router.Locate(key).Partition })
}

func (d *doyenCluster) measureLocateAllocations(m *measurement) {
	router, key := d.newRouter(m.trial), generateRoutingKeys()[0]
	m.recordSample(testing.AllocsPerRun(100_000, func() { router.Locate(key) }))
}
