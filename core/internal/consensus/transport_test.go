package consensus

import (
	"bytes"
	"context"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"

	"github.com/doyen/doyen/core/internal/membership"
	"github.com/doyen/doyen/integration/simnet"
)

func startStreamLayer(t *testing.T, host *simnet.Host, id membership.ID, cluster string) *streamLayer {
	self := membership.Address{ID: id, Raft: net.JoinHostPort(host.IP(), "7401")}
	listener, err := host.Listen(self.Raft)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	s := newStreamLayer(ctx, transportOptions{Self: self, Cluster: cluster, Listener: listener, Dial: host.Dial, OnDisconnect: func() {}}, func() error { return nil })
	t.Cleanup(func() {
		cancel()
		_ = s.Close()
		s.workers.Wait()
	})
	return s
}

func TestHandshakeRejectsWrongIDOrCluster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := simnet.New(1)
		server := startStreamLayer(t, network.Host("10.0.0.1"), "c1#new", "doyen")
		peer := startStreamLayer(t, network.Host("10.0.0.2"), "c2#s", "doyen")
		otherClusterPeer := startStreamLayer(t, network.Host("10.0.0.3"), "c3#s", "shop")
		dial := func(from *streamLayer, id membership.ID) string {
			_, err := from.Dial(raft.ServerAddress(membership.Address{ID: id, Raft: server.options.Self.Raft}.String()), time.Second)
			synctest.Wait()
			if err != nil {
				return err.Error()
			}
			return "admitted"
		}
		checkDialResult := func(actual, expected string, connected bool) {
			t.Helper()
			if !strings.Contains(actual, expected) || server.isConnected("c2#s") != connected {
				t.Errorf("got %q, expected %q and connected %v", actual, expected, connected)
			}
		}
		checkDialResult(dial(peer, "c1#old"), "is c1#new, not c1#old", false)
		checkDialResult(dial(otherClusterPeer, "c1#new"), `cluster "doyen", not "shop"`, false)
		checkDialResult(dial(peer, "c1#new"), "admitted", true)
		server.disconnectAll(time.Second)
		checkDialResult(dial(peer, "c1#new"), "stepping down", false)
		time.Sleep(time.Second)
		checkDialResult(dial(peer, "c1#new"), "admitted", true)
	})
}

func FuzzHandshake(f *testing.F) {
	f.Add([]byte("\x00\x0c{\"to\":\"c#s\"}"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var first, second handshakeRequest
		var wire bytes.Buffer
		if readMessage(bytes.NewReader(data), &first) != nil || writeMessage(&wire, first) != nil {
			return
		}
		if err := readMessage(&wire, &second); err != nil || first != second {
			t.Fatalf("%+v was decoded as %+v, %v", first, second, err)
		}
	})
}

func TestTrimAppliedEntriesDropsPrefixAndLimitsCommitIndex(t *testing.T) {
	type requestSummary struct{ prev, first, count, commit uint64 }
	for appliedIndex, expected := range map[uint64]requestSummary{4: {5, 6, 3, 8}, 5: {0, 6, 3, 8}, 7: {0, 8, 1, 8}, 20: {0, 0, 0, 8}} {
		call := &raft.AppendEntriesRequest{PrevLogEntry: 5, Entries: []*raft.Log{{Index: 6}, {Index: 7}, {Index: 8}}, LeaderCommitIndex: 30}
		trimAppliedEntries(call, appliedIndex)
		actual := requestSummary{prev: call.PrevLogEntry, count: uint64(len(call.Entries)), commit: call.LeaderCommitIndex}
		if actual.count > 0 {
			actual.first = call.Entries[0].Index
		}
		if actual != expected {
			t.Errorf("applied %d: got %+v, expected %+v", appliedIndex, actual, expected)
		}
	}
}
