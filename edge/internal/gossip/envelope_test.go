package gossip

import (
	"bytes"
	"slices"
	"testing"
)

var oldKey, newKey = bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32)

func newTestEnvelope(t testing.TB, cluster string, keys ...[]byte) *envelope {
	e, err := newEnvelope(cluster, keys)
	if err != nil {
		t.Fatal(err)
	}
	return e
}

func TestEnvelopeRequiresMatchingClusterAndKey(t *testing.T) {
	body := []byte("the body of the message")
	for name, c := range map[string]struct {
		from, to *envelope
		expected Cause
	}{
		"plain":           {newTestEnvelope(t, "a"), newTestEnvelope(t, "a"), ""},
		"second key":      {newTestEnvelope(t, "a", newKey, oldKey), newTestEnvelope(t, "a", oldKey, newKey), ""},
		"another key":     {newTestEnvelope(t, "a", oldKey), newTestEnvelope(t, "a", newKey), WrongKey},
		"plain to sealed": {newTestEnvelope(t, "a"), newTestEnvelope(t, "a", newKey), WrongKey},
		"sealed to plain": {newTestEnvelope(t, "a", newKey), newTestEnvelope(t, "a"), WrongKey},
		"another cluster": {newTestEnvelope(t, "a", newKey), newTestEnvelope(t, "b", newKey), Foreign},
	} {
		for _, useSubkey := range []bool{false, true} {
			got, err := c.to.unwrap(c.from.wrap(body, useSubkey))
			if getCause(err) != c.expected || (err == nil) != bytes.Equal(got, body) {
				t.Errorf("%s, useSubkey %v: got %q, %v", name, useSubkey, got, err)
			}
		}
	}
	for _, useSubkey := range []bool{false, true} {
		if bytes.Contains(newTestEnvelope(t, "a", newKey).wrap(body, useSubkey), body) {
			t.Errorf("useSubkey %v: a sealed body can be read", useSubkey)
		}
	}
}

func TestEnvelopeRejectsModifiedBytes(t *testing.T) {
	plain, sealed := newTestEnvelope(t, "doyen"), newTestEnvelope(t, "doyen", newKey)
	for _, c := range []struct {
		e         *envelope
		useSubkey bool
	}{{plain, false}, {sealed, false}, {sealed, true}} {
		e, wrapped := c.e, c.e.wrap([]byte("body"), c.useSubkey)
		for i := range 8 * len(wrapped) {
			changed := slices.Clone(wrapped)
			changed[i/8] ^= 1 << (i % 8)
			for _, data := range [][]byte{changed, wrapped[:i/8]} {
				if _, err := e.unwrap(data); getCause(err) == "" {
					t.Fatalf("%x: got %v", data, err)
				}
			}
		}
	}
}

func TestSetKeysRetainsPreviousKeysOnError(t *testing.T) {
	e := newTestEnvelope(t, "doyen", oldKey)
	for _, keys := range [][][]byte{nil, {newKey, {1, 2, 3}}} {
		if e.setKeys(keys) == nil {
			t.Errorf("%x was accepted", keys)
		}
	}
	if _, err := newTestEnvelope(t, "doyen", oldKey).unwrap(e.wrap(nil, true)); err != nil {
		t.Error(err)
	}
}
