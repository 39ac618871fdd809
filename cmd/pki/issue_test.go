package pki

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"github.com/doyen/doyen/proto/auth"
)

func TestInitCreatesPrivateDirectoryPerRole(t *testing.T) {
	root := createRoot(t, Setup{})
	requireNoError(t, os.Chmod(filepath.Join(root, "core", auth.KeyFile), 0o644))
	_, err := RenewCertificates(root, 0, "core")
	requireNoError(t, err)
	for _, role := range auth.AllRoles {
		c := loadCredentials(t, root, string(role))
		if expected := (auth.Caller{Name: string(role), Role: role, Cluster: auth.DefaultCluster}); !reflect.DeepEqual(c.Identity(), expected) {
			t.Errorf("got %+v, expected %+v", c.Identity(), expected)
		}
		if hasGossipKey := len(c.GossipKeys()) > 0; hasGossipKey != (role == auth.Edge) {
			t.Errorf("%s has a gossip key: %v", role, hasGossipKey)
		}
	}
	requireNoError(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %v", path, info.Mode())
		}
		return err
	}))
}

func TestInitAndIssueNeverOverwriteKeys(t *testing.T) {
	root := createRoot(t, Setup{})
	assertUnchanged(t, root, func() {
		expectError(t, Init(root, Setup{}), "is not empty")
		_, err := IssueCertificate(root, Request{Name: "admin", Role: auth.Client})
		expectError(t, err, "exists already")
	})
}

func TestInvalidRequestModifiesNoFile(t *testing.T) {
	root := createRoot(t, Setup{})
	assertUnchanged(t, filepath.Dir(root), func() {
		for _, c := range []struct {
			request Request
			cause   string
		}{
			{Request{Role: auth.Client}, `name ""`},
			{Request{Name: "../out", Role: auth.Client}, `name "../out"`},
			{Request{Name: IssuerFile, Role: auth.Client}, "exists already"},
			{Request{Name: "x"}, "is not a role"},
			{Request{Name: "x", Role: auth.Client, Prefixes: []string{" "}}, `prefix ""`},
			{Request{Name: "x", Role: auth.Edge, Prefixes: []string{"a"}}, "cannot be limited"},
			{Request{Name: "x", Role: auth.Client, Hosts: []string{"a.test"}}, "takes no hosts"},
			{Request{Name: "x", Role: auth.Edge, Hosts: []string{"a.test:7420"}}, "leave out any port"},
			{Request{Name: "x", Role: auth.Edge, ValidFor: -time.Hour}, "positive duration"},
			{Request{Name: "x", Role: auth.Edge, ValidFor: 2 * caValidity}, "outlive its CA"},
		} {
			_, err := IssueCertificate(root, c.request)
			expectError(t, err, c.cause)
		}
		_, err := RenewCertificates(root, 0, "core", "nobody")
		expectError(t, err, `no credentials named "nobody"`)
		expectError(t, Init(root+"2", Setup{Cluster: "a b"}), "cluster name")
		expectError(t, Init(root+"2", Setup{Hosts: []string{"a b"}}), "neither a DNS name")
		expectError(t, AddCA(filepath.Join(root, "core")), "there is no issuer.json")
		expectError(t, AddCA(root+"2"), "doyen certs init")
		requireNoError(t, runWithLock(root, func() error {
			expectError(t, AddCA(root), "wait for the other")
			return nil
		}))
	})
}

func TestRenewKeepsIdentityAndReplacesKey(t *testing.T) {
	root := createRoot(t, Setup{})
	dir, err := IssueCertificate(root, Request{Name: " app ", Role: "Client", Prefixes: []string{"a/", " b/\r"}})
	requireNoError(t, err)
	key := readFile(t, dir, auth.KeyFile)
	assertUnchanged(t, filepath.Join(root, "core"), func() {
		_, err = RenewCertificates(root, time.Hour, "app")
		requireNoError(t, err)
	})
	c := loadCredentials(t, dir)
	expected := auth.Caller{Name: "app", Role: auth.Client, Cluster: auth.DefaultCluster, Prefixes: []string{"a/", "b/"}}
	if !reflect.DeepEqual(c.Identity(), expected) || bytes.Equal(key, readFile(t, dir, auth.KeyFile)) || time.Until(c.NotAfter()) > time.Hour {
		t.Fatalf("got %+v until %s", c.Identity(), c.NotAfter())
	}
}

func TestCorruptIssuerFileIsRejectedAndUnmodified(t *testing.T) {
	root := createRoot(t, Setup{})
	valid := readFile(t, root, IssuerFile)
	for cause, data := range map[string][]byte{
		"is damaged":        valid[:len(valid)/2],
		"restore it":        bytes.Replace(valid, []byte(`"cluster"`), []byte(`"other"`), 1),
		"use a newer doyen": bytes.Replace(valid, []byte(`"format": 1`), []byte(`"format": 2`), 1),
		"was not issued by": readFile(t, createRoot(t, Setup{}), IssuerFile),
	} {
		writeFile(t, data, root, IssuerFile)
		assertUnchanged(t, root, func() { expectError(t, AddGossipKey(root), cause) })
	}
}
