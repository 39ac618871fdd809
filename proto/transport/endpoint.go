package transport

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	"github.com/doyen/doyen/proto/auth"
)

const (
	// MaxReceiveBytes is the largest message, 1 MiB, plus framing overhead.
	MaxReceiveBytes = 1<<20 + 64<<10

	// Fixed windows turn off gRPC's bandwidth probing, which costs a ping for
	// nearly every message of a request-and-reply stream.
	streamWindow     = 2 << 20
	connectionWindow = 16 << 20

	// Keepalives only remove dead connections. They are too slow for lease failure detection, which
	// uses its own deadlines.
	keepaliveInterval = 10 * time.Second // gRPC's minimum for a client
	keepaliveTimeout  = 10 * time.Second

	handshakeTimeout = 5 * time.Second

	plaintextReadBufferBytes = 32 << 10 // gRPC's default
	tlsReadBufferBytes       = 0        // crypto/tls has a buffer of its own
)

// Endpoint is a process's network configuration. The zero value uses plaintext and the operating
// system's network, and listens only on loopback.
type Endpoint struct {
	Host        Host              // nil means System
	Credentials *auth.Credentials // nil means plaintext
	Insecure    bool              // allows plaintext listeners beyond loopback
}

// GetHost returns the Host in use.
func (e Endpoint) GetHost() Host {
	if e.Host == nil {
		return System{}
	}
	return e.Host
}

// Listen opens a TCP listener without TLS. If Credentials is set, the server must add TLS, as
// NewServer does.
func (e Endpoint) Listen(addr string) (net.Listener, error) {
	addr, err := e.validateListenAddress(addr, e.Credentials != nil)
	if err != nil {
		return nil, err
	}
	listener, err := e.GetHost().Listen(addr)
	if err != nil {
		return nil, newListenError(addr, err)
	}
	return listener, nil
}

// ListenPacket opens a UDP socket for gossip. Its traffic counts as encrypted only if Credentials include a
// gossip key.
func (e Endpoint) ListenPacket(addr string) (net.PacketConn, error) {
	addr, err := e.validateListenAddress(addr, len(e.Credentials.GossipKeys()) > 0)
	if err != nil {
		return nil, err
	}
	socket, err := e.GetHost().ListenPacket(addr)
	if err != nil {
		return nil, newListenError(addr, err)
	}
	return socket, nil
}

// validateListenAddress returns addr normalized, or an error if it is not loopback and isEncrypted and Insecure
// are false.
func (e Endpoint) validateListenAddress(addr string, isEncrypted bool) (string, error) {
	parsed, err := parseAddress(addr)
	if err != nil {
		return "", err
	}
	addr = parsed.String()
	switch {
	case isEncrypted || e.Insecure || IsLoopback(addr):
		return addr, nil
	case e.Credentials != nil:
		return "", fmt.Errorf("refusing to gossip on %s with no %s among the credentials; give --certs an edge's directory", addr, auth.GossipFile)
	default:
		return "", fmt.Errorf("refusing to listen on %s, beyond loopback, without credentials; pass --certs DIR (see `doyen certs init`) or --insecure", addr)
	}
}

func newListenError(addr string, err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err // The wrapper only repeats the address.
	}
	advice := "choose an address of this machine"
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		advice = "stop the process that has the port, or choose another"
	case errors.Is(err, syscall.EACCES):
		advice = "choose a port above 1023"
	}
	return fmt.Errorf("cannot listen on %s: %w; %s", addr, err, advice)
}

// NewServer returns a gRPC server. With credentials it accepts every role of the cluster, so each
// method must authorize its caller. opts override the defaults.
func (e Endpoint) NewServer(opts ...grpc.ServerOption) *grpc.Server {
	defaults := []grpc.ServerOption{
		grpc.ConnectionTimeout(2 * handshakeTimeout),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 2 * keepaliveInterval, Timeout: keepaliveTimeout}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: keepaliveInterval / 2, PermitWithoutStream: true}),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connectionWindow),
		grpc.MaxRecvMsgSize(MaxReceiveBytes),
		grpc.ForceServerCodecV2(serverCodec{frameCodec}),
	}
	if e.Credentials != nil {
		defaults = append(defaults, grpc.Creds(e.Credentials.NewTransportCredentials()), grpc.ReadBufferSize(tlsReadBufferBytes))
	}
	return grpc.NewServer(append(defaults, opts...)...)
}

// Connect returns a connection to a server with one of the given roles. It
// dials on first use, and resolves the host for every attempt: see System.Lookup.
func (e Endpoint) Connect(addr string, servers ...auth.Role) (*grpc.ClientConn, error) {
	addr, err := parseGatewayAddress(addr)
	if err != nil {
		return nil, err
	}
	transportCredentials, readBufferBytes := insecure.NewCredentials(), plaintextReadBufferBytes
	if e.Credentials != nil {
		transportCredentials, readBufferBytes = e.Credentials.NewTransportCredentials(servers...), tlsReadBufferBytes
	}
	host := e.GetHost()
	target := url.URL{Scheme: "passthrough", Path: "/" + addr} // escapes the % of an IPv6 zone
	if IsSocket(addr) {
		target.Path = "/localhost" // the call's authority; the dialer ignores it
	}
	return grpc.NewClient(target.String(),
		grpc.WithTransportCredentials(diagnosticCredentials{transportCredentials}),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return host.Dial(ctx, addr) }),
		grpc.WithNoProxy(),
		grpc.WithReadBufferSize(readBufferBytes),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: keepaliveInterval, Timeout: keepaliveTimeout, PermitWithoutStream: true}),
		grpc.WithConnectParams(grpc.ConnectParams{
			// MaxDelay is one default renewal interval, so a restarted server is reconnected within that
			// interval.
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: handshakeTimeout,
		}),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connectionWindow),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(MaxReceiveBytes), grpc.ForceCodecV2(frameCodec)),
	)
}
