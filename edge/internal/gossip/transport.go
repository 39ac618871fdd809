package gossip

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/transport"
)

const (
	maxPacketBytes = 1400
	// packetOverheadBytes covers the checksum that memberlist adds beyond UDPBufferSize.
	packetOverheadBytes = 16

	maxInboundStreams = 128
	bindAttempts      = 10
	lookupTimeout     = 5 * time.Second
	retryDelay        = 100 * time.Millisecond
	keyPollInterval   = time.Second
)

// netTransport is memberlist's transport, over a real or a simulated host.
type netTransport struct {
	host       transport.Host
	listener   net.Listener
	socket     net.PacketConn
	advertised netip.AddrPort
	envelope   *envelope
	drops      *dropCounter
	formats    peerFormats

	packets          chan *memberlist.Packet
	streams          chan net.Conn
	inboundSemaphore chan struct{} // holds one permit per open inbound stream

	ctx   context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup
}

func newTransport(cfg Config) (*netTransport, error) {
	keys := cfg.Endpoint.Credentials.GossipKeys()
	envelope, err := newEnvelope(cfg.Cluster, keys)
	if err != nil {
		return nil, err
	}
	t := &netTransport{
		host:             cfg.Endpoint.GetHost(),
		envelope:         envelope,
		drops:            newDropCounter(cfg.Logger),
		packets:          make(chan *memberlist.Packet),
		streams:          make(chan net.Conn),
		inboundSemaphore: make(chan struct{}, maxInboundStreams),
	}
	if err := t.bindSockets(cfg.Endpoint, cfg.Listen); err != nil {
		return nil, err
	}
	t.ctx, t.stop = context.WithCancel(context.Background())
	if err := t.resolveAdvertisedAddr(cfg.Advertise); err != nil {
		t.close()
		return nil, err
	}
	t.tasks.Go(t.readPackets)
	t.tasks.Go(t.acceptStreams)
	if credentials := cfg.Endpoint.Credentials; credentials != nil {
		t.tasks.Go(func() { t.pollKeys(credentials, keys, cfg.Logger) })
	}
	return t, nil
}

// bindSockets binds UDP and TCP to the same port. A free UDP port may be in use for TCP, so with port
// 0 it tries up to bindAttempts times.
func (t *netTransport) bindSockets(endpoint transport.Endpoint, addr string) (err error) {
	for range bindAttempts {
		if t.socket, err = endpoint.ListenPacket(addr); err != nil {
			return err
		}
		if t.listener, err = endpoint.Listen(t.socket.LocalAddr().String()); err == nil {
			return nil
		}
		t.socket.Close()
		if !strings.HasSuffix(strings.TrimSpace(addr), ":0") {
			break
		}
	}
	return err
}

func (t *netTransport) resolveAdvertisedAddr(addr string) error {
	addr, err := transport.GetAdvertisedAddress(t.listener.Addr(), addr)
	if err != nil {
		return err
	}
	found, err := resolveAddress(t.ctx, t.host, addr)
	if err != nil {
		return fmt.Errorf("cannot advertise gossip at %s: %w; give an IP address, or a name that resolves", addr, err)
	}
	// If addr resolves to several addresses, prefer the listener's.
	bound := slices.IndexFunc(found, func(a netip.AddrPort) bool { return a.String() == t.listener.Addr().String() })
	t.advertised = found[max(bound, 0)]
	return nil
}

// resolveAddress returns at least one address, or an error.
func resolveAddress(ctx context.Context, host transport.Host, addr string) ([]netip.AddrPort, error) {
	if literal, err := netip.ParseAddrPort(addr); err == nil {
		return []netip.AddrPort{literal}, nil
	}
	name, port, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	ips, err := host.Lookup(ctx, name)
	if err != nil {
		return nil, err
	}
	if len(ips) == 0 {
		return nil, fmt.Errorf("%s has no address", name)
	}
	found := make([]netip.AddrPort, len(ips))
	for i, ip := range ips {
		if found[i], err = netip.ParseAddrPort(net.JoinHostPort(ip.Unmap().String(), port)); err != nil {
			return nil, err
		}
	}
	return found, nil
}

