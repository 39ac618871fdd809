package journal

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"path/filepath"

	"github.com/doyen/doyen/core/filesystem"
)

const (
	initialFileSize = 8 * BlockSize
	// A file doubles in size, by at most maxGrowthSize, when less than minFreeSize remains. It grows before it
	// is full so that a record names the new size within the old size, which reveals a truncation.
	minFreeSize   = 4 * BlockSize
	maxGrowthSize = 1 << 20
)

var zeroBlock [BlockSize]byte

// Writer appends records. It is not safe for concurrent use.
type Writer struct {
	files               [2]segmentFile
	segmentSize         int
	generation          uint64
	offset              int // of the next record
	previousSegmentSize int
	buffer              []byte
}

type segmentFile struct {
	filesystem.File
	size int // written and synced
}

// Create durably creates an empty journal with a random generation in directory. A segment holds up to
// segmentSize bytes, or one larger record. Existing files are reused, so no stored generation may refer to them.
func Create(fileSystem filesystem.FileSystem, directory string, segmentSize int) (_ *Writer, err error) {
	// A process that crashed may have left the change that dropped the last reference to the files visible
	// but not durable. Power loss would then restore that reference, to files with new labels.
	if err := fileSystem.SyncDir(directory); err != nil {
		return nil, err
	}
	var random [8]byte
	_, _ = rand.Read(random[:]) // never fails
	w := &Writer{segmentSize: segmentSize / BlockSize * BlockSize, offset: labelSize, generation: binary.BigEndian.Uint64(random[:])}
	defer func() {
		if err != nil {
			_ = w.Close() // err is the cause
		}
	}()
	for i, name := range FileNames {
		file, err := fileSystem.OpenFile(filepath.Join(directory, name))
		if err != nil {
			return nil, err
		}
		w.files[i] = segmentFile{file, initialFileSize}
		label := make([]byte, labelSize)
		header{generation: w.generation - 2 + (w.generation+uint64(i))%2}.encodeInto(label)
		if _, err := file.WriteAt(label, 0); err != nil {
			return nil, err
		}
		if err := writeZerosAndSync(file, labelSize, initialFileSize); err != nil {
			return nil, err
		}
	}
	if err := fileSystem.SyncDir(directory); err != nil {
		return nil, err
	}
	return w, nil
}

// writeZerosAndSync fills the range from start to end, then syncs file. It writes single blocks, because a
// larger write makes Linux allocate large folios, on which each later write and sync of one block costs more.
func writeZerosAndSync(file filesystem.File, start, end int) error {
	for offset := start; offset < end; offset += BlockSize {
		if _, err := file.WriteAt(zeroBlock[:], int64(offset)); err != nil {
			return err
		}
	}
	return file.SyncData()
}

// Generation returns the generation of the current segment.
func (w *Writer) Generation() uint64 { return w.generation }

// HasCapacity reports whether the current segment accepts a payload of payloadSize bytes.
func (w *Writer) HasCapacity(payloadSize int) bool {
	return w.offset == labelSize || w.offset+computeRecordSize(payloadSize) <= w.segmentSize
}

// Append writes and syncs one record, whose payload appendPayload appends to its argument. After an error,
// the next call must pass the same payload: it overwrites the failed record, which may be durable.
func (w *Writer) Append(appendPayload func([]byte) []byte) error {
	file := &w.files[w.generation%2]
	record := appendPayload(append(w.buffer[:0], zeroBlock[:headerSize]...))
	payload := record[headerSize:]
	header{
		generation: w.generation, offset: uint32(w.offset), previousSegmentSize: uint32(w.previousSegmentSize),
		minFileSize: uint32(file.size), payloadSize: uint32(len(payload)), payloadChecksum: computeChecksum(payload),
	}.encodeInto(record)
	w.buffer = append(record, zeroBlock[:computeRecordSize(len(payload))-len(record)]...)
	if _, err := file.WriteAt(w.buffer, int64(w.offset)); err != nil {
		return err
	}
	end, fileSize := w.offset+len(w.buffer), file.size
	if end+minFreeSize > fileSize {
		fileSize = max(fileSize, end, min(w.segmentSize, end+minFreeSize+min(end, maxGrowthSize)))
	}
	if err := writeZerosAndSync(file, max(end, file.size), fileSize); err != nil {
		return err
	}
	w.offset, file.size = end, fileSize
	return nil
}

// Rotate starts the next generation. The stored first live generation must equal Generation, because the
// next record overwrites the previous segment.
func (w *Writer) Rotate() {
	w.generation, w.previousSegmentSize, w.offset = w.generation+1, w.offset, labelSize
}

// Close closes the files.
func (w *Writer) Close() (err error) {
	for _, file := range w.files {
		if file.File != nil {
			err = errors.Join(err, file.Close())
		}
	}
	return err
}

// Remove deletes the journal's files from directory.
func Remove(fileSystem filesystem.FileSystem, directory string) error {
	for _, name := range FileNames {
		if err := fileSystem.RemoveFile(filepath.Join(directory, name)); err != nil {
			return err
		}
	}
	return nil
}
