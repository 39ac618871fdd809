package assignment

import (
	"slices"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/keyhash"
	"github.com/doyen/doyen/proto/resource"
)

// The bits of Table.Flags.
const (
	flagRemoving uint32 = 1 << iota
	flagTemporaryPin
)

// GetTableSize returns the number of partition indexes in g, vacant ones included. g may be nil.
func GetTableSize(g *pb.Group) uint32 {
	if g.GetSpec().GetNamed() {
		return g.TableSize
	}
	return g.GetSpec().GetPartitions()
}

// IsNamed reports whether the table is that of a named group.
func (t *Table) IsNamed() bool { return t.Group.GetSpec().GetNamed() }

// CountPartitions returns the number of partitions for which IsPlaceable is true.
func (t *Table) CountPartitions() int {
	if t.IsNamed() {
		return int(t.Group.NameCount)
	}
	return len(t.Holders)
}

// Name returns the name of partition p, or "" in a hashed group and at a vacant index.
func (t *Table) Name(p int) string { return getCell(t.Names, p) }

// Cost returns the committed cost of partition p, or 0 if it is unmeasured.
func (t *Table) Cost(p int) uint32 { return getCell(t.Costs, p) }

// Pin returns the name of the worker that partition p is pinned to, temporarily or not, or "".
func (t *Table) Pin(p int) string { return getCell(t.Pins, p) }

// HasTemporaryPin reports whether the pin of partition p comes from a plain move, and so expires.
func (t *Table) HasTemporaryPin(p int) bool { return getCell(t.Flags, p)&flagTemporaryPin != 0 }

// PermanentPin is Pin, but returns "" for a temporary pin.
func (t *Table) PermanentPin(p int) string {
	if t.HasTemporaryPin(p) {
		return ""
	}
	return t.Pin(p)
}

// IsVacant reports whether index p of a named group has no partition.
func (t *Table) IsVacant(p int) bool { return t.IsNamed() && t.Name(p) == "" }

func (t *Table) isEmptyRow(p int) bool {
	return t.Holders[p] == NoWorker && t.Targets[p] == NoWorker && t.Standbys[p] == NoWorker && t.Tokens[p] == 0 && !t.Revoking[p] &&
		t.Cost(p) == 0 && t.Pin(p) == "" && getCell(t.Flags, p) == 0
}

// IsRemoving reports whether partition p was removed, and keeps its index only until it is released.
func (t *Table) IsRemoving(p int) bool { return getCell(t.Flags, p)&flagRemoving != 0 }

// IsPlaceable reports whether index p has a partition that may have a target and a standby.
func (t *Table) IsPlaceable(p int) bool { return !t.IsVacant(p) && !t.IsRemoving(p) }

// FindName returns the index of the partition with the given name.
func (t *Table) FindName(name string) (p int, found bool) {
	index, found := t.indexByName[name]
	return int(index), found
}

// FindPartition returns the index of the partition whose resource name has text after '#'.
func (t *Table) FindPartition(text string) (p int, found bool) {
	if t.IsNamed() {
		return t.FindName(text)
	}
	p = resource.ParseIndex(text)
	return p, p >= 0 && p < len(t.Holders)
}

// Locate returns the index of key's partition. In a named group, key is the partition's name.
func (t *Table) Locate(key string) (p int, found bool) {
	if t.IsNamed() || len(t.Holders) == 0 {
		return t.FindName(key)
	}
	return keyhash.FindPartition(key, len(t.Holders)), true
}

// FormatResource returns the resource name of partition p: GROUP#N or GROUP#NAME.
func (t *Table) FormatResource(p int) string {
	if t.IsNamed() {
		return resource.FormatNamedPartition(t.Group.Name, t.Name(p))
	}
	return resource.FormatPartition(t.Group.GetName(), p)
}

// SetName sets the name at index p. An empty name makes the index vacant.
func (t *Table) SetName(p int, name string) {
	previous := t.Name(p)
	if name == previous {
		return
	}
	// An earlier row of the same revision may have moved previous to another index.
	if t.indexByName[previous] == int32(p) {
		delete(t.indexByName, previous)
	}
	setCell(t, &t.Names, p, name)
	if name == "" {
		return
	}
	if t.indexByName == nil {
		t.indexByName = map[string]int32{}
	}
	t.indexByName[name] = int32(p)
}

// SetCost sets the cost of partition p.
func (t *Table) SetCost(p int, cost uint32) { setCell(t, &t.Costs, p, cost) }

// SetPin pins partition p to a worker name. An empty name unpins it.
func (t *Table) SetPin(p int, worker string, isTemporary bool) {
	setCell(t, &t.Pins, p, worker)
	t.setFlag(p, flagTemporaryPin, isTemporary)
}

// SetRemoving sets the result of IsRemoving for partition p.
func (t *Table) SetRemoving(p int, isRemoving bool) { t.setFlag(p, flagRemoving, isRemoving) }

func (t *Table) setFlag(p int, flag uint32, isSet bool) {
	flags := getCell(t.Flags, p) &^ flag
	if isSet {
		flags |= flag
	}
	setCell(t, &t.Flags, p, flags)
}

func getCell[T any](column []T, row int) (value T) {
	if len(column) > 0 {
		value = column[row]
	}
	return value
}

// setCell allocates an optional column of t at its first non-zero value.
func setCell[T comparable](t *Table, column *[]T, row int, value T) {
	if getCell(*column, row) == value {
		return
	}
	if *column == nil {
		*column = make([]T, len(t.Holders))
	}
	(*column)[row] = value
}

func growColumn[T any](column []T, addedCount int) []T {
	if column == nil {
		return nil
	}
	return append(column, make([]T, addedCount)...)
}

// selectOptionalRows returns nil if every selected value is zero.
func selectOptionalRows[T comparable](column []T, rows []uint32) []T {
	var zero T
	if column == nil || !slices.ContainsFunc(rows, func(row uint32) bool { return column[row] != zero }) {
		return nil
	}
	return selectRows(column, rows)
}
