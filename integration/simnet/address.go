package simnet

import (
	"context"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

const (
	firstEphemeralPort = 32768
	ephemeralPortCount = 28232
)

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Lookup resolves an IP literal, localhost, or a name given to SetName.
func (h *Host) Lookup(ctx context.Context, name string) ([]netip.Addr, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return h.lookup(name)
}

func (h *Host) lookup(name string) ([]netip.Addr, error) {
	if ip, err := netip.ParseAddr(name); err == nil {
		return []netip.Addr{ip.Unmap()}, nil
	}
	if strings.EqualFold(name, "localhost") {
		return []netip.Addr{loopback}, nil
	}
	if h.dnsFailing || h.crashed {
		return nil, &net.DNSError{Err: "server misbehaving", Name: name, IsTemporary: true}
	}
	ips := h.net.names[strings.ToLower(name)]
	if len(ips) == 0 {
		return nil, &net.DNSError{Err: "no such host", Name: name, IsNotFound: true}
	}
	return slices.Clone(ips), nil
}

// resolveAddress resolves addr, a host:port pair, to at least one IP address. An empty host is the wildcard.
func (h *Host) resolveAddress(addr string) ([]netip.Addr, uint16, error) {
	name, portText, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, 0, err
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return nil, 0, &net.AddrError{Err: "invalid port", Addr: portText}
	}
	if name == "" {
		return []netip.Addr{netip.IPv6Unspecified()}, uint16(port), nil
	}
	ips, err := h.lookup(name)
	return ips, uint16(port), err
}

// bindAddress picks the local address for a new socket, given the ports in use.
func bindAddress[S *listener | *socket](h *Host, addr string, used map[uint16]S) (netip.AddrPort, error) {
	if h.crashed {
		return netip.AddrPort{}, os.NewSyscallError("socket", syscall.ENETDOWN)
	}
	ips, port, err := h.resolveAddress(addr)
	if err != nil {
		return netip.AddrPort{}, err
	}
	if h.resolveMachine(ips[0]) != h.ip {
		return netip.AddrPort{}, os.NewSyscallError("bind", syscall.EADDRNOTAVAIL)
	}
	if port == 0 {
		port = h.allocateEphemeralPort()
		for attempts := 0; used[port] != nil && attempts < ephemeralPortCount; attempts++ {
			port = h.allocateEphemeralPort()
		}
	}
	if used[port] != nil {
		return netip.AddrPort{}, os.NewSyscallError("bind", syscall.EADDRINUSE)
	}
	return netip.AddrPortFrom(ips[0], port), nil
}

func (m *machine) allocateEphemeralPort() uint16 {
	m.allocatedPortCount++
	return uint16(firstEphemeralPort + m.allocatedPortCount%ephemeralPortCount)
}

// resolveMachine maps a loopback or wildcard ip to the host's own address.
func (h *Host) resolveMachine(ip netip.Addr) netip.Addr {
	if ip.IsLoopback() || ip.IsUnspecified() {
		return h.ip
	}
	return ip
}

// selectAddresses returns the source and destination addresses of traffic sent to ip.
func (h *Host) selectAddresses(ip netip.Addr) (source, destination netip.Addr) {
	switch {
	case ip.IsUnspecified():
		return loopback, loopback
	case ip.IsLoopback():
		return ip, ip
	}
	return h.ip, ip
}

// acceptsDestination reports whether a socket bound to local accepts traffic sent to ip.
func acceptsDestination(local netip.AddrPort, ip netip.Addr) bool {
	return local.Addr().IsUnspecified() || local.Addr() == ip
}
