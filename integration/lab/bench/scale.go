//go:build linux

package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime/debug"
	"slices"
	"time"
)

// scaleCommand measures Doyen's resource usage and latency at two cluster sizes.
type scaleCommand struct {
	Settings settings `embed:""`
	Rows     []string `help:"Run only these: ${scenarios}."`
}

// scenario starts a dedicated cluster and records observations at size n.
type scenario struct {
	name, sizeLabel string
	fullSize        int
	run             func(s *scenarioRun, n int)
}

var scenarios = []scenario{
	{"edges", "edge processes", 100, runEdgesScenario},
	{"followers", "light followers", 10_000, runFollowersScenario},
	{"split", "edge processes, split in half", 100, runSplitScenario},
	{"partitions", "workers, 100 partitions each", 1000, runPartitionsScenario},
	{"leases", "leases", 1_000_000, runLeasesScenario},
}

func listScenarioNames() (names []string) {
	for _, s := range scenarios {
		names = append(names, s.name)
	}
	return names
}

// scenarioRun is the trial of one scenario at one size.
type scenarioRun struct {
	*trial
	observations []observation
	note         string // printed under the table
}

type observation struct {
	label      string
	unit       unit
	value      float64
	hasBound   bool
	upperBound float64
}

func (s *scenarioRun) addObservation(entry observation) {
	slog.Info("measured", "what", entry.label, "figure", entry.unit.format(entry.value))
	s.observations = append(s.observations, entry)
}

func (s *scenarioRun) recordValue(label string, u unit, value float64) {
	s.addObservation(observation{label: label, unit: u, value: value})
}

// recordBoundedValue records value with the target upperBound.
func (s *scenarioRun) recordBoundedValue(upperBound float64, label string, u unit, value float64) {
	s.addObservation(observation{label, u, value, true, upperBound})
}

// getIdleWindow returns a duration long enough to average the periodic work of an idle server.
func (s *scenarioRun) getIdleWindow() time.Duration { return 5 * s.Duration }

// Run is called by kong.
func (c *scaleCommand) Run(ctx context.Context) error {
	selectedRows, err := selectNames("row", c.Rows, listScenarioNames())
	if err != nil {
		return err
	}
	machineDescription, err := describeMachine(&c.Settings)
	if err != nil {
		return err
	}
	fmt.Println(machineDescription)
	var runErr error
	for _, scenario := range scenarios {
		if !slices.Contains(selectedRows, scenario.name) {
			continue
		}
		// Four is the minimum edge count that leaves two members after two leader failures.
		sizes := [2]int{max(4, c.Settings.scaleCount(scenario.fullSize/10)), max(4, c.Settings.scaleCount(scenario.fullSize))}
		var runs [2]scenarioRun
		var failures []error
		for i, n := range sizes {
			debug.FreeOSMemory()
			if err := runTrial(ctx, &c.Settings, 15*time.Minute, func(t *trial) {
				runs[i].trial = t
				scenario.run(&runs[i], n)
			}); err != nil {
				runErr, failures = errMeasurementFailed, append(failures, fmt.Errorf("%d: %w", n, err))
			}
		}
		fmt.Println()
		writeTableHeader(os.Stdout, "With this many "+scenario.sizeLabel, unitCount.format(float64(sizes[0])), unitCount.format(float64(sizes[1])), "Ratio", "Target", "Result")
		writeObservations(os.Stdout, runs[0].observations, runs[1].observations)
		if runs[1].note != "" {
			fmt.Printf("\n%s\n", runs[1].note)
		}
		for _, err := range failures {
			fmt.Printf("\n**Failed** at %v\n", err)
		}
	}
	return runErr
}

// writeObservations writes both runs as adjacent columns. It matches them by index: a scenario
// records the same observations in the same order at any size, until it fails.
func writeObservations(w io.Writer, smallRun, fullRun []observation) {
	for i := range max(len(smallRun), len(fullRun)) {
		label, cells, ratio, target, verdict := "", [2]string{"failed", "failed"}, "", "", verdictMet
		for column, observations := range [][]observation{smallRun, fullRun} {
			if i >= len(observations) {
				verdict = "**failed**"
				continue
			}
			n := observations[i]
			label, cells[column] = n.label, n.unit.format(n.value)
			if n.hasBound {
				target = "≤ " + n.unit.format(n.upperBound)
			}
			if n.hasBound && n.value > n.upperBound {
				verdict = verdictMissed
			}
		}
		if i < min(len(smallRun), len(fullRun)) && smallRun[i].value != 0 {
			ratio = fmt.Sprintf("%.2f", fullRun[i].value/smallRun[i].value)
		}
		if target == "" {
			verdict = ""
		}
		writeTableRow(w, label, cells[0], cells[1], ratio, target, verdict)
	}
}
