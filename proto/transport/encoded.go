package transport

import (
	"runtime"
	"sync"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
)

// Encoding is a wire format.
type Encoding int

// The wire formats of the API.
const (
	Protobuf Encoding = iota
	JSON
	EncodingCount
)

// SharedMessage is a response that many streams send, and that caches its encodings. A stream
// handler may send it instead of a protobuf message.
type SharedMessage interface {
	// Encode returns the cached bytes for encoding, or else the result of marshal. The caller must
	// not modify them.
	Encode(encoding Encoding, marshal func(proto.Message) ([]byte, error)) ([]byte, error)
}

// TrackedMessage is a response whose encoding is accounted for until gRPC has written it. gRPC
// queues a unary response without a limit if the client does not read.
type TrackedMessage struct {
	Message proto.Message
	// OnEncoded receives the encoded size, and returns a function that is called once, when gRPC has
	// released the bytes.
	OnEncoded func(size int) (release func())
}

func (m TrackedMessage) encode() (mem.BufferSlice, error) {
	data, err := marshalMessage(m.Message)
	if err != nil || mem.IsBelowBufferPoolingThreshold(cap(data)) { // gRPC does not report the release of a small buffer
		return mem.BufferSlice{mem.SliceBuffer(data)}, err
	}
	release := sync.OnceFunc(m.OnEncoded(len(data)))
	// gRPC does not free every queued buffer when a connection closes.
	cleanup := runtime.AddCleanup(&data[0], func(release func()) { release() }, release)
	return mem.BufferSlice{mem.NewBuffer(&data, releasePool{release: func() { cleanup.Stop(); release() }})}, nil
}

// releasePool is a mem.BufferPool that reports the release of one buffer.
type releasePool struct {
	mem.NopBufferPool
	release func()
}

func (p releasePool) Put(*[]byte) { p.release() }

// marshalMessage uses message's generated codec, if it has one.
func marshalMessage(message proto.Message) ([]byte, error) {
	if generated, ok := message.(interface{ MarshalVT() ([]byte, error) }); ok {
		return generated.MarshalVT()
	}
	return proto.Marshal(message)
}
