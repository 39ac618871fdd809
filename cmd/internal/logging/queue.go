// Package logging provides a non-blocking logger for server processes. Lines pass through a rate
// limiter and a bounded queue; excess lines are dropped and counted.
package logging

import (
	"bytes"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxQueuedBytes bounds the size of queued lines, including the one being written.
	maxQueuedBytes = 1 << 20
	flushTimeout   = time.Second
)

// Queue is an io.Writer that never blocks. Each Write must be whole lines, and
// is queued or dropped as a unit.
type Queue struct {
	output  io.Writer
	stopped chan struct{} // closed when writeLines returns

	overflowCount, writeErrorCount atomic.Uint64

	mu          sync.Mutex
	changed     sync.Cond
	lines       [][]byte
	queuedBytes int
	closed      bool
}

// NewQueue returns a Queue that writes to output. It must be closed.
func NewQueue(output io.Writer) *Queue {
	q := &Queue{output: output, stopped: make(chan struct{})}
	q.changed.L = &q.mu
	go q.writeLines()
	return q
}

// Write queues a copy of line, or drops it. It never fails.
func (q *Queue) Write(line []byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed || q.queuedBytes+len(line) > maxQueuedBytes {
		q.overflowCount.Add(1)
		return len(line), nil
	}
	q.lines = append(q.lines, bytes.Clone(line))
	q.queuedBytes += len(line)
	q.changed.Signal()
	return len(line), nil
}

// writeLines calls q.output.Write once per line, so that lines do not interleave on a pipe that
// other processes share.
func (q *Queue) writeLines() {
	defer close(q.stopped)
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.lines) > 0 || !q.closed {
		if len(q.lines) == 0 {
			q.changed.Wait()
			continue
		}
		line := q.lines[0]
		q.lines[0], q.lines = nil, q.lines[1:]
		q.mu.Unlock()
		if _, err := q.output.Write(line); err != nil {
			q.writeErrorCount.Add(1)
		}
		q.mu.Lock()
		q.queuedBytes -= len(line)
	}
}

// Close waits at most flushTimeout for the queued lines to be written. A write that is still blocked
// is abandoned.
func (q *Queue) Close() {
	q.mu.Lock()
	q.closed = true
	q.changed.Signal()
	q.mu.Unlock()
	select {
	case <-q.stopped:
	case <-time.After(flushTimeout):
	}
}
