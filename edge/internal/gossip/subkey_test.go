package gossip

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/transport"
)

// formatCounter is a host that counts the envelopes it sends, by format.
type formatCounter struct {
	transport.Host
	counts *[formatSubkey + 1]atomic.Int64
}

type countedSocket struct {
	net.PacketConn
	formatCounter
}

type countedStream struct {
	net.Conn
	counts *[formatSubkey + 1]atomic.Int64
}

func (h formatCounter) ListenPacket(addr string) (net.PacketConn, error) {
	socket, err := h.Host.ListenPacket(addr)
	return countedSocket{socket, h}, err
}

func (h formatCounter) Dial(ctx context.Context, addr string) (net.Conn, error) {
	conn, err := h.Host.Dial(ctx, addr)
	return countedStream{conn, h.counts}, err
}

func (s countedSocket) WriteTo(packet []byte, to net.Addr) (int, error) {
	s.counts[packet[len(magic)]].Add(1)
	return s.PacketConn.WriteTo(packet, to)
}

func (s countedStream) Write(frame []byte) (int, error) {
	s.counts[frame[2*len(magic)+4]].Add(1)
	return s.Conn.Write(frame)
}

func TestJoinedEdgesEncryptOnlyWithSubkeys(t *testing.T) {
	runSimulation(t, func(p *testPool) {
		root := filepath.Join(p.t.TempDir(), "certs")
		p.requireNoError(pki.Init(root, pki.Setup{}))
		credentials, err := auth.Load(filepath.Join(root, "edge"), nil)
		p.requireNoError(err)
		var counts [formatSubkey + 1]atomic.Int64
		for i := range 3 {
			ip := fmt.Sprint("10.0.0.", i+1)
			g, err := Start(Config{
				ID: ip, Cluster: "doyen", Listen: ip + ":0", Gateway: ip + ":7420", Logger: slog.New(slog.DiscardHandler),
				Endpoint: transport.Endpoint{Host: formatCounter{p.net.Host(ip), &counts}, Credentials: credentials},
			})
			p.requireNoError(err)
			p.started = append(p.started, g)
			if i > 0 {
				p.requireNoError(g.Join(p.started[0].Addr()))
			}
		}
		time.Sleep(time.Minute)
		counts[formatSealed].Store(0)
		time.Sleep(5 * time.Minute)
		if direct, derived := counts[formatSealed].Load(), counts[formatSubkey].Load(); direct != 0 || derived == 0 {
			p.t.Errorf("%d messages used the gossip key and %d a subkey; expected only subkeys", direct, derived)
		}
		for _, g := range p.started {
			if len(g.Peers()) != 2 || g.DropCounts()[WrongKey] != 0 {
				p.t.Errorf("an edge has the peers %v, and dropped %v", g.Peers(), g.DropCounts())
			}
		}
	})
}

func TestEnvelopeDerivesSubkeyPerMessage(t *testing.T) {
	e := newTestEnvelope(t, "doyen", newKey)
	key, saltEnd := (*e.keys.Load())[0], len(magic)+2+len("doyen")+saltBytes
	first, second := e.wrap(nil, true), e.wrap(nil, true)
	for name, salt := range map[string][]byte{
		"its own subkey": first[saltEnd-saltBytes : saltEnd], "another message's subkey": second[saltEnd-saltBytes : saltEnd], "the gossip key": nil,
	} {
		_, err := key.selectAEAD(salt).Open(nil, nil, first[saltEnd:], bytes.Clone(first[:saltEnd]))
		if (err == nil) != (name == "its own subkey") {
			t.Errorf("opening a message with %s returned %v", name, err)
		}
	}
}

func TestPeerFormatsDisablesSubkeysAfterRollback(t *testing.T) {
	addr := netip.MustParseAddrPort("10.0.0.1:7410")
	upgraded := &memberlist.Node{Name: "upgraded", Addr: addr.Addr().AsSlice(), Port: addr.Port(), DMax: subkeyVersion}
	earlier := &memberlist.Node{Name: "earlier", Addr: upgraded.Addr, Port: upgraded.Port}
	var formats peerFormats
	for i, step := range []struct {
		apply    func(*memberlist.Node)
		node     *memberlist.Node
		expected bool
	}{
		{formats.addNode, upgraded, true}, {formats.addNode, earlier, false}, {formats.removeNode, earlier, true}, {formats.removeNode, upgraded, false},
	} {
		step.apply(step.node)
		if formats.readsSubkeys(addr) != step.expected {
			t.Errorf("after step %d, readsSubkeys is not %v", i, step.expected)
		}
	}
}
