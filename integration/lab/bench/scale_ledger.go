//go:build linux

package main

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/procs"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

// runPartitionsScenario runs workerCount workers in three zones, one connection each.
func runPartitionsScenario(s *scenarioRun, workerCount int) {
	const partitionsPerWorker = 100
	d := startDoyen(s.trial, procs.Host{}, false)
	g, workers := d.newWorkerGroup(s.trial, workerCount*partitionsPerWorker), make([]*worker, workerCount)
	startTime := time.Now()
	s.runParallel(workerCount, 64, func(i int) { workers[i] = g.startWorker(i % 3) })
	s.recordValue("Time to first full ownership, from the first dial", unitSeconds, g.waitForOwnership(0, workers...).Sub(startTime).Seconds())
	s.recordValue("Time to even shares, from the first dial", unitSeconds, g.waitForOwnership(partitionsPerWorker, workers...).Sub(startTime).Seconds())

	d.measureListing(s, listing{"owners", workerCount * partitionsPerWorker, []string{"owners", g.name}, func(gateway pb.GatewayClient) int {
		return countPagedRows(s.trial, (*pb.ListOwnersResponse).GetOwners, func(from uint32) (*pb.ListOwnersResponse, error) {
			return gateway.ListOwners(s.ctx, &pb.ListOwnersRequest{Group: g.name, From: from})
		})
	}})
	d.measureListing(s, listing{"workers", workerCount, []string{"workers", g.name}, func(gateway pb.GatewayClient) int {
		return countPagedRows(s.trial, (*pb.ListWorkersResponse).GetWorkers, func(from uint32) (*pb.ListWorkersResponse, error) {
			return gateway.ListWorkers(s.ctx, &pb.ListWorkersRequest{Group: g.name, From: from})
		})
	}})
	d.measureListing(s, listing{"groups", 1, []string{"groups"}, func(gateway pb.GatewayClient) int {
		return countPagedRows(s.trial, (*pb.ListGroupsResponse).GetGroups, func(from string) (*pb.ListGroupsResponse, error) {
			return gateway.ListGroups(s.ctx, &pb.ListGroupsRequest{From: from})
		})
	}})

	d.measureInspection(s, resource.FormatPartition(g.name, workerCount*partitionsPerWorker-1))

	crashCount, crashedAt := max(1, workerCount/10), time.Now()
	for _, w := range workers[:crashCount] {
		w.disconnect()
	}
	s.recordBoundedValue(failoverBound.Seconds(), "Time to recover from the crash of a tenth of the workers, 5 s TTL", unitSeconds,
		g.waitForOwnership(0, workers[crashCount:]...).Sub(crashedAt).Seconds())
	_, lostLeaseCount := g.collectStats(workers[crashCount:]...)
	s.recordBoundedValue(0, "Leases lost by the other workers", unitCount, float64(lostLeaseCount))
	s.recordValue("Peak RSS of a core", unitBytes, d.readPeakCoreMemory(s.trial))
	_, peak := readMemory(s.trial, d.gateway.Process)
	s.recordValue("Peak RSS of the gateway, which is the doyen", unitBytes, peak)
}

func (d *doyenCluster) readPeakCoreMemory(t *trial) (maxPeak float64) {
	for _, core := range d.Cores {
		_, peak := readMemory(t, core.Process)
		maxPeak = max(maxPeak, peak)
	}
	return maxPeak
}

