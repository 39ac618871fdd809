package consensus

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/doyen/doyen/core/internal/membership"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/leasetime"
)

// handshakeRequest is the first message on every connection. Raft verifies neither peer's identity.
type handshakeRequest struct {
	Cluster string        `json:"cluster"`
	From    membership.ID `json:"from"`
	To      membership.ID `json:"to"`
}

type handshakeResponse struct {
	Rejection string `json:"refusal,omitempty"`
}

// dialError is the failure of a new connection, as opposed to a pooled one.
type dialError struct{ error }

func (e dialError) Unwrap() error { return e.error }

// streamLayer is the raft.StreamLayer.
type streamLayer struct {
	ctx        context.Context
	options    transportOptions
	checkReady func() error
	accepted   chan net.Conn
	workers    sync.WaitGroup

	mu          sync.Mutex
	conns       map[*trackedConn]struct{}
	rejectUntil time.Time
}

// trackedConn is a connection in streamLayer.conns. Close closes the underlying socket, because sending the
// TLS close_notify alert could block.
type trackedConn struct {
	net.Conn
	socket net.Conn
	stream *streamLayer
	peerID membership.ID // set after an incoming handshake; guarded by stream.mu
}

func (c *trackedConn) Close() error {
	s := c.stream
	s.mu.Lock()
	delete(s.conns, c)
	peerID := c.peerID
	s.mu.Unlock()
	if peerID != "" && !s.isConnected(peerID) {
		s.options.OnDisconnect()
	}
	return c.socket.Close()
}

func newStreamLayer(ctx context.Context, options transportOptions, checkReady func() error) *streamLayer {
	s := &streamLayer{ctx: ctx, options: options, checkReady: checkReady, accepted: make(chan net.Conn), conns: map[*trackedConn]struct{}{}}
	s.workers.Go(s.acceptConnections)
	return s
}

