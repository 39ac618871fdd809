package pki

import (
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/google/renameio/v2"

	"github.com/doyen/doyen/proto/auth"
)

// IssuerFile holds a cluster's CA keys and gossip keys. It is in the root directory that Init
// creates, with one subdirectory per identity. Servers do not need it.
const IssuerFile = "issuer.json"

var errCorruptIssuer = errors.New(IssuerFile + " is damaged; restore it from a backup")

// store is the loaded contents of a root directory. Use it only while runWithLock holds the lock.
type store struct {
	issuer
	root       string
	identities []identity
}

// identity is an identity's directory within the root.
type identity struct {
	dir     string
	cert    *x509.Certificate
	request Request
}

// runWithLock calls action with an exclusive file lock on root.
func runWithLock(root string, action func() error) error {
	dir, err := os.Open(root)
	if err != nil {
		return fmt.Errorf("%w; name the directory that `doyen certs init` made", err)
	}
	defer dir.Close()
	if err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return fmt.Errorf("cannot lock %s (%w); wait for the other `doyen certs` command to finish", root, err)
	}
	return action()
}

// updateStore loads all of root before action writes anything, so that one invalid directory aborts a
// rotation before its first write.
func updateStore(root string, action func(*store) error) error {
	return runWithLock(root, func() error {
		s := &store{root: root}
		if err := s.readIssuer(); err != nil {
			return fmt.Errorf("%s: %w", root, err)
		}
		if err := s.readIdentities(); err != nil {
			return err
		}
		return action(s)
	})
}

func (s *store) readIssuer() error {
	data, err := os.ReadFile(filepath.Join(s.root, IssuerFile))
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("there is no %s; name the directory that `doyen certs init` made", IssuerFile)
	} else if err != nil {
		return err
	}
	err = json.Unmarshal(data, &s.issuer) // err may contain a secret, so it is never returned.
	if s.Format > issuerFormat {
		return fmt.Errorf("%s has format %d, and this build reads up to %d; use a newer doyen", IssuerFile, s.Format, issuerFormat)
	}
	if err != nil || auth.ValidateLabel("cluster name", s.Cluster) != nil || len(s.CAs) == 0 || s.PrimaryKeyIndex < 0 || s.PrimaryKeyIndex >= len(s.GossipKeys) {
		return errCorruptIssuer
	}
	return nil
}

func (s *store) readIdentities() error {
	entries, err := os.ReadDir(s.root)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		dir := filepath.Join(s.root, entry.Name())
		data, err := os.ReadFile(filepath.Join(dir, auth.CertFile))
		if strings.HasPrefix(entry.Name(), ".") || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
			continue
		} else if err != nil {
			return err
		}
		chain, err := auth.ParseCertificates(filepath.Join(dir, auth.CertFile), data)
		if err != nil {
			return err
		}
		if !s.CAs[0].hasSigned(chain[0]) && !s.CAs[len(s.CAs)-1].hasSigned(chain[0]) {
			return fmt.Errorf("%s was not issued by a CA in %s; move it elsewhere", dir, IssuerFile)
		}
		request, err := buildRenewalRequest(chain[0])
		if err != nil {
			return fmt.Errorf("%s: %w", dir, err)
		}
		s.identities = append(s.identities, identity{dir, chain[0], request})
	}
	return nil
}

func (s *store) saveIssuer() error {
	data, err := json.MarshalIndent(s.issuer, "", "  ")
	if err != nil {
		return err
	}
	return writeFiles(s.root, []file{{IssuerFile, append(data, '\n')}})
}

// writeSharedFiles writes the issuer's CAs and gossip keys to every identity's directory.
func (s *store) writeSharedFiles() error {
	for _, id := range s.identities {
		if err := writeFiles(id.dir, s.buildSharedFiles(id.request.Role)); err != nil {
			return err
		}
	}
	return nil
}

// createDirectory writes an identity's directory atomically.
func (s *store) createDirectory(name string, files []file) error {
	dir := filepath.Join(s.root, name)
	if _, err := os.Lstat(dir); err == nil {
		return fmt.Errorf("%s exists already; choose another name, or replace its certificate with `doyen certs renew`", dir)
	}
	staging, err := os.MkdirTemp(s.root, ".new-")
	if err != nil {
		return err
	}
	err = writeFiles(staging, files)
	if err == nil {
		err = os.Rename(staging, dir)
	}
	if err != nil {
		return errors.Join(err, os.RemoveAll(staging))
	}
	return syncDir(s.root)
}

// writeFiles replaces each file atomically, with mode 0600.
func writeFiles(dir string, files []file) error {
	for _, f := range files {
		if err := f.writeTo(dir); err != nil {
			return err
		}
	}
	return syncDir(dir)
}

// writeTo avoids renameio.WriteFile, which would preserve an existing file's permissions.
func (f file) writeTo(dir string) error {
	pending, err := renameio.NewPendingFile(filepath.Join(dir, f.name), renameio.WithTempDir(dir), renameio.WithStaticPermissions(0o600))
	if err != nil {
		return err
	}
	defer pending.Cleanup() //nolint:errcheck // It has an effect only after another error, which is returned.
	if _, err := pending.Write(f.data); err != nil {
		return err
	}
	return pending.CloseAtomicallyReplace()
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
