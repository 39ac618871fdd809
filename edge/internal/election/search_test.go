package election

import (
	"fmt"
	"testing"
)

func buildAddresses(prefix string, count int) []string {
	list := make([]string, count)
	for i := range list {
		list[i] = fmt.Sprint(prefix, i)
	}
	return list
}

// runSearch records outcome(addr) for each probe immediately, and runs for at most 100 steps.
func runSearch(candidateCount, witnessCount int, outcome func(addr string) Outcome) (probeCount, stepCount int, exhausted bool) {
	s := NewSearch()
	for s.StepCount() < 100 {
		targets, exhausted := s.SelectTargets(buildAddresses("e", candidateCount), buildAddresses("w", witnessCount))
		if exhausted {
			return probeCount, s.StepCount(), true
		}
		for _, addr := range targets {
			probeCount++
			if outcome(addr) != pending {
				s.RecordOutcome(addr, outcome(addr))
			}
		}
		if len(targets) == 0 {
			s.AdvanceStep()
		}
	}
	return probeCount, s.StepCount(), false
}

func TestSearchBoundsProbeCount(t *testing.T) {
	outcomes := func(leaderOutcome, others Outcome) func(string) Outcome {
		return func(addr string) Outcome {
			if addr == "e0" {
				return leaderOutcome
			}
			return others
		}
	}
	for name, c := range map[string]struct {
		candidates, witnesses int
		outcome               func(string) Outcome
		calls, stepCount      int
		exhausted             bool
	}{
		"unreachable leader causes immediate failover": {1, 100, outcomes(Unreachable, LowerPriority), 1 + initialWitnessCount, 0, true},
		"unresponsive witness adds a bounded delay":    {1, 100, outcomes(Unreachable, pending), 1 + initialWitnessCount, witnessTimeoutSteps, true},
		"unresponsive leader adds witnesses":           {1, 100, outcomes(pending, LowerPriority), 1 + MaxWitnesses, CandidateTimeoutSteps, true},
		"reachable candidate suspends the search":      {900, 100, outcomes(pending, HigherPriority), initialCandidateCount, 100, false},
		"unresponsive candidates take few batches":     {900, 0, outcomes(pending, pending), 900, 4 * CandidateTimeoutSteps, true},
	} {
		calls, stepCount, exhausted := runSearch(c.candidates, c.witnesses, c.outcome)
		if calls != c.calls || stepCount != c.stepCount || exhausted != c.exhausted {
			t.Errorf("%s: %d calls in %d steps, exhausted %v", name, calls, stepCount, exhausted)
		}
	}
}

func TestSearchRetriesDisconnectedCandidateOnce(t *testing.T) {
	s, candidates := NewSearch(), []string{"e"}
	s.RecordOutcome("e", HigherPriority)
	s.RecordOutcome("e", Unreachable)
	if targets, exhausted := s.SelectTargets(candidates, nil); len(targets) != 1 || exhausted {
		t.Fatalf("asks %q, exhausted %v", targets, exhausted)
	}
	s.RecordOutcome("e", Unreachable)
	if _, exhausted := s.SelectTargets(candidates, nil); !exhausted {
		t.Error("expected the search to be exhausted")
	}
}
