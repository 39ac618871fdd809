// Package keyhash maps keys to partitions. The mapping is a published format: xxhash64 of the key's
// bytes with seed 0, modulo the partition count. The Go package has no I/O, and is not stable API.
package keyhash

import "github.com/cespare/xxhash/v2"

// FindPartition returns the partition that key belongs to.
func FindPartition(key string, partitionCount int) int {
	return int(xxhash.Sum64String(key) % uint64(partitionCount))
}
