package consensus

import (
	"errors"
	"slices"
	"sync"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/doyen/doyen/core/internal/journal"
	"github.com/doyen/doyen/core/internal/storage"
)

// The bounds of a journal segment. The entries of at most two segments are in memory.
const minSegmentSize, maxSegmentSize = 64 << 10, 4 << 20

// journaledLog stores entries with one sync, in the journal. When a segment is full, a checkpoint copies its
// entries to Bolt in the background, and then advances the first live generation, which Bolt also stores.
//
// The journal holds only appends, and an entry is deleted from Bolt only when no live segment holds it.
// Copying the live segments to Bolt is therefore idempotent, and is all that recovery does.
//
// The journal is created by the first append. It is retired by a clean stop, or by recovery. In between, the
// identity file has storage.JournalLayout, which releases without a journal refuse.
type journaledLog struct {
	disk        *storage.Disk
	bolt        *raftboltdb.BoltStore
	options     StoreOptions
	identity    storage.Identity
	segmentSize int
	recovery    *checkpoint // retires the journal of the previous run

	// writerLock guards writer. It is a channel because synctest's clock stops while a goroutine waits for a mutex.
	writerLock chan struct{}
	writer     *journal.Writer // nil before the first append
	isCreated  bool            // createJournal has succeeded
	// hasJournal is true if the identity file may have storage.JournalLayout, and unusedGeneration is above
	// that of every record. They belong to recovery until it ends, then to the holder of writerLock.
	hasJournal       bool
	unusedGeneration uint64

	mu               sync.Mutex
	journaled        []*raft.Log // the entries of the live segments; elements are never overwritten
	latestCheckpoint *checkpoint
}

// checkpoint is a background copy of journaled entries to Bolt. At most one is in progress.
type checkpoint struct {
	done chan struct{}
	err  error // storage.ErrStopped or nil
}

func (c *checkpoint) wait() error {
	<-c.done
	return c.err
}

// writeFunc runs one write to the disk.
type writeFunc func(operation func() error) error

// newJournaledLog starts the recovery of recovered, unless it is nil. Recovery is asynchronous, so that a core
// starts on a full disk.
func newJournaledLog(disk *storage.Disk, bolt *raftboltdb.BoltStore, o StoreOptions, identity storage.Identity, recovered *recoveredJournal) *journaledLog {
	j := &journaledLog{
		disk: disk, bolt: bolt, options: o, identity: identity, writerLock: make(chan struct{}, 1),
		// A segment is smaller than the log that compaction retains, so compaction rarely forces a checkpoint.
		segmentSize: int(min(max(o.SnapshotBytes/4, minSegmentSize), maxSegmentSize)),
	}
	if recovered != nil {
		j.hasJournal, j.unusedGeneration, j.journaled = true, recovered.firstGeneration+2, recovered.entries
	}
	j.recovery = j.startCheckpoint(func(entries []*raft.Log) error { return j.retireJournal(disk.Write, entries) })
	return j
}

// getView returns a view that stays complete during a checkpoint, since entries move only towards Bolt.
func (j *journaledLog) getView() logView {
	j.mu.Lock()
	defer j.mu.Unlock()
	return logView{j.bolt, j.journaled}
}

func (j *journaledLog) getLatestCheckpoint() *checkpoint {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.latestCheckpoint
}

// appendEntries returns when entries are synced. A batch that exceeds a segment is split into several records.
func (j *journaledLog) appendEntries(entries []*raft.Log) error {
	j.writerLock <- struct{}{}
	defer func() { <-j.writerLock }()
	if err := j.recovery.wait(); err != nil {
		return err
	}
	for len(entries) > 0 {
		count, size := 1, computeEncodedSize(entries[0])
		for ; count < len(entries) && size+computeEncodedSize(entries[count]) <= j.segmentSize-journal.BlockSize; count++ {
			size += computeEncodedSize(entries[count])
		}
		if err := j.appendRecord(entries[:count], size); err != nil {
			return err
		}
		entries = entries[count:]
	}
	return nil
}

func (j *journaledLog) appendRecord(entries []*raft.Log, size int) error {
	if journaled := j.getView().journaled; len(journaled) > 0 && entries[0].Index <= journaled[len(journaled)-1].Index {
		// The indexes in the journal must increase, so an overwrite first empties it.
		if err := errors.Join(j.rotateSegment(), j.getLatestCheckpoint().wait()); err != nil {
			return err
		}
	}
	if j.writer != nil && !j.writer.HasCapacity(size) {
		if err := j.rotateSegment(); err != nil {
			return err
		}
	}
	err := j.disk.Write(func() error {
		if !j.isCreated {
			if err := j.createJournal(); err != nil {
				return err
			}
		}
		return j.writer.Append(func(b []byte) []byte { return appendEncodedEntries(b, entries) })
	})
	if err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.journaled = append(j.journaled, entries...)
	return nil
}

