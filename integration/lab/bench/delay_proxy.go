//go:build linux

package main

import (
	"bytes"
	"context"
	"net"
	"time"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/transport"
)

// A proxy direction buffers up to 1 GiB, so the endpoints' flow control limits throughput, not the proxy.
const proxyChunkBytes, proxyChunkCount = 64 << 10, 16 << 10

// startDelayProxy forwards TCP connections to target until the trial ends, and adds half of roundTrip
// in each direction. It calls onAccept for each connection.
func startDelayProxy(t *trial, target string, roundTrip time.Duration, onAccept func()) net.Listener {
	listener, err := net.Listen("tcp", procs.ReserveAddr(t))
	t.requireNoError(err)
	context.AfterFunc(t.ctx, func() { listener.Close() })
	t.goroutines.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			onAccept()
			t.goroutines.Go(func() { forwardConnection(t.ctx, conn, target, roundTrip) })
		}
	})
	return listener
}

func forwardConnection(ctx context.Context, downstream net.Conn, target string, roundTrip time.Duration) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { downstream.Close() })
	leasetime.Sleep(ctx, roundTrip) // the TCP handshake
	upstream, err := transport.System{}.Dial(ctx, target)
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { upstream.Close() })
	conns := [2]net.Conn{downstream, upstream}
	runConcurrently(2, func(i int) { copyWithDelay(ctx, cancel, conns[i], conns[1-i], roundTrip/2) })
}

// copyWithDelay writes each chunk of source to destination, delay after reading it. It calls
// closeBoth after the last chunk or a write error.
func copyWithDelay(ctx context.Context, closeBoth func(), destination, source net.Conn, delay time.Duration) {
	type chunk struct {
		data  []byte // nil at the end of source
		dueAt time.Time
	}
	chunks := make(chan chunk, proxyChunkCount)
	go func() {
		defer close(chunks)
		buffer := make([]byte, proxyChunkBytes)
		for {
			byteCount, err := source.Read(buffer)
			if err != nil {
				chunks <- chunk{nil, time.Now().Add(delay)}
				return
			}
			chunks <- chunk{bytes.Clone(buffer[:byteCount]), time.Now().Add(delay)}
		}
	}()
	// The loop always drains chunks, so it also waits for the reader.
	for c := range chunks {
		// The connections close asynchronously, so a write after cancellation could arrive early.
		if !leasetime.Sleep(ctx, time.Until(c.dueAt)) {
			continue
		}
		if _, err := destination.Write(c.data); err != nil || c.data == nil {
			closeBoth()
		}
	}
}
