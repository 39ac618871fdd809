package consensus

import (
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"

	"github.com/doyen/doyen/core/internal/storage"
)

var bitStride = flag.Int("bit-stride", 7, "corruption tests invert one in this many of their selected bits")

func saveVote(store raft.StableStore, term uint64, candidate string) error {
	if err := store.SetUint64([]byte("LastVoteTerm"), term); err != nil {
		return err
	}
	return store.Set([]byte("LastVoteCand"), []byte(candidate))
}

func formatVote(store raft.StableStore) string {
	term, _ := store.GetUint64([]byte("LastVoteTerm"))
	candidate, _ := store.Get([]byte("LastVoteCand"))
	return fmt.Sprint(term, " ", string(candidate))
}

func TestVoteIsAtomicWhenAnyWriteIsLost(t *testing.T) {
	for allowedWrites := range 3 {
		options := newStoreOptions(t.TempDir())
		opened, err := openStore(options)
		requireNoError(t, err)
		requireNoError(t, errors.Join(saveVote(opened.Log, 1, "a"), opened.Log.Close()))
		writeCount := 0
		options.WrapWrite = func(write func() error) error {
			writeCount++
			if writeCount > allowedWrites {
				opened.Log.Stop()
				return syscall.EIO
			}
			return write()
		}
		opened, err = openStore(options)
		requireNoError(t, err)
		expected := "2 b"
		if saveVote(opened.Log, 2, "b") != nil {
			expected = "1 a"
		}
		requireNoError(t, opened.Log.Close())
		opened, err = openStore(options)
		requireNoError(t, err)
		if actual := formatVote(opened.Log); actual != expected {
			t.Errorf("crash after %d writes: vote is %q, expected %q", allowedWrites, actual, expected)
		}
		requireNoError(t, opened.Log.Close())
	}
}

// Earlier releases use raft-boltdb with no wrapper around the vote. The workload also checks that verifyPages
// accepts every tree shape that appends and deletions produce.
func TestLogAlternatesWithRaftBoltDB(t *testing.T) {
	path, random := t.TempDir(), rand.New(rand.NewPCG(1, 2))
	opened, err := openStore(newStoreOptions(path))
	requireNoError(t, err)
	sink, err := opened.Snapshots.Create(1, 1<<20, 1, raft.Configuration{}, 1, nil) // permits any log range
	requireNoError(t, err)
	requireNoError(t, errors.Join(sink.Close(), saveVote(opened.Log, 0, "c"), opened.Log.Close()))
	first, next := uint64(1), uint64(1)
	for round := range uint64(120) {
		opened, err := openStore(newStoreOptions(path))
		requireNoError(t, err)
		var store interface {
			raft.LogStore
			raft.StableStore
			io.Closer
		} = opened.Log
		encodeEntries := func(entries []*raft.Log) []*raft.Log { return entries }
		if random.IntN(2) == 0 {
			requireNoError(t, store.Close())
			store, err = raftboltdb.New(raftboltdb.Options{Path: filepath.Join(path, storage.LogFile), BoltOptions: &bbolt.Options{NoFreelistSync: round%5 > 0}})
			requireNoError(t, err)
			encodeEntries = addChecksums
		}
		if actual, expected := formatVote(store), fmt.Sprint(round, " c"); actual != expected {
			t.Fatalf("vote is %q, expected %q", actual, expected)
		}
		for index := max(1, first-1); index <= next; index++ {
			var entry raft.Log
			if err := store.GetLog(index, &entry); (err == nil && entry.Index == index) != (first <= index && index < next) {
				t.Fatalf("entry %d of range [%d, %d): %v", index, first, next, err)
			}
		}
		var entries []*raft.Log
		for range 1 + random.IntN(600) {
			entries = append(entries, &raft.Log{Index: next, Term: 1, Data: make([]byte, random.IntN(2<<random.IntN(13))), AppendedAt: time.Now()})
			next++
		}
		requireNoError(t, errors.Join(store.StoreLogs(encodeEntries(entries)), saveVote(store, round+1, "c")))
		switch count := min(next-first, 1+random.Uint64N(2*(next-first))); random.IntN(5) {
		case 0:
			requireNoError(t, store.DeleteRange(first, first+count-1))
			first += count
		case 1:
			requireNoError(t, store.DeleteRange(next-count, next-1))
			next -= count
		}
		requireNoError(t, store.Close())
	}
}

// createCorruptionFixture commits entries one at a time, so that free pages hold
// earlier versions of the live pages.
func createCorruptionFixture(t *testing.T, entryCount uint64) string {
	path := t.TempDir()
	opened, err := openStore(newStoreOptions(path))
	requireNoError(t, err)
	requireNoError(t, errors.Join(opened.Log.SetUint64(storage.TermKey, 6), saveVote(opened.Log, 6, "c2")))
	members := raft.Configuration{Servers: []raft.Server{{ID: "c1#a", Address: "127.0.0.1:7401"}}}
	_, transport := raft.NewInmemTransport("")
	sink, err := opened.Snapshots.Create(1, 1, 1, members, 1, transport)
	requireNoError(t, err)
	_, err = sink.Write([]byte("state"))
	requireNoError(t, errors.Join(err, sink.Close()))
	for index := range entryCount {
		entry := newCommandEntry(index+2, 1)
		if index == 3 {
			entry.Data = make([]byte, 5000) // needs an overflow page
		}
		requireNoError(t, opened.Log.StoreLog(entry))
	}
	requireNoError(t, opened.Log.Close())
	return path
}