// createJournal changes the identity file last, because its layout requires the files and the generation.
// A retry keeps the files, because a failed change of the identity file may be durable.
func (j *journaledLog) createJournal() (err error) {
	if j.writer == nil {
		if j.writer, err = journal.Create(j.options.FileSystem, j.options.Path, j.segmentSize); err != nil {
			return err
		}
	}
	if err := j.saveGeneration(j.writer.Generation()); err != nil {
		return err
	}
	j.hasJournal, j.unusedGeneration = true, j.writer.Generation()+1
	err = j.identity.Save(j.options.FileSystem, j.options.Path, storage.JournalLayout)
	j.isCreated = err == nil
	return err
}

func (j *journaledLog) saveGeneration(generation uint64) error {
	return j.bolt.Set(storage.JournalGenerationKey, storage.EncodeGeneration(generation))
}

// rotateSegment waits until the other file is reusable, then starts a checkpoint of the current segment, if
// that has entries. The caller holds writerLock.
func (j *journaledLog) rotateSegment() error {
	if err := j.getLatestCheckpoint().wait(); err != nil || len(j.getView().journaled) == 0 {
		return err
	}
	j.writer.Rotate()
	generation := j.writer.Generation()
	j.unusedGeneration = generation + 1
	j.startCheckpoint(func(entries []*raft.Log) error { return j.saveEntries(j.disk.Write, entries, generation) })
	return nil
}

// startCheckpoint passes the journaled entries to save in a new goroutine, and removes them if it succeeds.
func (j *journaledLog) startCheckpoint(save func([]*raft.Log) error) *checkpoint {
	j.mu.Lock()
	defer j.mu.Unlock()
	c, entries := &checkpoint{done: make(chan struct{})}, j.journaled
	j.latestCheckpoint = c
	go func() {
		defer close(c.done)
		if c.err = save(entries); c.err == nil {
			j.mu.Lock()
			defer j.mu.Unlock()
			j.journaled = slices.Clone(j.journaled[len(entries):])
		}
	}()
	return c
}

// saveEntries copies entries to Bolt, and then makes firstGeneration the first live generation.
func (j *journaledLog) saveEntries(write writeFunc, entries []*raft.Log, firstGeneration uint64) error {
	if len(entries) > 0 {
		checksummed := addChecksums(entries)
		if err := write(func() error { return j.bolt.StoreLogs(checksummed) }); err != nil {
			return err
		}
	}
	return write(func() error { return j.saveGeneration(firstGeneration) })
}

// retireJournal leaves the whole log in Bolt, in a directory that a release without a journal can open.
func (j *journaledLog) retireJournal(write writeFunc, entries []*raft.Log) error {
	if !j.hasJournal {
		return nil
	}
	if err := j.saveEntries(write, entries, j.unusedGeneration); err != nil {
		return err
	}
	return write(func() error {
		if err := j.identity.Save(j.options.FileSystem, j.options.Path, storage.BoltLayout); err != nil {
			return err
		}
		j.hasJournal = false
		return journal.Remove(j.options.FileSystem, j.options.Path)
	})
}

// deleteRange removes the entries from first to last, inclusive. Appends continue meanwhile.
func (j *journaledLog) deleteRange(first, last uint64) error {
	isJournaled := func() bool {
		journaled := j.getView().journaled
		return len(journaled) > 0 && journaled[0].Index <= last
	}
	for isJournaled() {
		err := j.getLatestCheckpoint().wait()
		if err == nil && isJournaled() {
			j.writerLock <- struct{}{}
			err = j.rotateSegment()
			<-j.writerLock
		}
		if err != nil {
			return err
		}
	}
	return j.disk.Write(func() error { return j.bolt.DeleteRange(first, last) })
}

// closeJournal waits for writes in progress, after the disk has stopped. If shouldRetire returns true,
// it then makes one attempt to retire the journal.
func (j *journaledLog) closeJournal(shouldRetire func() bool) (err error) {
	j.writerLock <- struct{}{}
	defer func() { <-j.writerLock }()
	_ = j.getLatestCheckpoint().wait() // its entries remain journaled after an error
	if j.writer != nil {
		err = j.writer.Close()
	}
	if shouldRetire() {
		err = errors.Join(err, j.retireJournal(j.disk.WriteOnce, j.getView().journaled))
	}
	return err
}
