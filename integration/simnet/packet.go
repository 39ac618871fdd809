package simnet

import (
	"bytes"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"
)

const (
	maxPacketBytes   = 65507
	maxQueuedPackets = 1024 // unread packets per socket; further packets are dropped
)

type packet struct {
	from netip.AddrPort
	data []byte
}

// socket is a UDP socket.
type socket struct {
	host   *Host
	local  netip.AddrPort
	cond   sync.Cond
	queue  []packet
	closed bool

	readDeadline time.Time
}

// ListenPacket opens a UDP socket, whose sends never block.
func (h *Host) ListenPacket(addr string) (net.PacketConn, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	local, err := bindAddress(h, addr, h.sockets)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: "udp", Err: err}
	}
	s := &socket{host: h, local: local, cond: sync.Cond{L: &h.net.mu}}
	h.sockets[local.Port()] = s
	return s, nil
}

func (s *socket) LocalAddr() net.Addr { return net.UDPAddrFromAddrPort(s.local) }

func (s *socket) ReadFrom(b []byte) (int, net.Addr, error) {
	s.cond.L.Lock()
	defer s.cond.L.Unlock()
	for {
		switch {
		case s.closed:
			return 0, nil, s.wrapError("read", net.ErrClosed)
		case isExpired(s.readDeadline):
			return 0, nil, s.wrapError("read", os.ErrDeadlineExceeded)
		case len(s.queue) > 0 && !s.host.paused:
			p := popFront(&s.queue)
			return copy(b, p.data), net.UDPAddrFromAddrPort(p.from), nil
		}
		waitWithDeadline(&s.cond, s.readDeadline)
	}
}

func (s *socket) WriteTo(b []byte, addr net.Addr) (int, error) {
	s.cond.L.Lock()
	defer s.cond.L.Unlock()
	to, ok := addr.(*net.UDPAddr)
	switch {
	case s.closed:
		return 0, s.wrapError("write", net.ErrClosed)
	case !ok || to == nil:
		return 0, s.wrapError("write", syscall.EINVAL)
	case len(b) > maxPacketBytes:
		return 0, s.wrapError("write", os.NewSyscallError("sendto", syscall.EMSGSIZE))
	case !s.host.paused:
		s.sendPacket(b, to.AddrPort())
	}
	return len(b), nil
}

func (s *socket) sendPacket(b []byte, to netip.AddrPort) {
	h, n := s.host, s.host.net
	h.traffic.Sent += int64(len(b))
	source, destination := h.selectAddresses(to.Addr().Unmap())
	sourceAddr := netip.AddrPortFrom(h.ip, s.local.Port())
	destinationAddr := netip.AddrPortFrom(h.resolveMachine(destination), to.Port())
	link := n.getLink(h.ip, destinationAddr.Addr())
	if n.isBlocked(sourceAddr, destinationAddr) || n.sampleLoss(link) {
		return
	}
	p := packet{netip.AddrPortFrom(source, sourceAddr.Port()), bytes.Clone(b)}
	if d := n.sampleDelay(link); d > 0 {
		time.AfterFunc(d, func() {
			n.mu.Lock()
			defer n.mu.Unlock()
			if !n.isBlocked(sourceAddr, destinationAddr) {
				n.deliverPacket(p, destinationAddr, destination)
			}
		})
		return
	}
	n.deliverPacket(p, destinationAddr, destination)
}

// deliverPacket queues p on the socket at the address at, if that socket accepts destination.
func (n *Network) deliverPacket(p packet, at netip.AddrPort, destination netip.Addr) {
	h := n.hosts[at.Addr()]
	if h == nil {
		return
	}
	if s := h.sockets[at.Port()]; s != nil && acceptsDestination(s.local, destination) && len(s.queue) < maxQueuedPackets {
		s.queue = append(s.queue, p)
		h.traffic.Received += int64(len(p.data))
		s.cond.Broadcast()
	}
}

func (s *socket) Close() error {
	s.cond.L.Lock()
	defer s.cond.L.Unlock()
	if s.closed {
		return s.wrapError("close", net.ErrClosed)
	}
	s.closeLocked()
	return nil
}

func (s *socket) closeLocked() {
	s.closed, s.queue = true, nil
	delete(s.host.sockets, s.local.Port())
	s.cond.Broadcast()
}

func (s *socket) SetDeadline(t time.Time) error { return s.SetReadDeadline(t) }

func (s *socket) SetReadDeadline(t time.Time) error {
	s.cond.L.Lock()
	defer s.cond.L.Unlock()
	s.readDeadline = t
	s.cond.Broadcast()
	return nil
}

// SetWriteDeadline is a no-op, because sends never block.
func (s *socket) SetWriteDeadline(time.Time) error { return nil }

func (s *socket) wrapError(op string, err error) error {
	return &net.OpError{Op: op, Net: "udp", Source: s.LocalAddr(), Err: err}
}
