package gossip

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/hashicorp/memberlist"
	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

const (
	maxLostAddrs    = 256
	maxAddressBytes = 262 // the longest DNS name and a port
)

// peerTable tracks peers from memberlist's events. memberlist holds its node lock during each
// callback, so no method may block or call memberlist.
type peerTable struct {
	self    string
	changed chan struct{}
	formats *peerFormats

	mu        sync.Mutex
	alive     map[string]Peer
	lostAddrs []netip.AddrPort // in order of loss, oldest first
}

func (t *peerTable) NotifyJoin(node *memberlist.Node) {
	t.formats.addNode(node)
	gateway, err := decodeMetadata(node.Meta)
	if err != nil || node.Name == t.self {
		return
	}
	peer := Peer{ID: node.Name, Addr: getAddress(node), Gateway: gateway}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.alive[peer.ID] = peer
	t.removeLostAddr(peer.Addr)
	select {
	case t.changed <- struct{}{}:
	default:
	}
}

func (t *peerTable) NotifyUpdate(node *memberlist.Node) { t.NotifyJoin(node) }

func (t *peerTable) NotifyLeave(node *memberlist.Node) {
	t.formats.removeNode(node)
	t.mu.Lock()
	defer t.mu.Unlock()
	peer, ok := t.alive[node.Name]
	if !ok {
		return
	}
	delete(t.alive, peer.ID)
	t.removeLostAddr(peer.Addr)
	t.lostAddrs = append(t.lostAddrs, peer.Addr)
	if len(t.lostAddrs) > maxLostAddrs {
		t.lostAddrs = t.lostAddrs[1:]
	}
}

func (t *peerTable) removeLostAddr(addr netip.AddrPort) {
	t.lostAddrs = slices.DeleteFunc(t.lostAddrs, func(lost netip.AddrPort) bool { return lost == addr })
}

// decodeMetadata returns the gateway address in a peer's metadata.
func decodeMetadata(data []byte) (string, error) {
	if len(data) > memberlist.MetaMaxSize {
		return "", fmt.Errorf("%d bytes exceeds the limit of %d", len(data), memberlist.MetaMaxSize)
	}
	var meta pb.GossipMeta
	if err := proto.Unmarshal(data, &meta); err != nil {
		return "", err
	}
	return ParseGatewayAddress(meta.Gateway)
}

// ParseGatewayAddress normalizes one gateway address, and rejects one longer than maxAddressBytes.
func ParseGatewayAddress(text string) (string, error) {
	addrs, err := transport.ParseAddresses([]string{text})
	if err != nil {
		return "", err
	}
	if len(addrs) != 1 || len(addrs[0]) > maxAddressBytes {
		return "", fmt.Errorf("gateway %.80q is not one address; write it like 127.0.0.1:7420", text)
	}
	return addrs[0], nil
}

// metadata is a memberlist delegate that only supplies constant node metadata.
type metadata []byte

func (m metadata) NodeMeta(int) []byte           { return m }
func (metadata) NotifyMsg([]byte)                {}
func (metadata) GetBroadcasts(_, _ int) [][]byte { return nil }
func (metadata) LocalState(bool) []byte          { return nil }
func (metadata) MergeRemoteState([]byte, bool)   {}
