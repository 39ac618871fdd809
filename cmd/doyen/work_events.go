package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/resource"
)

// eventTimeLayout is RFC 3339 with nine fractional digits, so that timestamps sort lexicographically.
const eventTimeLayout = "2006-01-02T15:04:05.000000000Z07:00"

type workEvent struct {
	Event      string         `json:"event"`
	Partition  int            `json:"partition"`
	Name       string         `json:"name,omitempty"`
	Epoch      resource.Epoch `json:"epoch,omitempty"`
	GroupEpoch resource.Epoch `json:"group_epoch,omitempty"`
	Rewound    bool           `json:"rewound,omitempty"`
	Other      string         `json:"other,omitempty"`
	Kept       *bool          `json:"kept,omitempty"`
	Overlap    string         `json:"overlap,omitempty"`
	Time       string         `json:"time"`

	Report           string `json:"report,omitempty"`
	WinnerCheckpoint []byte `json:"winner_checkpoint,omitempty"`
	LoserCheckpoint  []byte `json:"loser_checkpoint,omitempty"`
}

// eventWriter prints a worker's ownership changes as JSON lines.
type eventWriter struct {
	onWriteError func() // called when a line cannot be written

	mu  sync.Mutex
	out *json.Encoder
	err error
}

func newEventWriter(out io.Writer, onWriteError func()) *eventWriter {
	// Catch SIGPIPE, so that a closed reader causes a hand-off instead of an exit without release.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	return &eventWriter{out: json.NewEncoder(out), onWriteError: onWriteError}
}

func (w *eventWriter) writeEvent(event workEvent, timestamp time.Time) {
	event.Time = timestamp.UTC().Format(eventTimeLayout)
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.out.Encode(event); err != nil {
		w.err = err
		w.onWriteError()
	}
}

func (w *eventWriter) getError() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err == nil || errors.Is(w.err, syscall.EPIPE) {
		return nil
	}
	return fmt.Errorf("left the group, because its events cannot be printed: %w", w.err)
}

// reportOwnership prints the start and end of one ownership interval. Each timestamp is read before
// ownership is checked, so it lies within the interval even if the process pauses. The lease is
// released only after the function returns.
func (w *eventWriter) reportOwnership(ctx context.Context, owned ownedPartition) error {
	start := time.Now()
	if !owned.Ended().IsZero() {
		return nil
	}
	event := workEvent{Event: "acquired", Partition: owned.partition, Name: owned.name, Epoch: owned.epoch, GroupEpoch: owned.groupEpoch, Rewound: owned.rewound}
	w.writeEvent(event, start)
	<-ctx.Done()
	timestamp := time.Now()
	event.Event = "released"
	if ended := owned.Ended(); !ended.IsZero() {
		event.Event, timestamp = "lost", ended
	}
	w.writeEvent(event, timestamp)
	return nil
}

func (w *eventWriter) writeMerge(m client.Merge) {
	overlap := m.Overlap.Round(time.Millisecond).String()
	w.writeEvent(workEvent{
		Event: "merged", Partition: m.Partition, Name: m.Name, Other: m.Other, Kept: &m.Kept, Overlap: overlap,
		Report: m.ReportID, WinnerCheckpoint: m.WinnerCheckpoint, LoserCheckpoint: m.LoserCheckpoint,
	}, time.Now())
}
