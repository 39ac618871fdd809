package membership

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/doyen/doyen/edge/internal/election"
)

// discovery selects the leader that its edge follows. Without a leader it runs an election.Search;
// otherwise it probes periodically for a higher-priority leader or a direct route. It is confined to
// one goroutine.
type discovery struct {
	node       *Node
	results    chan probeResult
	probes     map[string]*probe
	stepTicker *time.Ticker // runs only while search or fallback is set

	search          *election.Search // nil while the edge has a leader
	candidates      []string
	witnesses       []string
	competingLeader string // the gateway of a lower-priority leader found during the search
	inBackoff       bool   // followPeer failed; wait until the next step

	relay      relayRoute
	fallback   *relayFallback
	hint       *leaderHint
	probeRound int
}

// relayFallback is a relay to use if the direct probe of its leader fails.
type relayFallback struct {
	relay     probeResult
	stepCount int
}

// leaderHint is the address of a peer that reported a higher-priority leader.
type leaderHint struct {
	addr       string
	probeRound int
}

func newDiscovery(n *Node) *discovery {
	return &discovery{node: n, results: make(chan probeResult), probes: make(map[string]*probe), stepTicker: time.NewTicker(n.cfg.Profile.stepInterval())}
}

func (d *discovery) run() {
	n := d.node
	probeTicker := time.NewTicker(probeIntervalTicks * n.heartbeatInterval)
	defer probeTicker.Stop()
	defer d.stepTicker.Stop()
	defer d.discardFallback()
	for {
		d.advanceSearch()
		if d.search == nil && d.fallback == nil {
			d.stepTicker.Stop()
		}
		var peers <-chan struct{}
		if d.search != nil {
			peers = n.gossip.Changed()
		}
		select {
		case <-n.ctx.Done():
			return
		case result := <-d.results:
			d.handleProbeResult(result)
		case addr := <-n.reverseProbes:
			d.startProbe(addr, true)
		case <-d.stepTicker.C:
			d.advanceStep()
		case <-probeTicker.C:
			d.runProbeRound()
		case <-peers:
			d.listCandidates()
		case <-n.stateChanged:
			d.listCandidates()
		}
	}
}

// startProbe probes addr, unless a probe of it is in flight.
func (d *discovery) startProbe(addr string, isReverse bool) {
	n := d.node
	if d.probes[addr] != nil || addr == n.cfg.Gateway {
		return
	}
	ctx, cancel := context.WithTimeout(n.ctx, probeTimeoutTicks*n.heartbeatInterval)
	p := &probe{addr, cancel}
	d.probes[addr] = p
	n.tasks.Go(func() {
		defer cancel()
		n.runProbe(ctx, p, isReverse, func(result probeResult) {
			select {
			case d.results <- result:
			case <-n.ctx.Done():
				result.closeConn()
			}
		})
	})
}

func (d *discovery) cancelProbes() {
	for _, p := range d.probes {
		p.cancel()
	}
	clear(d.probes)
}

// advanceSearch starts, continues or ends the search.
func (d *discovery) advanceSearch() {
	n := d.node
	n.mu.Lock()
	isSearchDone, self, seedProgress := n.leadership != nil || n.upstream != nil || n.stopped, n.self, n.seedProgress
	n.mu.Unlock()
	if isSearchDone {
		d.search = nil
		return
	}
	if d.search == nil {
		d.cancelProbes() // The new search would miss results that earlier probes have delivered.
		d.search, d.competingLeader, d.relay.hasResponded = election.NewSearch(), "", false
		d.stepTicker.Reset(n.cfg.Profile.stepInterval())
		d.listCandidates()
	}
	if d.fallback != nil || d.inBackoff || d.waitForRelay() {
		return
	}
	targets, exhausted := d.search.SelectTargets(d.candidates, d.witnesses)
	for _, addr := range targets {
		d.startProbe(addr, false)
	}
	if self.Age == 0 {
		// Edges that start concurrently wait for the earliest one. bootstrapTimeoutSteps bounds the wait if
		// they cannot agree on it.
		complete := seedProgress == seedsAreSelf || (seedProgress == seedsTried && len(d.candidates) > 0 && !d.search.HasUnansweredProbes())
		exhausted = (exhausted && complete) || d.search.StepCount() >= bootstrapTimeoutSteps
	}
	if exhausted && n.becomeLeader() {
		d.search = nil
		if d.competingLeader != "" {
			d.startProbe(d.competingLeader, false)
		}
	}
}

// listCandidates sets the search's candidates and witnesses, in probe order.
func (d *discovery) listCandidates() {
	if d.search == nil {
		return
	}
	n := d.node
	n.mu.Lock()
	self, roster := n.self, n.roster
	n.mu.Unlock()
	d.candidates, d.witnesses = nil, nil
	for _, m := range roster.Members() {
		switch {
		case m.Gateway == self.Gateway || m.Status != election.Up:
		case m.IsEligible() && (m.IsOlderThan(self) || !self.IsEligible()):
			d.candidates = append(d.candidates, m.Gateway)
		default:
			d.witnesses = append(d.witnesses, m.Gateway)
		}
	}
	// Probe the leader and its likely successor first. Shuffling the rest spreads the load, and quickly
	// finds an edge on this side of a network partition.
	shuffle(d.candidates[min(2, len(d.candidates)):])
	shuffle(d.witnesses)
	d.witnesses = d.witnesses[:min(election.MaxWitnesses, len(d.witnesses))]
	if self.Age == 0 {
		d.candidates = n.listUnknownPeers(roster)
	}
	if self.Age == 0 && self.NoLead {
		// A NoLead edge cannot end the search by bootstrapping, so limit its probes to avoid N² open calls
		// among N such edges.
		d.candidates = sample(d.candidates, probeFanout)
	}
}

