package auth

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// The files of a credentials directory. CAFile, CertFile and KeyFile use the Kubernetes and cert-manager
// names.
const (
	CAFile     = "ca.crt"
	CertFile   = "tls.crt"
	KeyFile    = "tls.key"
	GossipFile = "gossip.keys"
)

// GossipKeyBytes is the length of a gossip key.
const GossipKeyBytes = 32

// fileContents is the unparsed text of a credentials directory's files.
type fileContents struct{ ca, cert, key, gossip string }

func readContents(dir string) (fileContents, error) {
	var firstErr error
	readFile := func(name string) string {
		data, err := os.ReadFile(filepath.Join(dir, name))
		switch {
		case firstErr != nil:
		case !errors.Is(err, fs.ErrNotExist):
			firstErr = err
		case name != GossipFile:
			firstErr = fmt.Errorf("%s is missing; name one identity's directory, such as DIR/client after `doyen certs init DIR`", name)
		}
		return string(data)
	}
	files := fileContents{ca: readFile(CAFile), cert: readFile(CertFile), key: readFile(KeyFile), gossip: readFile(GossipFile)}
	return files, firstErr
}

// hasContents reports whether the file at path is readable and equals expected. Every connected client calls it
// once a second, so it makes three system calls, where os.ReadFile makes ten.
func hasContents(path, expected string) bool {
	descriptor, err := syscall.Open(path, syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer syscall.Close(descriptor)
	buffer := make([]byte, len(expected)+1)
	length, err := syscall.Read(descriptor, buffer)
	return err == nil && string(buffer[:length]) == expected
}

// credentialSet is one validated version of a directory's files. It is immutable.
type credentialSet struct {
	source     fileContents
	identity   Caller
	keyPair    tls.Certificate
	roots      *x509.CertPool
	gossipKeys [][]byte
	notAfter   time.Time
}

// parseCredentials verifies the certificate as a peer would, so that its owner gets the cause of a rejection
// instead of a TLS alert.
func (files fileContents) parseCredentials(now time.Time) (*credentialSet, error) {
	roots, err := ParseCertificates(CAFile, []byte(files.ca))
	if err != nil {
		return nil, err
	}
	chain, err := ParseCertificates(CertFile, []byte(files.cert))
	if err != nil {
		return nil, err
	}
	parsed := &credentialSet{source: files, roots: newCertPool(roots)}
	// The library's error may quote PEM labels from the key file, so it is dropped.
	if parsed.keyPair, err = tls.X509KeyPair([]byte(files.cert), []byte(files.key)); err != nil {
		return nil, fmt.Errorf("%s is not the whole, unencrypted PEM key of %s; copy both files again", KeyFile, CertFile)
	}
	if parsed.identity, err = FromCertificate(chain[0]); err != nil {
		return nil, err
	}
	usages := []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}
	if parsed.identity.HasRole(Core, Edge) {
		usages = append(usages, x509.ExtKeyUsageServerAuth)
	}
	for _, usage := range usages {
		if parsed.notAfter, err = verifyChain(chain, parsed.roots, usage, now); err != nil {
			return nil, err
		}
	}
	if parsed.gossipKeys, err = parseGossipKeys(files.gossip); err != nil {
		return nil, err
	}
	if parsed.identity.Role == Edge && len(parsed.gossipKeys) == 0 {
		return nil, fmt.Errorf("%s is missing or empty, and an edge needs it to encrypt gossip; copy it from another edge", GossipFile)
	}
	return parsed, nil
}

// ParseCertificates parses a PEM bundle. It counts the blocks because pem.Decode skips a corrupt
// one, which would make a partially written bundle appear valid.
func ParseCertificates(name string, data []byte) ([]*x509.Certificate, error) {
	var certs []*x509.Certificate
	block, rest := pem.Decode(data)
	for ; block != nil; block, rest = pem.Decode(rest) {
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("%s: block %d is not a certificate (%w); copy the file again", name, len(certs)+1, err)
		}
		certs = append(certs, cert)
	}
	if len(certs) == 0 || len(certs) != bytes.Count(data, []byte("-----BEGIN")) || len(bytes.TrimSpace(rest)) > 0 {
		return nil, fmt.Errorf("%s is empty, cut short or not PEM; copy the file again", name)
	}
	return certs, nil
}

func newCertPool(certs []*x509.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, cert := range certs {
		pool.AddCert(cert)
	}
	return pool
}

// parseGossipKeys parses one base64 key per line. Its errors never include key material.
func parseGossipKeys(text string) ([][]byte, error) {
	var keys [][]byte
	for i, line := range strings.Split(text, "\n") {
		line = strings.TrimSpace(line)
		if line == "" {
			continue
		}
		key, err := base64.StdEncoding.DecodeString(line)
		if err != nil || len(key) != GossipKeyBytes {
			return nil, fmt.Errorf("%s: line %d is not %d bytes in base64; copy the file again", GossipFile, i+1, GossipKeyBytes)
		}
		keys = append(keys, key)
	}
	return keys, nil
}
