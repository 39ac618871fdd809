package auth_test

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"log/slog"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/proto/auth"
)

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectError(t testing.TB, err error, expectedText string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), expectedText) || strings.Contains(err.Error(), "\n") {
		t.Fatalf("got error %v, expected one line containing %q", err, expectedText)
	}
}

func createRoot(t testing.TB, setup pki.Setup) string {
	t.Helper()
	root := filepath.Join(t.TempDir(), "certs")
	requireNoError(t, pki.Init(root, setup))
	return root
}

func loadCredentials(t testing.TB, path ...string) *auth.Credentials {
	t.Helper()
	c, _ := loadCredentialsWithLog(t, path...)
	return c
}

func loadCredentialsWithLog(t testing.TB, path ...string) (*auth.Credentials, *bytes.Buffer) {
	t.Helper()
	log := new(bytes.Buffer)
	c, err := auth.Load(filepath.Join(path...), slog.New(slog.NewTextHandler(log, nil)))
	requireNoError(t, err)
	return c, log
}

func readFile(t testing.TB, path ...string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	requireNoError(t, err)
	return data
}

func writeFile(t testing.TB, data []byte, path ...string) {
	t.Helper()
	requireNoError(t, os.WriteFile(filepath.Join(path...), data, 0o600))
}

// handshakeResult is the result of a handshake at the client and at the server.
type handshakeResult struct {
	clientErr, serverErr     error
	clientState, serverState tls.ConnectionState
}

func (r handshakeResult) expectSuccess(t testing.TB) handshakeResult {
	t.Helper()
	if r.clientErr != nil || r.serverErr != nil {
		t.Fatalf("handshake failed: client: %v; server: %v", r.clientErr, r.serverErr)
	}
	return r
}

// runHandshake uses real sockets, whose buffers let both ends write at once. It
// never sleeps, so it also works in virtual time.
func runHandshake(t testing.TB, client, server *tls.Config) handshakeResult {
	t.Helper()
	clientSocket, serverSocket := newSocketPair(t)
	defer clientSocket.Close()
	var result handshakeResult
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer serverSocket.Close()
		conn := tls.Server(serverSocket, server)
		_, result.serverErr = conn.Write([]byte{1})
		result.serverState = conn.ConnectionState()
		_, _ = io.Copy(io.Discard, serverSocket) // Closing with bytes unread would reset the connection.
	}()
	conn := tls.Client(clientSocket, client)
	_, result.clientErr = conn.Read(make([]byte, 1))
	result.clientState = conn.ConnectionState()
	clientSocket.Close()
	<-done
	return result
}

func newSocketPair(t testing.TB) (clientSocket, serverSocket net.Conn) {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	requireNoError(t, err)
	defer listener.Close()
	clientSocket, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	requireNoError(t, err)
	serverSocket, err = listener.Accept()
	requireNoError(t, err)
	return clientSocket, serverSocket
}

type keyPair struct {
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

func (k keyPair) encodeCertPEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: k.cert.Raw})
}

// createKeyPair signs template with parent, or with the new key if parent is nil.
func createKeyPair(t testing.TB, template *x509.Certificate, parent *keyPair, validFor time.Duration) keyPair {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	requireNoError(t, err)
	template.NotBefore, template.NotAfter, template.BasicConstraintsValid = time.Now().Add(-time.Hour), time.Now().Add(validFor), true
	if parent == nil {
		parent = &keyPair{template, key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent.cert, key.Public(), parent.key)
	requireNoError(t, err)
	cert, err := x509.ParseCertificate(der)
	requireNoError(t, err)
	return keyPair{cert, key}
}

// externalIssuer is a third-party CA: a root, and an intermediate that signs.
type externalIssuer struct{ root, intermediate keyPair }

func newExternalIssuer(t testing.TB) externalIssuer {
	t.Helper()
	createCA := func(name string, parent *keyPair, validFor time.Duration) keyPair {
		return createKeyPair(t, &x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, KeyUsage: x509.KeyUsageCertSign}, parent, validFor)
	}
	root := createCA("outside root", nil, 100*time.Hour)
	return externalIssuer{root, createCA("outside intermediate", &root, 50*time.Hour)}
}

// writeCredentials writes a credentials directory. If usages is empty, the leaf allows any key usage.
func (e externalIssuer) writeCredentials(t testing.TB, uris string, usages ...x509.ExtKeyUsage) string {
	t.Helper()
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "outsider"}, ExtKeyUsage: usages}
	for text := range strings.FieldsSeq(uris) {
		uri, err := url.Parse(text)
		requireNoError(t, err)
		template.URIs = append(template.URIs, uri)
	}
	leaf := createKeyPair(t, template, &e.intermediate, 10*time.Hour)
	keyDER, err := x509.MarshalPKCS8PrivateKey(leaf.key)
	requireNoError(t, err)
	dir := t.TempDir()
	writeFile(t, e.root.encodeCertPEM(), dir, auth.CAFile)
	writeFile(t, append(leaf.encodeCertPEM(), e.intermediate.encodeCertPEM()...), dir, auth.CertFile)
	writeFile(t, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), dir, auth.KeyFile)
	return dir
}

// newPlainTLSConfig presents a directory's certificate as a tool such as curl would,
// with none of this package's checks on either side.
func newPlainTLSConfig(t testing.TB, dir string) *tls.Config {
	t.Helper()
	pair, err := tls.LoadX509KeyPair(filepath.Join(dir, auth.CertFile), filepath.Join(dir, auth.KeyFile))
	requireNoError(t, err)
	return &tls.Config{
		InsecureSkipVerify:   true,
		Certificates:         []tls.Certificate{pair},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil },
	}
}
