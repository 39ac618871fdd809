package consensus

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/doyen/doyen/core/internal/storage"
)

// File names in the data directory. raft.FileSnapshotStore defines all but snapshotChecksumFile.
const (
	snapshotDir          = "snapshots"
	snapshotStateFile    = "state.bin"
	snapshotMetaFile     = "meta.json"
	snapshotChecksumFile = "meta.crc" // checksum of snapshotMetaFile; earlier releases do not write it
)

// SnapshotStore wraps raft's file store to delete the files of a failed snapshot, which would otherwise keep
// a full disk full.
type SnapshotStore struct {
	*raft.FileSnapshotStore
	path string
}

func openSnapshotStore(path string) (*SnapshotStore, error) {
	// Retain one snapshot: the log is truncated up to the latest, so an older snapshot is unusable.
	store, err := raft.NewFileSnapshotStoreWithLogger(path, 1, hclog.NewNullLogger())
	return &SnapshotStore{FileSnapshotStore: store, path: filepath.Join(path, snapshotDir)}, err
}

// Create begins a snapshot.
func (s *SnapshotStore) Create(version raft.SnapshotVersion, index, term uint64, configuration raft.Configuration, configurationIndex uint64, transport raft.Transport) (raft.SnapshotSink, error) {
	sink, err := s.FileSnapshotStore.Create(version, index, term, configuration, configurationIndex, transport)
	if err != nil {
		s.removeIncomplete()
		return nil, err
	}
	return &snapshotSink{SnapshotSink: sink, store: s, index: index}, nil
}

// getLatestMeta returns the latest snapshot's metadata, or the zero value if there is none.
func (s *SnapshotStore) getLatestMeta() raft.SnapshotMeta {
	if snapshots, _ := s.List(); len(snapshots) > 0 {
		return *snapshots[0]
	}
	return raft.SnapshotMeta{}
}

// removeIncomplete deletes temporary snapshot directories. A snapshot in progress fails and is retried.
func (s *SnapshotStore) removeIncomplete() {
	entries, _ := os.ReadDir(s.path)
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), ".tmp") {
			_ = os.RemoveAll(filepath.Join(s.path, entry.Name())) // the next call retries
		}
	}
}

// snapshotSyncBytes bounds the unsynced part of a snapshot. Raft syncs it only at the end, and the log's
// syncs would then wait for the whole file to be written.
const snapshotSyncBytes = 4 << 20

type snapshotSink struct {
	raft.SnapshotSink
	store         *SnapshotStore
	index         uint64
	unsyncedBytes int
}

func (s *snapshotSink) Write(data []byte) (int, error) {
	n, err := s.SnapshotSink.Write(data)
	s.unsyncedBytes += n
	if err != nil || s.unsyncedBytes < snapshotSyncBytes {
		return n, err
	}
	s.unsyncedBytes = 0
	file, err := os.Open(filepath.Join(s.store.path, s.ID()+".tmp", snapshotStateFile))
	if err != nil {
		return n, err
	}
	return n, errors.Join(file.Sync(), file.Close())
}

// Close rejects a snapshot with a lower index than one installed by the leader, because raft would treat it
// as the latest.
func (s *snapshotSink) Close() error {
	if s.store.getLatestMeta().Index > s.index {
		return errors.Join(errors.New("a later snapshot exists"), s.Cancel())
	}
	if err := s.cleanUpOnError(s.SnapshotSink.Close()); err != nil {
		return err
	}
	// Raft's checksum covers the state, but not the membership in the metadata.
	// The snapshot is already in use, and is valid without snapshotChecksumFile.
	path := filepath.Join(s.store.path, s.ID())
	if meta, err := os.ReadFile(filepath.Join(path, snapshotMetaFile)); err == nil {
		_ = renameio.WriteFile(filepath.Join(path, snapshotChecksumFile), []byte(storage.FormatChecksum(meta)), 0o600, renameio.WithTempDir(path))
	}
	return nil
}

func (s *snapshotSink) Cancel() error { return s.cleanUpOnError(s.SnapshotSink.Cancel()) }

func (s *snapshotSink) cleanUpOnError(err error) error {
	if err != nil {
		s.store.removeIncomplete()
	}
	return err
}
