// Package journal is a write-ahead journal that makes a record durable with one fdatasync.
//
// Records are appended to a segment. Each segment has a generation, one more than its predecessor's, and
// two files hold the even and the odd generations. The caller durably stores the first live generation,
// and advances it once it has saved a segment's records elsewhere. That segment's file is then reused.
//
//   - A file starts with a label that is never rewritten: a header whose generation precedes the file's
//     first segment. A file that was erased or replaced therefore cannot pass for an empty segment.
//   - A record starts at a block boundary and is padded to whole blocks, so a torn write cannot damage an
//     earlier record.
//   - A record is written only after its predecessor is synced, so only the last record can be torn. An
//     invalid record that has a successor is corruption. Corruption of the last record cannot be
//     distinguished from a torn write.
//   - A record names its generation, so stale records in a reused file are ignored. The first generation
//     is random, so that a payload cannot contain a valid header.
//   - Files are extended with zeros ahead of the records, so that a sync rarely commits file metadata.
package journal

import (
	"encoding/binary"
	"hash/crc32"

	"github.com/doyen/doyen/core/internal/storage"
)

const (
	// BlockSize is the alignment of records. It is a multiple of the physical sector size of common devices.
	BlockSize  = 4096
	headerSize = 32 // the fields of header, then their CRC-32C
	labelSize  = BlockSize
)

// FileNames lists the journal's files in the data directory, by the parity of their generation.
var FileNames = [2]string{"raft.journal.0", "raft.journal.1"}

// header precedes each payload. Its fields are stored in order, big-endian.
type header struct {
	generation uint64
	offset     uint32 // of this record in its file
	// previousSegmentSize is the end offset of the previous generation, or 0 if there is none.
	previousSegmentSize uint32
	// minFileSize is the size of the file that was durable before this record was written.
	minFileSize     uint32
	payloadSize     uint32
	payloadChecksum uint32
}

func computeChecksum(data []byte) uint32 { return crc32.Checksum(data, storage.GetCRCTable()) }

// computeRecordSize returns the size of a record, with its header and padding.
func computeRecordSize(payloadSize int) int {
	return (headerSize + payloadSize + BlockSize - 1) / BlockSize * BlockSize
}

// encodeInto overwrites the first headerSize bytes of record.
func (h header) encodeInto(record []byte) {
	b := binary.BigEndian.AppendUint64(record[:0], h.generation)
	for _, field := range [...]uint32{h.offset, h.previousSegmentSize, h.minFileSize, h.payloadSize, h.payloadChecksum} {
		b = binary.BigEndian.AppendUint32(b, field)
	}
	binary.BigEndian.PutUint32(record[len(b):], computeChecksum(b))
}

// decodeHeader returns the header at offset in file, if there is a valid one.
func decodeHeader(file []byte, offset int) (h header, isValid bool) {
	if offset+headerSize > len(file) {
		return header{}, false
	}
	b := file[offset : offset+headerSize]
	getField := func(index int) uint32 { return binary.BigEndian.Uint32(b[8+4*index:]) }
	h = header{binary.BigEndian.Uint64(b), getField(0), getField(1), getField(2), getField(3), getField(4)}
	return h, getField(5) == computeChecksum(b[:headerSize-crc32.Size]) && int(h.offset) == offset
}

// decodePayload returns the payload that follows h in file, if it is complete and matches its checksum.
func (h header) decodePayload(file []byte) (payload []byte, isValid bool) {
	payload = file[h.offset+headerSize:]
	if uint64(h.payloadSize) > uint64(len(payload)) {
		return nil, false
	}
	payload = payload[:h.payloadSize]
	return payload, computeChecksum(payload) == h.payloadChecksum
}
