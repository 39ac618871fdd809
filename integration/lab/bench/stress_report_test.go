//go:build linux

package main

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestJudgeRecoveryUsesLastWindowAboveLimit(t *testing.T) {
	for name, test := range map[string]struct {
		busyFrom, busyUntil time.Duration
		expected            finding
	}{
		"never above":          {0, 0, finding{"0 s", false}},
		"at the target":        {0, 5 * time.Second, finding{"5 s", false}},
		"after a quiet period": {6 * time.Second, 7 * time.Second, finding{"7 s", true}},
		"no recovery":          {0, time.Hour, finding{"over 8 s", true}},
	} {
		actual := judgeRecovery(fullTiming, 1, func(offset time.Duration) float64 {
			if offset >= test.busyFrom && offset < test.busyUntil {
				return 2
			}
			return 1
		})
		if actual != test.expected {
			t.Errorf("%s: got %+v, expected %+v", name, actual, test.expected)
		}
	}
}

func TestJudgeLatencyMissesOnSlowFailedOrAbsentCalls(t *testing.T) {
	start := time.Now()
	end := start.Add(time.Second)
	fastCalls := slices.Repeat([]lockCall{{StartedAt: start, Seconds: 0.01}}, 98)
	addTwoCalls := func(call lockCall) []lockCall { return append(slices.Clone(fastCalls), call, call) }
	for name, test := range map[string]struct {
		calls    []lockCall
		expected finding
	}{
		"slow":               {addTwoCalls(lockCall{StartedAt: start, Seconds: 0.3}), finding{"300 ms", true}},
		"failed quickly":     {addTwoCalls(lockCall{StartedAt: start, Failed: true}), finding{"2 of 100 failed", true}},
		"slow after the end": {addTwoCalls(lockCall{StartedAt: end.Add(time.Second), Seconds: 3}), finding{"10 ms", false}},
		"absent":             {nil, finding{"no calls", true}},
	} {
		if actual := judgeLatency(test.calls, start, end); actual != test.expected {
			t.Errorf("%s: got %+v, expected %+v", name, actual, test.expected)
		}
	}
}

func TestStressReportMarksEveryMissExceptInReferenceRows(t *testing.T) {
	miss := finding{"7", true}
	for verdict, rows := range map[string][]stressRow{
		verdictMet:    {{}},
		verdictMissed: {{leases: miss}, {latency: miss}, {memory: miss}, {connectionRecovery: miss}, {cpuRecovery: miss}, {evidence: []finding{miss}}},
		"reference":   {{leases: miss, isReference: true}},
		"**failed**":  {{err: errors.New("no cluster")}},
	} {
		for _, row := range rows {
			var report strings.Builder
			writeStressReport(&report, []stressRow{row})
			if !strings.Contains(report.String(), "| "+verdict+" |") || row.hasMiss() != strings.HasPrefix(verdict, "**") {
				t.Errorf("%+v: hasMiss is %v, expected the verdict %s in:\n%s", row, row.hasMiss(), verdict, &report)
			}
		}
	}
}
