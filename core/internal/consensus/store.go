package consensus

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/doyen/doyen/core/filesystem"
	"github.com/doyen/doyen/core/internal/storage"
)

// StoreOptions configures a Store.
type StoreOptions struct {
	Path, Cluster, Name string
	// Format is the highest ledger format that the caller supports.
	Format uint32
	// Load receives the snapshot, if there is one, before anything is written.
	Load func(io.Reader) error
	// MustBeEmpty rejects a directory that contains a log or a snapshot.
	MustBeEmpty bool
	// SnapshotBytes is the log growth that triggers a snapshot. The journal's size is derived from it.
	SnapshotBytes int64
	// FileSystem writes the journal. It defaults to filesystem.OS.
	FileSystem filesystem.FileSystem
	// WrapWrite, if set, runs each write to the log.
	WrapWrite func(write func() error) error
	// OnWrite receives the duration and result of each write to the log.
	OnWrite func(time.Duration, error)
}

// Store is an open, locked data directory.
type Store struct {
	Identity  storage.Identity
	Log       *Log
	Snapshots *SnapshotStore
	// WasEmpty is true if the directory held neither log entries nor a snapshot.
	WasEmpty bool
	// hadTornRecord is true if recovery discarded an incomplete last record of the journal.
	hadTornRecord bool
}

// openStore verifies and locks the directory at o.Path, and creates it if it is missing. It writes nothing
// until all existing files have been verified.
func openStore(o StoreOptions) (_ *Store, err error) {
	defer func() { err = storage.WrapError(o.Path, err) }()
	summary, err := verifyDirectory(o.Path, o.Format, o.Load, func(*raft.Log) {})
	if err != nil {
		return nil, err
	}
	id := summary.identity
	switch {
	case id != nil && (id.Name != o.Name || id.Cluster != o.Cluster):
		return nil, fmt.Errorf("%w, %q of cluster %q: pass that --name and --cluster, or another --data", storage.ErrForeign, id.Name, id.Cluster)
	case o.MustBeEmpty && !summary.isEmpty:
		return nil, errors.New("is not empty, as a restore needs it to be: drop --restore to run what it holds, or pass another --data")
	}
	if err := os.MkdirAll(o.Path, 0o700); err != nil {
		return nil, storage.NewAccessError(err)
	}
	// Create the log before the identity. An identity without a log is treated as a voter that lost its
	// state, whereas an empty log alone is safe.
	bolt, err := openBolt(o.Path, false)
	if err != nil {
		return nil, err
	}
	if id == nil {
		id, err = storage.CreateIdentity(o.Path, o.Cluster, o.Name)
		if err != nil {
			return nil, errors.Join(storage.NewAccessError(err), bolt.Close())
		}
	}
	snapshots, err := openSnapshotStore(o.Path)
	if err != nil {
		return nil, errors.Join(storage.NewAccessError(err), bolt.Close())
	}
	snapshots.removeIncomplete()
	if o.FileSystem == nil {
		o.FileSystem = filesystem.OS{}
	}
	return &Store{
		Identity: *id, Log: newLog(bolt, o, *id, summary.journal), Snapshots: snapshots,
		WasEmpty: summary.isEmpty, hadTornRecord: summary.journal != nil && summary.journal.hasTornRecord,
	}, nil
}

// replayStore reads a stopped core's directory without changing it. It passes the
// snapshot to load, and then each later entry, committed or not, to apply.
func replayStore(path string, format uint32, load func(io.Reader) error, apply func(*raft.Log)) (storage.Identity, error) {
	summary, err := verifyDirectory(path, format, load, apply)
	if err == nil && summary.isEmpty {
		err = errors.New("holds no core's data: pass the --data of a core that has run")
	}
	if err != nil {
		return storage.Identity{}, storage.WrapError(path, err)
	}
	return *summary.identity, nil
}

// openBolt locks raft.db. With readOnly it reads only the meta pages. Otherwise it traverses every page and
// can crash the process, so storage.VerifyBolt must run first.
func openBolt(path string, readOnly bool) (*raftboltdb.BoltStore, error) {
	store, err := raftboltdb.New(raftboltdb.Options{Path: filepath.Join(path, storage.LogFile), BoltOptions: storage.NewBoltOptions(readOnly)})
	_, isPathError := errors.AsType[*fs.PathError](err)
	switch {
	case err == nil:
		return store, nil
	case errors.Is(err, bolterrors.ErrTimeout):
		return nil, storage.ErrLocked
	case readOnly && !isPathError:
		return nil, storage.NewCorruptionError("%s: %v", storage.LogFile, err)
	}
	return nil, storage.NewAccessError(err)
}
