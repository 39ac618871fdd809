//go:build linux

package main

import (
	"fmt"
	"log/slog"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/limits"
)

// stressTiming is the duration of each phase of a scenario.
type stressTiming struct {
	rateWindow        time.Duration // of the baseline and of recovery
	floodDuration     time.Duration
	observationPeriod time.Duration // follows the fault or the flood
	loadTimeout       time.Duration // bounds each wait for a load's leases or checkpoints
}

var fullTiming = stressTiming{rateWindow: 2 * time.Second, floodDuration: 8 * time.Second, observationPeriod: 10 * time.Second, loadTimeout: 90 * time.Second}

// stressRun is the trial of one scenario at one scale.
type stressRun struct {
	*trial
	command    *stressCommand
	name       string
	scale      float64
	timing     stressTiming
	httpClient *http.Client
	monitor    *resourceMonitor

	isReference bool
	servers     []*procs.Server
	loads       []*loadProcess
	probe       *loadProcess
	rows        []stressRow

	proxyMutex       sync.Mutex
	proxyAcceptTimes []time.Time
}

func (r *stressRun) scaleSize(size int) int { return max(1, int(math.Round(float64(size)*r.scale))) }

// startCluster starts three cores and three edges with default settings, and records their idle sizes.
func (r *stressRun) startCluster(options procs.Options) *procs.Cluster {
	options.Cores, options.Edges, options.BinaryDirectory = 3, 3, r.command.Binaries
	if r.command.Profile != "" {
		options.CoreFlags, options.EdgeFlags = []string{"--pprof"}, []string{"--pprof"}
	}
	cluster := procs.Start(r.trial, options)
	r.servers = slices.Concat(cluster.Cores, cluster.Edges)
	for i := range 3 {
		r.monitorProcess(cluster.Cores[i].Process, roleCore)
		r.monitorProcess(cluster.Edges[i].Process, roleEdge)
	}
	return cluster
}

func (r *stressRun) monitorProcess(p *procs.Process, role processRole) {
	idleRSS, _ := readMemory(r.trial, p)
	r.monitor.addProcess(openProc(r.trial, p), role, idleRSS)
}

// killProcess samples p's peak RSS for the last time, and kills it.
func (r *stressRun) killProcess(p *procs.Process) {
	r.requireNoError(r.monitor.recordSample())
	p.Kill()
}

func (r *stressRun) recordProxyAccept() {
	r.proxyMutex.Lock()
	defer r.proxyMutex.Unlock()
	r.proxyAcceptTimes = append(r.proxyAcceptTimes, time.Now())
}

// refreshStats updates the stats of every running load, and returns the times of all connections so far.
func (r *stressRun) refreshStats() (connectionTimes []time.Time) {
	for _, p := range r.loads {
		if !p.isClosed {
			r.requireNoError(p.refreshStats())
		}
		connectionTimes = append(connectionTimes, p.stats.DialTimes...)
	}
	r.proxyMutex.Lock()
	defer r.proxyMutex.Unlock()
	return append(connectionTimes, r.proxyAcceptTimes...)
}

func countTimesInWindow(times []time.Time, start time.Time, window time.Duration) (count int) {
	for _, at := range times {
		if offset := at.Sub(start); offset >= 0 && offset < window {
			count++
		}
	}
	return count
}

// restRates are the rates of a cluster at rest.
type restRates struct{ serverCPUs, loadCPUs, connectionsPerSecond float64 }

// measureBaseline returns the lower rates of two consecutive windows, so that work left from the
// setup does not raise the limits for recovery.
func (r *stressRun) measureBaseline() restRates {
	start, window := time.Now(), r.timing.rateWindow
	r.sleep(2 * window)
	connectionTimes := r.refreshStats()
	rates := restRates{math.Inf(1), math.Inf(1), math.Inf(1)}
	for _, at := range []time.Time{start, start.Add(window)} {
		serverCPUs, loadCPUs := r.monitor.computeCPURates(at, window)
		connectionRate := float64(countTimesInWindow(connectionTimes, at, window)) / window.Seconds()
		rates = restRates{min(rates.serverCPUs, serverCPUs), min(rates.loadCPUs, loadCPUs), min(rates.connectionsPerSecond, connectionRate)}
	}
	return rates
}

