//go:build !linux

package filesystem

// SyncData implements File.
func (f osFile) SyncData() error { return f.Sync() }