// trackConn must precede checkAvailable, so that a connection is either rejected by that check or closed by
// disconnectAll. addTLS is called only if options.Credentials is set.
func (s *streamLayer) trackConn(socket net.Conn, addTLS func(net.Conn, ...auth.Role) *tls.Conn) *trackedConn {
	c := &trackedConn{Conn: socket, socket: socket, stream: s}
	if s.options.Credentials != nil {
		tlsConn := addTLS(socket, auth.Core)
		c.Conn, c.socket = tlsConn, tlsConn.NetConn()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns[c] = struct{}{}
	return c
}

// checkAvailable returns the reason that Raft connections are currently rejected, or nil.
func (s *streamLayer) checkAvailable() error {
	s.mu.Lock()
	isRejecting := time.Now().Before(s.rejectUntil)
	s.mu.Unlock()
	switch {
	case s.ctx.Err() != nil:
		return net.ErrClosed
	case isRejecting:
		return errors.New("the core is stepping down")
	}
	return s.checkReady()
}

func (s *streamLayer) acceptConnections() {
	for {
		socket, err := s.options.Listener.Accept()
		if err == nil {
			c := s.trackConn(socket, s.options.Credentials.NewServerConn)
			s.workers.Go(func() {
				if s.acceptHandshake(c) != nil {
					_ = c.Close()
				}
			})
			continue
		}
		if !leasetime.Sleep(s.ctx, retryInterval) { // for example, after EMFILE
			return
		}
	}
}

func (s *streamLayer) acceptHandshake(c *trackedConn) error {
	if err := errors.Join(s.ctx.Err(), c.SetDeadline(time.Now().Add(callTimeout))); err != nil {
		return err
	}
	var request handshakeRequest
	if err := readMessage(c, &request); err != nil {
		return err
	}
	rejection := s.checkAvailable()
	switch {
	case request.Cluster != s.options.Cluster:
		rejection = fmt.Errorf("the core at %s belongs to cluster %q, not %q", s.options.Self.Raft, s.options.Cluster, request.Cluster)
	case request.To != s.options.Self.ID:
		rejection = fmt.Errorf("the core at %s is %s, not %s", s.options.Self.Raft, s.options.Self.ID, request.To)
	}
	if rejection != nil {
		return errors.Join(rejection, writeMessage(c, handshakeResponse{Rejection: rejection.Error()}))
	}
	if err := errors.Join(writeMessage(c, handshakeResponse{}), c.SetDeadline(time.Time{})); err != nil {
		return err
	}
	s.mu.Lock()
	c.peerID = request.From
	s.mu.Unlock()
	select {
	case s.accepted <- c:
		return nil
	case <-s.ctx.Done():
		return net.ErrClosed
	}
}

func (s *streamLayer) Accept() (net.Conn, error) {
	select {
	case c := <-s.accepted:
		return c, nil
	case <-s.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (s *streamLayer) Dial(address raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	to := membership.ParseAddress(string(address))
	if err := s.checkAvailable(); err != nil {
		return nil, dialError{err}
	}
	ctx, cancel := context.WithTimeout(s.ctx, timeout)
	defer cancel()
	socket, err := s.options.Dial(ctx, to.Raft)
	if err != nil {
		return nil, dialError{err}
	}
	c := s.trackConn(socket, s.options.Credentials.NewClientConn)
	if err := s.sendHandshake(c, to.ID, timeout); err != nil {
		_ = c.Close()
		return nil, dialError{err}
	}
	return &progressConn{trackedConn: c, replyTimeout: timeout}, nil
}

func (s *streamLayer) sendHandshake(c *trackedConn, to membership.ID, timeout time.Duration) error {
	if err := errors.Join(s.checkAvailable(), c.SetDeadline(time.Now().Add(timeout))); err != nil {
		return err
	}
	if err := writeMessage(c, handshakeRequest{Cluster: s.options.Cluster, From: s.options.Self.ID, To: to}); err != nil {
		return err
	}
	var response handshakeResponse
	if err := readMessage(c, &response); err != nil {
		return err
	}
	if response.Rejection != "" {
		return errors.New(response.Rejection)
	}
	return nil // raft sets a deadline for each call
}

func (s *streamLayer) isConnected(id membership.ID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.conns {
		if c.peerID == id {
			return true
		}
	}
	return false
}

// closeIncoming closes the connections that the core with peerID has opened.
func (s *streamLayer) closeIncoming(peerID membership.ID) {
	s.mu.Lock()
	conns := slices.DeleteFunc(slices.Collect(maps.Keys(s.conns)), func(c *trackedConn) bool { return c.peerID != peerID })
	s.mu.Unlock()
	for _, c := range conns {
		_ = c.socket.Close()
	}
}

// disconnectAll closes every connection and rejects new ones for rejectDuration. Followers treat the
// disconnect as the loss of their leader.
func (s *streamLayer) disconnectAll(rejectDuration time.Duration) {
	s.mu.Lock()
	if until := time.Now().Add(rejectDuration); until.After(s.rejectUntil) {
		s.rejectUntil = until
	}
	conns := s.conns
	s.conns = map[*trackedConn]struct{}{}
	s.mu.Unlock()
	for c := range conns {
		_ = c.socket.Close()
	}
}

func (s *streamLayer) Close() error {
	s.disconnectAll(0)
	return s.options.Listener.Close()
}

// Addr returns the local Raft server address.
func (s *streamLayer) Addr() net.Addr { return localAddr{s.options.Self} }

type localAddr struct{ membership.Address }

func (localAddr) Network() string { return "tcp" }

// writeMessage writes a 16-bit length, then message as JSON.
func writeMessage[M handshakeRequest | handshakeResponse](w io.Writer, message M) error {
	text, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if len(text) >= 1<<16 {
		return fmt.Errorf("handshake message has %d bytes; the limit is 65535", len(text))
	}
	_, err = w.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(text))), text...))
	return err
}

func readMessage[M handshakeRequest | handshakeResponse](r io.Reader, message *M) error {
	var length uint16
	if err := binary.Read(r, binary.BigEndian, &length); err != nil {
		return err
	}
	text := make([]byte, length)
	if _, err := io.ReadFull(r, text); err != nil {
		return err
	}
	return json.Unmarshal(text, message)
}
