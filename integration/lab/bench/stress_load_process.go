//go:build linux

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"time"

	"github.com/doyen/doyen/integration/procs"
)

const controlTimeout = 30 * time.Second

// loadProcess controls a process that runs loadCommand.
type loadProcess struct {
	*procs.Process
	run   *stressRun
	spec  loadSpec
	stats loadStats // as of the last refreshStats

	// expectedLeaseCount is positive if the clients are well-behaved, so that their leases are judged.
	expectedLeaseCount int
	reportedLostCount  int
	isClosed           bool
}

// startLoad starts a load process, and waits until it serves its stats.
func (r *stressRun) startLoad(spec loadSpec) *loadProcess {
	executable, err := os.Executable()
	r.requireNoError(err)
	spec.ControlAddr = procs.ReserveAddr(r.trial)
	encodedSpec, err := json.Marshal(spec)
	r.requireNoError(err)
	p := &loadProcess{Process: procs.Host{}.Start(r.trial, executable, "load", string(encodedSpec)), run: r, spec: spec}
	r.monitorProcess(p.Process, roleLoad)
	r.loads = append(r.loads, p)
	p.requireStats("the process to start", func(loadStats) bool { return true })
	return p
}

// startWellBehavedLoad starts a load whose leases are judged, and waits until it holds leaseCount.
func (r *stressRun) startWellBehavedLoad(spec loadSpec, leaseCount int) *loadProcess {
	spec.RetryRefusal = true
	p := r.startLoad(spec)
	p.expectedLeaseCount = leaseCount
	p.waitForLeases(leaseCount)
	return p
}

func (p *loadProcess) waitForLeases(leaseCount int) {
	p.requireStats(fmt.Sprint(leaseCount, " leases"), func(s loadStats) bool { return s.HeldCount == leaseCount })
}

func (p *loadProcess) sendControlRequest(method, path string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(p.run.ctx, controlTimeout)
	defer cancel()
	return fetchBody(ctx, p.run.httpClient, method, "http://"+p.spec.ControlAddr+path, nil)
}

func (p *loadProcess) startFlood() {
	_, err := p.sendControlRequest(http.MethodPost, "/start")
	p.run.requireNoError(err)
}

func (p *loadProcess) stopFlood() {
	_, err := p.sendControlRequest(http.MethodPost, "/stop")
	p.run.requireNoError(err)
}

// runFlood floods for the scenario's floodDuration.
func (p *loadProcess) runFlood() {
	p.startFlood()
	p.run.sleep(p.run.timing.floodDuration)
	p.stopFlood()
}

func (p *loadProcess) refreshStats() error {
	body, err := p.sendControlRequest(http.MethodGet, "/stats")
	if err != nil {
		return err
	}
	p.stats = loadStats{}
	return json.Unmarshal(body, &p.stats)
}

// waitForStats reports whether condition became true within timeout.
func (p *loadProcess) waitForStats(timeout time.Duration, condition func(loadStats) bool) bool {
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); p.run.sleep(100 * time.Millisecond) {
		if !p.IsRunning() {
			p.run.Fatalf("the %s process exited with %d: %s", p.spec.Kind, p.Wait(), p.Stderr())
		}
		if p.refreshStats() == nil && condition(p.stats) {
			return true
		}
	}
	return false
}

// requireStats fails the scenario unless condition becomes true within the loadTimeout.
func (p *loadProcess) requireStats(description string, condition func(loadStats) bool) {
	if !p.waitForStats(p.run.timing.loadTimeout, condition) {
		p.run.Fatalf("%s: timed out after %v waiting for %s", p.spec.Kind, p.run.timing.loadTimeout, description)
	}
}

// describeLeases summarizes the last stats, for a scenario that did not finish.
func (p *loadProcess) describeLeases() string {
	return fmt.Sprintf("%s: %d leases held, %d with checkpoints, %d lost, %d first calls refused, %d dials",
		p.spec.Kind, p.stats.HeldCount, p.stats.CheckpointedCount, p.stats.LostCount, len(p.stats.RefusalSeconds), len(p.stats.DialTimes))
}

// closeClients ends the clients' sessions and the process. Its last stats remain.
func (p *loadProcess) closeClients() {
	p.run.requireNoError(p.refreshStats())
	p.isClosed = true
	p.Terminate()
}

// describeFlood reports the flood's calls. It is a miss if isTooSmall.
func (p *loadProcess) describeFlood(callNoun string, isTooSmall bool) finding {
	s := p.stats
	f := newFinding(isTooSmall, "%d %s started, %d done, %d refused, %d failed", s.StartedCount, callNoun, s.DoneCount, s.RefusedCount, s.FailedCount)
	for _, message := range []string{s.LastRefusal, s.LastFailure} {
		if message != "" {
			f.text += fmt.Sprintf(" (`%.140s`)", message)
		}
	}
	return f
}
