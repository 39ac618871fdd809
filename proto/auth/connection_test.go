package auth_test

import (
	"crypto/tls"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/proto/auth"
)

// exchangeByte sends one byte from sender to receiver, and returns each end's error.
func exchangeByte(sender, receiver *tls.Conn) (sendErr, receiveErr error) {
	sent := make(chan error, 1)
	go func() { _, err := sender.Write([]byte{1}); sent <- err }()
	_, receiveErr = io.ReadFull(receiver, make([]byte, 1))
	return <-sent, receiveErr
}

func TestConnectionWithInvalidatedChainClosesAtEachEnd(t *testing.T) {
	for name, c := range map[string]struct {
		invalidate    func(t *testing.T, root string)
		expectedCause string
	}{
		"expiry": {func(*testing.T, string) { time.Sleep(time.Hour) }, "expired at"},
		"dropped CA": {func(t *testing.T, root string) {
			_, err := pki.RenewCertificates(root, 0)
			requireNoError(t, err)
			requireNoError(t, pki.DropCA(root))
		}, "is not trusted by ca.crt"},
	} {
		for _, monitoredEnd := range []string{"client", "server"} {
			t.Run(name+"/"+monitoredEnd, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					root := createRoot(t, pki.Setup{ValidFor: time.Hour})
					edge := loadCredentials(t, root, "edge")
					clientSocket, serverSocket := newSocketPair(t)
					local, peer := edge.NewClientConn(clientSocket), tls.Server(serverSocket, loadCredentials(t, root, "core").ServerTLS())
					if monitoredEnd == "server" {
						local, peer = edge.NewServerConn(clientSocket), tls.Client(serverSocket, loadCredentials(t, root, "core").ClientTLS())
					}
					defer local.NetConn().Close()
					defer serverSocket.Close()
					requireOpen := func() {
						sendErr, receiveErr := exchangeByte(peer, local)
						requireNoError(t, sendErr)
						requireNoError(t, receiveErr)
					}
					requireOpen()
					requireNoError(t, pki.AddCA(root))
					time.Sleep(3 * auth.ReloadInterval)
					requireOpen()

					c.invalidate(t, root)
					time.Sleep(3 * auth.ReloadInterval)
					_, err := exchangeByte(peer, local)
					expectError(t, err, c.expectedCause)
				})
			})
		}
	}
}

func TestGRPCClientExpiredServerCertificateClosesConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := createRoot(t, pki.Setup{ValidFor: time.Hour})
		clientSocket, serverSocket := newSocketPair(t)
		defer serverSocket.Close()
		config := loadCredentials(t, root, "edge").ServerTLS()
		config.NextProtos = []string{"h2"}
		accepted := make(chan error, 1)
		go func() { accepted <- tls.Server(serverSocket, config).Handshake() }()
		conn, _, err := loadCredentials(t, root, "client").NewTransportCredentials(auth.Edge).Clone().ClientHandshake(t.Context(), "edge", clientSocket)
		requireNoError(t, err)
		defer conn.Close()
		requireNoError(t, <-accepted)
		time.Sleep(time.Hour + 2*auth.ReloadInterval)
		_, err = conn.Write([]byte{1})
		expectError(t, err, "expired at")
	})
}

func TestConnectionCloseStopsVerificationTimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		edge := loadCredentials(t, createRoot(t, pki.Setup{}), "edge")
		clientSocket, serverSocket := newSocketPair(t)
		client, server := edge.NewClientConn(clientSocket), edge.NewServerConn(serverSocket)
		_, err := exchangeByte(client, server)
		requireNoError(t, err)
		requireNoError(t, client.NetConn().Close())
		requireNoError(t, server.NetConn().Close())
		time.Sleep(2 * auth.ReloadInterval)
		if openCount, isScheduled := edge.GetMonitorState(); openCount != 0 || isScheduled {
			t.Errorf("%d connections are monitored; timer scheduled: %v", openCount, isScheduled)
		}
	})
}
