package inprocess

import (
	"context"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/transport"
)

// errClosed has no details, so the SDK treats it as a lost connection.
var errClosed = status.Error(codes.Unavailable, "the edge has stopped")

// Isolation is a Boundary that behaves as a network connection does. Messages pass as bytes, within
// the same limits, so the two sides share no memory. Errors pass as gRPC statuses.
type Isolation struct {
	credentials *auth.Credentials
	ctx         context.Context
	cancel      context.CancelFunc

	mu    sync.Mutex // orders calls.Add against Close
	calls sync.WaitGroup
}

// NewIsolation returns a Boundary whose caller has the identity in credentials, which may be nil. It
// must be closed.
func NewIsolation(credentials *auth.Credentials) *Isolation {
	ctx, cancel := context.WithCancel(context.Background())
	return &Isolation{credentials: credentials, ctx: ctx, cancel: cancel}
}

// Close cancels every call, rejects new ones, and waits for the handlers.
func (b *Isolation) Close() {
	b.mu.Lock()
	b.cancel()
	b.mu.Unlock()
	b.calls.Wait()
}

// BeginCall implements Boundary.
func (b *Isolation) BeginCall(callerCtx context.Context, _ bool) (context.Context, func(error) error, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.getInterruption(callerCtx); err != nil {
		return nil, nil, err
	}
	b.calls.Add(1)
	// callerCtx may belong to a call that the application serves. Replace what gRPC stored in it.
	headers, _ := metadata.FromOutgoingContext(callerCtx)
	ctx := metadata.NewOutgoingContext(metadata.NewIncomingContext(callerCtx, headers), nil)
	ctx, cancel := context.WithCancel(b.credentials.NewLocalContext(grpc.NewContextWithServerTransportStream(ctx, nil)))
	stop := context.AfterFunc(b.ctx, cancel)
	return ctx, func(err error) error {
		defer b.calls.Done()
		stop()
		cancel()
		if err == nil {
			return nil
		}
		if interruption := b.getInterruption(callerCtx); interruption != nil {
			return interruption
		}
		if handlerStatus, ok := status.FromError(err); ok {
			return handlerStatus.Err()
		}
		return status.FromContextError(err).Err()
	}, nil
}

// getInterruption returns a status error if callerCtx has ended or b is closed.
func (b *Isolation) getInterruption(callerCtx context.Context) error {
	if callerCtx.Err() == nil && b.ctx.Err() != nil {
		return errClosed
	}
	return status.FromContextError(callerCtx.Err()).Err()
}

// EncodeRequest implements Boundary.
func (b *Isolation) EncodeRequest(_ context.Context, request any) (any, error) {
	return encodeMessage(request)
}

// EncodeResponse implements Boundary.
func (*Isolation) EncodeResponse(response any) (any, error) { return encodeMessage(response) }

// DecodeRequest implements Boundary.
func (*Isolation) DecodeRequest(target, encoded any) error { return decodeMessage(target, encoded) }

// DecodeResponse implements Boundary.
func (*Isolation) DecodeResponse(_ context.Context, target, encoded any) error {
	return decodeMessage(target, encoded)
}

func encodeMessage(message any) (any, error) {
	data, err := transport.GetCodec().Marshal(message)
	if err != nil {
		return nil, status.Errorf(codes.Internal, "cannot encode %T: %v", message, err)
	}
	return data, nil
}

func decodeMessage(target, encoded any) error {
	data := encoded.(mem.BufferSlice)
	defer data.Free()
	if data.Len() > transport.MaxReceiveBytes {
		return status.Errorf(codes.ResourceExhausted, "the message has %d bytes, and the limit is %d", data.Len(), transport.MaxReceiveBytes)
	}
	if err := transport.GetCodec().Unmarshal(data, target); err != nil {
		return status.Errorf(codes.Internal, "cannot decode %T: %v", target, err)
	}
	return nil
}
