//go:build linux

package main

import (
	"context"
	"runtime"
	"sync"

	"github.com/doyen/doyen/proto/batch"
)

// floorBatcher concatenates the records that arrive while its consumer is busy. Each caller has at
// most one record in flight, which bounds the buffer.
type floorBatcher struct {
	ready chan struct{}

	mu      sync.Mutex
	pending floorMessage
}

func newFloorBatcher() *floorBatcher { return &floorBatcher{ready: make(chan struct{}, 1)} }

// put is a floorHandler that copies message. It never fails.
func (b *floorBatcher) put(message floorMessage) error {
	b.mu.Lock()
	b.pending = append(b.pending, message...)
	b.mu.Unlock()
	batch.SendSignal(b.ready)
	return nil
}

// flushBatches calls flush with all pending records, until flush fails or ctx ends.
func (b *floorBatcher) flushBatches(ctx context.Context, flush floorHandler) error {
	for message := floorMessage(nil); ; {
		select {
		case <-b.ready:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		runtime.Gosched() // Runnable producers add to this batch.
		b.mu.Lock()
		message, b.pending = b.pending, message[:0]
		b.mu.Unlock()
		if len(message) > 0 {
			if err := flush(message); err != nil {
				return err
			}
		}
	}
}

// floorMultiplexer is a gateway that merges its clients' records onto one connection to the leader.
type floorMultiplexer struct {
	requests *floorBatcher
	ctx      context.Context // ends when the connection to the leader fails

	mu      sync.Mutex
	clients []floorConn // by connection index; append-only
}

// startFloorMultiplexer starts two goroutines, which run until ctx ends or the process exits.
func startFloorMultiplexer(ctx context.Context, leader floorConn) *floorMultiplexer {
	ctx, cancel := context.WithCancelCause(ctx)
	m := &floorMultiplexer{requests: newFloorBatcher(), ctx: ctx}
	go func() { cancel(m.requests.flushBatches(ctx, leader.send)) }()
	go func() { cancel(m.routeReplies(leader)) }()
	return m
}

func (m *floorMultiplexer) serveClient(client floorConn) error {
	m.mu.Lock()
	connectionIndex := len(m.clients)
	m.clients = append(m.clients, client)
	m.mu.Unlock()
	results := make(chan error, 1)
	go func() {
		results <- forEachMessage(client, func(message floorMessage) error {
			for request := range splitRecords(message) {
				request.setConnectionIndex(connectionIndex)
			}
			return m.requests.put(message)
		})
	}()
	select {
	case err := <-results:
		return err
	case <-m.ctx.Done():
		return context.Cause(m.ctx)
	}
}

// routeReplies sends each client one message for each message of the leader that has its replies.
func (m *floorMultiplexer) routeReplies(leader floorConn) error {
	var staged []floorMessage // by connection index
	return forEachMessage(leader, func(replies floorMessage) error {
		m.mu.Lock()
		clients := m.clients
		m.mu.Unlock()
		staged = append(staged, make([]floorMessage, len(clients)-len(staged))...)
		for reply := range splitRecords(replies) {
			index := reply.getConnectionIndex()
			staged[index] = append(staged[index], reply...)
		}
		for index, message := range staged {
			if len(message) == 0 {
				continue
			}
			if err := clients[index].send(message); err != nil {
				return err
			}
			staged[index] = message[:0]
		}
		return nil
	})
}
