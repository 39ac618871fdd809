package budget

import (
	"context"

	"github.com/cespare/xxhash/v2"
	"google.golang.org/grpc/peer"
)

// NewConnectionKey returns the key of identity's calls on the connection of the gRPC call in ctx.
func NewConnectionKey(ctx context.Context, identity string) Key {
	if p, ok := peer.FromContext(ctx); ok && p.Addr != nil {
		return NewKey(identity, xxhash.Sum64String(p.Addr.String()))
	}
	return NewKey(identity, 0)
}
