package consensus

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"

	"github.com/doyen/doyen/core/internal/storage"
)

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newStoreOptions(path string) StoreOptions {
	return StoreOptions{
		Path: path, Cluster: "doyen", Name: "c1", Format: 1,
		Load:    func(io.Reader) error { return nil },
		OnWrite: func(time.Duration, error) {},
	}
}

func newCommandEntry(index uint64, format uint32) *raft.Log {
	entry := entryMetadata{Format: format, Sequence: index}.buildEntry(fmt.Appendf(nil, "payload %03d%s", index, strings.Repeat(".", 500)))
	entry.Index, entry.Term = index, 1
	return &entry
}

// createPopulatedStore returns a directory with a snapshot at index 10 and entries 8 to 60.
func createPopulatedStore(t *testing.T) string {
	path := t.TempDir()
	opened, err := openStore(newStoreOptions(path))
	requireNoError(t, err)
	var entries []*raft.Log
	for index := uint64(8); index <= 60; index++ {
		entries = append(entries, newCommandEntry(index, 1))
	}
	requireNoError(t, opened.Log.StoreLogs(entries))
	sink, err := opened.Snapshots.Create(1, 10, 1, raft.Configuration{}, 1, nil)
	requireNoError(t, err)
	_, err = sink.Write([]byte("state"))
	requireNoError(t, errors.Join(err, sink.Close(), opened.Log.Close()))
	return path
}

func readAllFiles(t *testing.T, path string) map[string]string {
	all := map[string]string{}
	requireNoError(t, fs.WalkDir(os.DirFS(path), ".", func(name string, _ fs.DirEntry, err error) error {
		data, _ := os.ReadFile(filepath.Join(path, name))
		all[name] = string(data)
		return err
	}))
	return all
}

func editFile(pattern string, transform func([]byte) []byte) func(*testing.T, string) {
	return func(t *testing.T, path string) {
		names, _ := filepath.Glob(filepath.Join(path, pattern))
		data, err := os.ReadFile(names[0])
		requireNoError(t, err)
		requireNoError(t, os.WriteFile(names[0], transform(data), 0o600))
	}
}

func replaceInFile(pattern, old, replacement string) func(*testing.T, string) {
	return editFile(pattern, func(b []byte) []byte { return bytes.ReplaceAll(b, []byte(old), []byte(replacement)) })
}

func replaceIdentity(cluster, name string) func(*testing.T, string) {
	return func(t *testing.T, path string) {
		_, err := storage.CreateIdentity(path, cluster, name)
		requireNoError(t, err)
	}
}

func removeFile(name string) func(*testing.T, string) {
	return func(t *testing.T, path string) { requireNoError(t, os.RemoveAll(filepath.Join(path, name))) }
}

func TestOpenRejectsInvalidDirectoryWithoutModifyingIt(t *testing.T) {
	for name, testCase := range map[string]struct {
		mutate   func(*testing.T, string)
		expected error
	}{
		"identity missing":            {removeFile(storage.IdentityFile), storage.ErrCorrupt},
		"identity truncated":          {editFile(storage.IdentityFile, func(b []byte) []byte { return b[:20] }), storage.ErrCorrupt},
		"newer layout":                {replaceInFile(storage.IdentityFile, `"format":1`, `"format":3`), storage.ErrNewerFormat},
		"another name":                {replaceIdentity("doyen", "c2"), storage.ErrForeign},
		"another cluster":             {replaceIdentity("shop", "c1"), storage.ErrForeign},
		"log missing":                 {removeFile(storage.LogFile), storage.ErrCorrupt},
		"log emptied":                 {editFile(storage.LogFile, func([]byte) []byte { return nil }), storage.ErrCorrupt},
		"log truncated":               {editFile(storage.LogFile, func(b []byte) []byte { return b[:5*os.Getpagesize()] }), storage.ErrCorrupt},
		"log overwritten":             {editFile(storage.LogFile, func(b []byte) []byte { return bytes.Repeat([]byte("x"), len(b)) }), storage.ErrCorrupt},
		"log pages zeroed":            {editFile(storage.LogFile, func(b []byte) []byte { clear(b[2*os.Getpagesize():]); return b }), storage.ErrCorrupt},
		"entry altered":               {replaceInFile(storage.LogFile, "payload 042", "payload 043"), storage.ErrCorrupt},
		"snapshot missing":            {removeFile(snapshotDir), storage.ErrCorrupt},
		"snapshot altered":            {replaceInFile("snapshots/*/state.bin", "state", "stale"), storage.ErrCorrupt},
		"snapshot metadata malformed": {replaceInFile("snapshots/*/meta.json", "{", "["), storage.ErrCorrupt},
		"newer entry": {func(t *testing.T, path string) {
			options := newStoreOptions(path)
			options.Format = 2
			opened, err := openStore(options)
			requireNoError(t, err)
			requireNoError(t, errors.Join(opened.Log.StoreLog(newCommandEntry(61, 2)), opened.Log.Close()))
		}, storage.ErrNewerFormat},
		"in use": {func(t *testing.T, path string) {
			opened, err := openStore(newStoreOptions(path))
			requireNoError(t, err)
			t.Cleanup(func() { requireNoError(t, opened.Log.Close()) })
		}, storage.ErrLocked},
	} {
		t.Run(name, func(t *testing.T) {
			path := createPopulatedStore(t)
			testCase.mutate(t, path)
			before := readAllFiles(t, path)
			_, err := openStore(newStoreOptions(path))
			if !errors.Is(err, testCase.expected) || !strings.Contains(err.Error(), path) || strings.Contains(err.Error(), "\n") {
				t.Errorf("got %v, expected one line naming the directory, which %v", err, testCase.expected)
			}
			if !maps.Equal(before, readAllFiles(t, path)) {
				t.Error("the directory was changed")
			}
		})
	}
}

