// Package powerloss is a filesystem.FileSystem that simulates power loss. It is for tests, and is not
// stable API.
//
// Changes reach the real files at once, as they would reach the page cache. The durable state is kept in
// memory, and DiscardUnsynced rewrites the real files from it. Bolt and Raft's snapshot store write their
// own files, so their operations are treated as atomic and durable.
package powerloss

import (
	"errors"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"github.com/doyen/doyen/core/filesystem"
)

// ErrPowerOff is the result of every operation during an outage.
var ErrPowerOff = errors.New("the power is off")

// FileSystem is safe for concurrent use.
type FileSystem struct {
	mu     sync.Mutex
	random *rand.Rand
	// links lists, by path, each inode since the last directory sync, oldest first. nil is a missing file.
	links map[string][]*inode
	// stepCount counts operations. outageStep and errorStep are values of it, or 0.
	stepCount, outageStep, errorStep int
}

// New returns a FileSystem that treats existing files as durable. seed selects the writes that are lost.
func New(seed uint64) *FileSystem {
	return &FileSystem{random: rand.New(rand.NewPCG(seed, 0)), links: map[string][]*inode{}}
}

// ScheduleOutage lets stepCount more operations run, and fails all later ones.
func (f *FileSystem) ScheduleOutage(stepCount int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.outageStep = f.stepCount + stepCount + 1
}

// ScheduleError lets stepCount more operations run, and fails the next one with EIO. A failed sync marks
// its data clean without making it durable, as on Linux.
func (f *FileSystem) ScheduleError(stepCount int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.errorStep = f.stepCount + stepCount + 1
}

// IsOff reports whether the outage has failed an operation.
func (f *FileSystem) IsOff() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.isOffLocked()
}

func (f *FileSystem) isOffLocked() bool { return f.outageStep > 0 && f.stepCount >= f.outageStep }

// EndOutage lets operations run again. Without DiscardUnsynced, the outage was a crash of the process only.
func (f *FileSystem) EndOutage() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.outageStep = 0
}

// Loss selects what happens to unsynced writes. Any unsynced change to a directory may be lost in both cases.
type Loss int

// The values of Loss.
const (
	// TotalLoss drops every unsynced write.
	TotalLoss Loss = iota
	// PartialLoss drops, reorders and tears unsynced writes at random.
	PartialLoss
)

// DiscardUnsynced applies loss to the real files, which must all be closed.
func (f *FileSystem) DiscardUnsynced(loss Loss) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, path := range slices.Sorted(maps.Keys(f.links)) {
		err := os.RemoveAll(path)
		if node := f.links[path][f.random.IntN(len(f.links[path]))]; err == nil && node != nil {
			if loss == PartialLoss {
				node.applyPartially(f.random)
			}
			err = os.WriteFile(path, node.durable, 0o600)
		}
		if err != nil {
			return err
		}
	}
	clear(f.links)
	return nil
}

// WrapWrite counts write as one operation, so that an outage also stops the writes to Bolt.
func (f *FileSystem) WrapWrite(write func() error) error {
	if err := f.runStep(func() error { return nil }); err != nil {
		return err
	}
	return write()
}

// runStep runs operation with f.mu held, unless a fault is due.
func (f *FileSystem) runStep(operation func() error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch f.stepCount++; {
	case f.isOffLocked():
		return ErrPowerOff
	case f.stepCount == f.errorStep:
		return syscall.EIO
	}
	return operation()
}

// lookUpInode returns the current inode of path, or nil.
func (f *FileSystem) lookUpInode(path string) (*inode, error) {
	if f.links[path] == nil {
		switch data, err := os.ReadFile(path); {
		case err == nil:
			f.links[path] = []*inode{{durable: data}}
		case errors.Is(err, fs.ErrNotExist):
			f.links[path] = []*inode{nil}
		default:
			return nil, err
		}
	}
	return f.links[path][len(f.links[path])-1], nil
}

func (f *FileSystem) linkInode(path string, node *inode) error {
	if _, err := f.lookUpInode(path); err != nil {
		return err
	}
	f.links[path] = append(f.links[path], node)
	if err := os.RemoveAll(path); err != nil || node == nil {
		return err
	}
	return os.WriteFile(path, node.durable, 0o600)
}

// OpenFile implements filesystem.FileSystem.
func (f *FileSystem) OpenFile(path string) (opened filesystem.File, err error) {
	err = f.runStep(func() error {
		node, err := f.lookUpInode(path)
		if err == nil && node == nil {
			node = new(inode)
			err = f.linkInode(path, node)
		}
		if err != nil {
			return err
		}
		realFile, err := filesystem.OS{}.OpenFile(path)
		opened = &file{realFile, f, node}
		return err
	})
	return opened, err
}

// ReplaceFile implements filesystem.FileSystem.
func (f *FileSystem) ReplaceFile(path string, data []byte) error {
	return f.runStep(func() error { return f.linkInode(path, &inode{durable: slices.Clone(data)}) })
}

// RemoveFile implements filesystem.FileSystem.
func (f *FileSystem) RemoveFile(path string) error {
	return f.runStep(func() error { return f.linkInode(path, nil) })
}

// SyncDir implements filesystem.FileSystem.
func (f *FileSystem) SyncDir(directory string) error {
	return f.runStep(func() error {
		for path, nodes := range f.links {
			if filepath.Dir(path) == filepath.Clean(directory) {
				f.links[path] = nodes[len(nodes)-1:]
			}
		}
		return nil
	})
}

type file struct {
	filesystem.File
	fileSystem *FileSystem
	node       *inode
}

func (f *file) WriteAt(data []byte, offset int64) (n int, err error) {
	err = f.fileSystem.runStep(func() (err error) {
		n, err = f.File.WriteAt(data, offset)
		f.node.unsynced = append(f.node.unsynced, extent{int(offset), slices.Clone(data[:n])})
		return err
	})
	return n, err
}

func (f *file) SyncData() error {
	err := f.fileSystem.runStep(func() error {
		f.node.applyAll()
		return nil
	})
	if errors.Is(err, syscall.EIO) {
		f.fileSystem.mu.Lock()
		defer f.fileSystem.mu.Unlock()
		f.node.applyPartially(f.fileSystem.random)
	}
	return err
}
