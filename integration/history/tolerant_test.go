package history

import (
	"slices"
	"testing"
	"time"
)

func TestTolerantRulesDetectViolations(t *testing.T) {
	const second = time.Second
	cases := map[Rule]func(*TolerantRun){
		"":               func(*TolerantRun) {},
		CompleteReports:  func(run *TolerantRun) { run.Reports = nil },
		TruthfulReports:  func(run *TolerantRun) { run.Claims[0].End = 12 * second },
		DeliveredReports: func(run *TolerantRun) { run.Reports[0].IsDelivered = false },
		BoundedLag:       func(run *TolerantRun) { run.Claims[1].Rewound = false },
		MergedSaves:      func(run *TolerantRun) { delete(run.FinalCheckpoints["g#0"], "far") },
	}
	for rule, mutate := range cases {
		run := TolerantRun{
			Claims: []Claim{
				{ID: "near", Resource: "g#0", End: 40 * second, SaveTimes: []time.Duration{second, 9500 * time.Millisecond}},
				{ID: "far", Resource: "g#0", Start: 15 * second, End: 30 * second, Checkpoint: SaveCounts{"near": 1}, Rewound: true, SaveTimes: []time.Duration{16 * second}},
			},
			Reports:          []Report{{Resource: "g#0", Winner: "near", Loser: "far", Overlap: 15 * second, IsDelivered: true}},
			Outages:          []Outage{{Start: 10 * second, End: 35 * second}},
			FinalCheckpoints: map[string]SaveCounts{"g#0": {"near": 2, "far": 1}},
		}
		mutate(&run)
		violations := CheckTolerant(run)
		if (rule == "") != (len(violations) == 0) || slices.ContainsFunc(violations, func(v Violation) bool { return v.Rule != rule }) {
			t.Errorf("expected violations of %q, got %v", rule, violations)
		}
	}
}
