package client_test

import (
	"testing"

	"github.com/doyen/doyen/gateway/client/clienttest"
)

// BenchmarkLockRelease includes the allocations of the in-memory gateway and authority.
func BenchmarkLockRelease(b *testing.B) {
	cluster := clienttest.New()
	defer cluster.Close()
	c := cluster.Client("a")
	b.ReportAllocs()
	for b.Loop() {
		lease, err := c.Lock(b.Context(), "x")
		requireNoError(b, err)
		requireNoError(b, lease.Release(b.Context()))
	}
}