func (t *netTransport) pollKeys(credentials *auth.Credentials, inUse [][]byte, log *slog.Logger) {
	for leasetime.Sleep(t.ctx, keyPollInterval) {
		keys := credentials.GossipKeys()
		if slices.EqualFunc(keys, inUse, slices.Equal) {
			continue
		}
		inUse = keys
		if err := t.envelope.setKeys(keys); err != nil {
			log.Warn("keeping the last good gossip keys", "error", err)
		}
	}
}

func (t *netTransport) readPackets() {
	buffer := make([]byte, maxPacketBytes+packetOverheadBytes+1)
	for {
		size, from, err := t.socket.ReadFrom(buffer)
		if err != nil {
			if errors.Is(err, net.ErrClosed) || !leasetime.Sleep(t.ctx, retryDelay) {
				return
			}
			continue
		}
		packet, err := t.decodePacket(buffer[:size])
		if err != nil {
			t.drops.recordDrop(from, err)
			continue
		}
		select {
		case t.packets <- &memberlist.Packet{Buf: packet, From: from, Timestamp: time.Now()}:
		case <-t.ctx.Done():
			return
		}
	}
}

func (t *netTransport) decodePacket(datagram []byte) ([]byte, error) {
	if len(datagram) > maxPacketBytes+packetOverheadBytes {
		return nil, newDropError(Oversized, "packet exceeds the limit of %d bytes", maxPacketBytes)
	}
	packet, err := t.envelope.unwrap(datagram)
	if err != nil {
		return nil, err
	}
	return packet, validatePacket(packet)
}

func (t *netTransport) acceptStreams() {
	for {
		conn, err := t.listener.Accept()
		if err != nil {
			if errors.Is(err, net.ErrClosed) || !leasetime.Sleep(t.ctx, retryDelay) {
				return
			}
			continue
		}
		select {
		case t.inboundSemaphore <- struct{}{}:
		default:
			t.drops.recordDrop(conn.RemoteAddr(), newDropError(Overload, "inbound stream limit of %d reached", maxInboundStreams))
			conn.Close()
			continue
		}
		select {
		case t.streams <- t.newStream(conn, true):
		case <-t.ctx.Done():
			return
		}
	}
}

// newStream wraps conn, and closes it when the transport closes.
func (t *netTransport) newStream(conn net.Conn, inbound bool) *stream {
	stopAfterFunc := context.AfterFunc(t.ctx, func() { conn.Close() })
	return &stream{Conn: conn, transport: t, inbound: inbound, release: sync.OnceFunc(func() {
		stopAfterFunc()
		if inbound {
			<-t.inboundSemaphore
		}
	})}
}

func (t *netTransport) close() {
	t.stop()
	t.listener.Close()
	t.socket.Close()
	t.tasks.Wait()
}

func (t *netTransport) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return t.advertised.Addr().AsSlice(), int(t.advertised.Port()), nil
}

func (t *netTransport) WriteTo(packet []byte, addr string) (time.Time, error) {
	to, err := netip.ParseAddrPort(addr)
	if err == nil {
		_, err = t.socket.WriteTo(t.envelope.wrap(packet, t.formats.readsSubkeys(to)), net.UDPAddrFromAddrPort(to))
	}
	return time.Now(), err
}

func (t *netTransport) DialTimeout(addr string, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(t.ctx, timeout)
	defer cancel()
	conn, err := t.host.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	s := t.newStream(conn, false)
	if to, err := netip.ParseAddrPort(addr); err == nil {
		s.useSubkey = t.formats.readsSubkeys(to)
	}
	return s, nil
}

func (t *netTransport) PacketCh() <-chan *memberlist.Packet { return t.packets }

func (t *netTransport) StreamCh() <-chan net.Conn { return t.streams }

func (t *netTransport) Shutdown() error {
	t.close()
	return nil
}
