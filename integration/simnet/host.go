package simnet

import (
	"net/netip"
	"time"

	"github.com/doyen/doyen/proto/transport"
)

// initialUptime keeps Uptime above zero, because callers may treat zero as unset.
const initialUptime = time.Hour

// Host is one process's view of a simulated machine.
//
// Faults affect only the network and Uptime. The goroutines and timers of a paused or crashed
// host keep running, so the test must still close what it started.
type Host struct {
	net *Network
	ip  netip.Addr
	*machine

	crashed   bool
	paused    bool
	listeners map[uint16]*listener
	sockets   map[uint16]*socket
	conns     map[*conn]struct{}
}

var _ transport.Host = (*Host)(nil)

// machine is the host state that persists across a crash.
type machine struct {
	uptime        time.Duration // the clock's value at referenceTime
	referenceTime time.Time
	rate          float64

	traffic            Traffic
	dnsFailing         bool
	allocatedPortCount int // number of ephemeral ports allocated
}

// Traffic counts payload bytes over TCP and UDP.
type Traffic struct{ Sent, Received int64 }

// IP returns the host's address.
func (h *Host) IP() string { return h.ip.String() }

// Traffic returns the machine's cumulative byte counts.
func (h *Host) Traffic() Traffic {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return h.traffic
}

// Uptime reads the machine's suspend-aware clock.
func (h *Host) Uptime() time.Duration {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return h.getUptime(time.Now())
}

func (m *machine) getUptime(now time.Time) time.Duration {
	elapsed := now.Sub(m.referenceTime)
	return m.uptime + elapsed + time.Duration(float64(elapsed)*(m.rate-1))
}

// Suspend advances Uptime by d without advancing Go's clock or timers, as a process observes
// after a system suspend.
func (h *Host) Suspend(d time.Duration) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.uptime += d
}

// Drift sets the rate of Uptime relative to virtual time: 1.01 is 1% fast, and 0.99 is 1% slow.
func (h *Host) Drift(rate float64) {
	if rate < 0.1 {
		panic("simnet: Drift takes a ratio such as 1.01, not a difference")
	}
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	now := time.Now()
	h.uptime, h.referenceTime, h.rate = h.getUptime(now), now, rate
}

// FailDNS makes the machine's name lookups fail while enabled is true.
func (h *Host) FailDNS(enabled bool) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.dnsFailing = enabled
}

// Pause blocks all traffic until Resume. TCP data and dials wait, incoming packets are queued
// up to maxQueuedPackets, and outgoing packets are dropped.
func (h *Host) Pause() {
	h.net.applyChange(func() { h.paused = !h.crashed })
}

// Resume ends a Pause.
func (h *Host) Resume() {
	h.net.applyChange(func() {
		h.paused = false
		for _, l := range h.listeners {
			l.cond.Broadcast()
		}
		for _, s := range h.sockets {
			s.cond.Broadcast()
		}
		for c := range h.conns {
			c.in.readable.Broadcast()
		}
	})
}

// Crash simulates SIGKILL: it frees the host's ports and resets its connections. The resets
// are subject to network faults. Later socket calls on h fail.
func (h *Host) Crash() {
	h.net.applyChange(func() {
		for c := range h.conns {
			if h.paused {
				c.out.dropInFlight() // a stopped process would not have written the in-flight data
			}
			c.closeLocked(segmentReset)
		}
		for _, l := range h.listeners {
			l.closeLocked()
		}
		for _, s := range h.sockets {
			s.closeLocked()
		}
		h.crashed, h.paused = true, false
	})
}
