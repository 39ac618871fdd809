//go:build system

package ops

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/auth"
)

// closeTimeout is much longer than the 1 s that a server takes to close an invalid connection, and
// shorter than the idle timeouts.
const closeTimeout = 20 * time.Second

// openConnections connects to the gRPC, HTTP and Raft ports with the credentials
// in dir, and does no verification after the handshake. It returns, for each port,
// a function that reads until that connection fails or closeTimeout passes.
func openConnections(t *testing.T, c *procs.Cluster, dir string) map[string]func() error {
	caller, err := auth.Load(dir, nil)
	requireNoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), closeTimeout)
	t.Cleanup(cancel)
	deadline, _ := ctx.Deadline()
	readers := map[string]func() error{}
	for name, addr := range map[string]string{"edge gRPC": c.Edges[0].Addr, "core gRPC": c.Cores[0].Addr} {
		conn, err := grpc.NewClient("passthrough:///"+addr, grpc.WithTransportCredentials(credentials.NewTLS(caller.ClientTLS())), grpc.WithNoProxy())
		requireNoError(t, err)
		t.Cleanup(func() { conn.Close() })
		stream, err := healthpb.NewHealthClient(conn).Watch(ctx, new(healthpb.HealthCheckRequest))
		requireNoError(t, err)
		readers[name] = func() error {
			for {
				if _, err := stream.Recv(); err != nil {
					return err
				}
			}
		}
	}
	dialTLS := func(name, addr, request string) *bufio.Reader {
		conn, err := tls.Dial("tcp", addr, caller.ClientTLS())
		requireNoError(t, err)
		t.Cleanup(func() { conn.Close() })
		requireNoError(t, conn.SetDeadline(deadline))
		_, err = io.WriteString(conn, request)
		requireNoError(t, err)
		reader := bufio.NewReader(conn)
		readers[name] = func() error { _, err := io.Copy(io.Discard, reader); return err }
		return reader
	}
	response, err := http.ReadResponse(dialTLS("HTTP", c.Edges[0].HTTP, "GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n"), nil) //nolint:bodyclose // The connection stays open.
	requireNoError(t, err)
	if response.StatusCode != http.StatusOK {
		t.Fatalf("GET /openapi.json returned %s", response.Status)
	}

	var members []struct{ ID string }
	requireNoError(t, c.CLI().RunJSON(&members, "core", "members"))
	handshake := fmt.Sprintf(`{"cluster":"doyen","from":"test","to":%q}`, members[0].ID)
	if reply, err := dialTLS("Raft", c.Cores[0].Raft, string([]byte{0, byte(len(handshake))})+handshake).Peek(4); string(reply) != "\x00\x02{}" {
		t.Fatalf("the Raft handshake returned %q, %v", reply, err)
	}
	return readers
}

func TestSystemServersCloseConnectionsWithInvalidatedCertificate(t *testing.T) {
	for _, cause := range []string{"expiry", "dropped CA"} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			c := procs.Start(t, procs.Options{Cores: 1, Edges: 1, TLS: true})
			root := filepath.Dir(c.GetCertsDirectory(auth.Core))
			request := pki.Request{Name: "caller", Role: auth.Core} // Every port accepts this role.
			if cause == "expiry" {
				request.ValidFor = 8 * time.Second
			}
			dir, err := pki.IssueCertificate(root, request)
			requireNoError(t, err)
			callerDir := filepath.Join(t.TempDir(), "caller")
			requireNoError(t, os.Rename(dir, callerDir))
			startTime := time.Now()
			readers := openConnections(t, c, callerDir)
			if cause == "dropped CA" {
				requireNoError(t, pki.AddCA(root))
				_, err := pki.RenewCertificates(root, 0)
				requireNoError(t, errors.Join(err, pki.DropCA(root)))
			}
			for name, readUntilClosed := range readers {
				if err := readUntilClosed(); time.Since(startTime) >= closeTimeout {
					t.Errorf("the %s connection was still open after %v: %v", name, closeTimeout, err)
				}
			}
			c.CLI().MustRun("lock", "job", "--timeout", "30s", "--", "true")
		})
	}
}
