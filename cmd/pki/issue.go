// Package pki issues and rotates a cluster's certificates and gossip keys, in the
// format that package auth reads. It is not stable API.
package pki

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/doyen/doyen/proto/auth"
)

// Setup configures a new cluster's credentials. The zero value is valid.
type Setup struct {
	Cluster  string        // empty means auth.DefaultCluster
	Hosts    []string      // for the core's and the edge's certificates
	ValidFor time.Duration // zero means DefaultValidity
}

// Init creates a cluster's CA and gossip key in root, which must be absent or empty, and the
// credentials directories root/core, edge, admin and client.
func Init(root string, setup Setup) error {
	s := &store{root: root, Format: issuerFormat, Cluster: cmp.Or(strings.TrimSpace(setup.Cluster), auth.DefaultCluster)}
	if err := auth.ValidateLabel("cluster name", s.Cluster); err != nil {
		return err
	}
	s.addGossipKey()
	if err := s.addCA(); err != nil {
		return err
	}
	issued := make(map[auth.Role][]file)
	for _, role := range auth.AllRoles {
		request := Request{Name: string(role), Role: role, ValidFor: setup.ValidFor}
		if role == auth.Core || role == auth.Edge {
			request.Hosts = setup.Hosts
		}
		files, err := s.issueFiles(request.normalizeFields())
		if err != nil {
			return err
		}
		issued[role] = files
	}
	if err := os.MkdirAll(root, 0o700); err != nil {
		return err
	}
	return runWithLock(root, func() error {
		if entries, err := os.ReadDir(root); err != nil {
			return err
		} else if len(entries) > 0 {
			return fmt.Errorf("%s is not empty, and keys are never overwritten; name a new directory, or add to this one with `doyen certs issue`", root)
		}
		if err := s.saveIssuer(); err != nil {
			return err
		}
		for _, role := range auth.AllRoles {
			if err := s.createDirectory(string(role), issued[role]); err != nil {
				return err
			}
		}
		return nil
	})
}

// IssueCertificate creates the credentials directory root/NAME, and returns its path.
func IssueCertificate(root string, request Request) (string, error) {
	request = request.normalizeFields()
	err := updateStore(root, func(s *store) error {
		files, err := s.issueFiles(request)
		if err != nil {
			return err
		}
		return s.createDirectory(request.Name, files)
	})
	if err != nil {
		return "", err
	}
	return filepath.Join(root, request.Name), nil
}

// RenewCertificates issues a new key and a certificate from the newest CA to each directory in
// names, or to every directory in root if names is empty. Each certificate keeps its identity and
// hosts, and its validity period if validFor is zero. It returns the directories' paths.
func RenewCertificates(root string, validFor time.Duration, names ...string) ([]string, error) {
	return RenewWithHosts(root, validFor, nil, names...)
}

// RenewWithHosts is like RenewCertificates, but also adds hosts to each core and edge certificate.
func RenewWithHosts(root string, validFor time.Duration, hosts []string, names ...string) ([]string, error) {
	hosts = Request{Hosts: hosts}.normalizeFields().Hosts
	isServer := func(id identity) bool { return id.request.Role == auth.Core || id.request.Role == auth.Edge }
	var renewed []string
	err := updateStore(root, func(s *store) error {
		selected, err := s.selectIdentities(names)
		if err != nil {
			return err
		}
		if len(hosts) > 0 && !slices.ContainsFunc(selected, isServer) {
			return errors.New("only a core's or an edge's certificate takes hosts; name one, or leave out --host")
		}
		issued := make([][]file, len(selected))
		for i, id := range selected {
			if isServer(id) {
				id.request.Hosts = slices.Concat(id.request.Hosts, hosts)
			}
			id.request.ValidFor = cmp.Or(validFor, id.request.ValidFor)
			issued[i], err = s.issueFiles(id.request)
			if err != nil {
				return fmt.Errorf("%s: %w", id.dir, err)
			}
		}
		for i, id := range selected {
			if err := writeFiles(id.dir, issued[i]); err != nil {
				return err
			}
			renewed = append(renewed, id.dir)
		}
		return nil
	})
	return renewed, err
}

func (s *store) selectIdentities(names []string) ([]identity, error) {
	if len(names) == 0 {
		return s.identities, nil
	}
	var selected []identity
	for _, name := range names {
		dir := filepath.Join(s.root, strings.TrimSpace(name))
		i := slices.IndexFunc(s.identities, func(id identity) bool { return id.dir == dir })
		if i < 0 {
			return nil, fmt.Errorf("%s holds no credentials named %q; check the name, or make them with `doyen certs issue`", s.root, name)
		}
		selected = append(selected, s.identities[i])
	}
	return selected, nil
}