// stressFault is a fault or a flood.
type stressFault struct {
	description string
	// inject returns when the fault has ended. Recovery is measured from then.
	inject func()
	// baseline replaces the baseline measured immediately before the fault, if it is non-nil.
	baseline *restRates
	// skipsLatencyTarget is set if lock calls must wait for an election, or have no target.
	skipsLatencyTarget bool
	// collectEvidence runs after the observation, when every load's stats are current.
	collectEvidence func(baseline restRates) []finding
}

// observeFault injects fault, observes the recovery and appends a row.
func (r *stressRun) observeFault(fault stressFault) {
	baseline := fault.baseline
	if baseline == nil {
		baseline = new(r.measureBaseline())
	}
	saveProfiles := r.startProfiling(strings.NewReplacer(" ", "-", ",", "").Replace(fault.description))
	start := time.Now()
	fault.inject()
	end := time.Now()
	// A lease whose renewals stopped at the start is lost only after its TTL.
	r.sleep(max(r.timing.observationPeriod, time.Until(start.Add(limits.DefaultTTL+2*sampleInterval))))
	connectionTimes := r.refreshStats()
	saveProfiles()

	row := stressRow{scenario: r.name, scale: r.scale, fault: fault.description, isReference: r.isReference, leases: r.judgeLeases()}
	// The calls during a flood count, and those in the recovery time after a brief fault.
	row.latency = judgeLatency(r.probe.stats.LockCalls, start, start.Add(max(end.Sub(start), maxRecoveryTime)))
	if fault.skipsLatencyTarget {
		row.latency = newFinding(false, "(%s)", row.latency.text)
	}
	if growthBytes := r.monitor.getPeakGrowth(roleEdge); !r.isReference {
		row.memory = newFinding(growthBytes > maxEdgeGrowthBytes, "%s", unitBytes.format(growthBytes))
	}
	window := r.timing.rateWindow
	row.connectionRecovery = judgeRecovery(r.timing, baselineFactor*baseline.connectionsPerSecond+connectionTolerance, func(offset time.Duration) float64 {
		return float64(countTimesInWindow(connectionTimes, end.Add(offset), window)) / window.Seconds()
	})
	row.cpuRecovery = judgeRecovery(r.timing, baselineFactor*baseline.serverCPUs+cpuTolerance, func(offset time.Duration) float64 {
		serverCPUs, _ := r.monitor.computeCPURates(end.Add(offset), window)
		return serverCPUs
	})
	r.logTimeline(start, connectionTimes)
	row.evidence = append(fault.collectEvidence(*baseline),
		newFinding(false, "%d new connections", countTimesInWindow(connectionTimes, start, time.Since(start))),
		newFinding(false, "at rest %.2f CPUs in servers and %.2f in clients", baseline.serverCPUs, baseline.loadCPUs),
		newFinding(false, "Raft member RSS +%s", unitBytes.format(r.monitor.getPeakGrowth(roleCore))))
	r.rows = append(r.rows, row)
}

// judgeLeases counts the leases that well-behaved clients lost since the previous row, or since they
// started. It is also a miss if they now hold fewer than expected.
func (r *stressRun) judgeLeases() finding {
	lostCount, heldCount, expectedCount := 0, 0, 0
	for _, p := range r.loads {
		if p.expectedLeaseCount == 0 {
			continue
		}
		lostCount += p.stats.LostCount - p.reportedLostCount
		p.reportedLostCount = p.stats.LostCount
		if !p.isClosed {
			heldCount, expectedCount = heldCount+p.stats.HeldCount, expectedCount+p.expectedLeaseCount
		}
	}
	if heldCount != expectedCount {
		return newFinding(true, "%d; %d of %d held at the end", lostCount, heldCount, expectedCount)
	}
	return newFinding(lostCount > 0, "%d of %d", lostCount, expectedCount)
}

// logTimeline logs the rates of each second since start.
func (r *stressRun) logTimeline(start time.Time, connectionTimes []time.Time) {
	var serverRates, loadRates []float64
	var connectionCounts []int
	for at := start; time.Since(at) >= time.Second; at = at.Add(time.Second) {
		serverCPUs, loadCPUs := r.monitor.computeCPURates(at, time.Second)
		serverRates, loadRates = append(serverRates, serverCPUs), append(loadRates, loadCPUs)
		connectionCounts = append(connectionCounts, countTimesInWindow(connectionTimes, at, time.Second))
	}
	slog.Info("each second of the phase", "scenario", r.name, "server_cpus", fmt.Sprintf("%.2f", serverRates),
		"client_cpus", fmt.Sprintf("%.2f", loadRates), "connections", connectionCounts)
}
