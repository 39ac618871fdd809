//go:build linux

package main

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/procfs"
)

const (
	sampleInterval = 250 * time.Millisecond
	// abortRSSBytes ends a scenario before a process exhausts the machine's memory.
	abortRSSBytes = 6 << 30
)

// processRole groups processes in the report.
type processRole int

const (
	roleEdge processRole = iota
	roleCore             // or an etcd member
	roleLoad
)

// resourceMonitor samples the CPU time and peak RSS of processes. An exited process keeps its last values.
type resourceMonitor struct {
	mu        sync.Mutex
	processes []*monitoredProcess
	samples   []cpuSample
}

type monitoredProcess struct {
	proc                procfs.Proc
	role                processRole
	hasExited           bool
	cpuSeconds          float64
	initialRSS, peakRSS float64
}

// cpuSample is cumulative CPU time.
type cpuSample struct {
	time                       time.Time
	serverSeconds, loadSeconds float64
}

func startResourceMonitor(t *trial) *resourceMonitor {
	m := new(resourceMonitor)
	t.goroutines.Go(func() {
		for ; ; t.sleep(sampleInterval) {
			t.requireNoError(m.recordSample())
		}
	})
	return m
}

// addProcess monitors proc, whose idle size is initialRSS.
func (m *resourceMonitor) addProcess(proc procfs.Proc, role processRole, initialRSS float64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.processes = append(m.processes, &monitoredProcess{proc: proc, role: role, initialRSS: initialRSS, peakRSS: initialRSS})
}

func (m *resourceMonitor) recordSample() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	sample := cpuSample{time: time.Now()}
	for _, p := range m.processes {
		p.readUsage()
		if p.peakRSS > abortRSSBytes {
			return fmt.Errorf("process %d reached an RSS of %s; the limit is %s", p.proc.PID, unitBytes.format(p.peakRSS), unitBytes.format(abortRSSBytes))
		}
		if p.role == roleLoad {
			sample.loadSeconds += p.cpuSeconds
		} else {
			sample.serverSeconds += p.cpuSeconds
		}
	}
	m.samples = append(m.samples, sample)
	return nil
}

func (p *monitoredProcess) readUsage() {
	if p.hasExited {
		return // The PID may have been reused.
	}
	stat, statErr := p.proc.Stat()
	status, statusErr := p.proc.NewStatus()
	if p.hasExited = statErr != nil || statusErr != nil; !p.hasExited {
		p.cpuSeconds, p.peakRSS = stat.CPUTime(), max(p.peakRSS, float64(status.VmHWM))
	}
}

// getPeakGrowth returns the largest peak RSS above the idle size among the processes of role.
func (m *resourceMonitor) getPeakGrowth(role processRole) (growthBytes float64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.processes {
		if p.role == role {
			growthBytes = max(growthBytes, p.peakRSS-p.initialRSS)
		}
	}
	return growthBytes
}

// computeCPURates returns the CPUs used by servers and by loads, between the samples that bound the
// window. It clamps the window to the samples taken so far.
func (m *resourceMonitor) computeCPURates(start time.Time, window time.Duration) (serverCPUs, loadCPUs float64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	findSampleIndex := func(at time.Time) int {
		index, _ := slices.BinarySearchFunc(m.samples, at, func(s cpuSample, at time.Time) int { return s.time.Compare(at) })
		return min(index, len(m.samples)-1)
	}
	lastIndex := max(1, findSampleIndex(start.Add(window)))
	first, last := m.samples[min(findSampleIndex(start), lastIndex-1)], m.samples[lastIndex]
	seconds := last.time.Sub(first.time).Seconds()
	return (last.serverSeconds - first.serverSeconds) / seconds, (last.loadSeconds - first.loadSeconds) / seconds
}
