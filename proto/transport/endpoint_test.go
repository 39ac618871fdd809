package transport

import (
	"context"
	"errors"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/proto/auth"
)

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newCluster creates a cluster's credentials, and returns a constructor for each role's Endpoint.
func newCluster(t testing.TB, name string) func(auth.Role) Endpoint {
	root := t.TempDir()
	requireNoError(t, pki.Init(root, pki.Setup{Cluster: name}))
	return func(role auth.Role) Endpoint {
		c, err := auth.Load(filepath.Join(root, string(role)), nil)
		requireNoError(t, err)
		return Endpoint{Credentials: c}
	}
}

// startEchoServer starts a server that replies with the caller's name followed by the request.
func startEchoServer(t testing.TB, e Endpoint) string {
	listener, err := e.Listen("127.0.0.1:0")
	requireNoError(t, err)
	server := e.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		var request wrapperspb.StringValue
		if err := stream.RecvMsg(&request); err != nil {
			return err
		}
		return stream.SendMsg(wrapperspb.String(auth.FromContext(stream.Context()).Name + request.GetValue()))
	}))
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(server.Stop)
	return listener.Addr().String()
}

func callEcho(t testing.TB, e Endpoint, addr, text string, servers ...auth.Role) (string, error) {
	conn, err := e.Connect(addr, servers...)
	requireNoError(t, err)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var reply wrapperspb.StringValue
	err = conn.Invoke(ctx, "/test.Echo/Say", wrapperspb.String(text), &reply)
	return reply.GetValue(), err
}

func TestServerHandlerReceivesCallerIdentity(t *testing.T) {
	newEndpoint := newCluster(t, "prod")
	if got, err := callEcho(t, newEndpoint(auth.Admin), startEchoServer(t, newEndpoint(auth.Edge)), "!", auth.Edge); got != "admin!" {
		t.Errorf("over TLS: got %q, %v", got, err)
	}
	if got, err := callEcho(t, Endpoint{}, startEchoServer(t, Endpoint{}), "!"); got != "!" {
		t.Errorf("in plaintext: got %q, %v", got, err)
	}
}

func TestConnectCredentialMismatchReportsCause(t *testing.T) {
	newEndpoint := newCluster(t, "prod")
	tlsAddr := startEchoServer(t, newEndpoint(auth.Edge))
	_, err := callEcho(t, Endpoint{}, tlsAddr, "")
	expectError(t, err, "if it uses TLS, pass --certs")
	_, err = callEcho(t, newEndpoint(auth.Client), startEchoServer(t, Endpoint{}), "")
	expectError(t, err, "does not speak TLS")
	_, err = callEcho(t, newEndpoint(auth.Client), tlsAddr, "", auth.Core)
	expectError(t, err, "has the role edge")
	_, err = callEcho(t, newCluster(t, "test")(auth.Client), tlsAddr, "")
	expectError(t, err, "belongs to cluster")
}

func TestServerEnforcesMaxReceiveBytes(t *testing.T) {
	addr := startEchoServer(t, Endpoint{})
	if got, err := callEcho(t, Endpoint{}, addr, strings.Repeat("x", 1<<20)); len(got) != 1<<20 {
		t.Errorf("got %d bytes, %v", len(got), err)
	}
	if _, err := callEcho(t, Endpoint{}, addr, strings.Repeat("x", MaxReceiveBytes)); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("got %v", err)
	}
}

// stubHost is a Host that opens no socket, and returns an error containing the address.
type stubHost struct{ System }

func newStubError(addr string) error { return errors.New("reached the host with " + addr) }

func (stubHost) Listen(addr string) (net.Listener, error)         { return nil, newStubError(addr) }
func (stubHost) ListenPacket(addr string) (net.PacketConn, error) { return nil, newStubError(addr) }
func (stubHost) Dial(_ context.Context, addr string) (net.Conn, error) {
	return nil, newStubError(addr)
}

func TestListenNonLoopbackRequiresCredentialsOrInsecure(t *testing.T) {
	newEndpoint := newCluster(t, "prod")
	const allowed = "reached the host"
	for _, c := range []struct {
		endpoint       Endpoint
		addr, tcp, udp string
	}{
		{Endpoint{}, " LOCALHOST:1 ", allowed + " with localhost:1", allowed},
		{Endpoint{}, ":1", "--insecure", "--insecure"},
		{Endpoint{}, "0.0.0.0:1", "--insecure", "--insecure"},
		{Endpoint{}, "edge.test:1", "--insecure", "--insecure"},
		{Endpoint{}, "7420", "is not HOST:PORT", "is not HOST:PORT"},
		{Endpoint{Insecure: true}, ":1", allowed, allowed},
		{newEndpoint(auth.Edge), ":1", allowed, allowed},
		{newEndpoint(auth.Core), ":1", allowed, "no gossip.keys"},
	} {
		c.endpoint.Host = stubHost{}
		_, err := c.endpoint.Listen(c.addr)
		expectError(t, err, c.tcp)
		_, err = c.endpoint.ListenPacket(c.addr)
		expectError(t, err, c.udp)
	}
}

func TestConnectDialsThroughHost(t *testing.T) {
	for _, addr := range []string{"edge.test:7420", "[fe80::1%eth0]:7420"} {
		_, err := callEcho(t, Endpoint{Host: stubHost{}}, addr, "")
		expectError(t, err, newStubError(addr).Error())
	}
}

func TestListenPortInUseSuggestsRemedy(t *testing.T) {
	addr := startEchoServer(t, Endpoint{})
	_, err := Endpoint{}.Listen(addr)
	expectError(t, err, "cannot listen on "+addr+": bind: address already in use; stop the process")
}
