package routing

import (
	"fmt"
	"io"
	"net/http"
	"sync"
)

// maxReplayBytes is how much of a body without GetBody is kept for a retry. It is also how much of
// an unread body a net/http server discards; after more, it closes the connection.
const maxReplayBytes = 256 << 10

var errBodyNotReplayable = fmt.Errorf("more than %d bytes were read from it; set Request.GetBody, or Transport.ExpectContinueTimeout", maxReplayBytes)

// bodySource supplies a request's body to each attempt.
type bodySource interface {
	// openReader returns the body from its start. The caller must close it.
	openReader() (io.ReadCloser, error)
	// release declares that there is no further attempt.
	release()
}

func newBodySource(request *http.Request) bodySource {
	switch {
	case request.Body == nil || request.Body == http.NoBody:
		return &reopenedBody{getBody: func() (io.ReadCloser, error) { return http.NoBody, nil }}
	case request.GetBody != nil:
		return &reopenedBody{unread: request.Body, getBody: request.GetBody}
	}
	return &recordedBody{source: request.Body, readSlot: make(chan struct{}, 1), referenceCount: 1}
}

// reopenedBody is a body that its request can produce again.
type reopenedBody struct {
	unread  io.ReadCloser // the request's own body, until an attempt takes it
	getBody func() (io.ReadCloser, error)
}

func (b *reopenedBody) openReader() (io.ReadCloser, error) {
	if body := b.unread; body != nil {
		b.unread = nil
		return body, nil
	}
	return b.getBody()
}

func (b *reopenedBody) release() {
	if b.unread != nil {
		b.unread.Close()
	}
}

// recordedBody records a stream as attempts read it, so that it is never read ahead of them. The
// transport may still be reading for a refused attempt when the next one starts.
type recordedBody struct {
	source   io.ReadCloser
	readSlot chan struct{} // full during a reader's Read; a mutex would stop synctest's clock

	mu             sync.Mutex
	recorded       []byte // the source's bytes from discardedBytes on
	discardedBytes int
	sourceErr      error
	current        *recordedReader
	referenceCount int // the open readers, plus 1 until release
}

// recordedReader is one attempt's position in a recordedBody.
type recordedReader struct {
	body      *recordedBody
	offset    int
	closeOnce sync.Once
}

func (b *recordedBody) openReader() (io.ReadCloser, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.discardedBytes > 0 {
		return nil, errBodyNotReplayable
	}
	b.referenceCount++
	b.current = &recordedReader{body: b}
	return b.current, nil
}

func (b *recordedBody) release() {
	b.mu.Lock()
	b.referenceCount--
	isUnused := b.referenceCount == 0
	b.mu.Unlock()
	if isUnused {
		b.source.Close()
	}
}

func (r *recordedReader) Read(buffer []byte) (int, error) {
	b := r.body
	b.readSlot <- struct{}{}
	defer func() { <-b.readSlot }()
	if count, err := r.readRecorded(buffer); count > 0 || err != nil {
		return count, err
	}
	count, err := b.source.Read(buffer)
	b.mu.Lock()
	b.recorded, b.sourceErr = append(b.recorded, buffer[:count]...), err
	b.mu.Unlock()
	return r.readRecorded(buffer)
}

// readRecorded returns 0 and nil if the source must be read.
func (r *recordedReader) readRecorded(buffer []byte) (int, error) {
	b := r.body
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.current != r {
		return 0, http.ErrBodyReadAfterClose
	}
	count := copy(buffer, b.recorded[r.offset-b.discardedBytes:])
	r.offset += count
	if r.offset < b.discardedBytes+len(b.recorded) {
		return count, nil
	}
	if r.offset > maxReplayBytes {
		b.recorded, b.discardedBytes = b.recorded[:0], r.offset
	}
	return count, b.sourceErr
}

func (r *recordedReader) Close() error {
	r.closeOnce.Do(r.body.release)
	return nil
}
