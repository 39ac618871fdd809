package fence

import (
	"context"
	"errors"
	"slices"
	"strconv"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	resourceKey   = "doyen-resource"
	epochKey      = "doyen-epoch"
	groupEpochKey = "doyen-group-epoch"
	namedKey      = "doyen-named"

	staleDomain = "fence.doyen"
	staleReason = "STALE_EPOCH"
)

// GRPCStatus returns a FAILED_PRECONDITION status, with details from which the client interceptors
// rebuild e. A handler can thus return a *StaleError from any guard.
func (e *StaleError) GRPCStatus() *status.Status {
	baseStatus := status.New(codes.FailedPrecondition, e.Error())
	resource, epoch, groupEpoch := e.Token.encodeHeaders()
	detailed, err := baseStatus.WithDetails(&errdetails.ErrorInfo{
		Domain:   staleDomain,
		Reason:   staleReason,
		Metadata: map[string]string{"resource": resource, "epoch": epoch, "groupEpoch": groupEpoch, "named": strconv.FormatBool(e.Token.Named), "highest": strconv.FormatUint(e.Highest, 10)},
	})
	if err != nil {
		return baseStatus
	}
	return detailed
}

// parseStatusError is the inverse of GRPCStatus. It returns every other error unchanged.
func parseStatusError(err error) error {
	if status.Code(err) != codes.FailedPrecondition {
		return err
	}
	for _, detail := range status.Convert(err).Details() {
		info, _ := detail.(*errdetails.ErrorInfo)
		if info.GetDomain() != staleDomain || info.GetReason() != staleReason {
			continue
		}
		fields := info.GetMetadata()
		token, tokenErr := decodeToken([]string{fields["resource"]}, []string{fields["epoch"]}, []string{fields["groupEpoch"]})
		token.Named = fields["named"] == "true"
		highest, highestErr := strconv.ParseUint(fields["highest"], 10, 64)
		if tokenErr == nil && highestErr == nil {
			return &StaleError{token, highest}
		}
	}
	return err
}

// UnaryServerInterceptor runs each handler as a write under the guard, with the
// call's token in its context. A call without a token is refused, unless its
// full method name, such as "/grpc.health.v1.Health/Check", is listed as unfenced.
func (g *Guard) UnaryServerInterceptor(unfenced ...string) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		if slices.Contains(unfenced, info.FullMethod) {
			return handler(ctx, request)
		}
		token, r, err := g.beginCall(ctx)
		if err != nil {
			return nil, err
		}
		defer g.endWrite(r)
		return handler(NewContext(ctx, token), request)
	}
}

// StreamServerInterceptor is [Guard.UnaryServerInterceptor] for streams. A whole stream is one
// write. Once a higher epoch arrives, the handler receives no more messages, and one second later
// the stream is closed. The higher epoch still waits for the handler to return.
func (g *Guard) StreamServerInterceptor(unfenced ...string) grpc.StreamServerInterceptor {
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		if slices.Contains(unfenced, info.FullMethod) {
			return handler(server, stream)
		}
		token, r, err := g.beginCall(stream.Context())
		if err != nil {
			return err
		}
		guarded := &guardedStream{stream, NewContext(stream.Context(), token), func() error { return g.checkSuperseded(r, token) }}

		// Only returning from the interceptor unblocks a handler that waits on a paused client. So the
		// handler runs on its own goroutine, which holds the resource until it returns.
		var result error
		var panicValue any
		done, abandoned := make(chan struct{}), make(chan struct{})
		go func() {
			defer func() {
				panicValue = recover()
				g.endWrite(r)
				select {
				case done <- struct{}{}:
				case <-abandoned:
					if panicValue != nil {
						panic(panicValue)
					}
				}
			}()
			result = handler(server, guarded)
		}()
		if g.waitForDrainTimeout(r, done) {
			close(abandoned)
			return guarded.checkStale()
		}
		if panicValue != nil {
			panic(panicValue) // on the goroutine where a recovery interceptor expects it
		}
		return result
	}
}

func (g *Guard) beginCall(ctx context.Context) (Token, *resource, error) {
	getValues := func(key string) []string { return metadata.ValueFromIncomingContext(ctx, key) }
	token, err := decodeToken(getValues(resourceKey), getValues(epochKey), getValues(groupEpochKey))
	if err != nil {
		return token, nil, status.Error(codes.InvalidArgument, err.Error())
	}
	token.Named = slices.Contains(getValues(namedKey), "true")
	r, err := g.beginWrite(ctx, token)
	switch {
	case err == nil, errors.Is(err, ErrStale):
		return token, r, err
	case errors.Is(err, ErrFull):
		return token, nil, status.Error(codes.ResourceExhausted, err.Error())
	case ctx.Err() != nil:
		return token, nil, status.FromContextError(ctx.Err()).Err()
	default: // Guard.Store failed.
		return token, nil, status.Error(codes.Unavailable, err.Error())
	}
}

type guardedStream struct {
	grpc.ServerStream
	ctx        context.Context
	checkStale func() error
}

func (s *guardedStream) Context() context.Context { return s.ctx }

func (s *guardedStream) RecvMsg(message any) error {
	if err := s.ServerStream.RecvMsg(message); err != nil {
		return err
	}
	return s.checkStale()
}

// UnaryClientInterceptor sends the token in each call's context, if there is one, and converts a
// server's rejection to a [*StaleError].
func UnaryClientInterceptor() grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		return parseStatusError(invoke(injectToken(ctx), method, request, reply, conn, opts...))
	}
}

// StreamClientInterceptor is [UnaryClientInterceptor] for streams. As with any gRPC status, RecvMsg
// returns the rejection.
func StreamClientInterceptor() grpc.StreamClientInterceptor {
	return func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		stream, err := streamer(injectToken(ctx), desc, conn, method, opts...)
		if err != nil {
			return nil, err
		}
		return tokenStream{stream}, nil
	}
}

type tokenStream struct{ grpc.ClientStream }

func (s tokenStream) RecvMsg(message any) error {
	return parseStatusError(s.ClientStream.RecvMsg(message))
}

// injectToken adds ctx's token to the outgoing metadata, replacing any token that a proxy copied
// from the incoming call.
func injectToken(ctx context.Context) context.Context {
	token, ok := FromContext(ctx)
	if !ok {
		return ctx
	}
	pairs, ok := metadata.FromOutgoingContext(ctx) // returns a copy
	if !ok {
		pairs = metadata.MD{}
	}
	resource, epoch, groupEpoch := token.encodeHeaders()
	pairs.Set(resourceKey, resource)
	pairs.Set(epochKey, epoch)
	if groupEpoch == "" {
		pairs.Delete(groupEpochKey)
	} else {
		pairs.Set(groupEpochKey, groupEpoch)
	}
	pairs.Delete(namedKey)
	if token.Named {
		pairs.Set(namedKey, "true")
	}
	return metadata.NewOutgoingContext(ctx, pairs)
}
