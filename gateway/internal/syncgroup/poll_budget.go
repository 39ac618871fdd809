package syncgroup

import (
	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// A request that lists a worker's leases, with few or no checkpoints, has at most basePollBytes plus
// bytesPerLease for each, plus their names. That covers indented JSON.
const (
	basePollBytes = 32 << 10
	bytesPerLease = 192
	// MaxPollBytes is that length for the largest worker.
	MaxPollBytes = basePollBytes + bytesPerLease*maxCapacity + maxNameBytes
	maxNameBytes = limits.NameBytes * maxCapacity
)

// GetPollKey returns the key of a request in a transport's budget for polls, which admits renewals when its
// budget for all large requests is full. It returns false unless cursor has enough leases to account for
// requestBytes, so that other large requests cannot fill that budget.
func GetPollKey(identity string, cursor []byte, requestBytes int) (budget.Key, bool) {
	var decoded pb.SyncCursor
	if proto.Unmarshal(cursor, &decoded) != nil || decoded.LeaseCount == 0 {
		return budget.Key{}, false
	}
	maxBytes := basePollBytes + bytesPerLease*int(min(decoded.LeaseCount, maxCapacity)) + int(min(decoded.NameBytes, maxNameBytes))
	return budget.NewKey(identity, decoded.Session), requestBytes <= maxBytes
}
