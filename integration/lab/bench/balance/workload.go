package main

import (
	"math"
	"math/rand/v2"
	"slices"
)

// workload describes the true loads of a group, and how its workers report them.
type workload struct {
	name                        string
	workerCount, partitionCount int
	// drawLoad returns the load of the partition of the given rank. The loads are then shuffled.
	drawLoad func(r *rand.Rand, rank int) float64
	// measureLoad returns one noisy measurement of load.
	measureLoad func(r *rand.Rand, load float64) float64
	// measurementSeconds is how long a worker repeats a measurement in its reports.
	measurementSeconds int
	// shiftLoads changes the loads once, given the present holders.
	shiftLoads func(r *rand.Rand, loads []float64, holders []int32)
	// isReshuffle is set if the target for moves after a shift applies.
	isReshuffle bool
}

// newWorkload returns a workload with ±25% noise on a measurement each second, and a full reshuffle.
func newWorkload(name string, workerCount, partitionCount int, drawLoad func(*rand.Rand, int) float64) workload {
	return workload{
		name: name, workerCount: workerCount, partitionCount: partitionCount, drawLoad: drawLoad, measurementSeconds: 1, isReshuffle: true,
		measureLoad: func(r *rand.Rand, load float64) float64 { return load * (0.75 + r.Float64()/2) },
		shiftLoads:  func(r *rand.Rand, loads []float64, _ []int32) { shuffleLoads(r, loads) },
	}
}

func shuffleLoads(r *rand.Rand, loads []float64) {
	r.Shuffle(len(loads), func(i, j int) { loads[i], loads[j] = loads[j], loads[i] })
}

func drawLognormal(r *rand.Rand, _ int) float64 { return 10 * math.Exp(r.NormFloat64()) }

func newZipfDistribution(exponent float64) func(*rand.Rand, int) float64 {
	return func(_ *rand.Rand, rank int) float64 { return 1000 / math.Pow(float64(rank+1), exponent) }
}

func newTwoLevelDistribution(heavyCount int, heavyLoad float64) func(*rand.Rand, int) float64 {
	return func(_ *rand.Rand, rank int) float64 {
		if rank < heavyCount {
			return heavyLoad
		}
		return 1
	}
}

// listTuningWorkloads returns the workloads on which the constants of the tracker and the planner were chosen.
func listTuningWorkloads() []workload {
	return []workload{
		newWorkload("lognormal", 16, 512, drawLognormal),
		newWorkload("zipf-0.8", 16, 512, newZipfDistribution(0.8)),
		newWorkload("tenants", 4, 300, newTwoLevelDistribution(3, 50)),
	}
}

// listValidationWorkloads returns workloads that had no part in choosing the constants.
func listValidationWorkloads() []workload {
	bursty := newWorkload("bursty", 16, 512, drawLognormal)
	bursty.measureLoad = func(r *rand.Rand, load float64) float64 { return load * r.ExpFloat64() }

	slow := newWorkload("slow-reports", 16, 512, drawLognormal)
	slow.measurementSeconds = 15

	// Each measurement counts the events of one second.
	sparse := newWorkload("sparse-events", 8, 256, func(r *rand.Rand, _ int) float64 { return r.Float64() / 4 })
	sparse.measureLoad = func(r *rand.Rand, load float64) (eventCount float64) {
		for elapsed := r.ExpFloat64(); elapsed < load; elapsed += r.ExpFloat64() {
			eventCount++
		}
		return eventCount
	}

	hotWorker := newWorkload("hot-worker", 8, 400, drawLognormal)
	hotWorker.isReshuffle = false
	hotWorker.shiftLoads = func(_ *rand.Rand, loads []float64, holders []int32) {
		for p, holder := range holders {
			if holder == holders[0] {
				loads[p] *= 5
			}
		}
	}

	hotPartition := newWorkload("hot-partition", 8, 256, drawLognormal)
	hotPartition.isReshuffle = false
	hotPartition.shiftLoads = func(r *rand.Rand, loads []float64, _ []int32) { loads[r.IntN(len(loads))] = sumLoads(loads) / 10 }

	return []workload{
		newWorkload("pareto-1.5", 12, 600, func(r *rand.Rand, _ int) float64 { return math.Pow(1-r.Float64(), -1/1.5) }),
		newWorkload("zipf-1.1", 10, 1000, newZipfDistribution(1.1)),
		newWorkload("bimodal", 20, 400, newTwoLevelDistribution(40, 20)),
		newWorkload("few-partitions", 8, 64, func(r *rand.Rand, _ int) float64 { return 1 + 9*r.Float64() }),
		newWorkload("large", 64, 2048, drawLognormal),
		bursty, slow, sparse, hotWorker, hotPartition,
	}
}

func sumLoads(loads []float64) (total float64) {
	for _, load := range loads {
		total += load
	}
	return total
}

// computeImbalance returns the load of the busiest worker, divided by the lower bound: the larger of the mean
// and the hottest partition.
func computeImbalance(loads []float64, holders []int32, workerCount int) float64 {
	return slices.Max(sumLoadsByWorker(loads, holders, workerCount)) / max(sumLoads(loads)/float64(workerCount), slices.Max(loads))
}

func sumLoadsByWorker(loads []float64, holders []int32, workerCount int) []float64 {
	totals := make([]float64, workerCount)
	for p, holder := range holders {
		totals[holder] += loads[p]
	}
	return totals
}
