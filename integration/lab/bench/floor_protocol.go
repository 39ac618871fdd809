//go:build linux

package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"iter"
	"net"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"

	"github.com/doyen/doyen/proto/transport"
)

type floorOperation byte

const (
	floorCommit floorOperation = iota // synced on a majority
	floorRead                         // confirmed by a majority, with no sync
)

// floorRecordBytes is about the encoded size of a lock command.
const floorRecordBytes = 32

// floorRecord is one call: an operation, a sequence number, the indexes that route its reply, and
// padding. A reply repeats its request. A message is any number of records.
type floorRecord []byte

func (r floorRecord) getOperation() floorOperation { return floorOperation(r[0]) }
func (r floorRecord) getSequence() uint64          { return binary.LittleEndian.Uint64(r[1:]) }
func (r floorRecord) getCallerIndex() int          { return int(binary.LittleEndian.Uint16(r[9:])) }
func (r floorRecord) getConnectionIndex() int      { return int(binary.LittleEndian.Uint16(r[11:])) }

func (r floorRecord) setOperation(operation floorOperation) { r[0] = byte(operation) }
func (r floorRecord) setSequence(sequence uint64)           { binary.LittleEndian.PutUint64(r[1:], sequence) }
func (r floorRecord) setCallerIndex(index int)              { binary.LittleEndian.PutUint16(r[9:], uint16(index)) }
func (r floorRecord) setConnectionIndex(index int) {
	binary.LittleEndian.PutUint16(r[11:], uint16(index))
}

// floorMessage is a whole number of records.
type floorMessage = []byte

func splitRecords(message floorMessage) iter.Seq[floorRecord] {
	return slices.Chunk(floorRecord(message), floorRecordBytes)
}

// floorConn is either end of one hop.
type floorConn interface {
	io.Closer
	send(floorMessage) error
	// receive returns at least one record. The message is valid until the next call.
	receive() (floorMessage, error)
}

// forEachMessage calls handle with each message of conn, and returns the first error.
func forEachMessage(conn floorConn, handle floorHandler) error {
	for {
		message, err := conn.receive()
		if err != nil {
			return err
		}
		if err := handle(message); err != nil {
			return err
		}
	}
}

// floorProtocol is the protocol from the client to the gateway, and from the gateway to the leader.
// Replication always uses floorTCP, as Raft does.
type floorProtocol string

const (
	floorTCP  floorProtocol = "tcp"
	floorGRPC floorProtocol = "grpc"
)

func (p floorProtocol) describe() string {
	if p == floorGRPC {
		return "gRPC streams on two hops"
	}
	return "plain TCP on every hop"
}

const floorServiceName, floorStreamName = "bench.Floor", "Call"

func (p floorProtocol) dial(ctx context.Context, addr string) (floorConn, error) {
	if p == floorTCP {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
		return newTCPFloorConn(conn), err
	}
	conn, err := transport.Endpoint{}.Connect(addr)
	if err != nil {
		return nil, err
	}
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/"+floorServiceName+"/"+floorStreamName, grpc.ForceCodecV2(floorCodec{}))
	if err != nil {
		conn.Close()
		return nil, err
	}
	return &grpcFloorConn{Closer: conn, stream: stream}, nil
}

// serve runs handle concurrently on each connection or stream, and returns when the first call returns.
func (p floorProtocol) serve(listener net.Listener, handle func(floorConn) error) error {
	results := make(chan error)
	if p == floorTCP {
		go func() {
			for {
				conn, err := listener.Accept()
				if err != nil {
					results <- err
					return
				}
				go func() { results <- handle(newTCPFloorConn(conn)) }()
			}
		}()
		return <-results
	}
	server := transport.Endpoint{}.NewServer(grpc.ForceServerCodecV2(floorCodec{}))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: floorServiceName, Streams: []grpc.StreamDesc{{
		StreamName: floorStreamName, ClientStreams: true, ServerStreams: true,
		Handler: func(_ any, stream grpc.ServerStream) error {
			results <- handle(&grpcFloorConn{Closer: listener, stream: stream})
			return nil
		},
	}}}, nil)
	go func() { results <- server.Serve(listener) }()
	return <-results
}

type tcpFloorConn struct {
	net.Conn
	reader *bufio.Reader
}

func newTCPFloorConn(conn net.Conn) tcpFloorConn {
	return tcpFloorConn{conn, bufio.NewReaderSize(conn, 64<<10)}
}

func (c tcpFloorConn) send(message floorMessage) error {
	_, err := c.Write(message)
	return err
}

// receive returns all the records that have arrived. So a follower that lags handles its backlog with
// one sync, as a Raft follower does.
func (c tcpFloorConn) receive() (floorMessage, error) {
	if _, err := c.reader.Peek(floorRecordBytes); err != nil {
		return nil, err
	}
	message, _ := c.reader.Peek(c.reader.Buffered() / floorRecordBytes * floorRecordBytes) // Buffered bytes need no read.
	_, err := c.reader.Discard(len(message))
	return message, err
}

type grpcFloorConn struct {
	io.Closer
	stream interface {
		SendMsg(any) error
		RecvMsg(any) error
	}
	received floorMessage
}

func (c *grpcFloorConn) send(message floorMessage) error { return c.stream.SendMsg(message) }

func (c *grpcFloorConn) receive() (floorMessage, error) {
	err := c.stream.RecvMsg(&c.received)
	return c.received, err
}

// floorCodec sends a floorMessage without an encoding.
type floorCodec struct{}

func (floorCodec) Name() string { return "floor" }

func (floorCodec) Marshal(message any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(slices.Clone(message.(floorMessage)))}, nil
}

func (floorCodec) Unmarshal(data mem.BufferSlice, target any) error {
	message := target.(*floorMessage)
	*message = slices.Grow((*message)[:0], data.Len())[:data.Len()]
	data.CopyTo(*message)
	return nil
}
