package journal

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/doyen/doyen/core/filesystem"
	"github.com/doyen/doyen/core/internal/storage"
)

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fixture is a journal whose live segments have three records each. Both files also hold stale records.
type fixture struct {
	files           [2][]byte
	firstGeneration uint64
	payloads        [][]byte
}

func createFixture(t testing.TB) (f fixture) {
	directory := t.TempDir()
	w, err := Create(filesystem.OS{}, directory, 8*BlockSize)
	requireNoError(t, err)
	for segmentIndex, sizes := range [][]int{{1, 2, 3, 4, 5, 6}, {1, 2, 3, 4, 5, 6}, {10, BlockSize, 30}, {40, 50, 60}} {
		if segmentIndex > 0 {
			w.Rotate()
		}
		for _, size := range sizes {
			payload := bytes.Repeat([]byte{byte(size + 1)}, size)
			requireNoError(t, w.Append(func(b []byte) []byte { return append(b, payload...) }))
			if segmentIndex >= 2 {
				f.payloads = append(f.payloads, payload)
			}
		}
	}
	requireNoError(t, w.Close())
	f.firstGeneration = w.Generation() - 1
	for i, name := range FileNames {
		f.files[i], err = os.ReadFile(filepath.Join(directory, name))
		requireNoError(t, err)
	}
	return f
}

func isSamePayloads(a, b [][]byte) bool { return slices.EqualFunc(a, b, bytes.Equal) }

func TestDecodeReturnsOnlyLiveGenerations(t *testing.T) {
	f := createFixture(t)
	for advance, expected := range [][][]byte{f.payloads, f.payloads[3:], nil} {
		contents, err := decodeFiles(f.files, f.firstGeneration+uint64(advance))
		if err != nil || contents.HasTornRecord || !isSamePayloads(contents.Payloads, expected) {
			t.Errorf("%d generations later: got %d payloads and %v, expected %d", advance, len(contents.Payloads), err, len(expected))
		}
	}
	if _, err := decodeFiles(f.files, f.firstGeneration-1); !errors.Is(err, storage.ErrCorrupt) {
		t.Errorf("an overwritten first generation: got %v, expected corruption", err)
	}
}

func TestFlippedBitIsRefusedUnlessInLastRecord(t *testing.T) {
	f := createFixture(t)
	for fileIndex, file := range f.files {
		for offset := range file {
			if offset%BlockSize > 100 && offset%61 != 0 {
				continue
			}
			file[offset] ^= 1 << (offset % 8)
			contents, err := decodeFiles(f.files, f.firstGeneration)
			file[offset] ^= 1 << (offset % 8)
			lastRecordOffset := offset - labelSize - 2*BlockSize
			if uint64(fileIndex) != f.firstGeneration%2 && lastRecordOffset >= 0 && lastRecordOffset < headerSize+60 {
				if err != nil || !isSamePayloads(contents.Payloads, f.payloads[:5]) || contents.HasTornRecord != (lastRecordOffset >= headerSize) {
					t.Fatalf("offset %d of the last record: got %d payloads, torn %v, error %v", lastRecordOffset, len(contents.Payloads), contents.HasTornRecord, err)
				}
			} else if !errors.Is(err, storage.ErrCorrupt) && (err != nil || !isSamePayloads(contents.Payloads, f.payloads)) {
				t.Fatalf("file %d, offset %d: got %d different payloads, error %v", fileIndex, offset, len(contents.Payloads), err)
			}
		}
	}
}

func TestTruncatedFileIsRefused(t *testing.T) {
	f := createFixture(t)
	for i, file := range f.files {
		for size := 0; size < len(file); size += BlockSize / 2 {
			files := f.files
			files[i] = file[:size]
			if _, err := decodeFiles(files, f.firstGeneration); !errors.Is(err, storage.ErrCorrupt) {
				t.Errorf("file %d truncated to %d bytes: got %v, expected corruption", i, size, err)
			}
		}
	}
}

func TestErasedOrReplacedFileIsRefused(t *testing.T) {
	f, other := createFixture(t), createFixture(t)
	for i, file := range f.files {
		for name, replacement := range map[string][]byte{
			"zeros": make([]byte, len(file)), "garbage": bytes.Repeat([]byte("garbage!"), len(file)/8),
			"the other file": f.files[1-i], "another journal": other.files[i],
		} {
			files := f.files
			files[i] = replacement
			if _, err := decodeFiles(files, f.firstGeneration); !errors.Is(err, storage.ErrCorrupt) {
				t.Errorf("file %d replaced by %s: got %v, expected corruption", i, name, err)
			}
		}
	}
}

// countingFile counts syncs, and the writes that extend the file.
type countingFile struct {
	filesystem.File
	size, syncCount, growthCount int
	hasGrown                     bool
}

func (f *countingFile) WriteAt(data []byte, offset int64) (int, error) {
	if end := int(offset) + len(data); end > f.size {
		f.size, f.hasGrown = end, true
	}
	return len(data), nil
}

func (f *countingFile) SyncData() error {
	f.syncCount++
	if f.hasGrown {
		f.growthCount, f.hasGrown = f.growthCount+1, false
	}
	return nil
}

func TestAppendSyncsOnceAndRarelyExtendsFile(t *testing.T) {
	const segmentSize = 4 << 20
	file := new(countingFile)
	w := &Writer{segmentSize: segmentSize, offset: labelSize, files: [2]segmentFile{{File: file}}}
	for range 2 {
		for w.HasCapacity(100) {
			requireNoError(t, w.Append(func(b []byte) []byte { return append(b, make([]byte, 100)...) }))
		}
		w.Rotate()
		w.Rotate()
	}
	if file.syncCount != 2*(segmentSize-labelSize)/BlockSize || file.growthCount > 10 || file.size != segmentSize {
		t.Errorf("two segments needed %d syncs, of which %d extended the file, to %d bytes", file.syncCount, file.growthCount, file.size)
	}
}

// FuzzDecode overwrites part of a journal, optionally with a header whose checksum is valid.
func FuzzDecode(f *testing.F) {
	original := createFixture(f)
	f.Add(uint8(0), uint16(BlockSize), []byte("damage"), false, uint32(0))
	f.Add(uint8(1), uint16(3*BlockSize), []byte{}, true, uint32(1<<32-1))
	f.Fuzz(func(t *testing.T, segmentIndex uint8, offset uint16, data []byte, addsHeader bool, payloadSize uint32) {
		generation := original.firstGeneration + uint64(segmentIndex%2)
		files := original.files
		file := slices.Clone(files[generation%2])
		files[generation%2] = file
		start := int(offset) % len(file)
		copy(file[start:], data)
		if start -= start % BlockSize; addsHeader {
			header{generation: generation, offset: uint32(start), payloadSize: payloadSize, payloadChecksum: computeChecksum(data)}.encodeInto(file[start:])
		}
		contents, err := decodeFiles(files, original.firstGeneration)
		if count := len(contents.Payloads); err != nil && !errors.Is(err, storage.ErrCorrupt) ||
			!addsHeader && (count > len(original.payloads) || !isSamePayloads(contents.Payloads, original.payloads[:count])) {
			t.Fatalf("got %d payloads and %v, expected corruption or a prefix of the original payloads", count, err)
		}
	})
}
