package simnet

import (
	"bytes"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
)

// conn is one end of a TCP connection.
type conn struct {
	host    *Host
	local   netip.AddrPort
	peer    *conn
	in, out *pipe

	closed  bool
	reset   bool
	writing bool // a Write is in progress; other writers wait, so their bytes do not interleave

	readDeadline, writeDeadline time.Time
}

// newConn creates both ends of a connection and returns the client's end.
func newConn(client *Host, clientAddr netip.AddrPort, server *Host, serverAddr netip.AddrPort) *conn {
	c := &conn{host: client, local: clientAddr}
	s := &conn{host: server, local: serverAddr, peer: c}
	c.peer, c.in, c.out = s, newPipe(s, c), newPipe(c, s)
	s.in, s.out = c.out, c.in
	client.conns[c] = struct{}{}
	server.conns[s] = struct{}{}
	return c
}

func (c *conn) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(c.local) }
func (c *conn) RemoteAddr() net.Addr { return c.peer.LocalAddr() }

func (c *conn) Read(b []byte) (int, error) {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	for {
		switch {
		case c.closed:
			return 0, c.wrapError("read", net.ErrClosed)
		case isExpired(c.readDeadline):
			return 0, c.wrapError("read", os.ErrDeadlineExceeded)
		case c.host.paused:
		case len(c.in.received) > 0 || len(b) == 0:
			return c.in.readInto(b), nil
		case c.in.ended:
			return 0, io.EOF
		case c.reset:
			return 0, c.wrapError("read", os.NewSyscallError("read", syscall.ECONNRESET))
		}
		waitWithDeadline(&c.in.readable, c.readDeadline)
	}
}

func (c *conn) Write(b []byte) (int, error) {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	for c.writing && c.checkWritable() == nil {
		waitWithDeadline(&c.out.writable, c.writeDeadline)
	}
	if err := c.checkWritable(); err != nil {
		return 0, err
	}
	c.writing = true
	defer func() {
		c.writing = false
		c.out.writable.Broadcast()
	}()
	for sent := 0; sent < len(b); {
		if err := c.checkWritable(); err != nil {
			return sent, err
		}
		if c.reset {
			break // the host is paused
		}
		n := min(len(b)-sent, windowBytes-c.out.bufferedBytes)
		if n == 0 {
			waitWithDeadline(&c.out.writable, c.writeDeadline)
			continue
		}
		c.out.sendSegment(segmentData, bytes.Clone(b[sent:sent+n]))
		sent += n
	}
	return len(b), nil
}

func (c *conn) checkWritable() error {
	switch {
	case c.closed:
		return c.wrapError("write", net.ErrClosed)
	case isExpired(c.writeDeadline):
		return c.wrapError("write", os.ErrDeadlineExceeded)
	case c.host.paused:
		// A writer must not observe a reset before the reader does: gRPC would retry on the closed
		// connection in a busy loop, and virtual time would not advance.
	case c.reset && c.in.ended:
		return c.wrapError("write", os.NewSyscallError("write", syscall.EPIPE))
	case c.reset:
		return c.wrapError("write", os.NewSyscallError("write", syscall.ECONNRESET))
	}
	return nil
}

func (c *conn) Close() error {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	switch {
	case c.closed:
		return c.wrapError("close", net.ErrClosed)
	case len(c.in.received) > 0:
		// As in TCP, closing with unread data resets the connection, which unblocks a peer that is
		// waiting on a full window.
		c.closeLocked(segmentReset)
	default:
		c.closeLocked(segmentEnd)
	}
	return nil
}

// closeLocked closes this end and sends the peer its last segment.
func (c *conn) closeLocked(last segmentKind) {
	if c.closed {
		return
	}
	c.closed = true
	c.in.received = nil
	delete(c.host.conns, c)
	c.out.sendSegment(last, nil)
	c.wakeWaiters()
}

func (c *conn) receiveReset() {
	c.reset = true
	c.wakeWaiters()
}

func (c *conn) wakeWaiters() {
	c.in.readable.Broadcast()
	c.out.writable.Broadcast()
}

func (c *conn) SetDeadline(t time.Time) error {
	return c.setDeadlines(t, &c.readDeadline, &c.writeDeadline)
}
func (c *conn) SetReadDeadline(t time.Time) error  { return c.setDeadlines(t, &c.readDeadline) }
func (c *conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writeDeadline) }

func (c *conn) setDeadlines(t time.Time, deadlines ...*time.Time) error {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	if c.closed {
		return c.wrapError("set", net.ErrClosed)
	}
	for _, d := range deadlines {
		*d = t
	}
	c.wakeWaiters()
	return nil
}

func (c *conn) wrapError(op string, err error) error {
	return &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}
