package gossip

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"

	"github.com/hashicorp/go-msgpack/v2/codec"
	"github.com/hashicorp/memberlist"
)

// memberlist v0.7.0 checks the length of version lists and bounds message sizes, but its bounds are
// large (20 MiB of user state, 40 MiB decompressed, 2^20 nodes), it does not check ids, addresses or
// metadata, and it does not count what it rejects. So each message is decoded here first, and only the
// kinds that an edge sends are accepted.

// memberlist's message types.
const (
	pingMsg         = 0
	indirectPingMsg = 1
	ackMsg          = 2
	suspectMsg      = 3
	aliveMsg        = 4
	deadMsg         = 5
	pushPullMsg     = 6
	compoundMsg     = 7
	nackMsg         = 11
	checksumMsg     = 12
	errorMsg        = 13
)

// maxIDBytes keeps every message about a node within one packet. memberlist never dequeues a broadcast
// that exceeds the packet size.
const maxIDBytes = 64

// These types mirror memberlist's messages, with the same field order, because
// msgpack may also encode a struct as a list.
type (
	aliveMessage struct {
		Incarnation uint32
		Node        string
		Addr        []byte
		Port        uint16
		Meta        []byte
		Vsn         []uint8
	}
	suspectMessage struct {
		Incarnation uint32
		Node, From  string
	}
	stateHeader struct {
		Nodes, UserStateLen int
		Join                bool
	}
	nodeState struct {
		Name        string
		Addr        []byte
		Port        uint16
		Meta        []byte
		Incarnation uint32
		State       memberlist.NodeStateType
		Vsn         []uint8
	}
	// probeMessage decodes the message types that only need to be well formed.
	probeMessage struct{ SeqNo uint32 }
)

var (
	msgpack      = new(codec.MsgpackHandle)
	errTruncated = errors.New("message is truncated")
)

func wrapMalformed(err error) error {
	if err == nil {
		return nil
	}
	return newDropError(Malformed, "%.200q", err.Error()) // The decoder's errors may quote their input.
}

// validatePacket returns a dropError unless packet is safe to pass to memberlist.
func validatePacket(packet []byte) error {
	const checksumHeader = 5
	if len(packet) >= checksumHeader && packet[0] == checksumMsg {
		packet = packet[checksumHeader:]
	}
	decoder := codec.NewDecoderBytes(nil, msgpack) // Reused, because allocation costs more than decoding a part.
	if len(packet) > 0 && packet[0] == compoundMsg {
		return wrapMalformed(validateCompound(decoder, packet[1:]))
	}
	return wrapMalformed(validatePart(decoder, packet))
}

func validateCompound(decoder *codec.Decoder, data []byte) error {
	if len(data) == 0 || len(data) < 1+2*int(data[0]) {
		return errTruncated
	}
	end := 1 + 2*int(data[0])
	for sizes, parts := data[1:end], data[end:]; len(sizes) > 0; sizes = sizes[2:] {
		size := int(binary.BigEndian.Uint16(sizes))
		if size > len(parts) {
			return errTruncated
		}
		if err := validatePart(decoder, parts[:size]); err != nil {
			return err
		}
		parts = parts[size:]
	}
	return nil
}

func validatePart(decoder *codec.Decoder, part []byte) error {
	if len(part) == 0 {
		return errTruncated
	}
	decoder.ResetBytes(part[1:])
	switch part[0] {
	case pingMsg, indirectPingMsg, ackMsg, nackMsg:
		return decoder.Decode(new(probeMessage))
	case suspectMsg, deadMsg:
		var a suspectMessage
		err := decoder.Decode(&a)
		return cmp.Or(err, validateID(a.Node), validateID(a.From))
	case aliveMsg:
		var a aliveMessage
		if err := decoder.Decode(&a); err != nil {
			return err
		}
		return validateNode(nodeState{Name: a.Node, Addr: a.Addr, Port: a.Port, Meta: a.Meta, Vsn: a.Vsn})
	default:
		return fmt.Errorf("message type %d is not allowed in a packet", part[0])
	}
}

// validateStreamMessage is validatePacket for one message of a stream.
func validateStreamMessage(message []byte) error {
	if len(message) == 0 {
		return wrapMalformed(errTruncated)
	}
	decoder := codec.NewDecoderBytes(message[1:], msgpack)
	switch message[0] {
	case pingMsg, ackMsg, errorMsg:
		return wrapMalformed(decoder.Decode(new(probeMessage)))
	case pushPullMsg:
		return wrapMalformed(validateState(decoder))
	default:
		return wrapMalformed(fmt.Errorf("message type %d is not allowed in a stream", message[0]))
	}
}

func validateState(decoder *codec.Decoder) error {
	var header stateHeader
	if err := decoder.Decode(&header); err != nil {
		return err
	}
	if header.UserStateLen != 0 {
		return fmt.Errorf("push/pull header has UserStateLen %d, expected 0", header.UserStateLen)
	}
	for range header.Nodes {
		var node nodeState
		if err := decoder.Decode(&node); err != nil {
			return err
		}
		if err := validateNode(node); err != nil {
			return err
		}
	}
	return nil
}

func validateNode(node nodeState) error {
	// A node whose version range excludes inUse would make memberlist reject every later push/pull.
	const inUse = memberlist.ProtocolVersion2Compatible
	v := node.Vsn
	if len(v) != 6 || v[0] == 0 || v[0] > inUse || v[1] < inUse || v[2] != inUse || v[3] != 0 || v[5] != 0 {
		return fmt.Errorf("node has unsupported protocol versions %v", v)
	}
	if node.Port == 0 || (len(node.Addr) != net.IPv4len && len(node.Addr) != net.IPv6len) {
		return fmt.Errorf("node has an invalid address: %d bytes, port %d", len(node.Addr), node.Port)
	}
	if _, err := decodeMetadata(node.Meta); err != nil {
		return fmt.Errorf("node has invalid metadata: %w", err)
	}
	return validateID(node.Name)
}

func validateID(id string) error {
	if id == "" || len(id) > maxIDBytes {
		return fmt.Errorf("node id has %d bytes, expected 1 to %d", len(id), maxIDBytes)
	}
	return nil
}
