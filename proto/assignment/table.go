// Package assignment holds the table of a group's partitions or of a lock, and
// encodes and applies its diffs. It has no I/O. It is not stable API.
package assignment

import (
	"errors"
	"maps"
	"slices"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

// NoWorker is the slot value that means no worker.
const NoWorker int32 = -1

// These batch sizes keep one Update far below limits.MessageBytes.
const (
	rowsPerUpdate    = 16 << 10 // fewer if they have names or pins
	maxRowBytes      = 32       // encoded, without the text of its name and pin
	workersPerUpdate = 64
	locksPerUpdate   = 128
)

// Table is the state of one lock, or of one group with a column per partition attribute. The
// messages that it references are immutable.
type Table struct {
	Incarnation string
	Revision    uint64

	Lock *pb.Lock

	Group    *pb.Group    // nil if there is no such group
	Workers  []*pb.Worker // by slot; nil for an empty slot
	Holders  []int32
	Targets  []int32
	Standbys []int32
	Tokens   []uint64 // epochs or, in a tolerant group, claim ids
	Revoking []bool

	// Each optional column is nil, which stands for zero values, or as long as Holders.
	Names []string // "" at a vacant index
	Costs []uint32 // in units of Group.CostUnit; 0 if unmeasured
	Pins  []string // worker names
	Flags []uint32

	indexByName map[string]int32 // maintained by SetName
}

// Grow extends the columns to partitionCount rows.
func (t *Table) Grow(partitionCount int) {
	if addedCount := partitionCount - len(t.Holders); addedCount > 0 {
		emptySlots := slices.Repeat([]int32{NoWorker}, addedCount)
		t.Holders = append(t.Holders, emptySlots...)
		t.Targets = append(t.Targets, emptySlots...)
		t.Standbys = append(t.Standbys, emptySlots...)
		t.Tokens = append(t.Tokens, make([]uint64, addedCount)...)
		t.Revoking = append(t.Revoking, make([]bool, addedCount)...)
		t.Names, t.Pins = growColumn(t.Names, addedCount), growColumn(t.Pins, addedCount)
		t.Costs, t.Flags = growColumn(t.Costs, addedCount), growColumn(t.Flags, addedCount)
	}
}

// Clone returns a copy that later changes to t do not affect.
func (t *Table) Clone() Table {
	c := t.CloneColumns()
	c.indexByName = maps.Clone(t.indexByName)
	return c
}

// CloneColumns is Clone for a caller that does not look up names in the copy.
func (t *Table) CloneColumns() Table {
	c := *t
	c.Names, c.Costs, c.Pins, c.Flags = slices.Clone(t.Names), slices.Clone(t.Costs), slices.Clone(t.Pins), slices.Clone(t.Flags)
	c.indexByName = nil
	c.Workers = slices.Clone(t.Workers)
	c.Holders, c.Targets, c.Standbys = slices.Clone(t.Holders), slices.Clone(t.Targets), slices.Clone(t.Standbys)
	c.Tokens, c.Revoking = slices.Clone(t.Tokens), slices.Clone(t.Revoking)
	return c
}

// Worker returns the worker in a slot, or nil.
func (t *Table) Worker(slot int32) *pb.Worker {
	if slot < 0 || int(slot) >= len(t.Workers) {
		return nil
	}
	return t.Workers[slot]
}

// SetWorker stores worker in slot. A nil worker clears the slot.
func (t *Table) SetWorker(slot int32, worker *pb.Worker) {
	for int(slot) >= len(t.Workers) {
		t.Workers = append(t.Workers, nil)
	}
	t.Workers[slot] = worker
}

// WorkerName is the name of the worker in a slot, or "".
func (t *Table) WorkerName(slot int32) string { return t.Worker(slot).GetSpec().GetName() }

// FormatToken returns token in its API form: an epoch in a fenced group, or a claim in a tolerant group.
func (t *Table) FormatToken(token uint64) (epoch uint64, claim string) {
	if t.Group.GetMode() == pb.Mode_TOLERANT {
		return 0, resource.FormatClaim(token)
	}
	return token, ""
}

// BuildOwner returns the holder, target, standby and token of partition.
func (t *Table) BuildOwner(partition int) *pb.Owner { return t.FillOwner(new(pb.Owner), partition) }

// FillOwner is BuildOwner for a row that the caller has allocated. It returns o.
func (t *Table) FillOwner(o *pb.Owner, partition int) *pb.Owner {
	holder := t.Worker(t.Holders[partition]).GetSpec()
	o.Partition, o.Owner, o.Address = uint32(partition), holder.GetName(), holder.GetAddress()
	standby := t.Worker(t.Standbys[partition]).GetSpec()
	o.Heir, o.HeirAddress = standby.GetName(), standby.GetAddress()
	o.Target, o.Revoking = t.WorkerName(t.Targets[partition]), t.Revoking[partition]
	o.Load = float64(t.Cost(partition)) * t.Group.GetCostUnit()
	o.Name, o.Removing, o.Pinned = t.Name(partition), t.IsRemoving(partition), t.PermanentPin(partition)
	o.Epoch, o.Claim = t.FormatToken(t.Tokens[partition])
	return o
}

// EncodeDiff encodes slots and partitions as the messages of one revision. first is the first message,
// and holds the fields that are sent only once.
func (t *Table) EncodeDiff(first *pb.Update, slots []int32, partitions []uint32) []*pb.Update {
	parts := []*pb.Update{first}
	for u := first; ; {
		u.Revision = t.Revision
		n := min(len(slots), workersPerUpdate)
		for _, slot := range slots[:n] {
			w := t.Worker(slot)
			if w == nil {
				w = &pb.Worker{Slot: slot}
			}
			u.Workers = append(u.Workers, w)
		}
		slots = slots[n:]
		n = t.countRowsInUpdate(partitions)
		t.fillRows(u, partitions[:n])
		partitions = partitions[n:]
		u.More = len(slots)+len(partitions) > 0
		if !u.More {
			return parts
		}
		u = new(pb.Update)
		parts = append(parts, u)
	}
}

// countRowsInUpdate returns how many leading rows of partitions fit in one Update.
func (t *Table) countRowsInUpdate(partitions []uint32) int {
	size := 0
	for i, p := range partitions {
		size += maxRowBytes + len(t.Name(int(p))) + len(t.Pin(int(p)))
		if size > rowsPerUpdate*maxRowBytes {
			return i
		}
	}
	return len(partitions)
}

func (t *Table) fillRows(u *pb.Update, partitions []uint32) {
	u.Partitions = slices.Clone(partitions)
	u.Holders, u.Targets, u.Heirs = selectRows(t.Holders, partitions), selectRows(t.Targets, partitions), selectRows(t.Standbys, partitions)
	u.Revoking = selectRows(t.Revoking, partitions)
	u.Names, u.Pins = selectOptionalRows(t.Names, partitions), selectOptionalRows(t.Pins, partitions)
	u.Costs, u.Flags = selectOptionalRows(t.Costs, partitions), selectOptionalRows(t.Flags, partitions)
	if t.Group.GetMode() == pb.Mode_TOLERANT {
		u.Claims = selectRows(t.Tokens, partitions)
	} else {
		u.Epochs = selectRows(t.Tokens, partitions)
	}
}

func selectRows[T any](column []T, rows []uint32) []T {
	selected := make([]T, len(rows))
	for i, row := range rows {
		selected[i] = column[row]
	}
	return selected
}

// EncodeLockDiff encodes a lock's successive states within one revision.
func EncodeLockDiff(revision uint64, states []*pb.Lock) (parts []*pb.Update) {
	for chunk := range slices.Chunk(states, locksPerUpdate) {
		parts = append(parts, &pb.Update{Revision: revision, Locks: chunk, More: true})
	}
	parts[len(parts)-1].More = false
	return parts
}

// EncodeSnapshot encodes the whole table, except its vacant indexes.
func (t *Table) EncodeSnapshot() []*pb.Update {
	first := &pb.Update{Snapshot: true, Incarnation: t.Incarnation, Group: t.Group}
	if t.Lock != nil {
		first.Locks = []*pb.Lock{t.Lock}
	}
	var slots []int32
	for _, w := range t.Workers {
		if w != nil {
			slots = append(slots, w.Slot)
		}
	}
	partitions := make([]uint32, 0, len(t.Holders))
	for p := range t.Holders {
		if !t.IsVacant(p) {
			partitions = append(partitions, uint32(p))
		}
	}
	return t.EncodeDiff(first, slots, partitions)
}

// ErrMalformed means that an update is inconsistent with the table.
var ErrMalformed = errors.New("malformed watch update")

// Apply applies the messages of one revision. An error resets the table, so its next watch starts
// from a snapshot.
func (t *Table) Apply(parts []*pb.Update) error {
	for _, u := range parts {
		if !t.applyUpdate(u) {
			*t = Table{}
			return ErrMalformed
		}
	}
	return nil
}

// applyHeader applies all of u except its rows, and reports whether that part is valid.
func (t *Table) applyHeader(u *pb.Update) bool {
	if u.Snapshot {
		*t = Table{Incarnation: u.Incarnation}
	} else if u.Deleted {
		*t = Table{Incarnation: t.Incarnation}
	}
	t.Revision = u.Revision
	if n := len(u.Locks); n > 0 {
		t.Lock = u.Locks[n-1]
	}
	if u.Group != nil {
		n := GetTableSize(u.Group)
		if n > limits.MaxPartitions || int(n) < len(t.Holders) || t.Group != nil && t.IsNamed() != u.Group.GetSpec().GetNamed() {
			return false
		}
		t.Group = u.Group
	}
	for _, w := range u.Workers {
		if w.Slot < 0 || w.Slot >= limits.MaxWorkers {
			return false
		}
		if w.Id == 0 {
			t.SetWorker(w.Slot, nil)
		} else {
			t.SetWorker(w.Slot, w)
		}
	}
	return true
}

func getTokens(u *pb.Update) []uint64 {
	if len(u.Claims) > 0 {
		return u.Claims
	}
	return u.Epochs
}

func (t *Table) applyUpdate(u *pb.Update) bool {
	if !t.applyHeader(u) {
		return false
	}
	t.Grow(int(GetTableSize(u.Group)))
	tokens := getTokens(u)
	n := len(u.Partitions)
	if len(u.Holders) != n || len(u.Targets) != n || len(u.Heirs) != n || len(tokens) != n || len(u.Revoking) != n {
		return false
	}
	for _, length := range [...]int{len(u.Names), len(u.Costs), len(u.Pins), len(u.Flags)} {
		if length != 0 && length != n {
			return false
		}
	}
	for i, p := range u.Partitions {
		if uint64(p) >= uint64(len(t.Holders)) {
			return false
		}
		t.Holders[p], t.Targets[p], t.Standbys[p] = u.Holders[i], u.Targets[i], u.Heirs[i]
		t.Tokens[p], t.Revoking[p] = tokens[i], u.Revoking[i]
		t.SetName(int(p), getCell(u.Names, i))
		t.SetCost(int(p), getCell(u.Costs, i))
		setCell(t, &t.Pins, int(p), getCell(u.Pins, i))
		setCell(t, &t.Flags, int(p), getCell(u.Flags, i))
		if t.IsVacant(int(p)) && !t.isEmptyRow(int(p)) {
			return false
		}
	}
	return true
}

// BuildPreviousMembership returns the fields of m that a worker reports when it rejoins, or nil if m is
// nil.
func BuildPreviousMembership(m *pb.Membership) *pb.Membership {
	if m == nil {
		return nil
	}
	return &pb.Membership{
		Spec: m.Spec, Version: m.Version, Frozen: m.Frozen, Draining: m.Draining,
		GroupUid: m.GroupUid, DeletedUids: m.DeletedUids, Signature: m.Signature,
	}
}
