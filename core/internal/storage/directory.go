// Package storage holds the parts of a core's data directory that do not depend on the Raft library:
// its identity, its errors, disk fault handling and the verification of Bolt pages.
package storage

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/doyen/doyen/core/filesystem"
)

// The values of Identity.Layout.
const (
	// BoltLayout means that LogFile holds the whole log. Any journal file is stale.
	BoltLayout = 1
	// JournalLayout means that the journal exists, and may hold entries that LogFile lacks.
	JournalLayout = 2
)

const (
	// IdentityFile holds the Identity as JSON.
	IdentityFile = "core.json"
	// LogFile is the Bolt database of the Raft log and stable store.
	LogFile = "raft.db"
)

// GetCRCTable returns the CRC-32C table of every checksum that a core adds to its directory. MakeTable
// builds it at the first call, so a command that runs no core does not pay for it at startup.
func GetCRCTable() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) }

// ErrChecksum reports a checksum mismatch in one file, page or entry.
var ErrChecksum = errors.New("its checksum does not match")

// Errors that reject a directory. WrapError prefixes each with "data directory PATH".
var (
	ErrLocked      = errors.New("is locked by a running core")
	ErrCorrupt     = errors.New("is damaged")
	ErrNewerFormat = errors.New("is in a newer format")
	ErrForeign     = errors.New("belongs to another core")
)

// Identity is created with the directory and only its Layout changes. An emptied directory therefore gets a
// new Raft id, and cannot vote under the id of the log that it lost.
type Identity struct {
	Layout  int    `json:"format"`
	Cluster string `json:"cluster"`
	Name    string `json:"name"`
	Serial  string `json:"serial"`
	// Checksum covers the fields above. Earlier releases do not write it.
	Checksum string `json:"checksum,omitempty"`
}

func (id *Identity) computeChecksum() string {
	return FormatChecksum(fmt.Appendf(nil, "%d %q %q %q", id.Layout, id.Cluster, id.Name, id.Serial))
}

// FormatChecksum returns the CRC-32C of data in hexadecimal.
func FormatChecksum(data []byte) string {
	return fmt.Sprintf("%08x", crc32.Checksum(data, GetCRCTable()))
}

// ReadIdentity returns the identity of the directory at path, or nil if it has none.
func ReadIdentity(path string) (id *Identity, err error) {
	text, err := os.ReadFile(filepath.Join(path, IdentityFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, NewAccessError(err)
	}
	id = new(Identity)
	err = json.Unmarshal(text, id)
	switch {
	case id.Layout > JournalLayout:
		return nil, fmt.Errorf("%w (layout %d; this release reads %d)", ErrNewerFormat, id.Layout, JournalLayout)
	case err != nil || id.Layout < 1 || id.Name == "" || id.Serial == "" || id.Checksum != "" && id.Checksum != id.computeChecksum():
		return nil, NewCorruptionError("%s is unreadable", IdentityFile)
	}
	return id, nil
}

// WrapError adds path and a remedy to err, which may be nil.
func WrapError(path string, err error) error {
	var remedy string
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrLocked):
		remedy = ": stop that core or pass another --data"
	case errors.Is(err, ErrNewerFormat):
		remedy = ": run the newer release of Doyen"
	case errors.Is(err, ErrCorrupt):
		remedy = "; move the whole directory aside, then let the core rejoin its peers or restore a backup"
	}
	return fmt.Errorf("data directory %s %w%s", path, err, remedy)
}

// NewAccessError wraps a file system error for WrapError.
func NewAccessError(err error) error {
	return fmt.Errorf("cannot be used: %w; check its permissions and free space", err)
}

// NewCorruptionError returns ErrCorrupt with formatted details.
func NewCorruptionError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrCorrupt, fmt.Sprintf(format, args...))
}

// CreateIdentity durably writes an Identity with a new serial to the directory at path.
func CreateIdentity(path, cluster, name string) (*Identity, error) {
	id, fileSystem := &Identity{Layout: BoltLayout, Cluster: cluster, Name: name, Serial: strings.ToLower(rand.Text()[:16])}, filesystem.OS{}
	if err := id.Save(fileSystem, path, BoltLayout); err != nil {
		return nil, err
	}
	return id, fileSystem.SyncDir(filepath.Dir(filepath.Clean(path)))
}

// Save atomically and durably writes id, with the given layout, to the directory at path.
func (id Identity) Save(fileSystem filesystem.FileSystem, path string, layout int) error {
	id.Layout = layout
	id.Checksum = id.computeChecksum()
	text, err := json.Marshal(id)
	if err != nil {
		return err
	}
	if err := fileSystem.ReplaceFile(filepath.Join(path, IdentityFile), append(text, '\n')); err != nil {
		return err
	}
	return fileSystem.SyncDir(path)
}
