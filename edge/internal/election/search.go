package election

// Outcome is the result of probing an edge for its leader.
type Outcome uint8

const (
	pending Outcome = iota
	// Unreachable means that the call failed.
	Unreachable
	// LowerPriority means that the edge has no priority over the caller.
	LowerPriority
	// HigherPriority means that the edge has priority over the caller, and is also searching.
	HigherPriority
)

const (
	// CandidateTimeoutSteps is the probe timeout for a candidate.
	CandidateTimeoutSteps = 5

	// witnessTimeoutSteps is less than CandidateTimeoutSteps, so that an unresponsive witness adds
	// little failover delay.
	witnessTimeoutSteps = 2

	initialCandidateCount = 4
	batchGrowthFactor     = 8
	initialWitnessCount   = 3

	// MaxWitnesses limits how many younger edges are probed about an unresponsive leader.
	MaxWitnesses = 64
)

// Search finds the oldest reachable edge. It probes candidates (older edges) in growing batches and
// stops at the first that responds, so that when half of a large cluster fails, only a few edges
// probe every address. Before it reports exhaustion, it probes up to MaxWitnesses witnesses
// (younger edges), which may still reach the leader. Edges are identified by address, and time is
// counted in steps.
type Search struct {
	step   int
	probes map[string]probeRecord
}

type probeRecord struct {
	step    int
	outcome Outcome
}

// NewSearch returns a Search with no probes.
func NewSearch() *Search { return &Search{probes: make(map[string]probeRecord)} }

// AdvanceStep advances the logical clock by one step.
func (s *Search) AdvanceStep() { s.step++ }

// StepCount returns how many steps have passed.
func (s *Search) StepCount() int { return s.step }

// RecordOutcome records the result of probing addr.
func (s *Search) RecordOutcome(addr string, outcome Outcome) {
	if outcome == Unreachable && s.probes[addr].outcome == HigherPriority {
		delete(s.probes, addr) // addr responded to the previous probe, so probe it again.
		return
	}
	s.probes[addr] = probeRecord{s.step, outcome}
}

// ResetFailedProbes clears the Unreachable and LowerPriority outcomes, so that those edges are probed
// again.
func (s *Search) ResetFailedProbes() {
	for addr, probe := range s.probes {
		if probe.outcome == Unreachable || probe.outcome == LowerPriority {
			delete(s.probes, addr)
		}
	}
}

// HasUnansweredProbes reports whether any probe is pending or Unreachable.
func (s *Search) HasUnansweredProbes() bool {
	for _, probe := range s.probes {
		if probe.outcome == pending || probe.outcome == Unreachable {
			return true
		}
	}
	return false
}

// SelectTargets returns the addresses to probe now, in list order. exhausted is true if no edge with
// higher priority is reachable.
func (s *Search) SelectTargets(candidates, witnesses []string) (targets []string, exhausted bool) {
	for _, probe := range s.probes {
		if probe.outcome == HigherPriority {
			return nil, false
		}
	}
	unprobed, pendingSteps := s.scanProbes(candidates, CandidateTimeoutSteps)
	if pendingSteps < 0 {
		batch := max(initialCandidateCount, (len(candidates)-len(unprobed))*(batchGrowthFactor-1))
		targets = unprobed[:min(batch, len(unprobed))]
	}
	witnessPendingSteps := -1
	if len(targets) == len(unprobed) {
		// A refused connection means a dead process, but a timeout may be a network fault.
		witnessCount := initialWitnessCount
		if pendingSteps >= witnessTimeoutSteps {
			witnessCount = MaxWitnesses
		}
		unprobed, _ = s.scanProbes(witnesses[:min(witnessCount, len(witnesses))], witnessTimeoutSteps)
		_, witnessPendingSteps = s.scanProbes(witnesses, witnessTimeoutSteps)
		targets = append(targets, unprobed...)
	}
	for _, addr := range targets {
		s.probes[addr] = probeRecord{step: s.step}
	}
	return targets, len(targets) == 0 && pendingSteps < 0 && witnessPendingSteps < 0
}

// scanProbes returns the unprobed edges, and the age in steps of the oldest pending probe within
// timeoutSteps, or -1 if there is none.
func (s *Search) scanProbes(edges []string, timeoutSteps int) (unprobed []string, pendingSteps int) {
	pendingSteps = -1
	for _, addr := range edges {
		probe, isProbed := s.probes[addr]
		if !isProbed {
			unprobed = append(unprobed, addr)
		} else if probe.outcome == pending && s.step-probe.step < timeoutSteps {
			pendingSteps = max(pendingSteps, s.step-probe.step)
		}
	}
	return unprobed, pendingSteps
}
