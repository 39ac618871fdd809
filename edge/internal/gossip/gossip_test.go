package gossip

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/integration/simnet"
	"github.com/doyen/doyen/proto/transport"
)

const nonMemberIP = "10.0.0.99"

// testPool runs gossip on a simulated network, in virtual time.
type testPool struct {
	t       *testing.T
	net     *simnet.Network
	started []*Gossip
}

func runSimulation(t *testing.T, scenario func(*testPool)) {
	synctest.Test(t, func(t *testing.T) {
		p := &testPool{t: t, net: simnet.New(1)}
		defer func() {
			for _, g := range p.started {
				g.Close()
			}
			time.Sleep(2 * time.Minute) // Wait for memberlist's in-flight probes to time out.
		}()
		scenario(p)
	})
}

func (p *testPool) requireNoError(err error) {
	p.t.Helper()
	if err != nil {
		p.t.Fatal(err)
	}
}

func (p *testPool) startNode(i int, cluster string) *Gossip {
	ip := fmt.Sprint("10.0.0.", i)
	g, err := Start(Config{
		ID: fmt.Sprint("edge", i), Cluster: cluster, Listen: ip + ":0", Gateway: ip + ":7420",
		Endpoint: transport.Endpoint{Host: p.net.Host(ip), Insecure: true}, Logger: slog.New(slog.DiscardHandler),
	})
	p.requireNoError(err)
	p.started = append(p.started, g)
	return g
}

func (p *testPool) sendPacket(to *Gossip, data []byte) {
	socket, err := p.net.Host(nonMemberIP).ListenPacket(nonMemberIP + ":0")
	p.requireNoError(err)
	defer socket.Close()
	_, err = socket.WriteTo(data, net.UDPAddrFromAddrPort(to.Addr()))
	p.requireNoError(err)
}

func (p *testPool) dial(to *Gossip) net.Conn {
	conn, err := p.net.Host(nonMemberIP).Dial(context.Background(), to.Addr().String())
	p.requireNoError(err)
	return conn
}

// sendStream returns when the edge closes the connection, even if it has not read all of data.
func (p *testPool) sendStream(to *Gossip, data []byte) {
	conn := p.dial(to)
	defer conn.Close()
	_, _ = conn.Write(data)
	_, _ = io.Copy(io.Discard, conn)
}

func encodeFrame(wrapped []byte) []byte {
	return append(binary.BigEndian.AppendUint32([]byte(magic), uint32(len(wrapped))), wrapped...)
}

func TestGossipTracksLiveAndLostPeers(t *testing.T) {
	runSimulation(t, func(p *testPool) {
		a, b := p.startNode(1, "doyen"), p.startNode(2, "doyen")
		p.requireNoError(b.Join(a.Addr()))
		<-a.Changed()
		if got, expected := a.Peers(), []Peer{{"edge2", b.Addr(), "10.0.0.2:7420"}}; !slices.Equal(got, expected) {
			t.Errorf("got %v, expected %v", got, expected)
		}
		b.Leave(time.Second)
		b.Close()
		b.Leave(time.Second)
		time.Sleep(10 * time.Minute)
		if a.HasPeer("edge2") || !slices.Equal(a.LostAddrs(), []netip.AddrPort{b.Addr()}) {
			t.Errorf("peers %v, lost %v", a.Peers(), a.LostAddrs())
		}
	})
}

func TestLargeClusterDropsNoValidGossip(t *testing.T) {
	runSimulation(t, func(p *testPool) {
		for i := range 40 {
			p.requireNoError(p.startNode(i+1, "doyen").Join(p.started[0].Addr()))
		}
		// A broadcast may miss an edge. A second join or a probe delivers the missing peer.
		for _, g := range p.started[1:] {
			p.requireNoError(g.Join(p.started[0].Addr()))
		}
		p.net.Isolate("10.0.0.40")
		time.Sleep(2 * time.Minute)
		for _, g := range p.started[:39] {
			if slices.Max(slices.Collect(maps.Values(g.DropCounts()))) != 0 || len(g.Peers()) != 38 {
				t.Fatalf("dropped %v, with %d peers", g.DropCounts(), len(g.Peers()))
			}
		}
	})
}

func TestInvalidInputIsDroppedAndCounted(t *testing.T) {
	runSimulation(t, func(p *testPool) {
		g := p.startNode(1, "doyen")
		for _, packet := range invalidPackets {
			p.sendPacket(g, g.transport.envelope.wrap(packet, true))
		}
		for _, message := range invalidStreams {
			p.sendStream(g, encodeFrame(g.transport.envelope.wrap(message, true)))
		}
		p.sendPacket(g, encodeAlive(nil))
		p.sendPacket(g, newTestEnvelope(t, "staging").wrap(encodeAlive(nil), true))
		p.sendStream(g, []byte("GET / HTTP/1.1\r\n\r\n"))
		p.sendPacket(g, newTestEnvelope(t, "doyen", newKey).wrap(encodeAlive(nil), true))
		p.sendPacket(g, make([]byte, 9000))
		p.sendStream(g, []byte(magic+"\xff\xff\xff\xff"))
		for range maxInboundStreams + 1 {
			defer p.dial(g).Close()
			synctest.Wait()
		}
		time.Sleep(time.Minute)

		expected := map[Cause]uint64{Malformed: uint64(len(invalidPackets) + len(invalidStreams)), Foreign: 3, WrongKey: 1, Oversized: 2, Overload: 1}
		if got := g.DropCounts(); !maps.Equal(got, expected) || len(g.Peers()) != 0 {
			t.Errorf("dropped %v, expected %v; peers %v", got, expected, g.Peers())
		}
		p.requireNoError(p.startNode(2, "doyen").Join(g.Addr()))
	})
}
