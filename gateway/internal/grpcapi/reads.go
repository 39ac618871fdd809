package grpcapi

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/gateway/internal/service"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/fanout"
	"github.com/doyen/doyen/proto/transport"
)

// adaptListing is adaptUnary for a call with a large response, which must be within the read budget.
func adaptListing[Request any, Response proto.Message](call func(*service.Service, context.Context, auth.Caller, *Request) (Response, error), roles ...auth.Role) method {
	return adaptUnary(func(svc *service.Service, ctx context.Context, caller auth.Caller, req *Request) (any, error) {
		permit, err := svc.AdmitRead(ctx, caller)
		if err != nil {
			return nil, err
		}
		response, err := call(svc, ctx, caller, req)
		if err != nil {
			return nil, err
		}
		if err := permit.AcquireEncoder(ctx); err != nil {
			return nil, err
		}
		if grpc.ServerTransportStreamFromContext(ctx) == nil { // an HTTP call's ctx lasts until the response is written
			return response, nil
		}
		return transport.TrackedMessage{Message: response, OnEncoded: permit.ChargeResponse}, nil
	}, roles...)
}

// adaptWatch is adaptStream for a watch, which must be within the watcher budget and must keep reading.
func adaptWatch[Request any](call func(*service.Service, context.Context, auth.Caller, *Request, *fanout.Watcher) error, roles ...auth.Role) method {
	return adaptRawStream(func(svc *service.Service, caller auth.Caller, req *Request, stream grpc.ServerStream) error {
		return svc.ServeWatcher(stream.Context(), caller, stream.SendMsg, func(ctx context.Context, watcher *fanout.Watcher) error {
			return call(svc, ctx, caller, req, watcher)
		})
	}, roles...)
}