func (d *discovery) advanceStep() {
	d.inBackoff = false
	if d.search != nil {
		d.search.AdvanceStep()
		if d.search.StepCount()%retryIntervalSteps == 0 && d.node.getElectionState().Self.Age == 0 {
			d.search.ResetFailedProbes()
		}
	}
	if d.fallback != nil {
		d.fallback.stepCount++
		if d.fallback.stepCount >= election.CandidateTimeoutSteps {
			d.followRelay()
		}
	}
}

// handleProbeResult updates the search with result, and switches leader if result reports a
// higher-priority leader or a direct route.
func (d *discovery) handleProbeResult(result probeResult) {
	addr := result.probe.addr
	if d.probes[addr] != result.probe {
		result.closeConn()
		return
	}
	if result.err != nil || result.conn != nil {
		delete(d.probes, addr)
	}
	if addr == d.relay.addr && d.handleRelayResult(result) {
		return
	}
	own, other := d.node.getElectionState(), result.state
	hasPriority := result.err == nil && other.HasPriorityOver(own, result.hasOlderLineage)
	switch {
	case result.err != nil:
		d.node.log.Debug("probe failed", "addr", addr, "error", result.err)
		d.recordOutcome(addr, election.Unreachable)
	case !other.HasLeader() && hasPriority:
		d.recordOutcome(addr, election.HigherPriority)
	case other.HasLeader() && other.Leader.ID != own.Self.ID && (hasPriority || d.isDirectRoute(other)):
		d.recordOutcome(addr, election.LowerPriority) // If switchLeader fails, addr is probed again after ResetFailedProbes.
		d.switchLeader(result, own)
		return
	default:
		d.recordOutcome(addr, election.LowerPriority)
		d.notifyCompetingLeader(own, result)
	}
	result.closeConn()
	if d.fallback != nil && d.fallback.relay.state.Leader.Gateway == addr {
		d.followRelay()
	}
}

func (d *discovery) recordOutcome(addr string, outcome election.Outcome) {
	if d.search != nil {
		d.search.RecordOutcome(addr, outcome)
	}
}

// isDirectRoute reports whether other is the leader that this edge follows through a relay, and
// should follow directly.
func (d *discovery) isDirectRoute(other election.State) bool {
	view, _ := d.node.View()
	return other.IsLeader() && view.Leader.ID == other.Self.ID && view.NextHop.ID != other.Self.ID && len(d.node.listRelays(view)) == 0
}

// notifyCompetingLeader probes a lower-priority leader, which makes it step down.
func (d *discovery) notifyCompetingLeader(own election.State, result probeResult) {
	other := result.state
	if !other.HasLeader() || !own.HasPriorityOver(other, !result.hasOlderLineage) {
		return
	}
	if d.search != nil {
		d.competingLeader = other.Leader.Gateway
	} else if !other.IsLeader() {
		d.startProbe(other.Leader.Gateway, false)
	}
}

// switchLeader follows the higher-priority leader or direct route that result reports.
func (d *discovery) switchLeader(result probeResult, own election.State) {
	n := d.node
	view, _ := n.View()
	if view.Leader.ID != "" && !view.IsLeader && !d.isDirectRoute(result.state) {
		// Wait hintTimeoutRounds for the current leader to step down and merge its whole roster, which
		// preserves the age order. Switch individually only after that timeout.
		if d.hint == nil && own.HasLeader() {
			d.hint = &leaderHint{result.probe.addr, d.probeRound}
		}
		if !own.HasLeader() || d.probeRound-d.hint.probeRound < hintTimeoutRounds {
			result.closeConn()
			return
		}
	}
	switch {
	case result.state.IsLeader():
		d.followPeer(result)
	case d.fallback != nil:
		result.closeConn()
	default:
		d.fallback = &relayFallback{relay: result}
		if d.search == nil {
			d.stepTicker.Reset(n.cfg.Profile.stepInterval())
		}
		d.startProbe(result.state.Leader.Gateway, false)
	}
}

func (d *discovery) followRelay() {
	relay := d.fallback.relay
	d.fallback = nil
	if relay.state.HasPriorityOver(d.node.getElectionState(), relay.hasOlderLineage) {
		d.followPeer(relay)
	} else {
		relay.closeConn()
	}
}

func (d *discovery) discardFallback() {
	if d.fallback != nil {
		d.fallback.relay.closeConn()
		d.fallback = nil
	}
}

func (d *discovery) followPeer(result probeResult) {
	d.discardFallback()
	if err := d.node.becomeFollower(result.conn, result.state.Self); err != nil {
		d.node.log.Debug("cannot follow", "via", result.state.Self.Name, "error", err)
		if d.search != nil {
			d.search.ResetFailedProbes()
			d.inBackoff = true
		}
		return
	}
	d.cancelProbes()
	d.search, d.hint = nil, nil
}

func shuffle[T any](list []T) []T {
	rand.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
	return list
}

// sample returns up to count random entries of list, which it shuffles in place.
func sample[T any](list []T, count int) []T {
	return slices.Clip(shuffle(list)[:min(count, len(list))])
}
