package fencing

import (
	"strings"
	"testing"

	"github.com/doyen/doyen/gateway/fence"
)

var partitionNames = []string{
	"acme", "Acme", "0", "42", "042", "99999", "4815162342", "1e5", "0x10", "-1", "nan", "a b", "a}b", "{a}", "}", "doyen:fence:{x",
	"%_", "$", "'; --", `\"*?[`, "é世界", "\U0010FFFF", "x:named", strings.Repeat("n", 256),
}

// checkNamedPartitions checks the tokens of group while it is hashed, then named, and then hashed again.
func checkNamedPartitions(t *testing.T, group string, write writeFunc) {
	writeNamed := func(name string, epoch uint64) error {
		return write(t.Context(), fence.Token{Resource: group + "#" + name, Epoch: epoch, GroupEpoch: 100, Named: true})
	}
	hashed := newPartitionToken(group+"#7", 11, 10)
	requireNoError(t, write(t.Context(), hashed))
	for i, name := range partitionNames { // Each name has a lower epoch than the previous one.
		epoch := uint64(200 - 2*i)
		requireNoError(t, writeNamed(name, epoch-1))
		requireNoError(t, writeNamed(name, epoch-1))
		requireNoError(t, writeNamed(name, epoch)) // the name was removed and added again
		expectStale(t, writeNamed(name, epoch-1), epoch)
		requireNoError(t, writeNamed(name, epoch))
	}
	expectStale(t, write(t.Context(), hashed), 100)
	requireNoError(t, write(t.Context(), newPartitionToken(group+"#1", 301, 300)))
	for i, name := range partitionNames {
		expectStale(t, writeNamed(name, uint64(200-2*i)), 300)
	}
	expectStale(t, writeNamed("unwritten", 150), 300)
}
