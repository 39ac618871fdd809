package pki

import (
	"bytes"
	"testing"

	"github.com/doyen/doyen/proto/auth"
)

func TestRotationStepOutOfOrderIsRejected(t *testing.T) {
	root := createRoot(t, Setup{})
	assertUnchanged(t, root, func() {
		expectError(t, DropCA(root), "the only CA")
		expectError(t, UseGossipKey(root), "no new gossip key")
		expectError(t, DropGossipKey(root), "the only gossip key")
	})
	requireNoError(t, AddCA(root))
	requireNoError(t, AddGossipKey(root))
	_, err := RenewCertificates(root, 0, "core", "edge", "admin")
	requireNoError(t, err)
	assertUnchanged(t, root, func() {
		expectError(t, AddCA(root), "two CAs already")
		expectError(t, DropCA(root), "client still has a certificate from the old CA")
		expectError(t, AddGossipKey(root), "two gossip keys already")
		expectError(t, DropGossipKey(root), "still in use")
	})
}

func TestAddCARepeatedAfterInterruptionCompletes(t *testing.T) {
	root := createRoot(t, Setup{})
	before := readFile(t, root, "edge", auth.CAFile)
	requireNoError(t, AddCA(root))
	writeFile(t, before, root, "edge", auth.CAFile)
	expectError(t, AddCA(root), "two CAs already")
	if !bytes.Equal(readFile(t, root, "edge", auth.CAFile), readFile(t, root, "core", auth.CAFile)) {
		t.Fatal("the edge still lacks the new CA")
	}
}
