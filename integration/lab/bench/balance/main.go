// Command balance measures balancing by reported load beside a model of Cadence's rule, in virtual time, and
// then times the planner. It lists every missed target, and exits with status 1 if one is on a tuning
// workload or is the planning time.
package main

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"
)

const (
	maxImbalance         = 1.10
	maxRecoverySeconds   = 60
	maxSteadyMovePercent = 1
	maxShiftMovePercent  = 10
	maxPlanningTime      = 100 * time.Millisecond
)

type options struct {
	Seeds     uint64         `default:"20" help:"Runs of each workload."`
	FirstSeed uint64         `default:"1000" help:"Seed of the first run. The constants were chosen on seeds below 100."`
	Run       *regexp.Regexp `default:"." help:"Selects workloads by name; 'planning' is the planner's timing."`
}

func (o options) Validate() error {
	if o.Seeds == 0 {
		return fmt.Errorf("--seeds is %d; it must be at least 1", o.Seeds)
	}
	return nil
}

func main() {
	var o options
	kong.Parse(&o, kong.Description("Measures balancing by reported load. Each cell is the mean over the seeds, and the worst in parentheses."))
	fmt.Println("| Workload | Balancer | By count | Imbalance | Steady moves, % | Steady log entries | Recovery, s | Moves after the shift, % |")
	fmt.Println("|---|---|---|---|---|---|---|---|")
	misses, validationMisses := runWorkloads(listTuningWorkloads(), o), runWorkloads(listValidationWorkloads(), o)
	if o.Run.MatchString("planning") {
		misses = append(misses, reportPlanning()...)
	}
	if all := slices.Concat(misses, validationMisses); len(all) > 0 {
		fmt.Printf("\nMissed targets:\n- %s\n", strings.Join(all, "\n- "))
	}
	if len(misses) > 0 {
		os.Exit(1)
	}
}

func runWorkloads(workloads []workload, o options) (misses []string) {
	for _, w := range workloads {
		if o.Run.MatchString(w.name) {
			misses = append(misses, compareBalancers(w, o)...)
		}
	}
	return misses
}

// series has one measurement for each seed.
type series []float64

func (s series) computeMean() float64 { return sumLoads(s) / float64(len(s)) }

func (s series) formatCell(decimals int) string {
	return fmt.Sprintf("%.*f (%.*f)", decimals, s.computeMean(), decimals, slices.Max(s))
}

type summary struct{ initial, peak, steadyMoves, steadyEntries, recovery, shiftMoves series }

func (s *summary) addOutcome(o outcome) {
	s.initial, s.peak = append(s.initial, o.initialImbalance), append(s.peak, o.peakImbalance)
	s.steadyMoves, s.steadyEntries = append(s.steadyMoves, o.steadyMovePercent), append(s.steadyEntries, o.steadyEntryCount)
	s.recovery, s.shiftMoves = append(s.recovery, o.recoverySeconds), append(s.shiftMoves, o.shiftMovePercent)
}

// compareBalancers prints a row for each balancer, and returns the targets that Doyen missed.
func compareBalancers(w workload, o options) (misses []string) {
	var doyen, cadence summary
	for seed := o.FirstSeed; seed < o.FirstSeed+o.Seeds; seed++ {
		group := newDoyenGroup(w.workerCount, w.partitionCount)
		cadence.addOutcome(runSimulation(w, seed, newBaseline(w.workerCount, group.listHolders())))
		doyen.addOutcome(runSimulation(w, seed, group))
	}
	fmt.Printf("| %s | Doyen | %.2f | %s | %s | %s | %s | %s |\n", w.name, doyen.initial.computeMean(), doyen.peak.formatCell(3),
		doyen.steadyMoves.formatCell(1), doyen.steadyEntries.formatCell(1), doyen.recovery.formatCell(0), doyen.shiftMoves.formatCell(1))
	fmt.Printf("| | Cadence | | %s | %s | | %s | %s |\n", cadence.peak.formatCell(3),
		cadence.steadyMoves.formatCell(1), cadence.recovery.formatCell(0), cadence.shiftMoves.formatCell(1))

	checkLimit := func(measurement string, values series, limit float64) {
		if exceeding := slices.DeleteFunc(slices.Clone(values), func(value float64) bool { return value <= limit }); len(exceeding) > 0 {
			misses = append(misses, fmt.Sprintf("%s: %s is above %.4g in %d of %d runs, at worst %.4g", w.name, measurement, limit, len(exceeding), len(values), slices.Max(values)))
		}
	}
	checkLimit("the imbalance", doyen.peak, maxImbalance)
	checkLimit("the recovery time", doyen.recovery, maxRecoverySeconds)
	checkLimit("the percentage of steady moves", doyen.steadyMoves, maxSteadyMovePercent)
	checkLimit("the number of steady log entries", doyen.steadyEntries, 0)
	if w.isReshuffle {
		checkLimit("the percentage of moves after the shift", doyen.shiftMoves, maxShiftMovePercent)
	}
	if actual, limit := doyen.peak.computeMean(), cadence.peak.computeMean(); actual > limit {
		misses = append(misses, fmt.Sprintf("%s: the mean imbalance is %.4f, and the baseline's is %.4f", w.name, actual, limit))
	}
	return misses
}

func reportPlanning() (misses []string) {
	fmt.Printf("\n| Planning %d partitions over %d workers | Median, ms | Moves |\n|---|---|---|\n", planningPartitionCount, planningWorkerCount)
	for _, c := range listPlanningCases() {
		median, moveCount := measurePlanning(c)
		fmt.Printf("| %s | %.1f | %d |\n", c.name, median.Seconds()*1000, moveCount)
		if median >= maxPlanningTime {
			misses = append(misses, fmt.Sprintf("planning, %s: it takes %v; the limit is %v", c.name, median, maxPlanningTime))
		}
	}
	return misses
}
