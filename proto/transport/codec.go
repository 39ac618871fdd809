package transport

import (
	"sync"

	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// frame is a message with generated codecs.
type frame interface {
	SizeVT() int
	MarshalToSizedBufferVT([]byte) (int, error)
	UnmarshalVT([]byte) error
}

// codec is gRPC's protobuf codec, except that stream frames use generated code. That code does not
// validate UTF-8; package limits validates every string that a command can store.
type codec struct{ encoding.CodecV2 }

var frameCodec = codec{encoding.GetCodecV2(proto.Name)}

// GetCodec returns the codec of every connection and server.
func GetCodec() encoding.CodecV2 { return frameCodec }

// ClientCommands is a frame from a client, whose lengths the codec checks before decoding it. A
// gateway's frames are not checked: they merge many clients' valid commands, and rejecting one would
// end the stream that those clients share.
type ClientCommands struct{ *pb.Commands }

// getGatewayRequests returns the set of the Gateway service's unary and server-streaming request types.
// It is lazy, because decoding the service's descriptor would delay the start of every command.
var getGatewayRequests = sync.OnceValue(listGatewayRequests)

func listGatewayRequests() map[protoreflect.FullName]bool {
	names := map[protoreflect.FullName]bool{}
	methods := pb.File_doyen_v1_gateway_proto.Services().ByName("Gateway").Methods()
	for i := range methods.Len() {
		names[methods.Get(i).Input().FullName()] = !methods.Get(i).IsStreamingClient()
	}
	return names
}

// checkClientMessage applies checkRequest to data if message has a type that clients send.
func checkClientMessage(data []byte, message any) error {
	switch message := message.(type) {
	case ClientCommands:
		return checkRequest(data, message.ProtoReflect().Descriptor(), limits.MaxFrameCommands)
	case protoreflect.ProtoMessage:
		if descriptor := message.ProtoReflect().Descriptor(); getGatewayRequests()[descriptor.FullName()] {
			return checkRequest(data, descriptor, limits.MaxListLength)
		}
	}
	return nil
}

func asFrame(message any) frame {
	switch message.(type) {
	case ClientCommands, *pb.Commands, *pb.Replies, *pb.Update:
		return message.(frame)
	}
	return nil
}

func (c codec) Marshal(message any) (mem.BufferSlice, error) {
	switch m := message.(type) {
	case SharedMessage:
		data, err := m.Encode(Protobuf, marshalMessage)
		return mem.BufferSlice{mem.SliceBuffer(data)}, err
	case TrackedMessage:
		return m.encode()
	}
	f := asFrame(message)
	if f == nil {
		return c.CodecV2.Marshal(message)
	}
	data := make([]byte, f.SizeVT())
	_, err := f.MarshalToSizedBufferVT(data)
	return mem.BufferSlice{mem.SliceBuffer(data)}, err
}

func (c codec) Unmarshal(data mem.BufferSlice, message any) error {
	buffer := data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer buffer.Free()
	if buffer.Len() > maxUncheckedBytes {
		if err := checkClientMessage(buffer.ReadOnlyData(), message); err != nil {
			return err
		}
	}
	if f := asFrame(message); f != nil {
		return f.UnmarshalVT(buffer.ReadOnlyData())
	}
	return c.CodecV2.Unmarshal(mem.BufferSlice{buffer}, message)
}
