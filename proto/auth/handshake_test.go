package auth_test

import (
	"crypto/tls"
	"net"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/proto/auth"
)

// stalledWriter discards every write after the first, which is a client's ClientHello.
type stalledWriter struct {
	net.Conn
	hasWritten bool
}

func (w *stalledWriter) Write(data []byte) (int, error) {
	if w.hasWritten {
		return len(data), nil
	}
	w.hasWritten = true
	return w.Conn.Write(data)
}

// startHandshake returns a channel that receives the result of the server's handshake.
func startHandshake(t *testing.T, server, client *auth.Credentials, isClientStalled bool) <-chan error {
	clientSocket, serverSocket := net.Pipe()
	t.Cleanup(func() { clientSocket.Close() })
	socket := clientSocket
	if isClientStalled {
		socket = &stalledWriter{Conn: clientSocket}
	}
	go func() { _, _ = tls.Client(socket, client.ClientTLS()).Read(make([]byte, 1)) }()
	result, conn := make(chan error, 1), server.NewServerConn(serverSocket)
	t.Cleanup(func() { conn.NetConn().Close() })
	go func() { result <- conn.Handshake() }()
	return result
}

func TestServerHandshakeWaitsForSlotUntilTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := createRoot(t, pki.Setup{})
		edge, client := loadCredentials(t, root, "edge"), loadCredentials(t, root, "client")
		releaseSlots := edge.FillHandshakeSlots()
		expectError(t, <-startHandshake(t, edge, client, false), "concurrent TLS handshakes")
		result := startHandshake(t, edge, client, false)
		time.Sleep(time.Second)
		releaseSlots()
		requireNoError(t, <-result)
	})
}

func TestStalledClientsHoldNoHandshakeSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := createRoot(t, pki.Setup{})
		edge, client := loadCredentials(t, root, "edge"), loadCredentials(t, root, "client")
		for range runtime.GOMAXPROCS(0) {
			startHandshake(t, edge, client, true)
		}
		synctest.Wait()
		requireNoError(t, <-startHandshake(t, edge, client, false))
	})
}

func TestHandshakeUsesPostQuantumKeyExchangeWithoutRetry(t *testing.T) {
	root := createRoot(t, pki.Setup{})
	result := runHandshake(t, loadCredentials(t, root, "client").ClientTLS(), loadCredentials(t, root, "edge").ServerTLS()).expectSuccess(t)
	if state := result.clientState; state.CurveID != tls.X25519MLKEM768 || state.HelloRetryRequest {
		t.Errorf("the key exchange is %v; retried: %v", state.CurveID, state.HelloRetryRequest)
	}
}
