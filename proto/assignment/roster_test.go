package assignment

import (
	"fmt"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestRosterBuildsSameOwnersAsTable(t *testing.T) {
	// The workers and the rows both span several parts.
	const partitionCount, workerCount = rowsPerUpdate + 100, 3 * workersPerUpdate
	for _, mode := range []pb.Mode{pb.Mode_FENCED, pb.Mode_TOLERANT} {
		table := Table{Group: &pb.Group{Mode: mode, Spec: &pb.GroupSpec{Partitions: partitionCount}}}
		table.Grow(partitionCount)
		for slot := range int32(workerCount) {
			table.SetWorker(slot, &pb.Worker{Id: 1, Slot: slot, Spec: &pb.WorkerSpec{Name: fmt.Sprint("w", slot)}})
		}
		for p := range int32(partitionCount) {
			table.Holders[p], table.Targets[p], table.Standbys[p] = p%workerCount, (p+1)%workerCount, (p+2)%workerCount
			table.Tokens[p], table.Revoking[p] = uint64(p), p%2 == 0
		}
		var roster Roster
		assertOwners := func(parts []*pb.Update, startRow int, partitions ...int) {
			t.Helper()
			roster.Apply(parts)
			owners := roster.BuildOwners(parts, startRow, startRow+len(partitions))
			for i, partition := range partitions {
				if expected := table.BuildOwner(partition); len(owners) != len(partitions) || !proto.Equal(owners[i], expected) {
					t.Fatalf("got %v, expected %v at index %d", owners, expected, i)
				}
			}
		}
		assertOwners(table.EncodeSnapshot(), rowsPerUpdate-2, rowsPerUpdate-2, rowsPerUpdate-1, rowsPerUpdate)
		table.SetWorker(7, &pb.Worker{Id: 2, Slot: 7, Spec: &pb.WorkerSpec{Name: "replacement"}})
		assertOwners(table.EncodeDiff(new(pb.Update), []int32{7}, []uint32{7, 900}), 0, 7, 900)
	}
}
