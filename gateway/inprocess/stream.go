package inprocess

import (
	"cmp"
	"context"
	"io"
	"sync"

	"google.golang.org/grpc/metadata"
)

// pipe is the state that the two ends of a stream share.
type pipe struct {
	Config
	ctx         context.Context
	markOpened  func()
	opened      chan struct{} // closed when the handler first sends a header or a message
	closeSend   func()
	requests    chan any
	responses   chan any
	consumed    chan struct{} // with AwaitsReceiver, receives when the caller has finished with the last response
	isConsuming bool          // RecvMsg has returned a response; used only by clientStream
	done        chan struct{}
	err         error // set before done closes
}

func newPipe(ctx context.Context, cfg Config) *pipe {
	p := &pipe{
		Config: cfg, ctx: ctx, opened: make(chan struct{}), requests: make(chan any, 1), responses: make(chan any, 1),
		consumed: make(chan struct{}, 1), done: make(chan struct{}),
	}
	p.markOpened, p.closeSend = sync.OnceFunc(func() { close(p.opened) }), sync.OnceFunc(func() { close(p.requests) })
	return p
}

func (p *pipe) Context() context.Context { return p.ctx }

type clientStream struct{ *pipe }

// SendMsg returns io.EOF if the handler of a bidirectional stream has returned. RecvMsg returns the cause.
func (c clientStream) SendMsg(request any) error {
	request, err := c.Boundary.EncodeRequest(c.ctx, request)
	if err != nil {
		return err
	}
	select {
	case c.requests <- request: // The only request of a server-streaming call always fits.
		return nil
	default:
	}
	select {
	case c.requests <- request:
		return nil
	case <-c.done:
		return io.EOF
	}
}

func (c clientStream) CloseSend() error {
	c.closeSend()
	return nil
}

// Header blocks until the handler sends or returns, so that an early error sets an HTTP status.
func (c clientStream) Header() (metadata.MD, error) {
	select {
	case <-c.opened:
	case <-c.done:
	}
	select {
	case <-c.opened:
		return metadata.MD{}, nil
	default:
		return nil, c.err
	}
}

func (c clientStream) RecvMsg(target any) error {
	if c.isConsuming {
		c.isConsuming = false
		c.consumed <- struct{}{} // never blocks: see serverStream.SendMsg
	}
	var response any
	select {
	case response = <-c.responses:
	case <-c.done:
		if len(c.responses) == 0 {
			return cmp.Or(c.err, io.EOF)
		}
		response = <-c.responses
	}
	c.isConsuming = c.AwaitsReceiver
	return c.Boundary.DecodeResponse(c.ctx, target, response)
}

func (clientStream) Trailer() metadata.MD { return nil }

type serverStream struct{ *pipe }

func (s serverStream) RecvMsg(target any) error {
	select {
	case request, isOpen := <-s.requests:
		if !isOpen {
			return io.EOF
		}
		return s.Boundary.DecodeRequest(target, request)
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
}

func (s serverStream) SendMsg(response any) error {
	s.markOpened()
	if err := s.ctx.Err(); err != nil { // the previous acknowledgement may be unread
		return err
	}
	response, err := s.Boundary.EncodeResponse(response)
	if err != nil {
		return err
	}
	select {
	case s.responses <- response:
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
	if !s.AwaitsReceiver {
		return nil
	}
	select {
	case <-s.consumed:
		return nil
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
}

func (s serverStream) SendHeader(metadata.MD) error {
	s.markOpened()
	return nil
}

func (serverStream) SetHeader(metadata.MD) error { return nil }
func (serverStream) SetTrailer(metadata.MD)      {}
