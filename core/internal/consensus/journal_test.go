package consensus

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"

	"github.com/doyen/doyen/core/internal/journal"
	"github.com/doyen/doyen/core/internal/storage"
)

func killLog(t *testing.T, log *Log) {
	requireNoError(t, log.closeFiles(func() bool { return false }))
}

func storeEach(t *testing.T, log *Log, first, last uint64) {
	for index := first; index <= last; index++ {
		requireNoError(t, log.StoreLog(newCommandEntry(index, 1)))
	}
}

// createCrashedStore returns a directory with entries 1 to 16 in Bolt, and 17 to 20 in the journal.
func createCrashedStore(t *testing.T) string {
	path := t.TempDir()
	opened, err := openStore(newStoreOptions(path))
	requireNoError(t, err)
	storeEach(t, opened.Log, 1, 20)
	requireNoError(t, opened.Log.durable.getLatestCheckpoint().wait())
	killLog(t, opened.Log)
	return path
}

// readBoltState returns what a release without a journal reads: the layout, and the last index in Bolt.
func readBoltState(t *testing.T, path string) (layout int, lastIndex uint64) {
	id, err := storage.ReadIdentity(path)
	requireNoError(t, err)
	bolt, err := openBolt(path, true)
	requireNoError(t, err)
	lastIndex, err = bolt.LastIndex()
	requireNoError(t, errors.Join(err, bolt.Close()))
	return id.Layout, lastIndex
}

func TestLayoutIsNewerUntilBoltHoldsEveryEntry(t *testing.T) {
	path := createCrashedStore(t)
	if layout, lastIndex := readBoltState(t, path); layout != 2 || lastIndex != 15 {
		t.Errorf("after a crash: layout %d and last index %d, expected 2 and 15", layout, lastIndex)
	}
	opened, err := openStore(newStoreOptions(path))
	requireNoError(t, err)
	storeEach(t, opened.Log, 21, 22)
	requireNoError(t, opened.Log.Close())
	journalFiles, _ := filepath.Glob(filepath.Join(path, "raft.journal*"))
	if layout, lastIndex := readBoltState(t, path); layout != 1 || lastIndex != 22 || len(journalFiles) > 0 {
		t.Errorf("after a clean stop: layout %d, last index %d and files %v, expected 1, 22 and none", layout, lastIndex, journalFiles)
	}
}

// A process that exits between replacing the identity file and syncing the directory leaves both changes
// visible to its successor, and a later power loss can still undo them.
func TestReappearingJournalRestoresNoDeletedEntry(t *testing.T) {
	path := createCrashedStore(t)
	before := readAllFiles(t, path)
	opened, err := openStore(newStoreOptions(path))
	requireNoError(t, err)
	requireNoError(t, errors.Join(opened.Log.DeleteRange(19, 20), opened.Log.Close()))
	for _, name := range append(journal.FileNames[:], storage.IdentityFile) {
		requireNoError(t, os.WriteFile(filepath.Join(path, name), []byte(before[name]), 0o600))
	}
	opened, err = openStore(newStoreOptions(path))
	requireNoError(t, err)
	defer opened.Log.Close()
	if actual := readLog(t, opened.Log); len(actual) != 18 {
		t.Errorf("the log is %v, expected entries 1 to 18", actual)
	}
}

func TestReplayReadsJournalWithoutModifyingIt(t *testing.T) {
	path := createCrashedStore(t)
	before := readAllFiles(t, path)
	var indexes []uint64
	_, err := replayStore(path, 1, func(io.Reader) error { return nil }, func(entry *raft.Log) {
		if isSameEntry(entry, newCommandEntry(entry.Index, 1)) {
			indexes = append(indexes, entry.Index)
		}
	})
	if err != nil || len(indexes) != 20 || !slices.IsSorted(indexes) || !maps.Equal(before, readAllFiles(t, path)) {
		t.Errorf("got entries %v and %v, expected 1 to 20 and an unchanged directory", indexes, err)
	}
}

func TestOpenRejectsDamagedJournalWithoutModifyingIt(t *testing.T) {
	editJournal := func(transform func([]byte) []byte) func(*testing.T, string) {
		return func(t *testing.T, path string) {
			for _, name := range journal.FileNames {
				editFile(name, transform)(t, path)
			}
		}
	}
	for name, mutate := range map[string]func(*testing.T, string){
		"file missing":    removeFile(journal.FileNames[1]),
		"files emptied":   editJournal(func([]byte) []byte { return nil }),
		"files zeroed":    editJournal(func(b []byte) []byte { return make([]byte, len(b)) }),
		"files truncated": editJournal(func(b []byte) []byte { return b[:2*journal.BlockSize] }),
		"entry altered":   editJournal(func(b []byte) []byte { return bytes.ReplaceAll(b, []byte("payload 019"), []byte("payload 018")) }),
		"generation altered": editFile(storage.LogFile, func(b []byte) []byte {
			parts := bytes.Split(b, storage.JournalGenerationKey)
			for _, part := range parts[1:] {
				part[0] ^= 1
			}
			return b
		}),
	} {
		t.Run(name, func(t *testing.T) {
			path := createCrashedStore(t)
			mutate(t, path)
			before := readAllFiles(t, path)
			if _, err := openStore(newStoreOptions(path)); !errors.Is(err, storage.ErrCorrupt) || !strings.Contains(err.Error(), "journal") {
				t.Errorf("got %v, expected corruption of the journal", err)
			}
			if !maps.Equal(before, readAllFiles(t, path)) {
				t.Error("the directory was changed")
			}
		})
	}
}

