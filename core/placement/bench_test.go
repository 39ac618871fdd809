package placement

import (
	"fmt"
	"slices"
	"testing"
)

func BenchmarkPlan(b *testing.B) {
	for _, size := range []struct{ partitions, workers int }{{10_000, 100}, {100_000, 1000}, {100_000, 10_000}} {
		unplanned := newUniformInput(size.workers, 3, size.partitions)

		join := planAndConverge(newUniformInput(size.workers-1, 3, size.partitions))
		join.Workers = unplanned.Workers

		loss := planAndConverge(unplanned)
		for w := 0; w < size.workers; w += 10 {
			loss.Workers[w].Weight = 0
		}
		held := loss
		held.Hold = true

		// Nearly all workers are in one zone, all weights differ, and half are restricted above their quota.
		skewed := planAndConverge(unplanned)
		skewed.Workers = slices.Clone(unplanned.Workers)
		for i := range skewed.Workers {
			w := &skewed.Workers[i]
			w.Zone, w.Weight, w.Restricted = fmt.Sprint(min(i, 1)), uint32(1000+i), i%2 == 1
		}

		for _, c := range []struct {
			name string
			in   Input
		}{{"fresh", unplanned}, {"join", join}, {"lose-a-tenth", loss}, {"lose-a-tenth-held", held}, {"skewed", skewed}} {
			b.Run(fmt.Sprintf("%s/partitions=%d/workers=%d", c.name, size.partitions, size.workers), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					Plan(c.in)
				}
			})
		}
	}
}
