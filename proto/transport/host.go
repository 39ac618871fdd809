// Package transport provides sockets, name resolution, the lease clock, hedged dialing, and gRPC
// connections configured for leases. Tests replace the Host to run whole clusters in memory. It is
// not stable API.
package transport

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/doyen/doyen/proto/leasetime"
)

// Host is the machine that a process runs on.
type Host interface {
	Listen(addr string) (net.Listener, error)
	ListenPacket(addr string) (net.PacketConn, error)
	Dial(ctx context.Context, addr string) (net.Conn, error)
	Lookup(ctx context.Context, name string) ([]netip.Addr, error)

	// Uptime reads a monotonic clock that includes suspended time. Go's monotonic clock stops during
	// suspend, so a resumed holder would treat an expired lease as valid.
	Uptime() time.Duration
}

// System is the Host backed by the operating system.
type System struct{}

// Listen opens a TCP listener.
func (System) Listen(addr string) (net.Listener, error) { return net.Listen("tcp", addr) }

// ListenPacket opens a UDP socket.
func (System) ListenPacket(addr string) (net.PacketConn, error) { return net.ListenPacket("udp", addr) }

// Dial connects to unix://PATH, or opens a TCP connection. It resolves a host name as Lookup does.
func (System) Dial(ctx context.Context, addr string) (net.Conn, error) {
	if IsSocket(addr) {
		return dialSocket(ctx, addr, nil)
	}
	return systemResolver.dialAddress(ctx, addr, dialTCP)
}

// Lookup resolves a host name. If DNS fails or is slow, it returns the last
// result that this process obtained.
func (System) Lookup(ctx context.Context, name string) ([]netip.Addr, error) {
	return systemResolver.lookupName(ctx, name)
}

// Uptime reads the kernel's monotonic clock that includes suspended time.
func (System) Uptime() time.Duration { return leasetime.Uptime() }
