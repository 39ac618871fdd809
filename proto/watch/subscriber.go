package watch

import (
	"context"
	"errors"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
)

// snapshotIntervalPerRow gives the minimum interval between two snapshots of a large table: 250 ms for
// the largest group.
const snapshotIntervalPerRow = 2500 * time.Nanosecond

// ErrSnapshotRequired is returned by Subscriber.OnRevision to receive a snapshot next.
var ErrSnapshotRequired = errors.New("the watcher requires a snapshot")

// Subscriber is one remote watcher of a feed.
type Subscriber struct {
	// OnRevision receives each complete revision or heartbeat.
	OnRevision func(parts []*pb.Update) error
	// OnStale is called after StaleTimeout without a revision or heartbeat, and then every
	// HeartbeatInterval. It may be nil.
	OnStale func() error
	// ThrottleSnapshots delays a large snapshot if the previous one is recent, so that the watchers
	// of a table that changes often still share snapshots.
	ThrottleSnapshots bool
}

// ServeWatcher passes subscriber the updates after request's revision, until ctx ends or a callback fails.
func (f *Feed) ServeWatcher(ctx context.Context, request *pb.WatchRequest, subscriber Subscriber) error {
	cursor := Cursor{incarnation: request.Incarnation, revision: request.Revision}
	var staleTimer *time.Timer
	var staleTimeout <-chan time.Time
	if subscriber.OnStale != nil {
		staleTimer = time.NewTimer(StaleTimeout)
		defer staleTimer.Stop()
		staleTimeout = staleTimer.C
	}
	for {
		if subscriber.ThrottleSnapshots {
			if delay := f.getSnapshotDelay(&cursor); delay > 0 && !leasetime.Sleep(ctx, delay) {
				return context.Cause(ctx)
			}
		}
		changes, wake, _ := f.ReadChanges(&cursor) // a remote watcher detects failure by the missing heartbeats
		for _, parts := range changes {
			err := subscriber.OnRevision(parts)
			if errors.Is(err, ErrSnapshotRequired) {
				cursor, wake = Cursor{}, closedChannel
				break
			}
			if err != nil {
				return err
			}
		}
		if staleTimer != nil && len(changes) > 0 {
			staleTimer.Reset(StaleTimeout)
		}
		select {
		case <-wake:
		case <-staleTimeout:
			if err := subscriber.OnStale(); err != nil {
				return err
			}
			staleTimer.Reset(HeartbeatInterval)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// getSnapshotDelay returns how long cursor must wait before ReadChanges may build a snapshot for it.
func (f *Feed) getSnapshotDelay(cursor *Cursor) time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	rowCount := len(f.table.Holders)
	if f.snapshot != nil || rowCount < LargeRevisionWeight || !f.requiresSnapshot(cursor) {
		return 0
	}
	return time.Until(f.snapshotTime.Add(time.Duration(rowCount) * snapshotIntervalPerRow))
}
