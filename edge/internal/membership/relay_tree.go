package membership

import (
	"math/rand/v2"

	"github.com/doyen/doyen/edge/internal/election"
)

// A large cluster is a tree of depth two. Its inner members follow the leader directly, and each other
// member has one of them relay its stream. The leader then holds one connection for each inner member
// instead of one for each member, and its heartbeats share packets.
const (
	defaultTreeThreshold = 1000 // the cluster size above which members use relays
	defaultRelayCount    = 128  // how many of the oldest up members are relays

	// innerSuccessorCount is how many of the oldest eligible members are inner members too.
	innerSuccessorCount = 3

	// relayTimeoutSteps bounds the wait for a responsive relay to find the new leader.
	relayTimeoutSteps = 30
)

// innerSelector identifies the inner members, given all members from the oldest.
type innerSelector struct{ remainingRelays, remainingSuccessors int }

func (n *Node) newInnerSelector() innerSelector {
	return innerSelector{n.cfg.relayCount, innerSuccessorCount}
}

// checkNext reports whether m, the next member, is an inner member.
func (s *innerSelector) checkNext(m election.Member) bool {
	if m.Status != election.Up {
		return false
	}
	isInner := s.remainingRelays > 0 || (m.IsEligible() && s.remainingSuccessors > 0)
	s.remainingRelays--
	if m.IsEligible() {
		s.remainingSuccessors--
	}
	return isInner
}

// listRelays returns the gateways through which this edge should follow its leader. The result is
// empty if the edge should follow directly.
func (n *Node) listRelays(view View) (gateways []string) {
	threshold := n.cfg.treeThreshold
	if view.NextHop.ID != view.Leader.ID {
		threshold -= threshold / 4 // A size that varies around the threshold must not move every stream each time.
	}
	if len(view.Members) <= threshold {
		return nil
	}
	selector := n.newInnerSelector()
	for _, m := range view.Members {
		isInner := selector.checkNext(m.Member)
		if isInner && m.ID == n.id {
			return nil
		}
		if isInner && !m.IsLeader && m.ID != n.id {
			gateways = append(gateways, m.Gateway)
		}
	}
	return gateways
}

// relayRoute is the relay that an edge of a large cluster has chosen.
type relayRoute struct {
	addr         string // empty if the edge should follow directly, or has no relay yet
	hasResponded bool   // during the current search
}

// selectRouteProbe returns the gateway to probe for a better route to the current leader, or "".
func (d *discovery) selectRouteProbe(view View) string {
	relays, isDirect := d.node.listRelays(view), view.NextHop.ID == view.Leader.ID
	switch {
	case len(relays) == 0 && isDirect:
		d.relay = relayRoute{}
		return ""
	case len(relays) == 0:
		d.relay = relayRoute{}
		return view.Leader.Gateway
	case isDirect:
		d.relay = relayRoute{addr: relays[rand.N(len(relays))]}
		return d.relay.addr
	}
	d.relay = relayRoute{addr: view.NextHop.Gateway}
	return ""
}

// waitForRelay probes the relay, and reports whether the search should probe no other edge yet. If every
// edge connected to the successor at once, its TLS handshakes would take many seconds.
func (d *discovery) waitForRelay() bool {
	timeoutSteps := election.CandidateTimeoutSteps
	if d.relay.hasResponded {
		timeoutSteps = relayTimeoutSteps
	}
	if d.relay.addr == "" || d.search.StepCount() >= timeoutSteps {
		d.relay = relayRoute{}
		return false
	}
	d.startProbe(d.relay.addr, false)
	return true
}

// handleRelayResult follows the leader that the chosen relay reports. It returns false, and abandons
// the relay, if result is left to the search.
func (d *discovery) handleRelayResult(result probeResult) bool {
	own, other := d.node.getElectionState(), result.state
	switch {
	case result.err != nil:
	case !other.HasLeader():
		d.relay.hasResponded = true
		return true
	case other.Leader.ID == own.Self.ID:
	case other.Leader.ID == own.Leader.ID || (d.search != nil && other.HasPriorityOver(own, result.hasOlderLineage)):
		d.followPeer(result)
		return true
	}
	d.relay = relayRoute{}
	return false
}