// runLeasesScenario holds leaseCount locks on 100 sessions with the default TTL.
func runLeasesScenario(s *scenarioRun, leaseCount int) {
	d := startDoyen(s.trial, procs.Host{}, false)
	clients, leases := make([]*client.Client, min(100, leaseCount)), make([]*client.Lease, leaseCount)
	acquireLock := func(i int) {
		var err error
		leases[i], err = clients[i%len(clients)].Lock(s.ctx, newUniqueName())
		s.requireNoError(err)
	}
	for i := range clients {
		// Stagger the sessions: synchronized renewals would be batched into fewer log entries.
		s.sleep(renewalInterval / time.Duration(len(clients)))
		clients[i] = d.dial(s.trial, sessionOptions{host: new(faultyHost)})
		acquireLock(i)
	}
	entryRate, byteRate := d.measureIdleLog(s)
	s.recordValue("Idle log entries, one lease on each session", unitPerSecond, entryRate)
	s.recordValue("Idle disk and network bytes of the core leader, likewise", unitBytesPerSecond, byteRate)
	s.recordValue("Time to take the rest", unitSeconds, measureSeconds(func() {
		s.runParallel(leaseCount-len(clients), 2048, func(i int) { acquireLock(len(clients) + i) })
	}))
	loadedEntryRate, loadedByteRate := d.measureIdleLog(s)
	s.recordValue("Idle log entries, all leases held", unitPerSecond, loadedEntryRate)
	s.recordValue("Idle disk and network bytes of the core leader, likewise", unitBytesPerSecond, loadedByteRate)
	s.recordBoundedValue(1.1, "Idle log entries with all leases, over those with few", unitCount, loadedEntryRate/entryRate)

	recordLostLeases := func(phase string) {
		s.sleep(limits.DefaultTTL) // An unrenewed lease expires within one TTL.
		initialCount := len(leases)
		leases = slices.DeleteFunc(leases, func(l *client.Lease) bool { return !l.Valid() })
		s.recordBoundedValue(0, "Leases lost "+phase, unitCount, float64(initialCount-len(leases)))
	}
	d.measureListing(s, listing{"locks", leaseCount, []string{"locks"}, func(gateway pb.GatewayClient) int {
		return countPagedRows(s.trial, (*pb.ListLocksResponse).GetLocks, func(from string) (*pb.ListLocksResponse, error) {
			return gateway.ListLocks(s.ctx, &pb.ListLocksRequest{From: from})
		})
	}})
	s.recordValue("Time to fill the log until each core has a new snapshot", unitSeconds, measureSeconds(func() { d.forceSnapshots(s.trial, leases[0].Resource()) }))
	s.recordBoundedValue(1<<30, "Peak RSS of a core, snapshots included", unitBytes, d.readPeakCoreMemory(s.trial))
	recordLostLeases("up to here")

	measureRestart := func(cores ...*procs.Server) float64 {
		return measureSeconds(func() {
			for _, core := range cores {
				core.Kill()
			}
			for _, core := range cores {
				core.Restart()
			}
			d.waitForLeader(s.trial)
		})
	}
	s.recordValue("Time from SIGKILL of the core leader until it is ready again", unitSeconds, measureRestart(d.Cores[d.waitForLeader(s.trial)]))
	recordLostLeases("in that restart")
	s.recordValue("Time from SIGKILL of all three cores until all are ready", unitSeconds, measureRestart(d.Cores...))
	recordLostLeases("in that restart of all three")
	s.recordBoundedValue(1<<30, "Peak RSS of a restarted core", unitBytes, d.readPeakCoreMemory(s.trial))
}

// measureIdleLog returns the core leader's log entries and I/O bytes per second.
func (d *doyenCluster) measureIdleLog(s *scenarioRun) (entryRate, byteRate float64) {
	s.sleep(s.Duration)
	leader := d.Cores[d.waitForLeader(s.trial)]
	initialCount := d.readMetric(s.trial, leader, "doyen_entries_total")
	rates := measureUsageRates(s.trial, s.getIdleWindow(), leader.Process)
	addedCount := d.readMetric(s.trial, leader, "doyen_entries_total") - initialCount
	if addedCount == 0 {
		s.Fatal("the core leader's doyen_entries_total metric did not increase")
	}
	return addedCount / s.getIdleWindow().Seconds(), rates[0].ioBytes
}

// forceSnapshots calls TryLock on heldLock with large values until every core takes a snapshot. The
// rejected calls grow the log but not the ledger.
func (d *doyenCluster) forceSnapshots(t *trial, heldLock string) {
	countSnapshots := func(core *procs.Server) float64 { return d.readMetric(t, core, "doyen_core_snapshots_total", "ok") }
	var initialCount []float64
	for _, core := range d.Cores {
		initialCount = append(initialCount, countSnapshots(core))
	}
	c, value := d.dial(t, sessionOptions{}), client.WithValue(make([]byte, limits.ValueBytes))
	generateLoad(t, 32, func(int) bool {
		if _, err := c.TryLock(t.ctx, heldLock, value); !errors.Is(err, client.ErrHeld) {
			t.Fatalf("TryLock on a held lock returned %v, expected ErrHeld", err)
		}
		return true
	}, func(*atomic.Int64) {
		for i, core := range d.Cores {
			t.waitUntil("a snapshot", func() error {
				t.sleep(100 * time.Millisecond)
				if countSnapshots(core) == initialCount[i] {
					return fmt.Errorf("%s has no new snapshot", core.Name)
				}
				return nil
			})
		}
	})
}
