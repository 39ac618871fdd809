// Package filesystem defines the writes that a core makes to its journal and its identity file, so that
// tests can simulate power loss. It is not stable API.
package filesystem

import (
	"io"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"github.com/doyen/doyen/core/backup"
)

// FileSystem changes files. A change to a directory is durable only after SyncDir.
type FileSystem interface {
	// OpenFile opens the file at path for writing, and creates it if it is missing.
	OpenFile(path string) (File, error)
	// ReplaceFile atomically replaces the file at path with a synced file that contains data.
	ReplaceFile(path string, data []byte) error
	// RemoveFile removes the file at path, if it exists.
	RemoveFile(path string) error
	// SyncDir syncs the directory at path.
	SyncDir(path string) error
}

// File is a file that is open for writing.
type File interface {
	io.WriterAt
	io.Closer
	// SyncData makes the file's contents and size durable. After an error, unsynced data must be written
	// again: the kernel may have marked its pages clean.
	SyncData() error
}

// OS is the operating system's FileSystem.
type OS struct{}

type osFile struct{ *os.File }

// OpenFile implements FileSystem.
func (OS) OpenFile(path string) (File, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	return osFile{file}, nil
}

// ReplaceFile implements FileSystem.
func (OS) ReplaceFile(path string, data []byte) error {
	return renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(filepath.Dir(path)))
}

// RemoveFile implements FileSystem.
func (OS) RemoveFile(path string) error { return os.RemoveAll(path) }

// SyncDir implements FileSystem.
func (OS) SyncDir(path string) error { return backup.SyncDir(path) }
