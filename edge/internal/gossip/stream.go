package gossip

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
)

// maxStreamBytes bounds one push/pull message, which fits about 60,000 edges.
const maxStreamBytes = 8 << 20

var errKeyRejected = errors.New("the peer refused this edge's gossip key; give both the cluster's current gossip key")

// stream carries memberlist's messages over TCP, each framed as the magic bytes, a length and an
// envelope. memberlist writes every message with a single Write.
type stream struct {
	net.Conn
	transport *netTransport
	inbound   bool
	release   func()
	unread    bytes.Reader
	// useSubkey is chosen by the dialer. The acceptor replies in the same format.
	useSubkey bool
}

func (s *stream) Write(message []byte) (int, error) {
	wrapped := s.transport.envelope.wrap(message, s.useSubkey)
	header := binary.BigEndian.AppendUint32([]byte(magic), uint32(len(wrapped)))
	if _, err := s.Conn.Write(append(header, wrapped...)); err != nil {
		return 0, err
	}
	return len(message), nil
}

func (s *stream) Read(p []byte) (int, error) {
	if s.unread.Len() == 0 {
		message, err := s.readMessage()
		if err != nil {
			if s.transport.drops.recordDrop(s.RemoteAddr(), err) && s.inbound {
				// An empty envelope lets the dialer diagnose the cluster or key mismatch.
				_, _ = s.Write(nil)
			}
			return 0, err
		}
		s.unread.Reset(message)
	}
	return s.unread.Read(p)
}

func (s *stream) readMessage() ([]byte, error) {
	var header [len(magic) + 4]byte
	if _, err := io.ReadFull(s.Conn, header[:]); errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, wrapMalformed(errTruncated)
	} else if err != nil {
		return nil, err
	}
	if string(header[:len(magic)]) != magic {
		return nil, errNotGossip
	}
	size := int64(binary.BigEndian.Uint32(header[len(magic):]))
	if size > maxStreamBytes {
		return nil, newDropError(Oversized, "a message of %d bytes exceeds the limit of %d", size, maxStreamBytes)
	}
	var wrapped bytes.Buffer // Grows with the bytes received, not with the declared size.
	if _, err := io.CopyN(&wrapped, s.Conn, size); errors.Is(err, io.EOF) {
		return nil, wrapMalformed(errTruncated)
	} else if err != nil {
		return nil, err
	}
	message, err := s.transport.envelope.unwrap(wrapped.Bytes())
	if err != nil {
		return nil, err
	}
	if s.inbound {
		s.useSubkey = hasSubkey(wrapped.Bytes())
	}
	if len(message) == 0 && !s.inbound {
		return nil, errKeyRejected
	}
	return message, validateStreamMessage(message)
}

func (s *stream) Close() error {
	s.release()
	return s.Conn.Close()
}
