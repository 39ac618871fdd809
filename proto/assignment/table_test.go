package assignment

import (
	"reflect"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

func newTestTable(mode pb.Mode, partitions, workers int) *Table {
	t := &Table{Incarnation: "one", Revision: 1, Group: &pb.Group{Name: "g", Mode: mode, Spec: &pb.GroupSpec{Partitions: uint32(partitions)}}}
	t.Grow(partitions)
	for slot := range int32(workers) {
		t.SetWorker(slot, &pb.Worker{Slot: slot, Id: 1, Spec: &pb.WorkerSpec{Name: "w", Address: "here"}})
	}
	for p := range partitions {
		t.Holders[p], t.Targets[p], t.Tokens[p], t.Revoking[p] = int32(p%workers), int32((p+1)%workers), uint64(p+1), p%3 == 0
	}
	return t
}

func TestApplyMultipartSnapshotRebuildsTable(t *testing.T) {
	for _, mode := range []pb.Mode{pb.Mode_FENCED, pb.Mode_TOLERANT} {
		expected, got := newTestTable(mode, 2*rowsPerUpdate+1, 3*workersPerUpdate+1), newTestTable(mode, 5, 500)
		parts := expected.EncodeSnapshot()
		if err := got.Apply(parts); err != nil || !reflect.DeepEqual(got, expected) {
			t.Errorf("%v: the table differs; error: %v", mode, err)
		}
		for i, u := range parts {
			if u.More != (i < 3) || mode == pb.Mode_TOLERANT && len(u.Epochs) > 0 {
				t.Errorf("%v: part %d of %d has more=%v and %d epochs", mode, i, len(parts), u.More, len(u.Epochs))
			}
		}
		if o := got.BuildOwner(4); o.Address != "here" || (o.Epoch == 5) != (mode == pb.Mode_FENCED) || (o.Claim == "") != (mode == pb.Mode_FENCED) {
			t.Errorf("%v: the owner is %v", mode, o)
		}
	}
}

func TestCloneIsUnaffectedByLaterUpdates(t *testing.T) {
	original := newTestTable(pb.Mode_FENCED, 2, 2)
	clone := original.Clone()
	err := original.Apply([]*pb.Update{{
		Workers: []*pb.Worker{{Slot: 0}}, Partitions: []uint32{0}, Holders: []int32{1}, Targets: []int32{0}, Heirs: []int32{1}, Epochs: []uint64{9}, Revoking: []bool{false},
	}})
	if err != nil || original.Worker(0) != nil || original.Tokens[0] != 9 {
		t.Fatalf("the update gave %+v, %v", original, err)
	}
	if expected := newTestTable(pb.Mode_FENCED, 2, 2); !reflect.DeepEqual(&clone, expected) {
		t.Errorf("the clone became %+v", clone)
	}
}

func TestLockDiffLargeRevisionFitsMessageLimit(t *testing.T) {
	name := string(slices.Repeat([]byte("x"), limits.NameBytes))
	states := slices.Repeat([]*pb.Lock{{Name: name, Holder: name, Value: make([]byte, limits.ValueBytes)}}, 1000)
	parts := EncodeLockDiff(2, append(states, &pb.Lock{Epoch: 7}))
	for i, u := range parts {
		if size := proto.Size(u); size > limits.MessageBytes || u.More != (i < len(parts)-1) {
			t.Errorf("part %d has %d bytes and more=%v", i, size, u.More)
		}
	}
	var got Table
	if err := got.Apply(parts); err != nil || got.Lock.Epoch != 7 {
		t.Errorf("the lock is %v; error: %v", got.Lock, err)
	}
}

func TestApplyMalformedUpdateResetsTable(t *testing.T) {
	for name, u := range map[string]*pb.Update{
		"short column":         {Partitions: []uint32{0}},
		"no such row":          {Partitions: []uint32{2}, Holders: []int32{0}, Targets: []int32{0}, Heirs: []int32{0}, Epochs: []uint64{1}, Revoking: []bool{false}},
		"negative slot":        {Workers: []*pb.Worker{{Slot: -1}}},
		"slot past limit":      {Workers: []*pb.Worker{{Slot: limits.MaxWorkers}}},
		"too large":            {Group: &pb.Group{Spec: &pb.GroupSpec{Partitions: limits.MaxPartitions + 1}}},
		"changed kind":         {Group: &pb.Group{Spec: &pb.GroupSpec{Named: true}, TableSize: 2}},
		"long optional column": {Costs: []uint32{1}},
		"held vacant index": {
			Snapshot: true, Group: newNamedTable("a").Group,
			Partitions: []uint32{0}, Holders: []int32{0}, Targets: []int32{0}, Heirs: []int32{0}, Epochs: []uint64{1}, Revoking: []bool{false},
		},
		"shrunk": {Group: &pb.Group{Spec: &pb.GroupSpec{Partitions: 1}}},
	} {
		if got := newTestTable(pb.Mode_FENCED, 2, 2); got.Apply([]*pb.Update{u}) == nil || !reflect.DeepEqual(got, new(Table)) {
			t.Errorf("%s: the table is %+v", name, got)
		}
	}
}

func FuzzUpdate(f *testing.F) {
	for _, u := range []*pb.Update{newTestTable(pb.Mode_TOLERANT, 4, 2).EncodeSnapshot()[0], newNamedTable("a", "", "b").EncodeSnapshot()[0], {Deleted: true}, EncodeLockDiff(2, []*pb.Lock{{Name: "x"}})[0], {Revision: 3, Beat: true}} {
		data, err := proto.Marshal(u)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		u, got := new(pb.Update), newTestTable(pb.Mode_FENCED, 3, 2)
		if proto.Unmarshal(data, u) != nil || got.Apply([]*pb.Update{u}) != nil {
			return
		}
		var relayed Table
		if err := relayed.Apply(got.EncodeSnapshot()); err != nil || len(relayed.Holders) != len(got.Holders) {
			t.Fatalf("%d of %d rows were relayed; error: %v", len(relayed.Holders), len(got.Holders), err)
		}
		for p := range min(len(got.Holders), 100) {
			if !proto.Equal(got.BuildOwner(p), relayed.BuildOwner(p)) {
				t.Fatalf("%v was relayed as %v", got.BuildOwner(p), relayed.BuildOwner(p))
			}
		}
	})
}
