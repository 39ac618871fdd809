package grpcapi

import (
	"context"

	"github.com/doyen/doyen/gateway/internal/service"
	"github.com/doyen/doyen/gateway/internal/syncgroup"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

// smallRequestBytes is the decoded size up to which a request bypasses the budget. That covers every
// renewal and lock call.
const smallRequestBytes = 32 << 10

// receiveRequest decodes a call's only request with receive, and charges a large one until the call ends.
// Package httpapi charges its own.
func receiveRequest[Request any](ctx context.Context, svc *service.Service, receive func(any) error) (*Request, error) {
	req := new(Request)
	size, err := transport.ReceiveRequest(ctx, receive, req)
	if err != nil || size.DecodedBytes <= smallRequestBytes {
		return req, err
	}
	caller := auth.FromContext(ctx)
	var pollKey *budget.Key
	if poll, isPoll := any(req).(*pb.SyncGroupRequest); isPoll {
		if key, isRenewal := syncgroup.GetPollKey(caller.Name, poll.Cursor, size.EncodedBytes); isRenewal {
			pollKey = &key
		}
	}
	return req, svc.AdmitRequest(ctx, caller, size.DecodedBytes, pollKey)
}
