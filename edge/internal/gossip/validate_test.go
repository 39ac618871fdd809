package gossip

import (
	"bytes"
	"encoding/binary"
	"errors"
	"log"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-msgpack/v2/codec"
	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func encodeMessage(kind byte, parts ...any) []byte {
	out := bytes.NewBuffer([]byte{kind})
	for _, part := range parts {
		codec.NewEncoder(out, msgpack).MustEncode(part)
	}
	return out.Bytes()
}

func encodeCompound(parts ...[]byte) []byte {
	out := []byte{compoundMsg, byte(len(parts))}
	for _, part := range parts {
		out = binary.BigEndian.AppendUint16(out, uint16(len(part)))
	}
	return append(out, bytes.Join(parts, nil)...)
}

func encodeMetadata(gateway string) []byte {
	meta, err := proto.Marshal(&pb.GossipMeta{Gateway: gateway})
	if err != nil {
		log.Panic(err)
	}
	return meta
}

func buildNodeState(change func(*nodeState)) nodeState {
	n := nodeState{Name: "peer", Addr: net.IP{10, 0, 0, 9}, Port: 7410, Meta: encodeMetadata("10.0.0.9:7420"), Incarnation: 1, Vsn: []uint8{1, 5, 2, 0, 0, 0}}
	if change != nil {
		change(&n)
	}
	return n
}

func encodeAlive(change func(*nodeState)) []byte {
	n := buildNodeState(change)
	return encodeMessage(aliveMsg, aliveMessage{n.Incarnation, n.Name, n.Addr, n.Port, n.Meta, n.Vsn})
}

func encodeState(change func(*nodeState)) []byte {
	return encodeMessage(pushPullMsg, stateHeader{Nodes: 1, Join: true}, buildNodeState(change))
}

const (
	userMsg     = 8
	compressMsg = 9
)

var (
	validPackets = [][]byte{encodeAlive(nil), encodeCompound(encodeAlive(nil), encodeMessage(pingMsg, probeMessage{1})), encodeMessage(deadMsg, suspectMessage{1, "peer", "peer"})}
	validStreams = [][]byte{encodeState(nil), encodeMessage(pingMsg, probeMessage{1})}

	invalidPackets = map[string][]byte{
		"empty":           {},
		"short versions":  encodeAlive(func(n *nodeState) { n.Vsn = n.Vsn[:4] }),
		"later versions":  encodeAlive(func(n *nodeState) { n.Vsn[0] = 5 }),
		"odd address":     encodeAlive(func(n *nodeState) { n.Addr = n.Addr[:3] }),
		"odd metadata":    encodeAlive(func(n *nodeState) { n.Meta = []byte{0xff} }),
		"long id":         encodeAlive(func(n *nodeState) { n.Name = string(make([]byte, 1000)) }),
		"cut short":       encodeCompound(encodeAlive(nil))[:20],
		"nested compound": encodeCompound(encodeCompound(encodeAlive(nil))),
		"compressed":      {compressMsg, 0x80},
	}
	invalidStreams = map[string][]byte{
		"empty":          {},
		"short versions": encodeState(func(n *nodeState) { n.Vsn = n.Vsn[:1] }),
		"missing nodes":  encodeMessage(pushPullMsg, stateHeader{Nodes: 1 << 20}),
		"user state":     encodeMessage(pushPullMsg, stateHeader{UserStateLen: 1 << 24}),
		"user message":   encodeMessage(userMsg, struct{ UserMsgLen int }{1 << 60}),
		"compressed":     encodeMessage(compressMsg, struct{ Buf []byte }{}),
		"deep nesting":   append([]byte{pingMsg, 0x81, 0xa1, 'x'}, bytes.Repeat([]byte{0x91}, 1<<20)...),
		"huge string":    {pingMsg, 0x81, 0xa1, 'x', 0xdb, 0x7f, 0xff, 0xff, 0xff},
	}
)

func getCause(err error) Cause {
	if r, ok := errors.AsType[*dropError](err); ok {
		return r.cause
	}
	return ""
}

func TestValidationRejectsMalformedMessages(t *testing.T) {
	check := func(validate func([]byte) error, good [][]byte, bad map[string][]byte) {
		for i, data := range good {
			if err := validate(data); err != nil {
				t.Errorf("good message %d: %v", i, err)
			}
		}
		for name, data := range bad {
			if err := validate(data); getCause(err) != Malformed {
				t.Errorf("%s: got %v", name, err)
			}
		}
	}
	check(validatePacket, validPackets, invalidPackets)
	check(validateStreamMessage, validStreams, invalidStreams)
}

// FuzzValidation sends each input that passes validation to a running memberlist, which must still
// accept a new peer.
func FuzzValidation(f *testing.F) {
	for _, data := range append(validPackets, validStreams...) {
		f.Add(data)
	}
	f.Add(invalidPackets["short versions"])
	f.Add(invalidStreams["short versions"])
	f.Fuzz(func(t *testing.T, data []byte) {
		if validatePacket(data) != nil && validateStreamMessage(data) != nil {
			return
		}
		runSimulation(t, func(p *testPool) {
			first := p.startNode(1, "doyen")
			wrapped := first.transport.envelope.wrap(data, true)
			p.sendPacket(first, wrapped)
			p.sendStream(first, encodeFrame(wrapped))
			synctest.Wait()
			if err := p.startNode(2, "doyen").Join(first.Addr()); err != nil {
				t.Fatal(err)
			}
			time.Sleep(2 * time.Second)
			if !first.HasPeer("edge2") {
				t.Fatal("the joining edge is unknown")
			}
		})
	})
}

func FuzzMetadata(f *testing.F) {
	f.Add(encodeMetadata("10.0.0.1:7420"))
	f.Add(encodeMetadata(" Edge.Example:1,[::1]:2"))
	f.Fuzz(func(t *testing.T, data []byte) {
		gateway, err := decodeMetadata(data)
		if err != nil {
			return
		}
		if again, err := decodeMetadata(encodeMetadata(gateway)); err != nil || again != gateway {
			t.Fatalf("%q came back as %q, %v", gateway, again, err)
		}
	})
}
