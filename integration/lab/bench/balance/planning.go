package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/doyen/doyen/core/placement"
	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

const (
	planningPartitionCount = 100_000
	planningWorkerCount    = 1000
	planningRepeatCount    = 7
)

type planningCase struct {
	name     string
	drawLoad func(*rand.Rand, int) float64
	// changeTable is applied to a table that is balanced by count.
	changeTable func(*assignment.Table)
}

func listPlanningCases() []planningCase {
	keepTable := func(*assignment.Table) {}
	return []planningCase{
		{"lognormal loads, from placement by count", drawLognormal, keepTable},
		{"Zipf 0.8 loads, likewise", newZipfDistribution(0.8), keepTable},
		{"every worker at its capacity", drawLognormal, func(t *assignment.Table) {
			for _, w := range t.Workers {
				w.Spec.Capacity = planningPartitionCount / planningWorkerCount
			}
		}},
		{"a tenth of the workers lost", drawLognormal, func(t *assignment.Table) { clear(t.Workers[:planningWorkerCount/10]) }},
		{"no partition has a target", drawLognormal, func(t *assignment.Table) { assignAll(t, assignment.NoWorker) }},
		{"every partition on one worker", drawLognormal, func(t *assignment.Table) { assignAll(t, 0) }},
	}
}

func assignAll(t *assignment.Table, slot int32) {
	t.Targets, t.Holders = slices.Repeat([]int32{slot}, len(t.Targets)), slices.Repeat([]int32{slot}, len(t.Targets))
}

// measurePlanning returns the median time to build the plan command, and the number of targets that it changes.
func measurePlanning(c planningCase) (median time.Duration, moveCount int) {
	t := &assignment.Table{Group: &pb.Group{Name: groupName, Spec: &pb.GroupSpec{Partitions: planningPartitionCount}, CostUnit: 0.01}}
	t.Grow(planningPartitionCount)
	for w := range int32(planningWorkerCount) {
		t.SetWorker(w, &pb.Worker{Slot: w, Id: uint64(w + 1), Spec: &pb.WorkerSpec{Name: fmt.Sprint("worker-", w), Zone: fmt.Sprint(w % 3)}})
	}
	byCount := placement.PlanGroup(t, false)
	t.Targets, t.Holders, t.Standbys = byCount.Targets, slices.Clone(byCount.Targets), byCount.Standbys
	random := rand.New(rand.NewPCG(1, 0))
	for rank, p := range random.Perm(planningPartitionCount) {
		t.SetCost(p, 1+uint32(c.drawLoad(random, rank)/t.Group.CostUnit))
	}
	c.changeTable(t)

	var plan *pb.Plan
	durations := make([]time.Duration, planningRepeatCount)
	for i := range durations {
		start := time.Now()
		plan = placement.BuildPlan(t)
		durations[i] = time.Since(start)
	}
	for i, p := range plan.Partitions {
		if plan.Targets[i] != t.Targets[p] {
			moveCount++
		}
	}
	slices.Sort(durations)
	return durations[len(durations)/2], moveCount
}
