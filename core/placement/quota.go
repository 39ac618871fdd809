package placement

import (
	"cmp"
	"slices"
)

// None means no worker. Any other value is an index into the worker slice.
const None int32 = -1

// Worker is one slot of a group's worker table.
type Worker struct {
	// Weight is in thousandths, from 1 to 1e9. Zero marks an empty slot or an
	// ineligible worker, which has no share and receives no partitions.
	Weight uint32
	// Capacity is the maximum number of partitions. Zero is unlimited.
	Capacity int
	// Load is the number of partitions whose target is this worker.
	Load int
	// Rank is higher for a newer revision.
	Rank uint64
	// Restricted marks a worker that is flapping, stuck or absent. It receives no new partitions.
	Restricted bool
	// LastResort lets a Restricted worker receive a partition when no other worker has capacity.
	LastResort bool
	// Zone is the failure domain. Only Plan uses it.
	Zone string
	// Affinity is a hash of the group's and the worker's names. Only Plan uses it, to give groups that have
	// the same workers different standbys.
	Affinity uint64
}

// IsEligible reports whether the worker may be a partition's target.
func (w Worker) IsEligible() bool { return w.Weight > 0 }

// IsAvailable reports whether the worker is eligible and not restricted.
func (w Worker) IsAvailable() bool { return w.IsEligible() && !w.Restricted }

// IsFull reports whether one more partition would exceed the worker's capacity.
func (w Worker) IsFull() bool { return w.Capacity > 0 && w.Load >= w.Capacity }

// GetMaxShare returns the maximum share of an eligible worker.
func (w Worker) GetMaxShare(partitions int) int {
	limit := partitions
	if w.Capacity > 0 {
		limit = min(limit, w.Capacity)
	}
	if w.Restricted {
		limit = min(limit, w.Load)
	}
	return limit
}

// Share is a worker's exact quota. A group is balanced when every load equals its share's Floor or
// Ceil.
type Share struct {
	Floor int
	// Fraction is the numerator of the fractional part. All shares from one call have the same
	// denominator.
	Fraction int64
}

// Ceil returns the quota rounded up.
func (s Share) Ceil() int {
	if s.Fraction > 0 {
		return s.Floor + 1
	}
	return s.Floor
}

// ComputeShares divides partitions among workers by weight. A share is capped at the worker's capacity, or at
// its load if it is restricted, and the excess is redistributed. The shares sum to partitions unless all
// are capped.
func ComputeShares(workers []Worker, partitionCount int) []Share {
	type demand struct {
		worker        int
		weight, limit int64
	}
	demands := make([]demand, 0, len(workers))
	var totalWeight int64
	for i, w := range workers {
		if w.IsEligible() {
			demands = append(demands, demand{i, int64(w.Weight), int64(w.GetMaxShare(partitionCount))})
			totalWeight += int64(w.Weight)
		}
	}
	// Sort by limit/weight, the order in which workers reach their caps.
	slices.SortFunc(demands, func(a, b demand) int { return cmp.Compare(a.limit*b.weight, b.limit*a.weight) })

	shares := make([]Share, len(workers))
	remaining := int64(partitionCount)
	for len(demands) > 0 && demands[0].limit*totalWeight <= remaining*demands[0].weight {
		capped := demands[0]
		shares[capped.worker].Floor = int(capped.limit)
		remaining -= capped.limit
		totalWeight -= capped.weight
		demands = demands[1:]
	}
	for _, c := range demands {
		shares[c.worker] = Share{Floor: int(remaining * c.weight / totalWeight), Fraction: remaining * c.weight % totalWeight}
	}
	return shares
}