// dumpByReplay and dumpByOpen return the data that replayStore and openStore, respectively, read from path.
func dumpByReplay(path string) (string, error) {
	var dump strings.Builder
	id, err := replayStore(path, 1, func(r io.Reader) error {
		_, err := io.Copy(&dump, r)
		return err
	}, func(entry *raft.Log) {
		fmt.Fprintf(&dump, "%d %d %d %s %s", entry.Index, entry.Term, entry.Type, entry.Data, entry.Extensions)
	})
	return fmt.Sprint(id.Cluster, id.Name, id.Serial, dump.String()), err
}

func dumpByOpen(path string) (string, error) {
	opened, err := openStore(newStoreOptions(path))
	if err != nil {
		return "", err
	}
	term, termErr := opened.Log.GetUint64(storage.TermKey)
	first, firstErr := opened.Log.FirstIndex()
	last, lastErr := opened.Log.LastIndex()
	dump := fmt.Sprint(term, formatVote(opened.Log), first, last, opened.Snapshots.getLatestMeta())
	return dump, errors.Join(termErr, firstErr, lastErr, opened.Log.Close())
}

// selectBits returns every bit of a small file. Of raft.db it returns the page
// headers, the start of each meta, branch and root page, the element headers of
// leaf pages, and a sample of the rest.
func selectBits(name string, data []byte) (bits []int) {
	pageSize := os.Getpagesize()
	for offset := range data {
		page := data[offset/pageSize*pageSize:]
		prefixSize := 48
		if name != storage.LogFile || offset < 2*pageSize {
			prefixSize = 80
		} else if page[8] == 1 || strings.Contains(string(page[:64]), "conf") {
			prefixSize = 288
		}
		isWritten := name != storage.LogFile || binary.NativeEndian.Uint16(page[8:]) != 0
		for bit := 8 * offset; bit < 8*offset+8; bit++ {
			if name != storage.LogFile || isWritten && (offset%pageSize < prefixSize || bit%509 == 0) {
				bits = append(bits, bit)
			}
		}
	}
	return bits
}

// forEachFlippedBit calls check with one bit of the directory at path inverted.
func forEachFlippedBit(t *testing.T, path string, check func(name string, bit int)) {
	for name, contents := range readAllFiles(t, path) {
		if contents == "" { // a directory
			continue
		}
		file, err := os.OpenFile(filepath.Join(path, name), os.O_WRONLY, 0)
		requireNoError(t, err)
		for i, bit := range selectBits(name, []byte(contents)) {
			if i%*bitStride != 0 {
				continue
			}
			_, err = file.WriteAt([]byte{contents[bit/8] ^ 1<<(bit%8)}, int64(bit/8))
			requireNoError(t, err)
			check(name, bit)
			_, err = file.WriteAt([]byte{contents[bit/8]}, int64(bit/8))
			requireNoError(t, err)
		}
		requireNoError(t, file.Close())
	}
}

func TestFlippedBitIsDetectedOrHasNoEffect(t *testing.T) {
	for _, entryCount := range []uint64{1, 9} { // an inline bucket, and a tree with a branch page
		t.Run(fmt.Sprint(entryCount, " entries"), func(t *testing.T) {
			t.Parallel()
			path := createCorruptionFixture(t, entryCount)
			dumps := map[string]func(string) (string, error){"Replay": dumpByReplay, "Open": dumpByOpen}
			expected := map[string]string{}
			for reader, dump := range dumps {
				var err error
				expected[reader], err = dump(path)
				requireNoError(t, err)
			}
			forEachFlippedBit(t, path, func(name string, bit int) {
				for reader, dump := range dumps {
					actual, err := dump(path)
					isRefused := errors.Is(err, storage.ErrCorrupt) || name == storage.IdentityFile && errors.Is(err, storage.ErrNewerFormat)
					if !isRefused && (err != nil || actual != expected[reader]) {
						t.Fatalf("%s, byte %d, bit %d: %s returned different contents, error %v", name, bit/8, bit%8, reader, err)
					}
				}
			})
		})
	}
}

// A directory of an earlier release has no checksum of its identity, vote or
// snapshot metadata, so only a crash is a failure here.
func TestFlippedBitInFormat1DirectoryDoesNotCrash(t *testing.T) {
	t.Parallel()
	path := t.TempDir()
	requireNoError(t, os.CopyFS(path, os.DirFS("../../testdata/format1/data")))
	_, err := dumpByOpen(path)
	requireNoError(t, err)
	forEachFlippedBit(t, path, func(name string, bit int) {
		if _, err := dumpByOpen(path); err != nil && !errors.Is(err, storage.ErrCorrupt) && name != storage.IdentityFile {
			t.Fatalf("%s, byte %d, bit %d: %v", name, bit/8, bit%8, err)
		}
	})
}

func TestOpenAcceptsFileFromInterruptedFirstStart(t *testing.T) {
	path := t.TempDir()
	db, err := bbolt.Open(filepath.Join(path, storage.LogFile), 0o600, nil)
	requireNoError(t, err)
	requireNoError(t, db.Close())
	opened, err := openStore(newStoreOptions(path))
	requireNoError(t, err)
	requireNoError(t, opened.Log.Close())
}
