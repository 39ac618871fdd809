package simnet

import (
	"net/netip"
	"time"
)

const (
	// A lost TCP segment is sent again after initialRetransmitTimeout, which
	// doubles at each retransmission, as on Linux.
	initialRetransmitTimeout = 200 * time.Millisecond
	maxRetransmits           = 8
)

// Link is the latency and loss of the path from one host to another.
type Link struct {
	Delay  time.Duration // one way
	Jitter time.Duration // maximum extra delay; reorders UDP packets, never a TCP stream
	Loss   float64       // probability from 0 to 1; a lost UDP packet is dropped, and a lost TCP segment is retransmitted
}

type route struct{ from, to netip.Addr }

type portRoute struct {
	client netip.Addr
	server netip.AddrPort
}

func parseRoute(from, to string) route {
	return route{netip.MustParseAddr(from), netip.MustParseAddr(to)}
}

// Block drops traffic from one host to another, in that direction only. The sender gets no
// error: UDP packets are lost, while dials and TCP data wait until Heal.
func (n *Network) Block(from, to string) {
	r := parseRoute(from, to)
	n.applyChange(func() { n.blockedRoutes[r] = true })
}

// Unblock reverses one Block, or one direction between two hosts of a Partition.
func (n *Network) Unblock(from, to string) {
	r := parseRoute(from, to)
	n.applyChange(func() { delete(n.blockedRoutes, r) })
}

// BlockPort blocks TCP and UDP between client and one port of server, in both directions.
func (n *Network) BlockPort(client, server string, port int) {
	r := parseRoute(client, server)
	n.applyChange(func() { n.blockedPorts[portRoute{r.from, netip.AddrPortFrom(r.to, uint16(port))}] = true })
}

// Partition blocks traffic between sideA and sideB in both directions. Hosts on neither side
// still reach both.
func (n *Network) Partition(sideA, sideB []string) {
	as, bs := parseAddrs(sideA), parseAddrs(sideB)
	n.applyChange(func() {
		for _, a := range as {
			for _, b := range bs {
				n.blockedRoutes[route{a, b}] = true
				n.blockedRoutes[route{b, a}] = true
			}
		}
	})
}

// Isolate blocks traffic between each of ips and every other host, including hosts created
// later.
func (n *Network) Isolate(ips ...string) {
	addrs := parseAddrs(ips)
	n.applyChange(func() {
		for _, addr := range addrs {
			n.isolated[addr] = true
		}
	})
}

// Heal reverses every Block, Partition and Isolate. It does not change links or paused hosts.
func (n *Network) Heal() {
	n.applyChange(func() {
		clear(n.blockedRoutes)
		clear(n.blockedPorts)
		clear(n.isolated)
	})
}

// SetDefaultLink sets the latency and loss of every route that SetLink has not configured.
func (n *Network) SetDefaultLink(link Link) {
	n.applyChange(func() { n.defaultLink = link })
}

// SetLink sets the latency and loss of the route from one host to another, in that direction only.
func (n *Network) SetLink(from, to string, link Link) {
	r := parseRoute(from, to)
	n.applyChange(func() { n.links[r] = link })
}

// ClearLinks resets every route to the default link.
func (n *Network) ClearLinks() {
	n.applyChange(func() { clear(n.links) })
}

// ResetConns resets every connection between hosts a and b at both ends, as a middlebox might.
// In-flight data is lost.
func (n *Network) ResetConns(a, b string) {
	r := parseRoute(a, b)
	n.applyChange(func() {
		for _, side := range []route{r, {r.to, r.from}} {
			if h := n.hosts[side.from]; h != nil {
				for c := range h.conns {
					if c.peer.host.ip == side.to {
						c.in.dropInFlight()
						c.receiveReset()
					}
				}
			}
		}
	})
}

// applyChange calls apply under n.mu, then retries blocked pipes and dials.
func (n *Network) applyChange(apply func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	apply()
	blockedPipes := n.blockedPipes
	n.blockedPipes = nil
	for _, p := range blockedPipes {
		p.isWaiting = false
		p.deliverDue()
	}
	close(n.changed)
	n.changed = make(chan struct{})
}

// isBlocked reports whether traffic between two non-loopback addresses is blocked. A host
// always reaches itself.
func (n *Network) isBlocked(from, to netip.AddrPort) bool {
	a, b := from.Addr(), to.Addr()
	return a != b && (n.isolated[a] || n.isolated[b] || n.blockedRoutes[route{a, b}] ||
		n.blockedPorts[portRoute{a, to}] || n.blockedPorts[portRoute{b, from}])
}

func (n *Network) getLink(from, to netip.Addr) Link {
	if from == to {
		return Link{}
	}
	if link, ok := n.links[route{from, to}]; ok {
		return link
	}
	return n.defaultLink
}

func (n *Network) sampleLoss(link Link) bool {
	return link.Loss > 0 && n.rng.Float64() < link.Loss
}

func (n *Network) sampleDelay(link Link) time.Duration {
	if link.Jitter <= 0 {
		return link.Delay
	}
	return link.Delay + time.Duration(n.rng.Int64N(int64(link.Jitter)))
}

// sampleSegmentDelay returns a random latency for one TCP segment, including retransmissions.
func (n *Network) sampleSegmentDelay(from, to netip.Addr) time.Duration {
	link := n.getLink(from, to)
	d := n.sampleDelay(link)
	for i := 0; i < maxRetransmits && n.sampleLoss(link); i++ {
		d += initialRetransmitTimeout << i
	}
	return d
}
