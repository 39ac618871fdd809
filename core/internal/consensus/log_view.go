package consensus

import (
	"cmp"
	"slices"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/doyen/doyen/core/internal/journal"
	"github.com/doyen/doyen/core/internal/storage"
)

// logView reads the durable log: the entries in Bolt, and those in the journal.
type logView struct {
	bolt      *raftboltdb.BoltStore
	journaled []*raft.Log // by increasing index; an installed snapshot can leave a gap
}

func (v logView) getEntry(index uint64, entry *raft.Log) error {
	i, found := slices.BinarySearchFunc(v.journaled, index, func(e *raft.Log, index uint64) int { return cmp.Compare(e.Index, index) })
	if !found {
		return readEntry(v.bolt, index, entry)
	}
	*entry = *v.journaled[i]
	return nil
}

func (v logView) getFirstIndex() (uint64, error) {
	index, err := v.bolt.FirstIndex()
	if len(v.journaled) > 0 && (index == 0 || v.journaled[0].Index < index) {
		index = v.journaled[0].Index
	}
	return index, err
}

func (v logView) getLastIndex() (uint64, error) {
	index, err := v.bolt.LastIndex()
	if n := len(v.journaled); n > 0 {
		index = max(index, v.journaled[n-1].Index)
	}
	return index, err
}

// recoveredJournal is the journal of a core that did not stop cleanly.
type recoveredJournal struct {
	firstGeneration uint64
	entries         []*raft.Log
	hasTornRecord   bool
}

// readJournal reads the journal in the directory at path. It changes no file.
func readJournal(path string, bolt *raftboltdb.BoltStore) (*recoveredJournal, error) {
	value, err := bolt.Get(storage.JournalGenerationKey)
	generation, isValid := storage.DecodeGeneration(value)
	if err != nil || !isValid {
		return nil, storage.NewCorruptionError("%s has no valid journal generation", storage.LogFile)
	}
	contents, err := journal.Read(path, generation)
	if err != nil {
		return nil, err
	}
	entries, err := decodeJournalEntries(contents.Payloads)
	if err != nil {
		return nil, storage.NewCorruptionError("the journal: %v", err)
	}
	return &recoveredJournal{generation, entries, contents.HasTornRecord}, nil
}
