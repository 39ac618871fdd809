package consensus

import (
	"bytes"
	"context"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"

	"github.com/doyen/doyen/core/internal/membership"
	"github.com/doyen/doyen/integration/simnet"
)

type healthyLog struct{}

func (healthyLog) Fault() error                        { return nil }
func (healthyLog) getDurableIndex(limit uint64) uint64 { return limit }
func (healthyLog) waitForFlush() error                 { return nil }

// throttledConn writes at 2 Mbit/s.
type throttledConn struct{ net.Conn }

func (conn throttledConn) Write(data []byte) (int, error) {
	time.Sleep(time.Duration(len(data)) * 4 * time.Microsecond)
	return conn.Conn.Write(data)
}

// startTransport starts a transport whose consumer reads each snapshot, sends
// the error to readErrors, and replies.
func startTransport(t *testing.T, host *simnet.Host, id membership.ID, readErrors chan<- error) *Transport {
	self := membership.Address{ID: id, Raft: host.IP() + ":7401"}
	listener, err := host.Listen(self.Raft)
	if err != nil {
		t.Fatal(err)
	}
	transport := newTransport(transportOptions{
		Self: self, Listener: listener, Log: healthyLog{}, AppliedIndex: func() uint64 { return 0 }, OnDisconnect: func() {},
		Dial: func(ctx context.Context, addr string) (net.Conn, error) {
			conn, err := host.Dial(ctx, addr)
			return throttledConn{conn}, err
		},
	})
	transport.raft.Store(new(raft.Raft))
	t.Cleanup(func() {
		_ = transport.Close()
		transport.stream.workers.Wait()
	})
	go func() {
		for {
			select {
			case rpc := <-transport.Consumer():
				if rpc.Reader != nil {
					_, err := io.Copy(io.Discard, rpc.Reader)
					readErrors <- err
				}
				rpc.Respond(&raft.InstallSnapshotResponse{Success: true}, nil)
			case <-t.Context().Done():
				return
			}
		}
	}()
	return transport
}

func sendSnapshot(leader, follower *Transport) error {
	const size = 16 << 20
	request := &raft.InstallSnapshotRequest{RPCHeader: leader.buildHeader(), Size: size}
	return leader.InstallSnapshot("", follower.LocalAddr(), request, new(raft.InstallSnapshotResponse), bytes.NewReader(make([]byte, size)))
}

func TestLargeCallsCompleteOnSlowLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := simnet.New(1)
		leader := startTransport(t, network.Host("10.0.0.1"), "c1#s", nil)
		follower := startTransport(t, network.Host("10.0.0.2"), "c2#s", make(chan error, 1))
		if err := sendSnapshot(leader, follower); err != nil {
			t.Errorf("InstallSnapshot: %v", err)
		}
		request := &raft.AppendEntriesRequest{Entries: []*raft.Log{{Index: 1, Data: make([]byte, 4<<20)}}}
		if err := leader.AppendEntries("", follower.LocalAddr(), request, new(raft.AppendEntriesResponse)); err != nil {
			t.Errorf("AppendEntries: %v", err)
		}
	})
}

func TestStalledSnapshotFailsAtBothEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network, readErrors := simnet.New(1), make(chan error, 1)
		leader := startTransport(t, network.Host("10.0.0.1"), "c1#s", nil)
		follower := startTransport(t, network.Host("10.0.0.2"), "c2#s", readErrors)
		time.AfterFunc(time.Second, func() { network.Isolate("10.0.0.1") })
		sendErrors := make(chan error, 1)
		go func() { sendErrors <- sendSnapshot(leader, follower) }()
		time.Sleep(12 * time.Second)
		if len(readErrors) == 0 {
			t.Error("the follower is still reading 11 s after the last byte")
		}
		if <-sendErrors == nil {
			t.Error("InstallSnapshot succeeded across a partition")
		}
	})
}
