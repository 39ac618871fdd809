package consensus

import (
	"io"
	"slices"
	"time"
)

const (
	// writeChunkSize is the unit in which an outgoing call's progress is measured.
	writeChunkSize = 32 << 10
	// A write returns once its data is in a buffer, and blocks until much of that
	// buffer has drained. The deadline allows for up to maxBufferedBytes in
	// transit at minBytesPerSecond.
	maxBufferedBytes  = 4 << 20
	minBytesPerSecond = 128 << 10
	// snapshotReadTimeout is how long an incoming snapshot may deliver no data.
	snapshotReadTimeout = 10 * time.Second
)

// progressConn is an outgoing connection whose deadline applies to progress.
// Raft sets one deadline for a whole call, which a large snapshot or batch on a
// slow link would miss on every attempt. One goroutine uses it at a time.
type progressConn struct {
	*trackedConn
	replyTimeout time.Duration // set by raft; for a snapshot it grows with the size, and covers the restore
	writtenBytes int64         // in the current call
}

// SetDeadline marks the start of a call, and derives replyTimeout from deadline.
func (c *progressConn) SetDeadline(deadline time.Time) error {
	c.replyTimeout, c.writtenBytes = time.Until(deadline), 0
	return c.trackedConn.SetDeadline(deadline)
}

func (c *progressConn) computeDeadline(timeout time.Duration) time.Time {
	return time.Now().Add(timeout + time.Duration(min(c.writtenBytes, maxBufferedBytes))*time.Second/minBytesPerSecond)
}

func (c *progressConn) Write(data []byte) (total int, err error) {
	for chunk := range slices.Chunk(data, writeChunkSize) {
		c.writtenBytes += int64(len(chunk))
		if err := c.SetWriteDeadline(c.computeDeadline(callTimeout)); err != nil {
			return total, err
		}
		n, err := c.trackedConn.Write(chunk)
		total += n
		if err != nil {
			return total, err
		}
	}
	return total, c.SetReadDeadline(c.computeDeadline(c.replyTimeout))
}

// snapshotReader calls abort if a read blocks for snapshotReadTimeout. Raft reads
// a snapshot in its main goroutine with no deadline, so a leader that lost power
// during the transfer would keep this core from voting or following another leader.
type snapshotReader struct {
	io.Reader
	abort func()
}

func (r snapshotReader) Read(data []byte) (int, error) {
	defer time.AfterFunc(snapshotReadTimeout, r.abort).Stop()
	return r.Reader.Read(data)
}
