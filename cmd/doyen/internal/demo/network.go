package demo

import (
	"context"
	"net"
	"sync"
	"sync/atomic"

	"github.com/doyen/doyen/proto/transport"
)

// network simulates a network partition on loopback. It drops only its own hosts' traffic, so it
// needs no root privileges. The core and other programs are never isolated.
type network struct {
	mu           sync.Mutex
	isolated     map[*host]bool
	owner        map[socket]*host
	partitionCtx context.Context // nil unless the network is partitioned; cancelled by heal
	endSplit     context.CancelFunc
}

type socket struct{ protocol, addr string }

func (n *network) isolateHosts(hosts ...*host) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.isolated = map[*host]bool{}
	for _, h := range hosts {
		n.isolated[h] = true
	}
	n.partitionCtx, n.endSplit = context.WithCancel(context.Background())
}

func (n *network) heal() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.partitionCtx != nil {
		n.endSplit()
	}
	n.isolated, n.partitionCtx = nil, nil
}

// findPartition returns the context of the partition that separates from and to, or nil.
func (n *network) findPartition(from *host, to socket) context.Context {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.isolated[from] == n.isolated[n.owner[to]] {
		return nil
	}
	return n.partitionCtx
}

func (n *network) registerSocket(h *host, addr net.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.owner[socket{addr.Network(), addr.String()}] = h
}

// host is one simulated machine on the network.
type host struct {
	transport.System
	network    *network
	runningCtx context.Context
	crash      context.CancelFunc // closes the host's outbound connections, and fails later dials
}

func (n *network) newHost() *host {
	h := &host{network: n}
	h.runningCtx, h.crash = context.WithCancel(context.Background())
	return h
}

func (h *host) Listen(addr string) (net.Listener, error) {
	listener, err := h.System.Listen(addr)
	if err == nil {
		h.network.registerSocket(h, listener.Addr())
	}
	return listener, err
}

func (h *host) ListenPacket(addr string) (net.PacketConn, error) {
	packets, err := h.System.ListenPacket(addr)
	if err != nil {
		return nil, err
	}
	h.network.registerSocket(h, packets.LocalAddr())
	return packetConn{packets, h}, nil
}

func (h *host) Dial(ctx context.Context, addr string) (net.Conn, error) {
	to := socket{"tcp", addr}
	if split := h.network.findPartition(h, to); split != nil {
		select {
		case <-split.Done():
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	if h.runningCtx.Err() != nil {
		return nil, net.ErrClosed
	}
	rawConn, err := h.System.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	return &conn{Conn: rawConn, from: h, to: to, stopCrashHook: context.AfterFunc(h.runningCtx, func() { rawConn.Close() })}, nil
}

type packetConn struct {
	net.PacketConn
	from *host
}

func (c packetConn) WriteTo(packet []byte, to net.Addr) (int, error) {
	if c.from.network.findPartition(c.from, socket{to.Network(), to.String()}) != nil {
		return len(packet), nil
	}
	return c.PacketConn.WriteTo(packet, to)
}

// conn is the client side of a connection. During a network partition it drops data in both directions.
type conn struct {
	net.Conn
	from           *host
	to             socket
	stopCrashHook  func() bool
	hasDroppedData atomic.Bool
}

// shouldDrop reports whether to discard data. A stream that has dropped data is corrupt, so it drops
// all later data and is closed when the partition heals.
func (c *conn) shouldDrop() bool {
	if split := c.from.network.findPartition(c.from, c.to); split != nil && !c.hasDroppedData.Swap(true) {
		context.AfterFunc(split, func() { c.Close() })
	}
	return c.hasDroppedData.Load() || c.from.runningCtx.Err() != nil
}

func (c *conn) Read(buffer []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(buffer); !c.shouldDrop() {
			return n, err
		} else if err != nil {
			return 0, err
		}
	}
}

func (c *conn) Write(data []byte) (int, error) {
	if c.shouldDrop() {
		return len(data), nil
	}
	return c.Conn.Write(data)
}

func (c *conn) Close() error {
	c.stopCrashHook()
	return c.Conn.Close()
}
