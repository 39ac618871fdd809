//go:build linux

package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"
)

// The targets of every stress scenario.
const (
	maxLockLatency     = 250 * time.Millisecond
	maxEdgeGrowthBytes = 512 << 20
	maxRecoveryTime    = 5 * time.Second
	maxRefusalTime     = 6 * time.Second // the SDK retries for its 5 s timeout before it returns a refusal
)

// A rate is at its baseline if it is at most baselineFactor times the baseline, plus a constant
// tolerance that covers the noise of a baseline near zero.
const (
	baselineFactor      = 1.25
	cpuTolerance        = 0.1 // CPUs
	connectionTolerance = 5   // per second
)

// finding is a measured value as text, with its verdict.
type finding struct {
	text   string
	isMiss bool
}

func newFinding(isMiss bool, format string, args ...any) finding {
	return finding{fmt.Sprintf(format, args...), isMiss}
}

// stressRow is the result of one fault.
type stressRow struct {
	scenario, fault string
	scale           float64
	isReference     bool // another system's row, which has no targets
	err             error

	leases, latency, memory, connectionRecovery, cpuRecovery finding
	// evidence shows that the load and the fault occurred.
	evidence []finding
}

func (r stressRow) listMeasurements() []finding {
	return []finding{r.leases, r.latency, r.memory, r.connectionRecovery, r.cpuRecovery}
}

func (r stressRow) hasMiss() bool {
	return r.err != nil || !r.isReference && slices.ContainsFunc(append(r.listMeasurements(), r.evidence...), func(f finding) bool { return f.isMiss })
}

func (r stressRow) formatFinding(f finding) string {
	if f.isMiss && !r.isReference {
		return "**" + f.text + "**"
	}
	return f.text
}

// judgeLatency reports the p99 of the calls that started from start to end. A failed call counts as
// infinitely slow.
func judgeLatency(calls []lockCall, start, end time.Time) finding {
	var samples []float64
	failedCount := 0
	for _, call := range calls {
		switch {
		case call.StartedAt.Before(start) || call.StartedAt.After(end):
		case call.Failed:
			samples, failedCount = append(samples, math.Inf(1)), failedCount+1
		default:
			samples = append(samples, call.Seconds)
		}
	}
	if len(samples) == 0 {
		return newFinding(true, "no calls")
	}
	p99 := computeQuantile(samples, 0.99)
	if math.IsInf(p99, 1) {
		return newFinding(true, "%d of %d failed", failedCount, len(samples))
	}
	return newFinding(p99 > maxLockLatency.Seconds(), "%s", unitSeconds.format(p99))
}

// judgeRecovery reports the offset from which every window of the observation has a rate of at most
// limit. computeRate returns the mean rate of the window that starts at an offset.
func judgeRecovery(timing stressTiming, limit float64, computeRate func(offset time.Duration) float64) finding {
	lastOffset := timing.observationPeriod - timing.rateWindow
	var recoveryTime time.Duration
	for offset := time.Duration(0); offset <= lastOffset; offset += sampleInterval {
		if computeRate(offset) > limit {
			recoveryTime = offset + sampleInterval
		}
	}
	if recoveryTime > lastOffset {
		return newFinding(true, "over %g s", lastOffset.Seconds())
	}
	return newFinding(recoveryTime > maxRecoveryTime, "%g s", recoveryTime.Seconds())
}

func writeStressReport(w io.Writer, rows []stressRow) {
	writeTableHeader(w, "Scenario", "Scale", "Fault", "Leases lost", "Lock p99", "Edge RSS above idle", "Connections recover", "CPU recovers", "Result", "Evidence")
	for _, row := range rows {
		cells := []string{row.scenario, fmt.Sprint(row.scale), row.fault}
		for _, f := range row.listMeasurements() {
			cells = append(cells, row.formatFinding(f))
		}
		var evidence []string
		for _, f := range row.evidence {
			evidence = append(evidence, row.formatFinding(f))
		}
		verdict := verdictMet
		switch {
		case row.err != nil:
			verdict, evidence = "**failed**", []string{row.err.Error()}
		case row.isReference:
			verdict = "reference"
		case row.hasMiss():
			verdict = verdictMissed
		}
		writeTableRow(w, append(cells, verdict, strings.Join(evidence, "; "))...)
	}
	fmt.Fprintf(w, `
Misses are bold. Targets: no lease lost; p99 within %v (not judged in parentheses); an edge within %s of its idle RSS;
recovery within %v of the fault, or of the end of a flood. Recovery is the time from which every %v window, up to %v,
is at most %g times the baseline plus %d connections a second or %g CPUs. The baseline is the lower of two such windows
at rest before the fault. Connections are the dials of all Go clients, and those through a delay proxy. CPU is that of all servers.
`, maxLockLatency, unitBytes.format(maxEdgeGrowthBytes), maxRecoveryTime, fullTiming.rateWindow, fullTiming.observationPeriod,
		baselineFactor, connectionTolerance, cpuTolerance)
}
