package consensus

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc64"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/doyen/doyen/core/internal/storage"
)

type directorySummary struct {
	identity *storage.Identity // nil in a new directory
	journal  *recoveredJournal // nil after a clean stop
	isEmpty  bool
}

// verifyDirectory verifies every file in the directory at path without writing. It passes the snapshot to
// load and each later entry to visit.
func verifyDirectory(path string, format uint32, load func(io.Reader) error, visit func(*raft.Log)) (summary directorySummary, err error) {
	// Bolt reads the meta pages before verifyPages can run, and a read error on its memory map raises a
	// memory fault.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if r := recover(); r != nil {
			err = storage.NewCorruptionError("%s cannot be read (%v)", storage.LogFile, r)
		}
	}()

	summary.identity, err = storage.ReadIdentity(path)
	if err != nil {
		return summary, err
	}
	var bolt *raftboltdb.BoltStore
	switch stat, err := os.Stat(filepath.Join(path, storage.LogFile)); {
	case err == nil && stat.Size() > 0:
		bolt, err = openBolt(path, true)
		if err != nil {
			return summary, err
		}
		defer bolt.Close()
		// A core that stopped before the lock was acquired has changed the layout.
		if summary.identity, err = storage.ReadIdentity(path); err != nil {
			return summary, err
		}
		switch hasBuckets, err := storage.VerifyBolt(path); {
		case err != nil:
			return summary, storage.NewCorruptionError("%s: %v", storage.LogFile, err)
		case !hasBuckets && summary.identity != nil:
			return summary, storage.NewCorruptionError("%s lacks a bucket", storage.LogFile)
		case !hasBuckets:
			bolt = nil // the first start was interrupted
		}
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return summary, storage.NewAccessError(err)
	case summary.identity != nil:
		return summary, storage.NewCorruptionError("%s is missing or empty", storage.LogFile)
	}
	view := logView{bolt: bolt}
	if summary.identity != nil && summary.identity.Layout == storage.JournalLayout {
		if summary.journal, err = readJournal(path, bolt); err != nil {
			return summary, err
		}
		view.journaled = summary.journal.entries
	}
	last, err := loadLatestSnapshot(path, load)
	if err == nil && bolt != nil {
		last, err = scanLog(view, last, format, visit)
	}
	if err != nil {
		return summary, err
	}
	summary.isEmpty = last == 0
	if !summary.isEmpty && summary.identity == nil {
		return summary, storage.NewCorruptionError("%s is missing", storage.IdentityFile)
	}
	return summary, nil
}

// snapshotMeta is the meta.json of raft.FileSnapshotStore. That store cannot be
// used to check a directory, as it writes on opening and skips unreadable snapshots.
type snapshotMeta struct {
	raft.SnapshotMeta
	CRC []byte
}

// loadLatestSnapshot passes the newest snapshot to load, and returns its index.
func loadLatestSnapshot(path string, load func(io.Reader) error) (uint64, error) {
	entries, err := os.ReadDir(filepath.Join(path, snapshotDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return 0, storage.NewAccessError(err)
	}
	var latest snapshotMeta
	for _, entry := range entries {
		if !entry.IsDir() || strings.HasSuffix(entry.Name(), ".tmp") {
			continue
		}
		var meta snapshotMeta
		text, err := os.ReadFile(filepath.Join(path, snapshotDir, entry.Name(), snapshotMetaFile))
		if errors.Is(err, fs.ErrNotExist) && len(entries) > 1 {
			continue // a partly deleted old snapshot; otherwise scanLog reports a gap
		}
		if err != nil || json.Unmarshal(text, &meta) != nil || meta.ID != entry.Name() {
			return 0, storage.NewCorruptionError("snapshot %s has no readable meta.json", entry.Name())
		}
		if err := verifySnapshotMeta(filepath.Join(path, snapshotDir, meta.ID), text, meta); err != nil {
			return 0, storage.NewCorruptionError("snapshot %s: %s: %v", meta.ID, snapshotMetaFile, err)
		}
		if cmp.Or(cmp.Compare(meta.Term, latest.Term), cmp.Compare(meta.Index, latest.Index)) > 0 {
			latest = meta
		}
	}
	if latest.Index == 0 {
		return 0, nil
	}
	err = readSnapshot(filepath.Join(path, snapshotDir, latest.ID, snapshotStateFile), latest.CRC, load)
	if err != nil && !errors.Is(err, storage.ErrNewerFormat) {
		err = storage.NewCorruptionError("snapshot %s: %v", latest.ID, err)
	}
	return latest.Index, err
}

// verifySnapshotMeta checks meta, parsed from text, against the snapshot at path.
func verifySnapshotMeta(path string, text []byte, meta snapshotMeta) error {
	stored, err := os.ReadFile(filepath.Join(path, snapshotChecksumFile))
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return err
	case err == nil && string(stored) != storage.FormatChecksum(text):
		return storage.ErrChecksum
	case meta.Version != raft.SnapshotVersionMax || !strings.HasPrefix(meta.ID, fmt.Sprintf("%d-%d-", meta.Term, meta.Index)):
		return fmt.Errorf("version %d, term %d or index %d is wrong", meta.Version, meta.Term, meta.Index)
	}
	// A missing state file matters only in the newest snapshot, which is read next.
	if stat, err := os.Stat(filepath.Join(path, snapshotStateFile)); err == nil && stat.Size() != meta.Size {
		return fmt.Errorf("size is %d, and state.bin has %d bytes", meta.Size, stat.Size())
	}
	return nil
}

func readSnapshot(path string, crc []byte, load func(io.Reader) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	sum := crc64.New(crc64.MakeTable(crc64.ECMA))
	if _, err := io.Copy(sum, file); err != nil {
		return err
	}
	if !bytes.Equal(sum.Sum(nil), crc) {
		return storage.ErrChecksum
	}
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	return load(bufio.NewReader(file))
}

// scanLog checks every entry, visits those after the snapshot, and returns the
// last index that the directory holds.
func scanLog(view logView, snapshotIndex uint64, format uint32, visit func(*raft.Log)) (uint64, error) {
	first, errFirst := view.getFirstIndex()
	last, errLast := view.getLastIndex()
	if err := cmp.Or(errFirst, errLast); err != nil {
		return 0, storage.NewCorruptionError("%s: %v", storage.LogFile, err)
	}
	for index := max(1, min(first, snapshotIndex+1)); index <= last; index++ {
		var entry raft.Log
		err := view.getEntry(index, &entry)
		switch {
		case errors.Is(err, raft.ErrLogNotFound) && index <= snapshotIndex:
			// An installed snapshot leaves a gap below its index.
		case err != nil:
			return 0, storage.NewCorruptionError("%s, entry %d: %v", storage.LogFile, index, err)
		case index > snapshotIndex:
			if err := checkFormat(decodeMetadata(&entry).Format, format); err != nil {
				return 0, err
			}
			visit(&entry)
		}
	}
	return max(last, snapshotIndex), nil
}
