package auth_test

import (
	"bytes"
	"crypto/x509"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/proto/auth"
)

func TestLoadEmptyDirectoryNameReturnsPlaintext(t *testing.T) {
	c, err := auth.Load("", nil)
	if c != nil || err != nil || c.ServerTLS() != nil || c.ClientTLS() != nil ||
		c.GossipKeys() != nil || !c.Identity().IsAnonymous() || !c.NotAfter().IsZero() {
		t.Fatalf("got %v, %v", c, err)
	}
}

func TestLoadInvalidCertificateReportsCause(t *testing.T) {
	issuer := newExternalIssuer(t)
	for uris, cause := range map[string]string{
		"":                                      "has no role",
		"doyen://prod/root/x":                   `"root" is not a role`,
		"doyen://prod/client":                   `name or prefix ""`,
		"doyen://prod/client/a%0Ab":             "no control character",
		"doyen://prod/client/x?prefx=a":         `"prefx" is unknown`,
		"doyen://prod/client/x?prefix=":         `name or prefix ""`,
		"doyen://prod/client/x?prefix=a;b":      "semicolon",
		"doyen://prod/client/x#prefix=a":        "fragment",
		"doyen://prod/admin/x?prefix=a":         "cannot be limited",
		"doyen:///client/x":                     "cluster name",
		"doyen://a/client/x doyen://a/admin/x2": "has 2 doyen URI SANs",
		"doyen://prod/edge/e1":                  "gossip.keys is missing",
	} {
		_, err := auth.Load(issuer.writeCredentials(t, uris), nil)
		expectError(t, err, cause)
	}
	_, err := auth.Load(issuer.writeCredentials(t, "doyen://prod/core/c1", x509.ExtKeyUsageServerAuth), nil)
	expectError(t, err, "lacks a key usage")
	_, err = auth.Load(createRoot(t, pki.Setup{}), nil)
	expectError(t, err, "such as DIR/client")
}

func TestReloadInvalidFileLogsOnceAndKeepsValidSet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root, other := createRoot(t, pki.Setup{}), createRoot(t, pki.Setup{})
		requireNoError(t, pki.AddCA(root))
		edge, log := loadCredentialsWithLog(t, root, "edge")
		client, keys := loadCredentials(t, root, "client"), edge.GossipKeys()
		readValid := func(name string) []byte { return readFile(t, root, "edge", name) }
		readTruncated := func(name string) []byte { return readValid(name)[:len(readValid(name))*3/4] }
		secrets := append(strings.Fields(string(readValid(auth.GossipFile))), strings.Split(string(readValid(auth.KeyFile)), "\n")[1])

		for _, c := range []struct {
			name  string
			data  []byte
			cause string
		}{
			{auth.CAFile, readTruncated(auth.CAFile), "ca.crt is empty, cut short"}, // The first CA is intact, and would verify the leaf.
			{auth.CAFile, nil, "ca.crt is empty, cut short"},
			{auth.CAFile, readFile(t, other, "edge", auth.CAFile), "is not trusted"},
			{auth.CertFile, readTruncated(auth.CertFile), "tls.crt is empty, cut short"},
			{auth.CertFile, readValid(auth.KeyFile), "block 1 is not a certificate"},
			{auth.KeyFile, readTruncated(auth.KeyFile), "tls.key is not the whole"},
			{auth.KeyFile, readFile(t, other, "edge", auth.KeyFile), "tls.key is not the whole"},
			{auth.GossipFile, readTruncated(auth.GossipFile), "line 1 is not 32 bytes"},
			{auth.GossipFile, nil, "gossip.keys is missing or empty"},
		} {
			log.Reset()
			original := readValid(c.name)
			writeFile(t, c.data, root, "edge", c.name)
			for range 3 {
				time.Sleep(time.Second)
				runHandshake(t, client.ClientTLS(), edge.ServerTLS()).expectSuccess(t)
			}
			if !bytes.Equal(edge.GossipKeys()[0], keys[0]) || strings.Count(log.String(), c.cause) != 1 {
				t.Errorf("expected the same gossip key and one report of %q; the log has:\n%s", c.cause, log)
			}
			_, err := auth.Load(filepath.Join(root, "edge"), nil)
			expectError(t, err, c.cause)
			for _, secret := range secrets {
				if strings.Contains(log.String()+err.Error(), secret[:16]) {
					t.Errorf("a secret leaked with %q", c.cause)
				}
			}
			writeFile(t, original, root, "edge", c.name)
			time.Sleep(time.Second)
			edge.GossipKeys()
		}
	})
}

func TestLoadAcceptsCRLF(t *testing.T) {
	dir := filepath.Join(createRoot(t, pki.Setup{}), "edge")
	expected := loadCredentials(t, dir).GossipKeys()[0]
	for _, name := range []string{auth.CAFile, auth.CertFile, auth.KeyFile, auth.GossipFile} {
		writeFile(t, bytes.ReplaceAll(append(readFile(t, dir, name), '\n'), []byte("\n"), []byte("\r\n")), dir, name)
	}
	if got := loadCredentials(t, dir).GossipKeys(); len(got) != 1 || !bytes.Equal(got[0], expected) {
		t.Fatal("the gossip keys differ")
	}
}

func TestReloadDetectsKubernetesSymlinkSwap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		issuer, volume := newExternalIssuer(t), t.TempDir()
		swapVolume := func(uri string) {
			requireNoError(t, os.Symlink(issuer.writeCredentials(t, uri), filepath.Join(volume, "..data_tmp")))
			requireNoError(t, os.Rename(filepath.Join(volume, "..data_tmp"), filepath.Join(volume, "..data")))
		}
		swapVolume("doyen://prod/core/first")
		for _, name := range []string{auth.CAFile, auth.CertFile, auth.KeyFile} {
			requireNoError(t, os.Symlink(filepath.Join("..data", name), filepath.Join(volume, name)))
		}
		core, log := loadCredentialsWithLog(t, volume)
		client, server := loadCredentials(t, issuer.writeCredentials(t, "doyen://prod/client/app")).ClientTLS(), core.ServerTLS()
		expectServer := func(name string) {
			t.Helper()
			if got, _ := auth.FromConnection(runHandshake(t, client, server).expectSuccess(t).clientState); got.Name != name {
				t.Fatalf("the server is %q, expected %q", got.Name, name)
			}
		}

		swapVolume("doyen://prod/core/second")
		expectServer("first") // The files are cached for ReloadInterval.
		time.Sleep(time.Second)
		expectServer("second")

		for _, uri := range []string{"doyen://prod/admin/third", "doyen://test/core/third"} {
			log.Reset()
			swapVolume(uri)
			time.Sleep(time.Second)
			expectServer("second")
			if !strings.Contains(log.String(), "is now for role") {
				t.Errorf("the change to %s was not reported: %s", uri, log)
			}
		}
	})
}

func FuzzParseCertificatesRejectsPartialBundle(f *testing.F) {
	issuer := newExternalIssuer(f)
	f.Add(append(issuer.root.encodeCertPEM(), issuer.intermediate.encodeCertPEM()...))
	f.Fuzz(func(t *testing.T, data []byte) {
		if certs, err := auth.ParseCertificates(auth.CAFile, data); err == nil && len(certs) < bytes.Count(data, []byte("-----BEGIN CERTIFICATE")) {
			t.Fatalf("only %d certificates were read", len(certs))
		}
		keys, _ := auth.ParseGossipKeys(string(data))
		for _, key := range keys {
			if len(key) != auth.GossipKeyBytes {
				t.Fatalf("a gossip key of %d bytes", len(key))
			}
		}
	})
}
