package httpapi

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

// A body within both of these limits bypasses admission, so no other client can delay it or cause its
// refusal. It costs about as much as the connection's buffers and header.
const (
	smallBodyBytes  = 32 << 10
	smallBodyValues = 2048
)

// A body that is not small must arrive at minBodyBytesPerSecond, with a lag of at most bodyGracePeriod,
// so that a slow sender holds its reservation briefly.
const (
	minBodyBytesPerSecond = 128 << 10
	bodyGracePeriod       = 2 * time.Second
)

// bodyCopyCount covers the copies of each byte: the buffer, the decoder's token, and the field.
const bodyCopyCount = 4

// maxDiscardedBytes limits how much of a rejected body is read.
const maxDiscardedBytes = 2 * limits.MessageBytes

// bodyFailure is the response to a rejected body.
type bodyFailure struct {
	statusCode int
	err        *errs.Error
	isUnread   bool // part of the body has not been read
}

func newOversizedFailure() *bodyFailure {
	return &bodyFailure{http.StatusRequestEntityTooLarge, errs.New(pb.Code_LIMIT, "the body is too large; the limit is %d bytes", limits.MessageBytes), true}
}

// requestBody is a body that has been read and checked.
type requestBody struct {
	bytes.Buffer
	ctx   context.Context
	usage *usage
	shape jsonShape
}

// Close implements io.Closer.
func (*requestBody) Close() error { return nil }

// readBody reads r's body, checks its lengths, and reserves the memory to decode it.
func readBody(w http.ResponseWriter, r *http.Request, usage *usage) (*requestBody, *bodyFailure) {
	body := &requestBody{ctx: r.Context(), usage: usage}
	if r.ContentLength == 0 {
		return body, nil
	}
	data, failure := readBytes(w, r, usage)
	if failure != nil {
		return nil, failure
	}
	data = trimByteOrderMark(data)
	shape, err := scanJSON(data)
	usage.valueCount = shape.valueCount
	if err != nil {
		return nil, &bodyFailure{statusCode: http.StatusBadRequest, err: err}
	}
	if usage.isLarge() || shape.valueCount > smallBodyValues {
		if err := usage.reserveBody(bodyCopyCount*len(data)+shape.estimateDecodingBytes(), len(data), func() []byte { return data }); err != nil {
			return nil, &bodyFailure{statusCode: http.StatusTooManyRequests, err: err}
		}
	}
	body.Buffer, body.shape = *bytes.NewBuffer(data), shape
	return body, nil
}

// readBytes reserves each buffer before allocating it. A chunked body starts in a small one.
func readBytes(w http.ResponseWriter, r *http.Request, usage *usage) ([]byte, *bodyFailure) {
	if r.ContentLength > limits.MessageBytes {
		return nil, newOversizedFailure()
	}
	var data []byte
	reader := newDeadlineReader(w, r)
	readPrefix := func() []byte {
		if data == nil {
			data, _ = io.ReadAll(io.LimitReader(reader, smallBodyBytes)) // the next read repeats any error
		}
		return data
	}
	for size := int(max(r.ContentLength, 512)); ; size = min(4*size, limits.MessageBytes) {
		if reader.isEnabled = size > smallBodyBytes; reader.isEnabled {
			if err := usage.reserveBody(bodyCopyCount*size, max(int(r.ContentLength), len(data)), readPrefix); err != nil {
				return nil, &bodyFailure{http.StatusTooManyRequests, err, true}
			}
			waitStartTime := time.Now()
			_ = usage.readBytes.WaitN(r.Context(), size-len(data)) // fails only if the server is closing, as the read then does
			reader.deadline = reader.deadline.Add(time.Since(waitStartTime))
		}
		data = append(make([]byte, 0, size+1), data...) // the extra byte detects a longer body
		var err error
		for n := 0; err == nil && len(data) <= size; data = data[:len(data)+n] {
			n, err = reader.Read(data[len(data) : size+1])
		}
		switch {
		case len(data) > limits.MessageBytes:
			return nil, newOversizedFailure()
		case errors.Is(err, io.EOF):
			return data, nil
		case errors.Is(err, os.ErrDeadlineExceeded):
			return nil, &bodyFailure{statusCode: http.StatusRequestTimeout, err: errs.New(pb.Code_UNAVAILABLE,
				"the body timed out after %d bytes; send it at %d KiB/s or more", len(data), minBodyBytesPerSecond>>10)}
		case err != nil:
			return nil, &bodyFailure{statusCode: http.StatusBadRequest, err: errs.New(pb.Code_INVALID, "%v", err)}
		}
	}
}

// deadlineReader enforces minBodyBytesPerSecond while isEnabled. The server clears the deadline at the end of the body.
type deadlineReader struct {
	body       io.Reader
	controller *http.ResponseController
	deadline   time.Time
	isEnabled  bool
}

func newDeadlineReader(w http.ResponseWriter, r *http.Request) *deadlineReader {
	return &deadlineReader{r.Body, http.NewResponseController(w), time.Now().Add(bodyGracePeriod), true}
}

func (d *deadlineReader) Read(buffer []byte) (int, error) {
	if d.isEnabled {
		_ = d.controller.SetReadDeadline(d.deadline) // a closed connection fails the read instead
	}
	n, err := d.body.Read(buffer)
	d.deadline = d.deadline.Add(time.Duration(n) * time.Second / minBodyBytesPerSecond)
	return n, err
}

// rejectBody sends failure, and then discards the unread part of the body. Closing the connection at
// once would hide the response from a client that reads only after it has written the whole body.
func rejectBody(w http.ResponseWriter, r *http.Request, failure *bodyFailure) {
	if !failure.isUnread {
		writeError(w, failure.statusCode, failure.err)
		return
	}
	controller := http.NewResponseController(w)
	_ = controller.EnableFullDuplex() // otherwise the server reads the body before it sends the response
	writeError(w, failure.statusCode, failure.err)
	_ = controller.Flush()                             // a closed connection fails the read instead
	abortOnError(discardBody(newDeadlineReader(w, r))) // the rest must not be parsed as a request
}

// discardBuffers has larger buffers than io.Discard, for fewer system calls.
var discardBuffers = sync.Pool{New: func() any { return new([64 << 10]byte) }}

// discardBody reads body to its end, or returns an error after maxDiscardedBytes.
func discardBody(body io.Reader) error {
	buffer := discardBuffers.Get().(*[64 << 10]byte)
	defer discardBuffers.Put(buffer)
	_, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, http.MaxBytesReader(nil, io.NopCloser(body), maxDiscardedBytes), buffer[:])
	return err
}

// decode decodes the body into message, and reduces the reservation to what message retains.
func (b *requestBody) decode(message proto.Message) error {
	if b.shape.valueCount == 0 {
		return nil
	}
	if b.usage.isLarge() {
		if err := b.usage.decoders.Acquire(b.ctx, 1); err != nil {
			return err
		}
		defer b.usage.decoders.Release(1)
	}
	err := protojson.Unmarshal(b.Bytes(), message)
	b.Buffer = bytes.Buffer{}
	if err != nil {
		return newSyntaxError(err)
	}
	if b.usage.isLarge() {
		b.usage.tryResize(min(b.usage.bodyBytes, proto.Size(message)+b.shape.estimateRetainedBytes()))
	}
	return nil
}
