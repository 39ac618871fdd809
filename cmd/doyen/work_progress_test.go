package main

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/gateway/client"
)

// fixedOwnership is a lease whose remaining time does not decrease.
type fixedOwnership struct {
	ownership
	remaining time.Duration
}

func (o *fixedOwnership) Remaining() time.Duration { return o.remaining }

func (*fixedOwnership) Heartbeat() {}

func TestChildPartitionMissedDeadlineIsPermanent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newChildPartition(&fixedOwnership{remaining: time.Minute}, 10*time.Second, time.Second)
		time.Sleep(9 * time.Second)
		if err := p.Heartbeat(); err != nil || p.getRemaining() != 11*time.Second {
			t.Fatalf("a timely heartbeat returned %v, and %v remains; expected 11s", err, p.getRemaining())
		}
		time.Sleep(10 * time.Second)
		if err := p.Heartbeat(); !errors.Is(err, client.ErrLost) || !p.hasMissedDeadline() || p.getRemaining() != time.Second {
			t.Errorf("a late heartbeat returned %v, and %v remains; expected ErrLost and 1s", err, p.getRemaining())
		}
	})
}

func TestChildPartitionAfterLossRefusesReports(t *testing.T) {
	p := newChildPartition(new(fixedOwnership), 0, time.Second)
	for _, err := range []error{p.Heartbeat(), p.ReportLoad(1)} {
		if !errors.Is(err, client.ErrLost) {
			t.Errorf("got %v, expected ErrLost", err)
		}
	}
}
