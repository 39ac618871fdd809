package storage

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"os"
	"path/filepath"
	"time"

	"go.etcd.io/bbolt"
)

// stateChecksumFile is written when raft.db is closed.
const stateChecksumFile = "raft.db.checksum"

// logBucket and stableBucket are the bucket names that raft-boltdb uses.
var logBucket, stableBucket = []byte("logs"), []byte("conf")

// The keys that Raft writes to the stable store.
var (
	TermKey          = []byte("CurrentTerm")
	VoteTermKey      = []byte("LastVoteTerm")
	VoteCandidateKey = []byte("LastVoteCand")
)

// JournalGenerationKey is the stable store's key for the journal's first live generation.
var JournalGenerationKey = []byte("JournalGeneration")

// EncodeGeneration returns generation and its CRC-32C. A wrong generation would hide every journal record.
func EncodeGeneration(generation uint64) []byte {
	value := EncodeUint64(generation)
	return binary.BigEndian.AppendUint32(value, crc32.Checksum(value, GetCRCTable()))
}

// DecodeGeneration is the inverse of EncodeGeneration.
func DecodeGeneration(value []byte) (generation uint64, isValid bool) {
	if len(value) < 8 {
		return 0, false
	}
	generation = binary.BigEndian.Uint64(value)
	return generation, bytes.Equal(value, EncodeGeneration(generation))
}

// EncodeUint64 encodes value as the stable store does.
func EncodeUint64(value uint64) []byte { return binary.BigEndian.AppendUint64(nil, value) }

// NewBoltOptions returns the options with which LogFile is opened.
func NewBoltOptions(readOnly bool) *bbolt.Options {
	return &bbolt.Options{
		ReadOnly: readOnly,
		Timeout:  time.Nanosecond, // zero would block indefinitely on a locked file
		// The freelist is rebuilt on open instead of written with every commit. Durability is unaffected.
		NoFreelistSync: true,
		FreelistType:   bbolt.FreelistMapType,
	}
}

// viewBolt runs a read transaction on raft.db, which raft-boltdb does not expose.
func viewBolt(path string, view func(*bbolt.Tx) error) error {
	db, err := bbolt.Open(filepath.Join(path, LogFile), 0o600, NewBoltOptions(true))
	if err != nil {
		return err
	}
	return errors.Join(db.View(view), db.Close())
}

// VerifyBolt checks raft.db's pages, its stable store and the state checksum.
func VerifyBolt(path string) (hasBuckets bool, err error) {
	err = viewBolt(path, func(tx *bbolt.Tx) error {
		if err := verifyPages(tx.DB().Path(), tx.DB().Info().PageSize); err != nil {
			return err
		}
		hasBuckets = tx.Bucket(logBucket) != nil && tx.Bucket(stableBucket) != nil
		if !hasBuckets {
			return nil
		}
		// A checksum of another transaction predates a crash, or a run of an earlier release.
		stored, _ := os.ReadFile(filepath.Join(path, stateChecksumFile))
		if expected := computeStateChecksum(tx); len(stored) == len(expected) && bytes.Equal(stored[:8], expected[:8]) && !bytes.Equal(stored, expected) {
			return errors.New("the checksum of its term, vote and log range does not match")
		}
		return tx.Bucket(stableBucket).ForEach(func(key, value []byte) error {
			isTerm := bytes.Equal(key, TermKey) || bytes.Equal(key, VoteTermKey)
			if isTerm && len(value) >= 8 || bytes.Equal(key, VoteCandidateKey) || bytes.Equal(key, JournalGenerationKey) {
				return nil
			}
			return errors.New("its stable store has a malformed key or value")
		})
	})
	return hasBuckets, err
}

// WriteStateChecksum writes stateChecksumFile in the directory at path. LogFile must be closed.
func WriteStateChecksum(path string) error {
	return viewBolt(path, func(tx *bbolt.Tx) error {
		return os.WriteFile(filepath.Join(path, stateChecksumFile), computeStateChecksum(tx), 0o600)
	})
}

// computeStateChecksum returns the transaction id, and a CRC-32C of the data that entry checksums do not
// cover: the term, the vote and both ends of the log. A damaged page number can select an earlier version
// of a page, whose entries are all valid.
func computeStateChecksum(tx *bbolt.Tx) []byte {
	stable, cursor := tx.Bucket(stableBucket), tx.Bucket(logBucket).Cursor()
	var lastKey, lastEntry []byte
	firstKey, _ := cursor.First()
	if firstKey != nil {
		lastKey, lastEntry = cursor.Last()
	}
	var sum uint32
	for _, field := range [][]byte{stable.Get(TermKey), stable.Get(VoteTermKey), stable.Get(VoteCandidateKey), firstKey, lastKey, lastEntry} {
		sum = crc32.Update(crc32.Update(sum, GetCRCTable(), EncodeUint64(uint64(len(field)))), GetCRCTable(), field)
	}
	return binary.BigEndian.AppendUint32(EncodeUint64(uint64(tx.ID())), sum)
}
