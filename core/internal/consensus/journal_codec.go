package consensus

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/hashicorp/raft"
)

// A journal record holds one or more entries. Each is its index (8), term (8), append time in Unix
// nanoseconds or 0 (8), type (1), data size (4) and extensions size (4), then the data and the extensions.
const entryHeaderSize = 33

func computeEncodedSize(entry *raft.Log) int {
	return entryHeaderSize + len(entry.Data) + len(entry.Extensions)
}

func appendEncodedEntries(b []byte, entries []*raft.Log) []byte {
	for _, entry := range entries {
		var appendedAt int64
		if !entry.AppendedAt.IsZero() {
			appendedAt = entry.AppendedAt.UnixNano()
		}
		b = binary.BigEndian.AppendUint64(b, entry.Index)
		b = binary.BigEndian.AppendUint64(b, entry.Term)
		b = binary.BigEndian.AppendUint64(b, uint64(appendedAt))
		b = append(b, byte(entry.Type))
		b = binary.BigEndian.AppendUint32(b, uint32(len(entry.Data)))
		b = binary.BigEndian.AppendUint32(b, uint32(len(entry.Extensions)))
		b = append(append(b, entry.Data...), entry.Extensions...)
	}
	return b
}

// decodeJournalEntries returns the entries in payloads, whose indexes must increase. They alias payloads.
func decodeJournalEntries(payloads [][]byte) (entries []*raft.Log, err error) {
	var previousIndex uint64
	for _, b := range payloads {
		for len(b) > 0 {
			if len(b) < entryHeaderSize {
				return nil, fmt.Errorf("the entry after index %d has a truncated header", previousIndex)
			}
			entry := &raft.Log{Index: binary.BigEndian.Uint64(b), Term: binary.BigEndian.Uint64(b[8:]), Type: raft.LogType(b[24])}
			if appendedAt := int64(binary.BigEndian.Uint64(b[16:])); appendedAt != 0 {
				entry.AppendedAt = time.Unix(0, appendedAt)
			}
			dataEnd := entryHeaderSize + uint64(binary.BigEndian.Uint32(b[25:]))
			end := dataEnd + uint64(binary.BigEndian.Uint32(b[29:]))
			if end > uint64(len(b)) || entry.Index <= previousIndex {
				return nil, fmt.Errorf("entry %d, after index %d, is truncated or out of order", entry.Index, previousIndex)
			}
			entry.Data, entry.Extensions, b = b[entryHeaderSize:dataEnd:dataEnd], b[dataEnd:end:end], b[end:]
			entries, previousIndex = append(entries, entry), entry.Index
		}
	}
	return entries, nil
}
