package membership

import (
	"slices"

	"github.com/doyen/doyen/edge/internal/election"
)

const (
	probeFanout = 2 // edges of each category probed per round

	// The unit of these constants is one probe round.
	hintTimeoutRounds      = 3  // how long a follower waits for its leader to step down
	unknownPeerProbeRounds = 30 // the interval between a follower's probes of an unknown peer
)

// runProbeRound probes for competing leaders. The leader sends nearly all probes, and their number is
// independent of the number of missing members.
func (d *discovery) runProbeRound() {
	n := d.node
	d.probeRound++
	view, _ := n.View()
	n.mu.Lock()
	roster, stopped := n.roster, n.stopped
	n.mu.Unlock()

	var targets []string
	switch {
	case stopped:
	case view.IsLeader || (view.Leader.ID == "" && !view.Self.IsEligible()):
		var missing []string
		for _, m := range view.Members {
			if m.LeaderName == "" && m.Status != election.Left && m.ID != n.id {
				missing = append(missing, m.Gateway)
			}
		}
		// The leader of the other side of a network partition is its oldest member.
		oldest := min(probeFanout, len(missing))
		unknownPeers := n.listUnknownPeers(roster)
		targets = slices.Concat(missing[:oldest], sample(missing[oldest:], probeFanout), sample(unknownPeers, probeFanout))
		if d.search != nil {
			d.search.ResetFailedProbes()
			d.listCandidates()
		}
	case view.Leader.ID != "":
		if addr := d.selectRouteProbe(view); addr != "" {
			targets = append(targets, addr)
		}
		if d.probeRound%unknownPeerProbeRounds == 0 {
			targets = append(targets, sample(n.listUnknownPeers(roster), 1)...)
		}
	}
	if d.hint != nil && d.probeRound-d.hint.probeRound == hintTimeoutRounds {
		targets = append(targets, d.hint.addr)
	} else if d.hint != nil && d.probeRound-d.hint.probeRound > 2*hintTimeoutRounds {
		d.hint = nil
	}
	for _, addr := range targets {
		d.startProbe(addr, false)
	}
}

// listUnknownPeers returns, in random order, the gateways of the gossip peers that roster does not
// list as live or as left.
func (n *Node) listUnknownPeers(roster election.Roster) []string {
	known := make(map[election.ID]bool, len(roster.Members()))
	for _, m := range roster.Members() {
		known[m.ID] = m.Status != election.Failed
	}
	var gateways []string
	for _, peer := range n.gossip.Peers() {
		if !known[election.ID(peer.ID)] && peer.Gateway != n.cfg.Gateway {
			gateways = append(gateways, peer.Gateway)
		}
	}
	return shuffle(gateways)
}
