package routing

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// The ErrorInfo of a refusal.
const refusalDomain, refusalReason = "doyen", "NOT_OWNER"

// UnaryInterceptor passes a call to its handler only if this worker holds the partition of its key.
// It answers Unavailable otherwise, and InvalidArgument to a call with no key.
//
// It checks the services with the given full names, such as "shop.Orders", or all if none is given.
// Name them if the server also has health checks, reflection or another group's services.
func (r *Receiver[State]) UnaryInterceptor(services ...string) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		if !isChecked(services, info.FullMethod) {
			return handler(ctx, request)
		}
		ctx, finish, err := r.admitCall(ctx)
		if err != nil {
			return nil, err
		}
		defer finish()
		return handler(ctx, request)
	}
}

// StreamInterceptor is UnaryInterceptor for streams. It accepts a stream by sending the response
// headers, so the handler can set only trailers. Receiving fails once ownership has ended.
func (r *Receiver[State]) StreamInterceptor(services ...string) grpc.StreamServerInterceptor {
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		if !isChecked(services, info.FullMethod) {
			return handler(server, stream)
		}
		ctx, finish, err := r.admitCall(stream.Context())
		if err != nil {
			return err
		}
		defer finish()
		if err := stream.SendHeader(nil); err != nil {
			return err
		}
		return handler(server, admittedStream{stream, ctx, r.getAdmission(ctx).shard.isValid})
	}
}

func isChecked(services []string, fullMethod string) bool {
	service, _, _ := strings.Cut(strings.TrimPrefix(fullMethod, "/"), "/")
	return len(services) == 0 || slices.Contains(services, service)
}

func (r *Receiver[State]) admitCall(ctx context.Context) (_ context.Context, finish func(), _ error) {
	fields, _ := metadata.FromIncomingContext(ctx) // a copy
	key, err := decodeKey(fields[keyField])
	if err != nil {
		return nil, nil, status.Error(codes.InvalidArgument, err.Error())
	}
	callID := strings.Join(fields[callField], ",")
	delete(fields, callField)
	ctx, finish = r.admitRequest(metadata.NewIncomingContext(ctx, fields), key)
	if finish != nil {
		return ctx, finish, nil
	}
	refusal, err := status.New(codes.Unavailable, errRefused.Error()).WithDetails(
		&errdetails.ErrorInfo{Domain: refusalDomain, Reason: refusalReason, Metadata: map[string]string{refusalField: callID}})
	if err != nil {
		return nil, nil, status.Errorf(codes.InvalidArgument, "routing: the %s header is invalid: %v", callField, err)
	}
	return nil, nil, refusal.Err()
}

// isRefusal reports whether err is a Receiver's refusal of the call with callID.
func isRefusal(err error, callID string) bool {
	return slices.ContainsFunc(status.Convert(err).Details(), func(detail any) bool {
		info, _ := detail.(*errdetails.ErrorInfo)
		return info.GetMetadata()[refusalField] == callID
	})
}

// admittedStream is a server stream with the context of an admitted request.
type admittedStream struct {
	grpc.ServerStream
	ctx     context.Context
	isValid func() bool
}

func (s admittedStream) Context() context.Context { return s.ctx }

func (s admittedStream) RecvMsg(message any) error {
	if err := s.ServerStream.RecvMsg(message); err != nil || s.isValid() {
		return err
	}
	return status.Error(codes.Aborted, "routing: ownership of the partition ended during the stream")
}
