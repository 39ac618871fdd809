package client

import (
	"context"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// SetMemberTags deletes the keys in remove from the tags of the edge with the given name or id, adds or
// replaces those in set, and returns the resulting tags. An empty member means the current gateway's
// edge. It needs the admin role.
func (c *Client) SetMemberTags(ctx context.Context, member string, set map[string]string, remove ...string) (map[string]string, error) {
	updated, err := callGateway(ctx, c, pb.GatewayClient.SetMemberTags, &pb.SetMemberTagsRequest{Member: member, Set: set, Remove: remove})
	return updated.GetTags(), err
}

// ForgetMember removes the failed edges with the given name or id from the member list. It needs the
// admin role, and returns ErrNotFound if no such edge is listed, or ErrConflict if it is running.
func (c *Client) ForgetMember(ctx context.Context, member string) error {
	_, err := callGateway(ctx, c, pb.GatewayClient.ForgetMember, &pb.ForgetMemberRequest{Member: member})
	return err
}
