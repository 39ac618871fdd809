package gossip

import (
	"net/netip"
	"sync"

	"github.com/hashicorp/memberlist"
)

// subkeyVersion is the highest delegate protocol version of an edge that reads
// formatSubkey. Edges of earlier releases advertise 0, and relay other nodes' values unchanged.
// The version in use stays 0, the only value that their validation accepts.
const subkeyVersion = 1

// peerFormats records which live peers read formatSubkey. The zero value is empty.
type peerFormats struct {
	mu sync.Mutex
	// After a restart an address has two live ids, until the older is marked as failed.
	versions map[netip.AddrPort]map[string]uint8
}

// readsSubkeys is false for an unknown address, and for an address where any live id runs an
// earlier release, as after a rollback.
func (f *peerFormats) readsSubkeys(addr netip.AddrPort) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, version := range f.versions[addr] {
		if version < subkeyVersion {
			return false
		}
	}
	return len(f.versions[addr]) > 0
}

func (f *peerFormats) addNode(node *memberlist.Node) {
	addr := getAddress(node)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.versions == nil {
		f.versions = make(map[netip.AddrPort]map[string]uint8)
	}
	if f.versions[addr] == nil {
		f.versions[addr] = make(map[string]uint8)
	}
	f.versions[addr][node.Name] = node.DMax
}

func (f *peerFormats) removeNode(node *memberlist.Node) {
	addr := getAddress(node)
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.versions[addr], node.Name)
	if len(f.versions[addr]) == 0 {
		delete(f.versions, addr)
	}
}

func getAddress(node *memberlist.Node) netip.AddrPort {
	ip, _ := netip.AddrFromSlice(node.Addr) // validateNode has checked the length of node.Addr.
	return netip.AddrPortFrom(ip.Unmap(), node.Port)
}
