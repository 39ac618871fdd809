// Package gossip discovers other edges. It is the only importer of memberlist, and owns the gossip
// sockets, the envelope (cluster name and encryption) and input validation. Its peer list is only a
// hint: membership is based on direct heartbeats. It accesses the network only through a
// transport.Endpoint.
package gossip

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/hashicorp/memberlist"
	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

// Config configures one edge's gossip.
type Config struct {
	ID        string // unique for each start, so that an address can be reused immediately
	Cluster   string
	Listen    string // for both TCP and UDP; port 0 selects a free port
	Advertise string
	Gateway   string // normalized by ParseGatewayAddress
	WAN       bool
	Endpoint  transport.Endpoint
	Logger    *slog.Logger
}

// Peer is another edge that memberlist reports as alive.
type Peer struct {
	ID      string
	Addr    netip.AddrPort
	Gateway string
}

// Gossip is a running member of the gossip pool.
type Gossip struct {
	list      *memberlist.Memberlist
	transport *netTransport
	peers     *peerTable

	// memberlist panics if Leave follows Shutdown. Leave and Close both acquire shutdownLock, and Close
	// never releases it.
	shutdownLock chan struct{}
}

// Start binds the sockets. It does not contact any peer.
func Start(cfg Config) (*Gossip, error) {
	meta, err := proto.Marshal(&pb.GossipMeta{Gateway: cfg.Gateway})
	if err != nil {
		return nil, err
	}
	network, err := newTransport(cfg)
	if err != nil {
		return nil, err
	}
	peers := &peerTable{self: cfg.ID, formats: &network.formats, alive: make(map[string]Peer), changed: make(chan struct{}, 1)}

	settings := memberlist.DefaultLANConfig()
	if cfg.WAN {
		settings = memberlist.DefaultWANConfig()
	}
	settings.Name = cfg.ID
	settings.Transport = network
	settings.Delegate = metadata(meta)
	settings.Events = peers
	settings.DelegateProtocolMax = subkeyVersion
	settings.EnableCompression = false // Validation rejects compressed messages.
	// Every edge retransmits every broadcast, so N simultaneous joins or failures cost N² times this
	// value. Half of memberlist's default is enough, because the rejoin loop fetches missed peers.
	settings.RetransmitMult = 2
	settings.UDPBufferSize = maxPacketBytes - network.envelope.overhead()
	settings.Logger = slog.NewLogLogger(cfg.Logger.Handler(), slog.LevelDebug)
	list, err := memberlist.Create(settings)
	if err != nil {
		network.close()
		return nil, fmt.Errorf("cannot start gossip: %w", err)
	}
	return &Gossip{list: list, transport: network, peers: peers, shutdownLock: make(chan struct{}, 1)}, nil
}

// Addr returns the advertised address.
func (g *Gossip) Addr() netip.AddrPort { return g.transport.advertised }

// Resolve resolves a HOST:PORT without caching.
func (g *Gossip) Resolve(ctx context.Context, addr string) ([]netip.AddrPort, error) {
	return resolveAddress(ctx, g.transport.host, addr)
}

// Join exchanges peer lists with the edge at addr. It returns within memberlist's stream timeouts, or
// when Close is called.
func (g *Gossip) Join(addr netip.AddrPort) error {
	_, err := g.list.Join([]string{addr.String()})
	if multiError, ok := err.(interface{ WrappedErrors() []error }); ok {
		return multiError.WrappedErrors()[0] // The multierror's message spans several lines.
	}
	return err
}

// Peers returns the other live edges, in unspecified order.
func (g *Gossip) Peers() []Peer {
	g.peers.mu.Lock()
	defer g.peers.mu.Unlock()
	return slices.Collect(maps.Values(g.peers.alive))
}

// HasPeer reports whether Peers includes the edge with the given id.
func (g *Gossip) HasPeer(id string) bool {
	g.peers.mu.Lock()
	defer g.peers.mu.Unlock()
	_, ok := g.peers.alive[id]
	return ok
}

// LostAddrs returns the addresses of the last maxLostAddrs peers that left or failed. memberlist removes
// such peers, so it never heals a long network partition.
func (g *Gossip) LostAddrs() []netip.AddrPort {
	g.peers.mu.Lock()
	defer g.peers.mu.Unlock()
	return slices.Clone(g.peers.lostAddrs)
}

// Changed is signaled when a peer is added. It supports one receiver.
func (g *Gossip) Changed() <-chan struct{} { return g.peers.changed }

// DropCounts returns the number of dropped packets and streams for every Cause.
func (g *Gossip) DropCounts() map[Cause]uint64 { return g.transport.drops.getCounts() }

// Leave broadcasts this edge's departure, waiting at most timeout. Peers that miss the broadcast
// detect it by probing.
func (g *Gossip) Leave(timeout time.Duration) {
	select {
	case g.shutdownLock <- struct{}{}:
		_ = g.list.Leave(max(timeout, time.Millisecond)) // A zero timeout would wait forever.
		<-g.shutdownLock
	default:
	}
}

// Close stops without notifying the peers. It is idempotent.
func (g *Gossip) Close() {
	select {
	case g.shutdownLock <- struct{}{}:
		_ = g.list.Shutdown() // Shutdown always returns nil.
	case <-g.transport.ctx.Done():
		g.transport.tasks.Wait()
	}
}
