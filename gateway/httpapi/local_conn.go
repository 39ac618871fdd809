package httpapi

import (
	"context"
	"sync"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/gateway/inprocess"
	"github.com/doyen/doyen/proto/transport"
)

// newLocalConn returns the connection from the generated routes to the gateway's handlers. The routes
// write each response before they receive the next, so with AwaitsReceiver a stream buffers nothing
// that the handler's budget does not count.
func newLocalConn(streamHandlers *sync.WaitGroup) *inprocess.Conn {
	return inprocess.NewConn(inprocess.Config{Boundary: routeBoundary{streamHandlers}, AwaitsReceiver: true})
}

// routeBoundary gives each handler its HTTP request's context, which carries the caller's identity.
type routeBoundary struct{ streamHandlers *sync.WaitGroup }

// BeginCall removes the HTTP headers that the generated routes copy to ctx, so that the gateway's
// upstream calls do not forward them.
func (b routeBoundary) BeginCall(ctx context.Context, isStream bool) (context.Context, func(error) error, error) {
	handlerCtx := metadata.NewOutgoingContext(ctx, nil)
	if !isStream {
		return handlerCtx, func(err error) error { return err }, nil
	}
	b.streamHandlers.Add(1)
	return handlerCtx, func(err error) error {
		defer b.streamHandlers.Done()
		if ctx.Err() != nil { // the client cannot receive an error
			return nil
		}
		return err
	}, nil
}

func (routeBoundary) EncodeRequest(ctx context.Context, request any) (any, error) {
	return request, validateQueryNames(ctx, request.(proto.Message))
}

func (routeBoundary) DecodeRequest(target, request any) error {
	copyMessage(target, request)
	return nil
}

// EncodeResponse returns a transport.SharedMessage as a line of a stream, encoded once for all
// watchers. It returns any other response unchanged, because gRPC forbids a handler to modify a sent message.
func (routeBoundary) EncodeResponse(response any) (any, error) {
	shared, ok := response.(transport.SharedMessage)
	if !ok {
		return response, nil
	}
	line, err := shared.Encode(transport.JSON, func(message proto.Message) ([]byte, error) {
		return codec.Marshal(map[string]any{"result": message})
	})
	return encodedJSON(line), err
}

// DecodeResponse copies response to target. The generated routes require a target of the method's
// response type, so an encoded line reaches encodeResponse through the call's usage instead.
func (routeBoundary) DecodeResponse(ctx context.Context, target, response any) error {
	line, isEncoded := response.(encodedJSON)
	getUsage(ctx).sharedLine = line
	if !isEncoded {
		copyMessage(target, response)
	}
	return nil
}

// copyMessage makes a shallow copy, so that a call holds each list and string once. The HTTP side
// modifies only the top-level fields of a response, and does not use a request after sending it.
func copyMessage(target, source any) {
	targetMessage := target.(proto.Message).ProtoReflect()
	for field, value := range source.(proto.Message).ProtoReflect().Range {
		targetMessage.Set(field, value)
	}
}
