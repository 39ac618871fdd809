package placement

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestSharesAreProportionalToWeightUpToLimit(t *testing.T) {
	for name, c := range map[string]struct {
		workers  []Worker
		expected []Share
	}{
		"weights":               {[]Worker{{Weight: 1}, {}, {Weight: 2}}, []Share{{33, 1}, {}, {66, 2}}},
		"overflow cascades":     {[]Worker{{Weight: 1}, {Weight: 1, Capacity: 40}, {Weight: 1, Capacity: 10}}, []Share{{50, 0}, {40, 0}, {10, 0}}},
		"insufficient capacity": {[]Worker{{Weight: 1, Capacity: 3}, {Weight: 9, Capacity: 4}}, []Share{{3, 0}, {4, 0}}},
		"restricted":            {[]Worker{{Weight: 1, Restricted: true}, {Weight: 1, Restricted: true, Load: 5}, {Weight: 1}}, []Share{{}, {5, 0}, {95, 0}}},
		"no eligible worker":    {[]Worker{{}}, []Share{{}}},
	} {
		if actual := ComputeShares(c.workers, 100); !slices.Equal(actual, c.expected) {
			t.Errorf("%s: got %v, expected %v", name, actual, c.expected)
		}
	}
}

func TestSharesAreExactAtTheLimits(t *testing.T) {
	for w, share := range ComputeShares(slices.Repeat([]Worker{{Weight: 1e9}}, 10_000), 100_000) {
		if share != (Share{Floor: 10}) {
			t.Fatalf("worker %d has %v, expected exactly 10", w, share)
		}
	}
}

func TestFailoverOrderOfPreference(t *testing.T) {
	newLoadedWorker := func(load int) Worker { return Worker{Weight: 1, Load: load} }
	for name, c := range map[string]struct {
		workers           []Worker
		partitions        int
		standby, excluded int32
		expected          []int32
	}{
		"standby until its quota":           {[]Worker{newLoadedWorker(0), newLoadedWorker(1)}, 6, 1, None, []int32{1, 1, 0, 0, 0}},
		"largest deficit without a standby": {[]Worker{newLoadedWorker(2), newLoadedWorker(0)}, 6, None, None, []int32{1, 1, 0, 1}},
		"standby ineligible":                {[]Worker{{}, newLoadedWorker(0)}, 1, 0, None, []int32{1}},
		"standby out of range":              {[]Worker{newLoadedWorker(0)}, 1, 7, 9, []int32{0}},
		"newest before the standby":         {[]Worker{newLoadedWorker(0), {Weight: 1, Rank: 1}}, 4, 0, None, []int32{1, 1, 0, 0}},
		"never over capacity":               {[]Worker{{Weight: 1, Capacity: 1}}, 2, 0, None, []int32{0, None}},
		"excluded only when all full":       {[]Worker{newLoadedWorker(0), {Weight: 1, Capacity: 2}}, 3, 0, 0, []int32{1, 1, 0}},
		"restricted gets nothing":           {[]Worker{{Weight: 1, Restricted: true}}, 1, 0, 0, []int32{None}},
		"last resort when all full":         {[]Worker{{Weight: 1, Restricted: true, LastResort: true}, {Weight: 1, Capacity: 2}}, 3, 0, None, []int32{1, 1, 0}},
		"last resorts by weight": {
			[]Worker{{Weight: 1, Restricted: true, LastResort: true}, {Weight: 3, Restricted: true, LastResort: true}},
			4, None, None, []int32{1, 1, 0, 1},
		},
	} {
		f := NewFailover(c.workers, c.partitions)
		var actual []int32
		for range c.expected {
			actual = append(actual, f.AssignOrphan(c.standby, c.excluded))
		}
		if !slices.Equal(actual, c.expected) {
			t.Errorf("%s: got %v, expected %v", name, actual, c.expected)
		}
	}
}

func TestFailoverWithRandomStandbysIsBalanced(t *testing.T) {
	for seed := range uint64(3000) {
		r := rand.New(rand.NewPCG(seed, 0))
		workers, partitions := make([]Worker, 1+r.IntN(20)), 1+r.IntN(200)
		for i := range workers {
			workers[i] = Worker{Weight: 1 + r.Uint32N(5000), Capacity: r.IntN(2) * r.IntN(20), Rank: r.Uint64N(1 + seed%3)}
		}
		shares, orphans := ComputeShares(workers, partitions), partitions
		for i, share := range shares {
			workers[i].Load = r.IntN(share.Floor + 1)
			orphans -= workers[i].Load
		}
		f := NewFailover(workers, partitions)
		for range orphans {
			if w := f.AssignOrphan(r.Int32N(int32(len(workers))), None); w != None {
				workers[w].Load++
			}
		}
		for i, w := range workers {
			if w.Load < shares[i].Floor || w.Load > shares[i].Ceil() {
				t.Fatalf("seed %d: worker %d has %d partitions, expected %v", seed, i, w.Load, shares[i])
			}
		}
	}
}

func BenchmarkFailoverTenPercent(b *testing.B) {
	workers := slices.Repeat([]Worker{{Weight: 1000, Load: 10}}, 9000)
	for b.Loop() {
		f := NewFailover(workers, 100_000)
		for p := range int32(10_000) {
			f.AssignOrphan(p%9000, None)
		}
	}
}
