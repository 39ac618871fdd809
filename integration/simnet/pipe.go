package simnet

import (
	"net/netip"
	"sync"
	"time"
)

// windowBytes is how many bytes may be written and not yet read before Write blocks.
const windowBytes = 256 << 10

type segmentKind uint8

const (
	segmentData segmentKind = iota
	segmentEnd
	segmentReset
)

type segment struct {
	kind segmentKind
	data []byte
	due  time.Time
}

// pipe is one direction of a connection. Segments arrive in the order sent: a segment that is due
// still waits for all earlier segments.
type pipe struct {
	from, to      *conn
	inFlight      []segment
	received      [][]byte
	bufferedBytes int  // bytes in inFlight and received
	ended         bool // the sender's close has arrived

	readable, writable sync.Cond

	isWaiting     bool // listed in Network.blockedPipes
	isTimerActive bool // timer will call deliverDue
	timer         *time.Timer
}

func newPipe(from, to *conn) *pipe {
	mu := &from.host.net.mu
	return &pipe{from: from, to: to, readable: sync.Cond{L: mu}, writable: sync.Cond{L: mu}}
}

func (p *pipe) sendSegment(kind segmentKind, data []byte) {
	due := time.Now().Add(p.from.host.net.sampleSegmentDelay(p.from.host.ip, p.to.host.ip))
	p.inFlight = append(p.inFlight, segment{kind, data, due})
	p.bufferedBytes += len(data)
	p.from.host.traffic.Sent += int64(len(data))
	p.deliverDue()
}

// deliverDue delivers the segments that are due, and schedules itself for the rest.
func (p *pipe) deliverDue() {
	n := p.from.host.net
	for len(p.inFlight) > 0 && !p.isWaiting && !p.isTimerActive {
		if p.isBlocked() {
			p.isWaiting = true
			n.blockedPipes = append(n.blockedPipes, p)
		} else if d := time.Until(p.inFlight[0].due); d > 0 {
			p.startTimer(d)
		} else {
			p.deliverSegment(popFront(&p.inFlight))
		}
	}
}

func (p *pipe) isBlocked() bool {
	a, b := p.from.host, p.to.host
	return a.paused || b.paused ||
		a.net.isBlocked(netip.AddrPortFrom(a.ip, p.from.local.Port()), netip.AddrPortFrom(b.ip, p.to.local.Port()))
}

func (p *pipe) startTimer(d time.Duration) {
	p.isTimerActive = true
	if p.timer != nil {
		p.timer.Reset(d)
		return
	}
	p.timer = time.AfterFunc(d, func() {
		p.readable.L.Lock()
		defer p.readable.L.Unlock()
		p.isTimerActive = false
		p.deliverDue()
	})
}

func (p *pipe) deliverSegment(s segment) {
	switch {
	case s.kind == segmentReset:
		p.to.receiveReset()
	case s.kind == segmentEnd:
		p.ended = true
	case p.to.closed || p.to.reset:
		p.bufferedBytes -= len(s.data)
		p.to.out.sendSegment(segmentReset, nil)
	default:
		p.received = append(p.received, s.data)
		p.to.host.traffic.Received += int64(len(s.data))
	}
	p.readable.Broadcast()
}

// readInto moves received bytes into b.
func (p *pipe) readInto(b []byte) int {
	n := 0
	for n < len(b) && len(p.received) > 0 {
		copied := copy(b[n:], p.received[0])
		n += copied
		p.received[0] = p.received[0][copied:]
		if len(p.received[0]) == 0 {
			popFront(&p.received)
		}
	}
	p.bufferedBytes -= n
	p.writable.Broadcast()
	return n
}

func (p *pipe) dropInFlight() {
	for _, s := range p.inFlight {
		p.bufferedBytes -= len(s.data)
	}
	p.inFlight = nil
}

// popFront removes and returns the head of queue. An emptied queue keeps its last slot, so the common
// case of one item at a time does not allocate.
func popFront[T any](queue *[]T) T {
	q := *queue
	head := q[0]
	clear(q[:1])
	if len(q) == 1 {
		*queue = q[:0]
	} else {
		*queue = q[1:]
	}
	return head
}
