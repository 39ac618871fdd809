package consensus

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/doyen/doyen/proto/leasetime"
)

const (
	// DefaultSnapshotBytes is the log growth that triggers a snapshot, and so approximately the amount that
	// a restart replays.
	DefaultSnapshotBytes = 16 << 20
	// entryOverhead is added to each entry's size, so that many small entries also trigger a snapshot.
	entryOverhead         = 1 << 10
	snapshotRetryInterval = 5 * time.Second
)

// logGrowth measures the log since the last snapshot.
type logGrowth struct {
	entries, bytes, limit atomic.Int64
	limitReached          signal
}

func (g *logGrowth) addEntry(size int) {
	g.entries.Add(1)
	if g.bytes.Add(int64(size+entryOverhead)) >= g.limit.Load() {
		g.limitReached.notify()
	}
}

// runCompaction takes a snapshot and truncates the log whenever its growth reaches the limit. Raft's own
// schedule counts only entries, and runs every few minutes.
func (r *Replica) runCompaction() {
	growth := &r.FSM.growth
	for {
		// Scale limit with the snapshot size, so that snapshot cost stays proportional to the bytes written.
		limit := max(r.cfg.SnapshotBytes, r.Store.Snapshots.getLatestMeta().Size/2)
		growth.limit.Store(limit)
		for growth.bytes.Load() < limit {
			select {
			case <-growth.limitReached:
			case <-r.ctx.Done():
				return
			}
		}
		entries, bytes := growth.entries.Load(), growth.bytes.Load()
		// The trailing entries let a slightly lagging follower catch up without a snapshot.
		err := r.TakeSnapshot(uint64(entries / 2))
		if r.ctx.Err() != nil {
			return
		}
		if err != nil {
			r.metrics.snapshotFailures.Inc()
			r.cfg.Logger.Warn("cannot take a snapshot, so the log keeps growing", "error", err)
			leasetime.Sleep(r.ctx, snapshotRetryInterval)
			continue
		}
		r.metrics.snapshotSuccesses.Inc()
		growth.entries.Add(-entries)
		growth.bytes.Add(-bytes)
	}
}

// TakeSnapshot takes a snapshot and retains trailingCount entries before it. TrailingLogs is otherwise zero,
// because entries before a snapshot installed by the leader may be uncommitted.
func (r *Replica) TakeSnapshot(trailingCount uint64) error {
	setTrailingLogs := func(entries uint64) error {
		config := r.getRaft().ReloadableConfig()
		config.TrailingLogs = entries
		return r.getRaft().ReloadConfig(config)
	}
	if err := setTrailingLogs(trailingCount); err != nil {
		return err
	}
	return errors.Join(r.getRaft().Snapshot().Error(), setTrailingLogs(0))
}
