package backup

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"
)

// ErrNotReplaced means that Save left the existing file at its path unchanged.
var ErrNotReplaced = errors.New("refusing to replace the existing file")

// Save stores the backup that produce writes at path, with mode 0600. The file is renamed to path after it
// is verified and synced, so a failure keeps an earlier backup. Save replaces only an empty file or a
// backup with the same cluster id, and otherwise returns ErrNotReplaced.
func Save(path string, produce func(io.Writer) error) (Info, error) {
	return saveFile(path, produce, false)
}

// ForceSave is Save, but replaces any file.
func ForceSave(path string, produce func(io.Writer) error) (Info, error) {
	return saveFile(path, produce, true)
}

// checkReplaceable reads only the header at path, so a backup of the same cluster
// with a corrupt body can be replaced.
func checkReplaceable(path string, next Header) error {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("%w, which cannot be read (%w)", ErrNotReplaced, err)
	}
	defer file.Close()
	in := &frameReader{r: file}
	existing, err := in.readHeader()
	switch {
	case errors.Is(err, ErrTruncated) && in.size == 0: // an empty file, such as mktemp creates
		return nil
	case errors.Is(err, ErrForeign):
		return fmt.Errorf("%w, which is not a Doyen backup", ErrNotReplaced)
	case err != nil:
		return fmt.Errorf("%w, whose cluster id cannot be read (%w)", ErrNotReplaced, err)
	case existing.ClusterID != next.ClusterID:
		return fmt.Errorf("%w, a backup of cluster id %q taken at %s, with one of cluster id %q: if the cores lost their data, restore from that file",
			ErrNotReplaced, existing.ClusterID, existing.Taken.UTC().Format(time.RFC3339), next.ClusterID)
	}
	return nil
}

func saveFile(path string, produce func(io.Writer) error, force bool) (Info, error) {
	dir := filepath.Dir(path)
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(dir), renameio.WithStaticPermissions(0o600))
	if err != nil {
		return Info{}, err
	}
	defer func() { _ = file.Cleanup() }() // a no-op after the rename
	if err := produce(file); err != nil {
		return Info{}, err
	}
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return Info{}, err
	}
	info, err := Verify(file)
	if err == nil && !force {
		err = checkReplaceable(path, info.Header)
	}
	if err != nil {
		return Info{}, err
	}
	if err := file.CloseAtomicallyReplace(); err != nil {
		return Info{}, err
	}
	return info, SyncDir(dir)
}

// SyncDir syncs the directory at path, so that its entries survive a power failure.
func SyncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
