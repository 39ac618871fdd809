//go:build linux

package main

import (
	"context"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

const floorReadyMessage = "listening"

// floorCommand is one server of the floor. It runs until a connection ends or the process is killed.
type floorCommand struct {
	Role        string        `arg:"" enum:"gateway,leader,follower"`
	Listen      string        `required:""`
	Protocol    floorProtocol `default:"tcp" enum:"tcp,grpc"`
	Upstream    []string      `help:"The gateway's leader, or the leader's followers."`
	Log         string        `help:"The log file of a leader or follower."`
	GroupCommit bool          `help:"Batch concurrent calls. Otherwise one goroutine serves one call at a time."`
}

// floorHandler processes the records of one message.
type floorHandler func(floorMessage) error

// Run is called by kong.
func (c *floorCommand) Run(ctx context.Context) error {
	newServer := c.newReplica
	if c.Role == "gateway" {
		newServer = c.newGateway
	}
	serveConn, err := newServer(ctx)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", c.Listen)
	if err != nil {
		return err
	}
	defer listener.Close()
	fmt.Println(floorReadyMessage)
	return c.Protocol.serve(listener, serveConn)
}

// newGateway returns a function that serves one client.
func (c *floorCommand) newGateway(ctx context.Context) (func(floorConn) error, error) {
	if len(c.Upstream) != 1 {
		return nil, fmt.Errorf("--upstream has %d addresses, expected 1 for a gateway", len(c.Upstream))
	}
	leader, err := c.Protocol.dial(ctx, c.Upstream[0])
	if err != nil {
		return nil, err
	}
	if c.GroupCommit {
		return startFloorMultiplexer(ctx, leader).serveClient, nil
	}
	return func(client floorConn) error {
		return forEachMessage(client, func(request floorMessage) error {
			if err := leader.send(request); err != nil {
				return err
			}
			reply, err := leader.receive()
			if err != nil {
				return err
			}
			return client.send(reply)
		})
	}, nil
}

// newReplica returns a function that serves the one connection of a leader or a follower.
func (c *floorCommand) newReplica(ctx context.Context) (func(floorConn) error, error) {
	appendToLog, err := openFloorLog(c.Log)
	if err != nil {
		return nil, err
	}
	if c.Role == "follower" {
		return func(leader floorConn) error { return acknowledgeAppends(leader, appendToLog) }, nil
	}
	replicate, err := newFloorLeader(ctx, c.Upstream, appendToLog)
	return func(gateway floorConn) error {
		commitAndReply := func(message floorMessage) error {
			if err := replicate(message); err != nil {
				return err
			}
			return gateway.send(message)
		}
		if !c.GroupCommit {
			return forEachMessage(gateway, commitAndReply)
		}
		entries, results := newFloorBatcher(), make(chan error, 2)
		go func() { results <- forEachMessage(gateway, entries.put) }()
		go func() { results <- entries.flushBatches(ctx, commitAndReply) }()
		return <-results
	}, err
}

// acknowledgeAppends replies to each message with a record whose sequence number is the total of bytes appended.
func acknowledgeAppends(leader floorConn, appendToLog floorHandler) error {
	acknowledgement := make(floorRecord, floorRecordBytes)
	return forEachMessage(leader, func(message floorMessage) error {
		if err := appendToLog(message); err != nil {
			return err
		}
		acknowledgement.setSequence(acknowledgement.getSequence() + uint64(len(message)))
		return leader.send(acknowledgement)
	})
}

// openFloorLog returns a handler that makes one write and one fdatasync for a commit. The file is
// filled in advance, so a sync writes no metadata.
func openFloorLog(path string) (floorHandler, error) {
	const fileSize = 1 << 20
	file, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	// Page-sized writes keep the page cache from using large folios, which a sync writes back whole.
	page := make([]byte, os.Getpagesize())
	for range fileSize / len(page) {
		if _, err := file.Write(page); err != nil {
			return nil, err
		}
	}
	var offset int64
	return func(message floorMessage) error {
		if floorRecord(message).getOperation() != floorCommit { // No workload mixes operations.
			return nil
		}
		if offset+int64(len(message)) > fileSize {
			offset = 0
		}
		if _, err := file.WriteAt(message, offset); err != nil {
			return err
		}
		offset += int64(len(message))
		return unix.Fdatasync(int(file.Fd()))
	}, file.Sync()
}

// newFloorLeader returns a handler that sends to every follower, appends to its own log while they
// append to theirs, and waits for the first acknowledgement.
func newFloorLeader(ctx context.Context, followerAddrs []string, appendToLog floorHandler) (floorHandler, error) {
	type acknowledgement struct {
		appendedBytes uint64
		err           error
	}
	var followers []floorConn
	acknowledgements := make(chan acknowledgement, 64)
	for _, addr := range followerAddrs {
		follower, err := floorTCP.dial(ctx, addr)
		if err != nil {
			return nil, err
		}
		followers = append(followers, follower)
		go func() {
			err := forEachMessage(follower, func(replies floorMessage) error {
				acknowledgements <- acknowledgement{appendedBytes: floorRecord(replies[len(replies)-floorRecordBytes:]).getSequence()}
				return nil
			})
			acknowledgements <- acknowledgement{err: err}
		}()
	}
	var sentBytes uint64
	return func(message floorMessage) error {
		sentBytes += uint64(len(message))
		for _, follower := range followers {
			if err := follower.send(message); err != nil {
				return err
			}
		}
		if err := appendToLog(message); err != nil {
			return err
		}
		for {
			if received := <-acknowledgements; received.err != nil || received.appendedBytes == sentBytes {
				return received.err
			}
		}
	}, nil
}