func TestRecoveryOnFullDiskCompletesWhenSpaceIsFreed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var hasSpace, isFlushed atomic.Bool
		options := newStoreOptions(createCrashedStore(t))
		options.WrapWrite = func(write func() error) error {
			if !hasSpace.Load() {
				return syscall.ENOSPC
			}
			return write()
		}
		opened, err := openStore(options)
		requireNoError(t, err)
		if err := opened.Log.Close(); !errors.Is(err, syscall.ENOSPC) {
			t.Errorf("closing on a full disk: got %v, expected ENOSPC", err)
		}
		opened, err = openStore(options)
		requireNoError(t, err)
		defer opened.Log.Close()
		go func() { isFlushed.Store(opened.Log.waitForFlush() == nil) }()
		for _, expected := range []bool{false, true} {
			hasSpace.Store(expected)
			time.Sleep(time.Second)
			if count, fault := len(readLog(t, opened.Log)), opened.Log.Fault(); count != 20 || isFlushed.Load() != expected || (fault == nil) != expected {
				t.Errorf("with space %v: %d entries, flushed %v, fault %v", expected, count, isFlushed.Load(), fault)
			}
		}
	})
}

func TestAppendWaitsForCheckpointOnlyWhenBothSegmentsAreFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		opened, err := openStore(newStoreOptions(t.TempDir()))
		requireNoError(t, err)
		log := opened.Log
		defer log.Close()
		const recordsPerSegment = minSegmentSize/journal.BlockSize - 1 // one block is the label
		storeEach(t, log, 1, recordsPerSegment)
		release, durable := make(chan struct{}), log.durable
		durable.writer.Rotate() // as rotateSegment does, with a blocked checkpoint
		generation := durable.writer.Generation()
		durable.startCheckpoint(func(entries []*raft.Log) error {
			<-release
			return durable.saveEntries(log.Write, entries, generation)
		})
		storeEach(t, log, recordsPerSegment+1, 2*recordsPerSegment)
		var isStored atomic.Bool
		go func() { isStored.Store(log.StoreLog(newCommandEntry(2*recordsPerSegment+1, 1)) == nil) }()
		synctest.Wait()
		if isStored.Load() {
			t.Error("a record overwrote a segment that is not in Bolt")
		}
		close(release)
		synctest.Wait()
		if count := len(readLog(t, log)); count != 2*recordsPerSegment+1 {
			t.Errorf("the log has %d entries, expected %d", count, 2*recordsPerSegment+1)
		}
	})
}

func TestLargeBatchAndOverwriteSurviveCrashInBoundedJournal(t *testing.T) {
	options := newStoreOptions(t.TempDir())
	options.SnapshotBytes = DefaultSnapshotBytes
	opened, err := openStore(options)
	requireNoError(t, err)
	expected := logModel{}
	var entries []*raft.Log
	for index := uint64(1); index <= 11; index++ {
		expected[index] = &raft.Log{Index: index, Term: 1, Data: bytes.Repeat([]byte{byte(index)}, 1<<20)}
		entries = append(entries, expected[index])
	}
	expected[10] = newCommandEntry(10, 1)
	requireNoError(t, errors.Join(opened.Log.StoreLogs(entries), opened.Log.StoreLog(expected[10])))
	killLog(t, opened.Log)
	for _, name := range journal.FileNames {
		stat, err := os.Stat(filepath.Join(options.Path, name))
		requireNoError(t, err)
		if stat.Size() > maxSegmentSize {
			t.Errorf("%s has %d bytes, expected at most %d", name, stat.Size(), maxSegmentSize)
		}
	}
	opened, err = openStore(options)
	requireNoError(t, err)
	defer opened.Log.Close()
	if actual := readLog(t, opened.Log); !maps.EqualFunc(actual, expected, isSameEntry) {
		t.Errorf("the log is %v, expected %v", actual, expected)
	}
}

func FuzzJournalEntries(f *testing.F) {
	f.Add(appendEncodedEntries(nil, []*raft.Log{newCommandEntry(1, 1), {Index: 5, Type: raft.LogNoop, AppendedAt: time.Unix(1, 2)}}))
	f.Fuzz(func(t *testing.T, payload []byte) {
		if entries, err := decodeJournalEntries([][]byte{payload}); err == nil && !bytes.Equal(appendEncodedEntries(nil, entries), payload) {
			t.Fatalf("the %d decoded entries encode differently", len(entries))
		}
	})
}

func BenchmarkStoreLog(b *testing.B) {
	options := newStoreOptions(b.TempDir())
	options.SnapshotBytes = DefaultSnapshotBytes
	opened, err := openStore(options)
	requireNoError(b, err)
	defer opened.Log.Close()
	data := make([]byte, 100)
	for index := uint64(1); b.Loop(); index++ {
		requireNoError(b, opened.Log.StoreLog(&raft.Log{Index: index, Data: data}))
	}
}
