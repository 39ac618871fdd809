package client

import (
	"context"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/nameset"
)

// PartitionChanges counts the names that SyncPartitions added and removed.
type PartitionChanges struct{ Added, Removed int }

// SyncOption configures SyncPartitions.
type SyncOption func(*syncOptions)

type syncOptions struct{ allowsEmpty bool }

// AllowEmpty lets SyncPartitions remove every partition.
func AllowEmpty() SyncOption { return func(options *syncOptions) { options.allowsEmpty = true } }

// AddPartitions adds names to a named group of either mode, and returns how many were new. An invalid name
// fails the call before anything changes. A long list is sent in batches, so repeat a call that fails.
func (c *Client) AddPartitions(ctx context.Context, group string, names ...string) (addedCount int, err error) {
	editor, err := c.newNameEditor(ctx, group)
	if err != nil {
		return 0, err
	}
	changes, err := editor.Add(ctx, names)
	return int(changes.GetAdded()), err
}

// RemovePartitions revokes partitions of a named group, and then deletes them with their checkpoints. It
// returns how many of names existed, and needs the admin role. It batches as AddPartitions does.
func (c *Client) RemovePartitions(ctx context.Context, group string, names ...string) (removedCount int, err error) {
	editor, err := c.newNameEditor(ctx, group)
	if err != nil {
		return 0, err
	}
	changes, err := editor.Remove(ctx, names)
	return int(changes.GetRemoved()), err
}

// SyncPartitions adds and removes partitions until a named group has exactly names. It writes nothing if
// the group has them already, and needs the admin role only to remove. It returns ErrEmptyNameList for an
// empty list, which is more often a failed query than an intent, unless AllowEmpty is given.
func (c *Client) SyncPartitions(ctx context.Context, group string, names []string, options ...SyncOption) (PartitionChanges, error) {
	var settings syncOptions
	for _, option := range options {
		option(&settings)
	}
	editor, err := c.newNameEditor(ctx, group)
	if err != nil {
		return PartitionChanges{}, err
	}
	changes, err := editor.Sync(ctx, names, settings.allowsEmpty)
	return PartitionChanges{int(changes.GetAdded()), int(changes.GetRemoved())}, err
}

// newNameEditor applies Config.Timeout to each batch, not to the whole list.
func (c *Client) newNameEditor(ctx context.Context, name string) (nameset.Editor, error) {
	group, err := callGateway(ctx, c, pb.GatewayClient.GetGroup, &pb.GetGroupRequest{Group: name})
	return nameset.Editor{
		Group: group,
		ListOwners: func(ctx context.Context, request *pb.ListOwnersRequest) (*pb.ListOwnersResponse, error) {
			return callGateway(ctx, c, pb.GatewayClient.ListOwners, request)
		},
		AddPartitions: func(ctx context.Context, request *pb.AddPartitionsRequest) (*pb.ChangePartitionsResponse, error) {
			return callGateway(ctx, c, pb.GatewayClient.AddPartitions, request)
		},
		RemovePartitions: func(ctx context.Context, request *pb.RemovePartitionsRequest) (*pb.ChangePartitionsResponse, error) {
			return callGateway(ctx, c, pb.GatewayClient.RemovePartitions, request)
		},
	}, err
}
