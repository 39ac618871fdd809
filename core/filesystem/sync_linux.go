package filesystem

import (
	"errors"
	"os"
	"syscall"
)

// SyncData calls fdatasync, which unlike fsync does not commit the modification time.
func (f osFile) SyncData() error {
	for {
		if err := syscall.Fdatasync(int(f.Fd())); !errors.Is(err, syscall.EINTR) {
			return os.NewSyscallError("fdatasync", err)
		}
	}
}
