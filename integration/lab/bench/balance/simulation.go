package main

import (
	"math/rand/v2"
	"slices"
)

// The phases of a run, in seconds. The loads shift after the steady phase.
const (
	warmUpSeconds   = 600
	steadySeconds   = 3600
	recoverySeconds = 600
	settledSeconds  = 300
)

// recoveredImbalance is the imbalance below which a group has recovered from a shift.
const recoveredImbalance = 1.2

type balancer interface {
	// runSecond takes a report for each partition, and advances time by one second.
	runSecond(reports []float64)
	listHolders() []int32
	countLogEntries() int
}

// outcome has the measurements of one run. Moves are counted each time, as a percentage of the partitions.
type outcome struct {
	// initialImbalance is that of placement by count. peakImbalance is the highest in any second of the steady and
	// the settled phase.
	initialImbalance, peakImbalance float64
	steadyMovePercent               float64
	steadyEntryCount                float64
	// recoverySeconds is the time from the shift to the last second at or above recoveredImbalance.
	recoverySeconds  float64
	shiftMovePercent float64 // in the recovery and the settled phase
}

type simulation struct {
	workload
	random         *rand.Rand
	balancer       balancer
	loads, reports []float64
	second         int
}

// runSimulation gives every balancer the same loads and reports for one seed, unless the shift depends on the holders.
func runSimulation(w workload, seed uint64, b balancer) (o outcome) {
	s := &simulation{workload: w, random: rand.New(rand.NewPCG(seed, 0)), balancer: b, reports: make([]float64, w.partitionCount)}
	for rank := range w.partitionCount {
		s.loads = append(s.loads, w.drawLoad(s.random, rank))
	}
	shuffleLoads(s.random, s.loads)
	o.initialImbalance = computeImbalance(s.loads, b.listHolders(), w.workerCount)
	s.runPhase(warmUpSeconds)

	entryCount := b.countLogEntries()
	steadyImbalances, steadyMoves := s.runPhase(steadySeconds)
	o.steadyMovePercent, o.steadyEntryCount = steadyMoves, float64(b.countLogEntries()-entryCount)

	w.shiftLoads(s.random, s.loads, b.listHolders())
	imbalances, shiftMoves := s.runPhase(recoverySeconds + settledSeconds)
	for second, imbalance := range imbalances {
		if imbalance >= recoveredImbalance {
			o.recoverySeconds = float64(second + 1)
		}
	}
	o.shiftMovePercent, o.peakImbalance = shiftMoves, max(slices.Max(steadyImbalances), slices.Max(imbalances[recoverySeconds:]))
	return o
}

// runPhase returns the imbalance of the true loads over the holders after each second, and the moves.
func (s *simulation) runPhase(seconds int) (imbalances []float64, movePercent float64) {
	previous, moveCount := slices.Clone(s.balancer.listHolders()), 0
	for range seconds {
		for p, load := range s.loads {
			if s.second == 0 || (s.second+p)%s.measurementSeconds == 0 {
				s.reports[p] = s.measureLoad(s.random, load)
			}
		}
		s.second++
		s.balancer.runSecond(s.reports)
		for p, holder := range s.balancer.listHolders() {
			if holder != previous[p] {
				previous[p] = holder
				moveCount++
			}
		}
		imbalances = append(imbalances, computeImbalance(s.loads, previous, s.workerCount))
	}
	return imbalances, 100 * float64(moveCount) / float64(s.partitionCount)
}
