package gossip

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"sync"
	"time"
)

// Cause is the reason that input was dropped. The values are metric labels.
type Cause string

// The values of Cause.
const (
	Foreign   Cause = "foreign"   // from another cluster, or not Doyen's gossip protocol
	WrongKey  Cause = "wrong_key" // no key decrypts it, or only one side encrypts
	Malformed Cause = "garbled"
	Oversized Cause = "oversized"
	Overload  Cause = "overload" // more than maxInboundStreams concurrent streams
)

const warningInterval = time.Minute

// dropError is the reason for dropping a packet or a stream.
type dropError struct {
	error
	cause Cause
}

func newDropError(cause Cause, format string, args ...any) error {
	return &dropError{fmt.Errorf(format, args...), cause}
}

// dropCounter counts dropped input, and logs each Cause at most once per warningInterval.
type dropCounter struct {
	log *slog.Logger

	mu              sync.Mutex
	countByCause    map[Cause]uint64
	lastWarningTime map[Cause]time.Time
}

func newDropCounter(log *slog.Logger) *dropCounter {
	return &dropCounter{
		log:             log,
		countByCause:    map[Cause]uint64{Foreign: 0, WrongKey: 0, Malformed: 0, Oversized: 0, Overload: 0},
		lastWarningTime: make(map[Cause]time.Time),
	}
}

// recordDrop counts err and returns true if it is a dropError.
func (d *dropCounter) recordDrop(from net.Addr, err error) bool {
	r, ok := errors.AsType[*dropError](err)
	if !ok {
		return false
	}
	d.mu.Lock()
	d.countByCause[r.cause]++
	warn := time.Since(d.lastWarningTime[r.cause]) >= warningInterval
	if warn {
		d.lastWarningTime[r.cause] = time.Now()
	}
	d.mu.Unlock()
	if warn {
		d.log.Warn("dropping gossip", "from", from.String(), "cause", r.cause, "error", r.Error())
	}
	return true
}

func (d *dropCounter) getCounts() map[Cause]uint64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return maps.Clone(d.countByCause)
}
