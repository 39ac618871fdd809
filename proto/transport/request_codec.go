package transport

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

// maxUnmeasuredBytes is the length up to which a request decodes to at most 64 KiB.
const maxUnmeasuredBytes = 2 * (64 << 10) / limits.DecodedMessageBytes

// RequestSize describes a received request. It is zero for a frame of commands, and for a request that
// was not read from a gRPC connection.
type RequestSize struct {
	EncodedBytes int
	// DecodedBytes estimates the message's memory. It is EncodedBytes for a short request.
	DecodedBytes int
}

// ReceiveRequest calls receive, the decode function of the call in ctx, for message. If the request is
// malformed or exceeds a limit it returns INVALID or LIMIT, where gRPC would respond with INTERNAL.
func ReceiveRequest(ctx context.Context, receive func(any) error, message any) (RequestSize, error) {
	if grpc.ServerTransportStreamFromContext(ctx) == nil {
		return RequestSize{}, receive(message)
	}
	target := &decodeTarget{message: message}
	if err := receive(target); err != nil {
		return RequestSize{}, err
	}
	return target.size, target.err
}

// decodeTarget carries the result of decoding past gRPC, which ends a call at any error from its codec.
type decodeTarget struct {
	message any
	size    RequestSize
	err     error
}

// serverCodec adds decodeTarget to codec.
type serverCodec struct{ codec }

func (c serverCodec) Unmarshal(data mem.BufferSlice, message any) error {
	target, isTarget := message.(*decodeTarget)
	if !isTarget {
		return c.codec.Unmarshal(data, message)
	}
	target.err = c.codec.Unmarshal(data, target.message)
	if target.err != nil && errs.GetCode(target.err) == pb.Code_CODE_UNSPECIFIED {
		target.err = errs.New(pb.Code_INVALID, "the request is not this method's protobuf message: %v", target.err)
	}
	if _, isFrame := target.message.(ClientCommands); target.err == nil && !isFrame {
		target.size = measureRequest(data, target.message.(proto.Message))
	}
	return nil
}

// measureRequest requires that data has been decoded into message.
func measureRequest(data mem.BufferSlice, message proto.Message) RequestSize {
	size := RequestSize{EncodedBytes: data.Len(), DecodedBytes: data.Len()}
	if size.EncodedBytes > maxUnmeasuredBytes {
		buffer := data.MaterializeToBuffer(mem.DefaultBufferPool())
		defer buffer.Free()
		scanner := newRequestScanner(size.EncodedBytes, limits.MaxListLength)
		_ = scanner.scanMessage(buffer.ReadOnlyData(), message.ProtoReflect().Descriptor()) // the codec has enforced the limits
		size.DecodedBytes += scanner.decodedBytes
	}
	return size
}