func TestReplayVisitsSnapshotAndLaterEntries(t *testing.T) {
	path := createPopulatedStore(t)
	before := readAllFiles(t, path)
	var state []byte
	next := uint64(11)
	id, err := replayStore(path, 1, func(r io.Reader) (err error) {
		state, err = io.ReadAll(r)
		return err
	}, func(entry *raft.Log) {
		if expected := newCommandEntry(next, 1); !bytes.Equal(entry.Data, expected.Data) || decodeMetadata(entry) != decodeMetadata(expected) {
			t.Errorf("got entry %d, expected %d", entry.Index, next)
		}
		next++
	})
	if err != nil || id.Name != "c1" || string(state) != "state" || next != 61 || !maps.Equal(before, readAllFiles(t, path)) {
		t.Errorf("got %+v, %q, entries before %d, %v", id, state, next, err)
	}
}

func TestLeaderEntriesAreReadableBeforeSyncAndDurableAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		options := newStoreOptions(t.TempDir())
		options.WrapWrite = func(write func() error) error { <-release; return write() }
		opened, err := openStore(options)
		requireNoError(t, err)
		defer opened.Log.Close()
		log := opened.Log
		log.isLeader = func() bool { return true }

		requireNoError(t, log.StoreLogs([]*raft.Log{newCommandEntry(1, 1), newCommandEntry(2, 1)}))
		var entry raft.Log
		requireNoError(t, log.GetLog(2, &entry))
		var completedCount atomic.Int32
		go func() { requireNoError(t, log.waitUntilDurable(1)); completedCount.Add(1) }()
		go func() {
			requireNoError(t, log.StoreLog(&raft.Log{Index: 3, Type: raft.LogConfiguration}))
			completedCount.Add(1)
		}()
		synctest.Wait()
		if entry.Index != 2 || log.getDurableIndex(2) != 0 || completedCount.Load() != 0 {
			t.Fatalf("before the sync: read %d, durable to %d, %d calls returned", entry.Index, log.getDurableIndex(2), completedCount.Load())
		}
		close(release)
		synctest.Wait()
		if log.getDurableIndex(3) != 3 || completedCount.Load() != 2 {
			t.Fatalf("after the sync: durable to %d, %d calls returned", log.getDurableIndex(3), completedCount.Load())
		}
	})
}

func TestFailedWriteSetsFaultUntilRetrySucceeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var hasSpace, stored atomic.Bool
		options := newStoreOptions(t.TempDir())
		options.WrapWrite = func(write func() error) error {
			if !hasSpace.Load() {
				return syscall.ENOSPC
			}
			return write()
		}
		opened, err := openStore(options)
		requireNoError(t, err)
		defer opened.Log.Close()
		go func() { stored.Store(opened.Log.StoreLog(newCommandEntry(1, 1)) == nil) }()
		time.Sleep(time.Minute)
		if fault := opened.Log.Fault(); stored.Load() || fault == nil || !strings.Contains(fault.Error(), "is full") {
			t.Fatalf("on a full disk: stored %v, fault %v", stored.Load(), fault)
		}
		hasSpace.Store(true)
		time.Sleep(time.Second)
		if fault := opened.Log.Fault(); !stored.Load() || fault != nil {
			t.Fatalf("with space: stored %v, fault %v", stored.Load(), fault)
		}
	})
}

func TestOpenRemovesIncompleteSnapshot(t *testing.T) {
	path := createPopulatedStore(t)
	tempPath := filepath.Join(path, snapshotDir, "1-50-1.tmp")
	requireNoError(t, os.Mkdir(tempPath, 0o700))
	opened, err := openStore(newStoreOptions(path))
	requireNoError(t, err)
	defer opened.Log.Close()
	if _, err := os.Stat(tempPath); err == nil || opened.Snapshots.getLatestMeta().Index != 10 {
		t.Errorf("the temporary snapshot remains, or the latest index %d is not 10", opened.Snapshots.getLatestMeta().Index)
	}
}
