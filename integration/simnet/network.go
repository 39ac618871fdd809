// Package simnet is an in-memory network with fault injection, for running whole clusters under
// testing/synctest. It opens no real socket and starts no goroutine, and every wait is durably
// blocking, so virtual time can advance. Create the Network inside the bubble that uses it. It is
// not stable API.
//
// Hosts are identified by IP address. Socket calls return an error for a malformed address; all
// other functions panic.
package simnet

import (
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync"
	"time"
)

// Network connects hosts. It starts with no delay and no faults.
type Network struct {
	// mu guards the network and every host, socket and pipe in it. It is
	// never held while waiting, which would stop virtual time.
	mu    sync.Mutex
	rng   *rand.Rand
	hosts map[netip.Addr]*Host // the latest host on each address, possibly crashed
	names map[string][]netip.Addr

	blockedRoutes map[route]bool
	blockedPorts  map[portRoute]bool
	isolated      map[netip.Addr]bool
	links         map[route]Link
	defaultLink   Link

	blockedPipes []*pipe       // pipes blocked by a network fault or a paused host
	changed      chan struct{} // closed and replaced to wake waiting dials
}

// New returns an empty network. seed determines the random jitter and loss.
func New(seed uint64) *Network {
	return &Network{
		rng:           rand.New(rand.NewPCG(seed, 0)),
		hosts:         map[netip.Addr]*Host{},
		names:         map[string][]netip.Addr{},
		blockedRoutes: map[route]bool{},
		blockedPorts:  map[portRoute]bool{},
		isolated:      map[netip.Addr]bool{},
		links:         map[route]Link{},
		changed:       make(chan struct{}),
	}
}

// Host returns the live host at ip, creating one if there is none. A host created after a
// crash is a new process on the same machine: it keeps the clock, traffic counters, DNS
// failure and blocked routes.
func (n *Network) Host(ip string) *Host {
	addr := netip.MustParseAddr(ip)
	n.mu.Lock()
	defer n.mu.Unlock()
	old := n.hosts[addr]
	if old != nil && !old.crashed {
		return old
	}
	h := &Host{
		net:       n,
		ip:        addr,
		machine:   &machine{uptime: initialUptime, referenceTime: time.Now(), rate: 1},
		listeners: map[uint16]*listener{},
		sockets:   map[uint16]*socket{},
		conns:     map[*conn]struct{}{},
	}
	if old != nil {
		h.machine = old.machine
	}
	n.hosts[addr] = h
	return h
}

// SetName makes name resolve to ips, in order. With no ips it removes the name.
func (n *Network) SetName(name string, ips ...string) {
	addrs := parseAddrs(ips)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.names[strings.ToLower(name)] = addrs
}

func parseAddrs(ips []string) []netip.Addr {
	addrs := make([]netip.Addr, len(ips))
	for i, ip := range ips {
		addrs[i] = netip.MustParseAddr(ip)
	}
	return addrs
}

// waitWithDeadline is like cond.Wait, but also returns at deadline, unless deadline is zero.
func waitWithDeadline(cond *sync.Cond, deadline time.Time) {
	if !deadline.IsZero() {
		timer := time.AfterFunc(time.Until(deadline), func() {
			cond.L.Lock()
			defer cond.L.Unlock()
			cond.Broadcast()
		})
		defer timer.Stop()
	}
	cond.Wait()
}

func isExpired(deadline time.Time) bool {
	return !deadline.IsZero() && !time.Now().Before(deadline)
}
