package ledger

import (
	"maps"
	"slices"

	"github.com/doyen/doyen/proto/assignment"
)

// slotIndex maps each slot to its partitions, so that per-worker operations do not scan the whole group.
type slotIndex map[int32]map[uint32]struct{}

// movePartition moves partition p between slots. from and to may be assignment.NoWorker.
func (index slotIndex) movePartition(p int, from, to int32) {
	if from == to {
		return
	}
	delete(index[from], uint32(p))
	if len(index[from]) == 0 {
		delete(index, from)
	}
	if to == assignment.NoWorker {
		return
	}
	if index[to] == nil {
		index[to] = map[uint32]struct{}{}
	}
	index[to][uint32(p)] = struct{}{}
}

func (index slotIndex) countPartitions(slot int32) int { return len(index[slot]) }

// listPartitions returns the partitions of slot in ascending order.
func (index slotIndex) listPartitions(slot int32) []uint32 {
	return slices.Sorted(maps.Keys(index[slot]))
}
