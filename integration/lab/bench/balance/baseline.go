package main

import (
	"cmp"
	"math"
	"slices"
)

// The parameters of the greedy balancer in Cadence's shard manager.
const (
	baselineSmoothingSeconds = 60
	baselineThreshold        = 1.15
	baselineBudgetFraction   = 0.01
	baselineCooldownSeconds  = 60
)

// baseline is a model of Cadence's rule. In its favour, it runs a pass every second, its moves take no time, and
// it does not require a worker below 0.90 times the mean.
type baseline struct {
	workerCount int
	holders     []int32
	smoothed    []float64
	movableAt   []int // by partition, the second at which its cooldown ends
	second      int
}

func newBaseline(workerCount int, holders []int32) *baseline {
	return &baseline{workerCount: workerCount, holders: slices.Clone(holders), movableAt: make([]int, len(holders))}
}

func (b *baseline) listHolders() []int32 { return b.holders }

func (b *baseline) countLogEntries() int { return 0 }

func (b *baseline) runSecond(reports []float64) {
	b.second++
	if b.smoothed == nil {
		b.smoothed = slices.Clone(reports)
	}
	weight := 1 - math.Exp(-1.0/baselineSmoothingSeconds)
	for p, report := range reports {
		b.smoothed[p] += weight * (report - b.smoothed[p])
	}
	for range int(math.Ceil(baselineBudgetFraction * float64(len(reports)))) {
		if !b.moveBestPartition() {
			return
		}
	}
}

// moveBestPartition moves to the lightest worker the partition that most reduces the sum of squared loads, from the
// heaviest worker above the threshold that has one.
func (b *baseline) moveBestPartition() bool {
	totals := sumLoadsByWorker(b.smoothed, b.holders, b.workerCount)
	lightest, threshold := slices.Index(totals, slices.Min(totals)), baselineThreshold*sumLoads(totals)/float64(b.workerCount)
	var sources []int32
	for w, total := range totals {
		if total > threshold {
			sources = append(sources, int32(w))
		}
	}
	slices.SortFunc(sources, func(x, y int32) int { return cmp.Compare(totals[y], totals[x]) })
	for _, source := range sources {
		best, bestBenefit := -1, 0.0
		for p, load := range b.smoothed {
			if b.holders[p] != source || b.movableAt[p] > b.second {
				continue
			}
			if benefit := load * (totals[source] - totals[lightest] - load); benefit > bestBenefit {
				best, bestBenefit = p, benefit
			}
		}
		if best >= 0 {
			b.holders[best], b.movableAt[best] = int32(lightest), b.second+baselineCooldownSeconds
			return true
		}
	}
	return false
}
