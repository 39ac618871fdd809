package routing

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// connectParams retries sooner than gRPC's default, because a restarted worker may reuse its address.
var connectParams = grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
	MinConnectTimeout: 5 * time.Second,
}

// NewClientConn returns a connection that sends each call to the owner of its context's key. The
// caller must close it. authority is the name that the owners' TLS certificates must have. options
// are those of grpc.NewClient, and must include transport credentials. A service config among them
// is ignored, because its retry policy could repeat a call that ran.
//
// An error that matches ErrNotDelivered means that the call did not run. After any other error it
// may have. Opening a stream waits for the owner to accept it, so no message is sent twice.
func (s Sender) NewClientConn(authority string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	c := &callRouter{s, newOwnerResolver()}
	return grpc.NewClient(resolverScheme+":///"+authority, slices.Concat(
		[]grpc.DialOption{grpc.WithConnectParams(connectParams)},
		options,
		[]grpc.DialOption{
			grpc.WithResolvers(c.resolver), grpc.WithDefaultServiceConfig(serviceConfig),
			// These run last, so the application's interceptors see each call once.
			grpc.WithChainUnaryInterceptor(c.invokeUnary), grpc.WithChainStreamInterceptor(c.openStream),
		},
	)...)
}

// callRouter has the client interceptors of one connection.
type callRouter struct {
	sender   Sender
	resolver *ownerResolver
}

// deliverCall calls send with the context of each attempt.
func (c *callRouter) deliverCall(ctx context.Context, send func(ctx context.Context, deadline time.Time) error) error {
	key, isSet := getOutgoingKey(ctx)
	if !isSet {
		return status.Error(codes.InvalidArgument, errNoOutgoingKey.Error())
	}
	return c.sender.deliverCall(ctx, key, func(a attempt) (isRetryable bool, _ error) {
		c.resolver.useAddress(a.address)
		fields, _ := metadata.FromOutgoingContext(ctx)
		fields = metadata.Join(fields) // not nil
		fields.Set(keyField, encodeKey(key))
		fields.Set(callField, a.callID)
		err := send(context.WithValue(metadata.NewOutgoingContext(ctx, fields), addressKey{}, a.address), a.deadline)
		if isRefusal(err, a.callID) {
			return true, errRefused
		}
		// gRPC picks again only for a call that the server did not process, so a failed pick proves
		// that no try has run.
		_, isPickError := errors.AsType[pickError](err)
		return isPickError, err
	})
}

func (c *callRouter) invokeUnary(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	return c.deliverCall(ctx, func(ctx context.Context, _ time.Time) error {
		return invoke(ctx, method, request, reply, conn, options...)
	})
}

func (c *callRouter) openStream(ctx context.Context, description *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	var accepted grpc.ClientStream
	err := c.deliverCall(ctx, func(ctx context.Context, deadline time.Time) error {
		ctx, cancel := context.WithCancel(ctx)
		finished := make(chan error, 1)
		timer := time.AfterFunc(max(time.Until(deadline), connectParams.MinConnectTimeout), cancel)
		defer timer.Stop()
		stream, err := open(ctx, description, conn, method, append(slices.Clip(options), grpc.OnFinish(func(err error) {
			finished <- err
			cancel()
		}))...)
		if err != nil {
			return err
		}
		// Header returns nil once the stream has finished without response headers.
		if header, _ := stream.Header(); header == nil {
			err = <-finished
		}
		if !timer.Stop() {
			return status.Error(codes.DeadlineExceeded, "routing: the owner neither accepted nor refused the stream; check that it uses Receiver.StreamInterceptor")
		}
		if err == nil {
			accepted = stream
		}
		return err
	})
	return accepted, err
}
