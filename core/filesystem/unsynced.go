package filesystem

// Unsynced is OS, except that SyncData and SyncDir do nothing. It is only for tests in virtual time: they
// cannot observe a sync, and would otherwise spend half of their real time waiting for the disk.
type Unsynced struct{ OS }

type unsyncedFile struct{ File }

// OpenFile implements FileSystem.
func (u Unsynced) OpenFile(path string) (File, error) {
	file, err := u.OS.OpenFile(path)
	if err != nil {
		return nil, err
	}
	return unsyncedFile{file}, nil
}

// SyncDir implements FileSystem.
func (Unsynced) SyncDir(string) error { return nil }

func (unsyncedFile) SyncData() error { return nil }
