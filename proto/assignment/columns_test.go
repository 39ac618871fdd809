package assignment

import (
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// newNamedTable returns a table with one index for each of names, which may be empty.
func newNamedTable(names ...string) *Table {
	t := &Table{Group: &pb.Group{Name: "g", Spec: &pb.GroupSpec{Named: true}, TableSize: uint32(len(names)), CostUnit: 0.5}}
	t.Grow(len(names))
	for p, name := range names {
		t.SetName(p, name)
	}
	return t
}

func TestLookupDependsOnGroupKind(t *testing.T) {
	named, hashed := newNamedTable("2", "", "acme"), newTestTable(pb.Mode_FENCED, 3, 1)
	for _, c := range []struct {
		table    *Table
		text     string
		expected int // -1 if not found
	}{
		{named, "2", 0}, {named, "acme", 2}, {named, "0", -1}, {named, "", -1},
		{hashed, "2", 2}, {hashed, "02", -1}, {hashed, "3", -1}, {hashed, "acme", -1},
	} {
		p, found := c.table.FindPartition(c.text)
		if found != (c.expected >= 0) || found && (p != c.expected || c.table.FormatResource(p) != "g#"+c.text) {
			t.Errorf("named=%v, %q: got %d, %v, expected %d", c.table.IsNamed(), c.text, p, found, c.expected)
		}
	}
	if _, found := new(Table).Locate("key"); found {
		t.Error("a table with no group located a key")
	}
}

func TestDiffMovesNamesBetweenIndexesAndLeavesCloneUnchanged(t *testing.T) {
	for _, names := range [][]string{{"b", "a", ""}, {"", "c", "a"}, {"", "", ""}, {"c", "b", "d", "a"}} {
		watcher, source := newNamedTable("a", "b", ""), newNamedTable(names...)
		clone := watcher.Clone()
		if err := watcher.Apply(source.EncodeDiff(&pb.Update{Group: source.Group}, nil, []uint32{0, 1, 2, 3}[:len(names)])); err != nil {
			t.Fatal(err)
		}
		for _, name := range []string{"a", "b", "c", "d"} {
			expectedIndex, expectedFound := source.FindName(name)
			if p, found := watcher.FindName(name); p != expectedIndex || found != expectedFound {
				t.Errorf("%q: the index of %q is %d, %v", names, name, p, found)
			}
		}
		if p, found := clone.FindName("b"); p != 1 || !found || clone.Name(0) != "a" {
			t.Errorf("%q: the clone became %+v", names, clone)
		}
	}
}

func TestRosterSnapshotHasOptionalColumnsAndNoVacantRows(t *testing.T) {
	table := newNamedTable("a", "", "b", "c")
	table.SetWorker(0, &pb.Worker{Id: 1, Spec: &pb.WorkerSpec{Name: "w", Address: "host:1"}})
	table.Standbys[0] = 0
	table.SetCost(0, 6)
	table.SetPin(0, "w", false)
	table.SetPin(2, "w", true)
	table.SetRemoving(3, true)
	var roster Roster
	parts := table.EncodeSnapshot()
	roster.Apply(parts)
	expected := &pb.ListOwnersResponse{Owners: []*pb.Owner{
		{Name: "a", Load: 3, Pinned: "w", Heir: "w", HeirAddress: "host:1"}, {Partition: 2, Name: "b"}, {Partition: 3, Name: "c", Removing: true},
	}}
	if actual := (&pb.ListOwnersResponse{Owners: roster.BuildOwners(parts, 0, CountRows(parts))}); !proto.Equal(actual, expected) {
		t.Errorf("got %v, expected %v", actual, expected)
	}
}
