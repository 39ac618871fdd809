package consensus

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/doyen/doyen/core/internal/storage"
)

// entryMetadata is stored in the Extensions of each command entry.
type entryMetadata struct {
	// Format is the ledger format that a core needs to apply the entry.
	Format uint32
	// Sequence identifies the entry to the leader that appended it, within its term.
	Sequence uint64
	// Barrier marks an entry with no ledger data.
	Barrier bool
}

const metadataSize = 4 + 8 + 1

// buildEntry returns a command entry with data and m.
func (m entryMetadata) buildEntry(data []byte) raft.Log {
	b := make([]byte, metadataSize)
	binary.BigEndian.PutUint32(b, m.Format)
	binary.BigEndian.PutUint64(b[4:], m.Sequence)
	if m.Barrier {
		b[12] = 1
	}
	return raft.Log{Data: data, Extensions: b}
}

// decodeMetadata returns entry's metadata, which is zero for raft's internal entries.
func decodeMetadata(entry *raft.Log) entryMetadata {
	b := entry.Extensions
	if len(b) < metadataSize {
		return entryMetadata{}
	}
	return entryMetadata{Format: binary.BigEndian.Uint32(b), Sequence: binary.BigEndian.Uint64(b[4:]), Barrier: b[12] == 1}
}

// checkFormat returns storage.ErrNewerFormat if format is greater than supported.
func checkFormat(format, supported uint32) error {
	if format > supported {
		return fmt.Errorf("%w (ledger format %d; this release reads %d)", storage.ErrNewerFormat, format, supported)
	}
	return nil
}

func computeEntryChecksum(entry *raft.Log) uint32 {
	header := binary.BigEndian.AppendUint64(make([]byte, 0, 17+metadataSize), entry.Index)
	header = append(binary.BigEndian.AppendUint64(header, entry.Term), byte(entry.Type))
	return crc32.Update(crc32.Checksum(append(header, entry.Extensions...), storage.GetCRCTable()), storage.GetCRCTable(), entry.Data)
}

// addChecksums returns copies of entries with a checksum after the metadata. Bolt has no data checksums, so
// a flipped bit would make one core's ledger diverge undetected.
func addChecksums(entries []*raft.Log) []*raft.Log {
	checksummed := make([]*raft.Log, len(entries))
	for i, entry := range entries {
		stored := *entry
		stored.Extensions = binary.BigEndian.AppendUint32(slices.Clip(entry.Extensions), computeEntryChecksum(entry))
		checksummed[i] = &stored
	}
	return checksummed
}

func readEntry(store *raftboltdb.BoltStore, index uint64, entry *raft.Log) error {
	*entry = raft.Log{}
	if err := store.GetLog(index, entry); err != nil {
		return err
	}
	n := len(entry.Extensions) - crc32.Size
	if n < 0 {
		return storage.ErrChecksum
	}
	expected := binary.BigEndian.Uint32(entry.Extensions[n:])
	entry.Extensions = entry.Extensions[:n]
	if entry.Index != index || computeEntryChecksum(entry) != expected {
		return storage.ErrChecksum
	}
	return nil
}
