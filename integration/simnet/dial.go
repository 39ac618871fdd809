package simnet

import (
	"context"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"
)

const (
	listenBacklog  = 4096
	connectTimeout = 127 * time.Second // Linux's default SYN retry timeout
)

// Listen opens a TCP listener on the host's own address, loopback or the wildcard.
func (h *Host) Listen(addr string) (net.Listener, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	local, err := bindAddress(h, addr, h.listeners)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: "tcp", Err: err}
	}
	l := &listener{host: h, local: local, cond: sync.Cond{L: &h.net.mu}}
	h.listeners[local.Port()] = l
	return l, nil
}

// Dial opens a TCP connection in one round trip, trying each address of a name in turn.
func (h *Host) Dial(ctx context.Context, addr string) (net.Conn, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	ips, port, err := h.resolveAddress(addr)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: "tcp", Err: err}
	}
	var first error
	for _, ip := range ips {
		remote := netip.AddrPortFrom(ip, port)
		c, err := h.connect(ctx, remote)
		if err == nil {
			return c, nil
		}
		if first == nil {
			first = &net.OpError{Op: "dial", Net: "tcp", Addr: net.TCPAddrFromAddrPort(remote), Err: err}
		}
	}
	return nil, first
}

func (h *Host) connect(ctx context.Context, remote netip.AddrPort) (*conn, error) {
	n := h.net
	source, destination := h.selectAddresses(remote.Addr())
	sourceAddr := netip.AddrPortFrom(h.ip, h.allocateEphemeralPort())
	destinationAddr := netip.AddrPortFrom(h.resolveMachine(destination), remote.Port())
	handshakeTime := time.Now().Add(n.sampleSegmentDelay(h.ip, destinationAddr.Addr()) + n.sampleSegmentDelay(destinationAddr.Addr(), h.ip))
	connectDeadline := time.Now().Add(connectTimeout)
	for {
		server := n.hosts[destinationAddr.Addr()]
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case h.crashed:
			return nil, os.NewSyscallError("connect", syscall.ENETDOWN)
		case isExpired(connectDeadline):
			return nil, os.NewSyscallError("connect", syscall.ETIMEDOUT)
		case !isExpired(handshakeTime):
			n.waitForChange(ctx, handshakeTime)
		case h.paused || server != nil && server.paused || n.isBlocked(sourceAddr, destinationAddr) || n.isBlocked(destinationAddr, sourceAddr):
			n.waitForChange(ctx, connectDeadline)
		default:
			var l *listener
			if server != nil {
				l = server.listeners[remote.Port()]
			}
			if l == nil || !acceptsDestination(l.local, destination) || len(l.queue) >= listenBacklog {
				return nil, os.NewSyscallError("connect", syscall.ECONNREFUSED)
			}
			c := newConn(h, netip.AddrPortFrom(source, sourceAddr.Port()), server, netip.AddrPortFrom(destination, remote.Port()))
			l.queue = append(l.queue, c.peer)
			l.cond.Broadcast()
			return c, nil
		}
	}
}

// waitForChange releases n.mu until a fault changes, ctx is done or deadline passes.
func (n *Network) waitForChange(ctx context.Context, deadline time.Time) {
	changed := n.changed
	n.mu.Unlock()
	defer n.mu.Lock()
	select {
	case <-changed:
	case <-ctx.Done():
	case <-time.After(time.Until(deadline)):
	}
}

type listener struct {
	host   *Host
	local  netip.AddrPort
	cond   sync.Cond
	queue  []*conn
	closed bool
}

func (l *listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.local) }

func (l *listener) Accept() (net.Conn, error) {
	l.cond.L.Lock()
	defer l.cond.L.Unlock()
	for !l.closed {
		if len(l.queue) > 0 && !l.host.paused {
			return popFront(&l.queue), nil
		}
		l.cond.Wait()
	}
	return nil, &net.OpError{Op: "accept", Net: "tcp", Addr: l.Addr(), Err: net.ErrClosed}
}

func (l *listener) Close() error {
	l.cond.L.Lock()
	defer l.cond.L.Unlock()
	if l.closed {
		return &net.OpError{Op: "close", Net: "tcp", Addr: l.Addr(), Err: net.ErrClosed}
	}
	l.closeLocked()
	return nil
}

func (l *listener) closeLocked() {
	l.closed = true
	delete(l.host.listeners, l.local.Port())
	for _, c := range l.queue {
		c.closeLocked(segmentReset)
	}
	l.queue = nil
	l.cond.Broadcast()
}
