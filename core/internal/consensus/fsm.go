package consensus

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/doyen/doyen/core/authority"
	"github.com/doyen/doyen/core/backup"
	"github.com/doyen/doyen/core/internal/storage"
	"github.com/doyen/doyen/core/ledger"
)

// FSM implements raft.FSM by applying entries to an authority.
type FSM struct {
	authority       *authority.Authority
	store           *Store
	supportedFormat uint32 // the highest ledger format that this core can apply
	growth          logGrowth

	// format is the highest ledger format applied so far. It never decreases.
	format       atomic.Uint32
	appliedIndex atomic.Uint64
	leadership   atomic.Pointer[Leadership] // nil unless this core leads
}

// Apply implements raft.FSM.
func (m *FSM) Apply(entry *raft.Log) any {
	// Raft counted the leader's copy before it was synced. See Log.
	if m.store.Log.waitUntilDurable(entry.Index) != nil {
		return nil
	}
	m.applyEntry(entry)
	m.growth.addEntry(len(entry.Data))
	m.appliedIndex.Store(entry.Index)
	if l := m.leadership.Load(); l != nil && l.term == entry.Term {
		l.completeEntry(decodeMetadata(entry).Sequence)
	}
	return nil
}

func (m *FSM) applyEntry(entry *raft.Log) {
	metadata := decodeMetadata(entry)
	m.format.Store(max(m.format.Load(), metadata.Format))
	if entry.Type == raft.LogCommand && !metadata.Barrier {
		m.authority.Apply(entry.Data)
	}
}

// StoreConfiguration makes raft count configuration entries as applied. Otherwise raft rejects a snapshot
// until a command follows the latest configuration entry.
func (m *FSM) StoreConfiguration(index uint64, _ raft.Configuration) { m.appliedIndex.Store(index) }

// Snapshot implements raft.FSM.
func (m *FSM) Snapshot() (raft.FSMSnapshot, error) {
	// Once the log has stopped, Apply skips entries that raft treats as applied.
	if err := m.store.Log.waitUntilDurable(0); err != nil {
		return nil, err
	}
	return m.CaptureSnapshot(), nil
}

// CaptureSnapshot returns the current state.
func (m *FSM) CaptureSnapshot() Snapshot {
	state := m.authority.Snapshot()
	return Snapshot{Format: m.format.Load(), State: state} // format is read after state, so it is never too low
}

// Restore implements raft.FSM, for a snapshot sent by the leader.
func (m *FSM) Restore(r io.ReadCloser) error {
	err := m.loadSnapshot(r)
	if err == nil {
		m.appliedIndex.Store(m.store.Snapshots.getLatestMeta().Index)
	} else if errors.Is(err, storage.ErrNewerFormat) {
		m.store.Log.Disable(err)
	}
	return err
}

func (m *FSM) loadSnapshot(r io.Reader) error {
	var format uint32
	if err := binary.Read(r, binary.BigEndian, &format); err != nil {
		return fmt.Errorf("reading its format: %w", err)
	}
	if err := checkFormat(format, m.supportedFormat); err != nil {
		return err
	}
	if err := m.authority.Restore(r); err != nil {
		return err
	}
	m.format.Store(format)
	return nil
}

// Snapshot is a Raft snapshot: the ledger format in use, then the ledger's state.
type Snapshot struct {
	Format uint32
	State  *ledger.Snapshot
}

// Encode writes the snapshot to w.
func (s Snapshot) Encode(w io.Writer) error {
	if err := binary.Write(w, binary.BigEndian, s.Format); err != nil {
		return err
	}
	return s.State.Encode(w)
}

// Persist implements raft.FSMSnapshot. Raft closes or cancels the sink.
func (s Snapshot) Persist(sink raft.SnapshotSink) error { return s.Encode(sink) }

// Release implements raft.FSMSnapshot.
func (Snapshot) Release() {}

// NewFSM returns an FSM that applies entries of ledger formats up to supportedFormat to target.
func NewFSM(target *authority.Authority, supportedFormat uint32) *FSM {
	return &FSM{authority: target, supportedFormat: supportedFormat, growth: logGrowth{limitReached: newSignal()}}
}

// Format returns the highest ledger format applied.
func (m *FSM) Format() uint32 { return m.format.Load() }

// AppliedIndex returns the index of the last entry applied. Raft's AppliedIndex includes queued entries.
func (m *FSM) AppliedIndex() uint64 { return m.appliedIndex.Load() }

// ReplayDirectory applies the snapshot and every later entry of the stopped core at path.
func (m *FSM) ReplayDirectory(path string) (storage.Identity, error) {
	return replayStore(path, m.supportedFormat, m.loadSnapshot, m.applyEntry)
}

// WriteBackup writes the current state to w, as a backup of the named cluster.
func (m *FSM) WriteBackup(w io.Writer, cluster string) error {
	snapshot := m.CaptureSnapshot()
	header := backup.Header{Cluster: cluster, ClusterID: m.authority.ClusterID(), Taken: time.Now().UTC(), Format: snapshot.Format}
	return backup.Write(w, header, snapshot.State.Encode)
}
