package gossip

import (
	"bytes"
	"cmp"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math"
	"slices"
	"sync/atomic"
)

// An envelope is the magic bytes, a format byte, the length of the cluster name, the name, and the
// body. In formatPlain it ends with a CRC-32 of all preceding bytes. In the other formats the body
// is sealed with AES-GCM, which also authenticates the header.
//
// AES-GCM with random nonces is limited to 2^32 messages for each key. So in
// formatSubkey the body starts with a random salt, and is sealed under a subkey
// that HKDF derives from the gossip key and that salt. formatSealed uses the
// gossip key itself, and is sent only to a peer that is not known to support formatSubkey.
//
// memberlist's own encryption is not used: it decrypts after the transport, too
// late for validation, and it panics if the unauthenticated first byte of a
// genuine packet is changed.
const (
	magic        = "dyn"
	formatPlain  = 1
	formatSealed = 2
	formatSubkey = 3

	saltBytes    = 16
	sealOverhead = saltBytes + 12 + 16 // salt, nonce and tag
)

var errNotGossip = newDropError(Foreign, "the peer does not speak Doyen's gossip; give --join an edge's --gossip address")

// envelope wraps and unwraps the messages of one cluster.
type envelope struct {
	cluster string
	keys    atomic.Pointer[[]gossipKey] // the first key encrypts; empty means plaintext
}

type gossipKey struct {
	secret []byte
	direct cipher.AEAD // for formatSealed
}

func newAEAD(key []byte) (cipher.AEAD, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// selectAEAD returns the cipher for a message with salt, which is empty in formatSealed.
func (k gossipKey) selectAEAD(salt []byte) cipher.AEAD {
	if len(salt) == 0 {
		return k.direct
	}
	subkey, deriveErr := hkdf.Expand(sha256.New, k.secret, "doyen gossip subkey "+string(salt), 32)
	aead, err := newAEAD(subkey)
	if err := cmp.Or(deriveErr, err); err != nil {
		panic("gossip: deriving a subkey from a key that setKeys accepted: " + err.Error())
	}
	return aead
}

func newEnvelope(cluster string, keys [][]byte) (*envelope, error) {
	if len(cluster) > math.MaxUint8 {
		return nil, fmt.Errorf("the cluster's name has %d bytes; use at most %d", len(cluster), math.MaxUint8)
	}
	e := &envelope{cluster: cluster}
	return e, e.setKeys(keys)
}

// setKeys replaces the keys, or on error leaves them unchanged. It rejects a change from encrypted to
// plaintext.
func (e *envelope) setKeys(keys [][]byte) error {
	if old := e.keys.Load(); old != nil && len(*old) > 0 && len(keys) == 0 {
		return fmt.Errorf("the credentials no longer hold a gossip key; restore it")
	}
	ciphers := make([]gossipKey, len(keys))
	for i, key := range keys {
		direct, err := newAEAD(key)
		if err != nil {
			return fmt.Errorf("gossip key %d is invalid: %w", i+1, err)
		}
		ciphers[i] = gossipKey{bytes.Clone(key), direct}
	}
	e.keys.Store(&ciphers)
	return nil
}

func (e *envelope) overhead() int { return len(magic) + 2 + len(e.cluster) + sealOverhead }

// wrap returns body in an envelope. useSubkey is ignored if e.keys is empty.
func (e *envelope) wrap(body []byte, useSubkey bool) []byte {
	keys := *e.keys.Load()
	format, salt := byte(formatPlain), []byte(nil)
	if len(keys) > 0 && useSubkey {
		format, salt = formatSubkey, make([]byte, saltBytes)
		_, _ = rand.Read(salt) // rand.Read never returns an error.
	} else if len(keys) > 0 {
		format = formatSealed
	}
	out := append(make([]byte, 0, e.overhead()+len(body)), magic...)
	out = append(append(out, format, byte(len(e.cluster))), e.cluster...)
	if format != formatPlain {
		out = append(out, salt...)
		return keys[0].selectAEAD(salt).Seal(out, nil, body, slices.Clone(out))
	}
	out = append(out, body...)
	return binary.BigEndian.AppendUint32(out, crc32.ChecksumIEEE(out))
}

// hasSubkey reports whether data, an envelope that unwrap has accepted, has formatSubkey.
func hasSubkey(data []byte) bool { return data[len(magic)] == formatSubkey }

// unwrap returns a copy of the body, or a dropError.
func (e *envelope) unwrap(data []byte) ([]byte, error) {
	rest, ok := bytes.CutPrefix(data, []byte(magic))
	if !ok {
		return nil, errNotGossip
	}
	if len(rest) < 2 || len(rest) < 2+int(rest[1])+crc32.Size {
		return nil, newDropError(Malformed, "message is truncated")
	}
	end := 2 + int(rest[1])
	format, cluster, body := rest[0], rest[2:end], rest[end:]
	keys := *e.keys.Load()
	switch {
	case format < formatPlain || format > formatSubkey:
		return nil, newDropError(Foreign, "the peer gossips in format %d, which this version does not know; upgrade this edge", format)
	case string(cluster) != e.cluster:
		return nil, newDropError(Foreign, "the peer belongs to cluster %q, not %q; check --join and --cluster", cluster, e.cluster)
	case format != formatPlain && len(keys) == 0:
		return nil, newDropError(WrongKey, "the peer encrypts gossip and this edge has no gossip key; give it --certs")
	case format == formatPlain && len(keys) > 0:
		return nil, newDropError(WrongKey, "the peer has no gossip key and this edge requires one; give the peer --certs")
	case format == formatPlain:
		sum := len(data) - crc32.Size
		if crc32.ChecksumIEEE(data[:sum]) != binary.BigEndian.Uint32(data[sum:]) {
			return nil, newDropError(Malformed, "checksum mismatch")
		}
		return slices.Clone(body[:len(body)-crc32.Size]), nil
	}
	var salt []byte
	if format == formatSubkey {
		if len(body) < saltBytes {
			return nil, newDropError(Malformed, "message is truncated")
		}
		salt, body = body[:saltBytes], body[saltBytes:]
	}
	for _, key := range keys {
		if plain, err := key.selectAEAD(salt).Open(nil, nil, body, data[:len(data)-len(body)]); err == nil {
			return plain, nil
		}
	}
	return nil, newDropError(WrongKey, "the peer uses a gossip key that this edge lacks; give both the cluster's current gossip key")
}
