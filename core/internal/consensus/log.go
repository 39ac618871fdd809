package consensus

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/doyen/doyen/core/internal/storage"
)

// maxPendingEntries bounds the leader's entries that await their sync.
const maxPendingEntries = 256

// Log is raft's log store and stable store. Entries go to a journaledLog, and the term and vote to Bolt.
//
// Raft syncs an entry on the leader before it replicates it. Log overlaps the sync with replication by
// syncing the leader's commands asynchronously. Raft then counts the leader's copy too early, so its commit
// index must be limited by getDurableIndex before it is applied or sent. Every other write first waits for
// the pending entries, and is synced on return.
type Log struct {
	*storage.Disk
	bolt    *raftboltdb.BoltStore
	durable *journaledLog
	path    string
	format  uint32
	// isLeader reports whether raft is the leader. It must be set before raft starts.
	isLeader func() bool
	// stagedVoteTerm is used only by raft's main goroutine, which sets the
	// candidate next and sends no vote until both calls have returned.
	stagedVoteTerm []byte

	mu       sync.Mutex
	appended *sync.Cond  // signalled when pending grows, and by Stop
	flushed  *sync.Cond  // signalled when pending shrinks, and by Stop
	pending  []*raft.Log // consecutive, and newer than every durable entry
	stopped  bool
	// wasWriting is set if Stop interrupted a write. Close may then return after its caller timed out, so it
	// writes no checksum.
	wasWriting bool
	flusher    sync.WaitGroup
}

func newLog(bolt *raftboltdb.BoltStore, o StoreOptions, identity storage.Identity, recovered *recoveredJournal) *Log {
	l := &Log{Disk: storage.NewDisk(o.Path, o.WrapWrite, o.OnWrite), bolt: bolt, path: o.Path, format: o.Format, isLeader: func() bool { return false }}
	l.durable = newJournaledLog(l.Disk, bolt, o, identity, recovered)
	l.appended, l.flushed = sync.NewCond(&l.mu), sync.NewCond(&l.mu)
	l.flusher.Go(l.runFlusher)
	return l
}

func (l *Log) runFlusher() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.stopped {
		batch := l.pending
		if len(batch) == 0 {
			l.appended.Wait()
			continue
		}
		l.mu.Unlock()
		err := l.durable.appendEntries(batch)
		l.mu.Lock()
		if err != nil {
			return
		}
		l.pending = slices.Delete(l.pending, 0, len(batch))
		l.flushed.Broadcast()
	}
}

// getDurableIndex returns the highest index, up to limit, below which no entry is pending.
func (l *Log) getDurableIndex(limit uint64) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.pending) > 0 {
		return min(limit, l.pending[0].Index-1)
	}
	return limit
}

// waitUntilDurable blocks until no entry up to index is pending. It fails only after Stop.
func (l *Log) waitUntilDurable(index uint64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n := len(l.pending); n > 0 {
		index = min(index, l.pending[n-1].Index) // entries appended later must not extend the wait
	}
	for !l.stopped && len(l.pending) > 0 && l.pending[0].Index <= index {
		l.flushed.Wait()
	}
	if l.stopped {
		return storage.ErrStopped
	}
	return nil
}

// waitForFlush waits until every entry stored so far is synced. That includes recovered entries, since the
// previous process may have exited between a write and its sync.
func (l *Log) waitForFlush() error {
	if err := l.durable.recovery.wait(); err != nil {
		return err
	}
	return l.waitUntilDurable(math.MaxUint64)
}

// StoreLog stores one entry.
func (l *Log) StoreLog(entry *raft.Log) error { return l.StoreLogs([]*raft.Log{entry}) }

