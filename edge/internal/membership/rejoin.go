package membership

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/doyen/doyen/proto/leasetime"
)

// seedState is the progress of the initial attempt to join the seeds.
type seedState uint8

const (
	seedsUntried seedState = iota
	seedsTried
	seedsAreSelf
)

const (
	maxSeedsPerRound = 3
	warningInterval  = 10 * time.Second
	// maxConcurrentJoins bounds the joins in flight, because a join to an unresponsive address lasts
	// several rounds.
	maxConcurrentJoins = 16
)

// runRejoinLoop joins seeds and lost peers until the node stops, because memberlist does not heal a
// long network partition. The interval backs off exponentially.
func (n *Node) runRejoinLoop() {
	r := rejoiner{node: n, inFlight: make(map[netip.AddrPort]bool)}
	for interval := n.heartbeatInterval / 5; ; interval = min(interval*3/2, rejoinIntervalTicks*n.heartbeatInterval) {
		r.runRound()
		if n.getElectionState().Self.Age != 0 && len(n.gossip.Peers()) > 0 {
			interval = rejoinIntervalTicks * n.heartbeatInterval
		}
		if !leasetime.Sleep(n.ctx, interval/2+rand.N(interval/2)) {
			return
		}
	}
}

type rejoiner struct {
	node       *Node
	hasStarted bool

	mu       sync.Mutex
	inFlight map[netip.AddrPort]bool
}

func (r *rejoiner) runRound() {
	n := r.node
	n.mu.Lock()
	roster, stopped := n.roster, n.stopped
	n.mu.Unlock()
	if stopped {
		return
	}
	seeds, resolved := n.resolveSeeds()

	// A join transfers the full peer list. If every edge joined the seeds each round, their load would be
	// quadratic in the cluster size, so skip connected members.
	connected := map[netip.AddrPort]bool{n.gossip.Addr(): true}
	lost := n.gossip.LostAddrs()
	for _, m := range roster.Members() {
		addr, err := netip.ParseAddrPort(m.Gossip)
		switch {
		case err != nil || !m.Status.IsLive():
		case n.gossip.HasPeer(string(m.ID)):
			connected[addr] = true
		default:
			lost = append(lost, addr)
		}
	}
	if len(roster.Members()) == 0 {
		// Before admission there is no roster, so use the gossip peer list.
		for _, peer := range n.gossip.Peers() {
			connected[peer.Addr] = true
		}
	}
	skip := func(addr netip.AddrPort) bool { return connected[addr] }
	if resolved && !slices.ContainsFunc(seeds, func(addr netip.AddrPort) bool { return addr != n.gossip.Addr() }) {
		n.recordSeedState(seedsAreSelf)
	}

	var calls sync.WaitGroup
	for _, addr := range append(sample(slices.DeleteFunc(seeds, skip), maxSeedsPerRound), sample(slices.DeleteFunc(lost, skip), 1)...) {
		if r.reserveDial(addr) {
			calls.Go(func() {
				_ = n.joinGossip(addr) // joinGossip records the error, and the next round retries.
				r.releaseDial(addr)
			})
		}
	}
	first := !r.hasStarted
	r.hasStarted = true
	n.tasks.Go(func() {
		calls.Wait()
		if first {
			n.recordSeedState(seedsTried)
		}
	})
}

func (r *rejoiner) releaseDial(addr netip.AddrPort) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.inFlight, addr)
}

// reserveDial marks addr as in flight. It returns false if addr is already in flight, or
// maxConcurrentJoins is reached.
func (r *rejoiner) reserveDial(addr netip.AddrPort) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.inFlight[addr] || len(r.inFlight) >= maxConcurrentJoins {
		return false
	}
	r.inFlight[addr] = true
	return true
}

// resolveSeeds returns the addresses of Config.Join, and whether every seed resolved.
func (n *Node) resolveSeeds() (seeds []netip.AddrPort, allResolved bool) {
	allResolved = true
	for _, seed := range n.cfg.Join {
		found, err := n.gossip.Resolve(n.ctx, seed)
		if err != nil {
			allResolved = false
			n.recordJoinError(seed, err)
		}
		seeds = append(seeds, found...)
	}
	return seeds, allResolved
}

func (n *Node) recordSeedState(s seedState) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.seedProgress < s {
		n.seedProgress = s
		n.joined = n.joined || s == seedsAreSelf
		n.publishView()
		n.stateChanged.notify()
	}
}

// joinGossip exchanges peer lists with the edge at addr.
func (n *Node) joinGossip(addr netip.AddrPort) error {
	if err := n.gossip.Join(addr); err != nil {
		n.recordJoinError(addr.String(), err)
		return err
	}
	if len(n.cfg.Join) == 1 && len(n.gossip.Peers()) == 0 {
		n.recordSeedState(seedsAreSelf) // The seed is another of this edge's addresses.
	}
	return nil
}

// recordJoinError publishes and logs err until the edge has joined. After that, unreachable seeds are
// normal.
func (n *Node) recordJoinError(addr string, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.joined || n.stopped || n.ctx.Err() != nil {
		return
	}
	n.joinError = err.Error()
	n.publishView()
	if time.Since(n.lastWarningTime) >= warningInterval {
		n.lastWarningTime = time.Now()
		n.log.Warn("cannot join yet; still trying", "seed", addr, "error", err)
	}
}
