package auth_test

import (
	"crypto/tls"
	"crypto/x509"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/proto/auth"
)

func TestHandshakeIdentifiesBothPeers(t *testing.T) {
	root := createRoot(t, pki.Setup{Cluster: "prod"})
	prefixes := []string{"billing/", "a&prefix=b ?é%"}
	dir, err := pki.IssueCertificate(root, pki.Request{Name: "app", Role: auth.Client, Prefixes: prefixes})
	requireNoError(t, err)
	result := runHandshake(t, loadCredentials(t, dir).ClientTLS(auth.Edge), loadCredentials(t, root, "edge").ServerTLS()).expectSuccess(t)
	for state, expected := range map[*tls.ConnectionState]auth.Caller{
		&result.serverState: {Name: "app", Role: auth.Client, Cluster: "prod", Prefixes: prefixes},
		&result.clientState: {Name: "edge", Role: auth.Edge, Cluster: "prod"},
	} {
		if got, err := auth.FromConnection(*state); err != nil || !reflect.DeepEqual(got, expected) {
			t.Errorf("got %+v, %v; expected %+v", got, err, expected)
		}
	}
}

func TestIssuedServerCertificatePassesHostNameVerification(t *testing.T) {
	root := createRoot(t, pki.Setup{Hosts: []string{" Edge.Example.TEST\r", "", "192.0.2.7", "*.pods.test"}})
	_, err := pki.RenewCertificates(root, 0) // Renewal must preserve Hosts.
	requireNoError(t, err)
	server := loadCredentials(t, root, "edge").ServerTLS()
	clientConfig := newPlainTLSConfig(t, filepath.Join(root, "client"))
	clientConfig.InsecureSkipVerify, clientConfig.RootCAs = false, x509.NewCertPool()
	clientConfig.RootCAs.AppendCertsFromPEM(readFile(t, root, "client", auth.CAFile))
	for _, clientConfig.ServerName = range []string{"edge.example.test", "192.0.2.7", "e1.pods.test", "localhost", "127.0.0.1", "::1"} {
		runHandshake(t, clientConfig, server).expectSuccess(t)
	}
	clientConfig.ServerName = "other.test"
	expectError(t, runHandshake(t, clientConfig, server).clientErr, "not other.test")
}

func TestClientTLSInvalidServerReportsCause(t *testing.T) {
	trustedIssuer, untrustedIssuer := newExternalIssuer(t), newExternalIssuer(t)
	client := loadCredentials(t, trustedIssuer.writeCredentials(t, "doyen://prod/client/app"))
	for cause, dir := range map[string]string{
		`belongs to cluster "test", not "prod"`: untrustedIssuer.writeCredentials(t, "doyen://test/core/c1"),
		"is not trusted by ca.crt":              untrustedIssuer.writeCredentials(t, "doyen://prod/core/c1"),
		"has the role client":                   trustedIssuer.writeCredentials(t, "doyen://prod/client/c1"),
		"has no role":                           trustedIssuer.writeCredentials(t, "spiffe://prod/c1"),
		"lacks a key usage":                     trustedIssuer.writeCredentials(t, "doyen://prod/core/c1", x509.ExtKeyUsageClientAuth),
	} {
		expectError(t, runHandshake(t, client.ClientTLS(), newPlainTLSConfig(t, dir)).clientErr, cause)
	}
	core := newPlainTLSConfig(t, trustedIssuer.writeCredentials(t, "doyen://prod/core/c1"))
	expectError(t, runHandshake(t, client.ClientTLS(auth.Edge), core).clientErr, "has the role core")
	runHandshake(t, client.ClientTLS(), core).expectSuccess(t)
}

func TestServerTLSRejectsInvalidCallers(t *testing.T) {
	trustedIssuer, untrustedIssuer := newExternalIssuer(t), newExternalIssuer(t)
	server := loadCredentials(t, trustedIssuer.writeCredentials(t, "doyen://prod/core/c1")).ServerTLS(auth.Core)
	for cause, caller := range map[string]*tls.Config{
		"didn't provide a certificate": {InsecureSkipVerify: true},
		"unknown authority":            newPlainTLSConfig(t, untrustedIssuer.writeCredentials(t, "doyen://prod/core/c2")),
		`belongs to cluster "test"`:    newPlainTLSConfig(t, trustedIssuer.writeCredentials(t, "doyen://test/core/c2")),
		"has the role admin":           newPlainTLSConfig(t, trustedIssuer.writeCredentials(t, "doyen://prod/admin/ops")),
		"has no role":                  newPlainTLSConfig(t, trustedIssuer.writeCredentials(t, "")),
	} {
		result := runHandshake(t, caller, server)
		expectError(t, result.serverErr, cause)
		expectError(t, result.clientErr, "remote error")
	}
	runHandshake(t, newPlainTLSConfig(t, trustedIssuer.writeCredentials(t, "spiffe://other/c2 doyen://prod/core/c2")), server).expectSuccess(t)
}

func TestServerTLSLogsOneRejectionPerSecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := createRoot(t, pki.Setup{})
		core, log := loadCredentialsWithLog(t, root, "core")
		for range 2 {
			for range 3 {
				runHandshake(t, loadCredentials(t, root, "admin").ClientTLS(), core.ServerTLS(auth.Core))
			}
			time.Sleep(time.Second)
		}
		if n := strings.Count(log.String(), "has the role admin"); n != 2 {
			t.Fatalf("%d refusals in the log:\n%s", n, log)
		}
	})
}

func TestExpiredCertificateIsReportedByLoadAndHandshake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := createRoot(t, pki.Setup{})
		dir, err := pki.IssueCertificate(root, pki.Request{Name: "brief", Role: auth.Core, ValidFor: time.Hour})
		requireNoError(t, err)
		shortLived, core := loadCredentials(t, dir), loadCredentials(t, root, "core")
		if remaining := time.Until(shortLived.NotAfter()); remaining != time.Hour {
			t.Fatalf("%s left", remaining)
		}
		runHandshake(t, shortLived.ClientTLS(), core.ServerTLS()).expectSuccess(t)

		time.Sleep(2 * time.Hour)
		const cause = `certificate "brief" expired at 2000-01-01T01:00:00Z`
		_, err = auth.Load(dir, nil)
		expectError(t, err, cause)
		expectError(t, runHandshake(t, shortLived.ClientTLS(), core.ServerTLS()).clientErr, cause)
		expectError(t, runHandshake(t, core.ClientTLS(), shortLived.ServerTLS()).clientErr, cause)
		expectError(t, runHandshake(t, newPlainTLSConfig(t, dir), core.ServerTLS()).clientErr, "expired certificate")

		_, err = pki.RenewCertificates(root, 0, "brief")
		requireNoError(t, err)
		time.Sleep(time.Second)
		runHandshake(t, shortLived.ClientTLS(), core.ServerTLS()).expectSuccess(t)
		if remaining := time.Until(shortLived.NotAfter()); remaining != time.Hour-time.Second {
			t.Fatalf("%s left after renewing", remaining)
		}
	})
}

func TestLoadNotYetValidCertificateSuggestsClockCheck(t *testing.T) {
	root := createRoot(t, pki.Setup{})
	synctest.Test(t, func(t *testing.T) { // Virtual time starts in the year 2000.
		_, err := auth.Load(filepath.Join(root, "core"), nil)
		expectError(t, err, "check this machine's clock")
	})
}