// StoreLogs stores entries. Raft calls it from the only goroutine that changes its state, so isLeader is
// constant during the call.
func (l *Log) StoreLogs(entries []*raft.Log) error {
	isAsync := l.isLeader()
	for _, entry := range entries {
		if err := checkFormat(decodeMetadata(entry).Format, l.format); err != nil {
			l.Disable(err)
			return err
		}
		// Raft acts on the commit of its internal entry types without calling FSM.Apply.
		isAsync = isAsync && entry.Type == raft.LogCommand
	}
	if !isAsync {
		if err := l.waitForFlush(); err != nil {
			return err
		}
		return l.durable.appendEntries(entries)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.stopped && len(l.pending) >= maxPendingEntries {
		l.flushed.Wait()
	}
	if l.stopped {
		return storage.ErrStopped
	}
	l.pending = append(l.pending, entries...)
	l.appended.Signal()
	return nil
}

// GetLog reads an entry.
func (l *Log) GetLog(index uint64, entry *raft.Log) error {
	l.mu.Lock()
	if n := len(l.pending); n > 0 && l.pending[0].Index <= index && index <= l.pending[n-1].Index {
		*entry = *l.pending[index-l.pending[0].Index]
		l.mu.Unlock()
		return nil
	}
	l.mu.Unlock()
	return l.durable.getView().getEntry(index, entry)
}

// FirstIndex returns the first index in the log, or zero.
func (l *Log) FirstIndex() (uint64, error) { return l.durable.getView().getFirstIndex() }

// LastIndex returns the last index in the log, or zero.
func (l *Log) LastIndex() (uint64, error) {
	if err := l.waitUntilDurable(math.MaxUint64); err != nil {
		return 0, err
	}
	return l.durable.getView().getLastIndex()
}

// DeleteRange removes the entries from first to last, inclusive.
func (l *Log) DeleteRange(first, last uint64) error {
	if err := l.waitUntilDurable(last); err != nil {
		return err
	}
	return l.durable.deleteRange(first, last)
}

// Get reads from the stable store.
func (l *Log) Get(key []byte) ([]byte, error) {
	if bytes.Equal(key, storage.VoteCandidateKey) {
		if vote, err := l.bolt.Get(storage.VoteTermKey); err == nil && len(vote) > 8 {
			return vote[8:], nil
		}
	}
	return l.bolt.Get(key)
}

// GetUint64 reads from the stable store.
func (l *Log) GetUint64(key []byte) (uint64, error) { return l.bolt.GetUint64(key) }

// Set writes to the stable store. A vote's term and candidate are saved atomically,
// as one value under VoteTermKey: the new term stored with the previous candidate would
// grant that candidate a vote with no check of its log. raft-boltdb reads the term
// from the first 8 bytes. VoteCandidateKey is also written, for a downgrade to a format 1 release.
func (l *Log) Set(key, value []byte) error {
	isVote := bytes.Equal(key, storage.VoteCandidateKey)
	if isVote && l.stagedVoteTerm == nil {
		return errors.New("raft set a vote's candidate before its term")
	}
	if err := l.Write(func() error { return l.bolt.Set(key, value) }); err != nil || !isVote {
		return err
	}
	vote := slices.Concat(l.stagedVoteTerm, value)
	l.stagedVoteTerm = nil
	return l.Write(func() error { return l.bolt.Set(storage.VoteTermKey, vote) })
}

// SetUint64 writes to the stable store, or stages a vote's term for Set.
func (l *Log) SetUint64(key []byte, value uint64) error {
	if bytes.Equal(key, storage.VoteTermKey) {
		l.stagedVoteTerm = storage.EncodeUint64(value)
		return nil
	}
	// Raft rewrites its term at startup, which must succeed on a full disk.
	if current, err := l.bolt.GetUint64(key); err == nil && current == value {
		return nil
	}
	err := l.Set(key, storage.EncodeUint64(value))
	if errors.Is(err, storage.ErrStopped) && bytes.Equal(key, storage.TermKey) {
		// Raft panics if it cannot save its term. After Stop it cannot vote, append or send, so the term is
		// irrelevant.
		return nil
	}
	return err
}

// Stop fails every later write, as a crash would. The transport must already be closed. Reads succeed until
// Close.
func (l *Log) Stop() {
	l.Disk.Stop()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopped, l.wasWriting = true, l.wasWriting || l.IsWriting()
	l.appended.Signal()
	l.flushed.Broadcast()
}

// Close waits for any write in progress, moves the journal's entries to Bolt and unlocks the directory.
func (l *Log) Close() error { return l.closeFiles(func() bool { return true }) }

// closeFiles is Close, but leaves the journal as a crash would unless shouldRetireJournal returns true once
// the writes in progress have ended.
func (l *Log) closeFiles(shouldRetireJournal func() bool) error {
	l.Stop()
	l.flusher.Wait()
	err := l.durable.closeJournal(shouldRetireJournal)
	if err != nil {
		err = fmt.Errorf("%w; the latest entries remain in the journal, and the next start recovers them", err)
	}
	if err := errors.Join(err, l.bolt.Close()); err != nil || l.wasWriting {
		return err
	}
	_ = storage.WriteStateChecksum(l.path) // optional; it fails on a full disk
	return nil
}
