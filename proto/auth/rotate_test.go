package auth_test

import (
	"bytes"
	"crypto/tls"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/proto/auth"
)

// distributeFiles copies an identity's files non-atomically: in place, one at a time, calling pause after
// each partial and each complete write.
func distributeFiles(t *testing.T, from, to string, pause func()) {
	t.Helper()
	entries, err := os.ReadDir(from)
	requireNoError(t, err)
	for _, entry := range entries {
		data := readFile(t, from, entry.Name())
		writeFile(t, data[:len(data)*3/4], to, entry.Name())
		pause()
		writeFile(t, data, to, entry.Name())
		pause()
	}
}

// machine is a process with its own copy of an identity's directory.
type machine struct {
	*auth.Credentials
	source, dir string
}

func newMachine(t *testing.T, root, name string) machine {
	dir, source := t.TempDir(), filepath.Join(root, name)
	distributeFiles(t, source, dir, func() {})
	return machine{loadCredentials(t, dir), source, dir}
}

func TestCARotationKeepsHandshakesSucceeding(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := createRoot(t, pki.Setup{})
		core, edge, stale := newMachine(t, root, "core"), newMachine(t, root, "edge"), newMachine(t, root, "client")
		edgeClientConfig, coreServerConfig, coreClientConfig, edgeServerConfig := edge.ClientTLS(auth.Core), core.ServerTLS(), core.ClientTLS(auth.Edge), edge.ServerTLS()
		oldCA := newPlainTLSConfig(t, core.dir).Certificates[0].Leaf.Issuer.CommonName

		clientSocket, serverSocket := newSocketPair(t)
		existingConn := tls.Client(clientSocket, edgeClientConfig)
		defer existingConn.Close()
		defer serverSocket.Close()
		accepted := tls.Server(serverSocket, coreServerConfig)
		ping := func() {
			sent := make(chan error, 1)
			go func() { _, err := existingConn.Write([]byte{1}); sent <- err }()
			_, err := io.ReadFull(accepted, make([]byte, 1))
			requireNoError(t, err)
			requireNoError(t, <-sent)
		}
		ping()

		var last handshakeResult
		step := func(err error) {
			requireNoError(t, err)
			for _, m := range []machine{core, edge} {
				distributeFiles(t, m.source, m.dir, func() {
					time.Sleep(time.Second)
					runHandshake(t, coreClientConfig, edgeServerConfig).expectSuccess(t)
					last = runHandshake(t, edgeClientConfig, coreServerConfig).expectSuccess(t)
					ping()
				})
			}
		}
		step(pki.AddCA(root))
		distributeFiles(t, stale.source, stale.dir, func() {}) // stale trusts both CAs, and receives no later files.
		_, err := pki.RenewCertificates(root, 0)
		step(err)
		runHandshake(t, stale.ClientTLS(), coreServerConfig).expectSuccess(t)
		step(pki.DropCA(root))

		for _, state := range []tls.ConnectionState{last.clientState, last.serverState} {
			if state.PeerCertificates[0].Issuer.CommonName == oldCA {
				t.Error("a new connection used a certificate from the old CA")
			}
		}
		expectError(t, runHandshake(t, stale.ClientTLS(), coreServerConfig).clientErr, `does not accept certificates from CA "`+oldCA)
		expectError(t, runHandshake(t, newPlainTLSConfig(t, stale.dir), coreServerConfig).serverErr, "unknown authority")
	})
}

func TestGossipKeyRotationKeepsMessagesDecryptable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := createRoot(t, pki.Setup{})
		a, b := newMachine(t, root, "edge"), newMachine(t, root, "edge")
		old := a.GossipKeys()[0]
		canDecrypt := func(receiver, sender machine) bool {
			return slices.ContainsFunc(receiver.GossipKeys(), func(key []byte) bool { return bytes.Equal(key, sender.GossipKeys()[0]) })
		}
		for i, step := range []func(string) error{pki.AddGossipKey, pki.UseGossipKey, pki.DropGossipKey} {
			requireNoError(t, step(root))
			for _, m := range []machine{a, b} {
				distributeFiles(t, m.source, m.dir, func() {
					time.Sleep(time.Second)
					if !canDecrypt(a, b) || !canDecrypt(b, a) {
						t.Fatalf("the edges cannot decrypt each other in step %d", i+1)
					}
				})
			}
		}
		if keys := b.GossipKeys(); len(keys) != 1 || bytes.Equal(keys[0], old) {
			t.Fatal("the old key is still accepted")
		}
	})
}
