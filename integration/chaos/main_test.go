package chaos

import (
	"flag"
	"fmt"
	"os"
	"runtime/debug"
	"strings"
	"testing"
	"time"

	"github.com/doyen/doyen/integration/history"
)

const defaultSeeds = 30

var (
	seedCount   = flag.Uint64("seeds", defaultSeeds, "how many seeded runs to make")
	firstSeed   = flag.Uint64("seed", 1, "the first seed")
	faultFilter = flag.String("faults", "", "the only faults to use, separated by commas")
)

// checkHistory fails the test if events violate a rule, and prints the timeline of the first
// violation.
func checkHistory(t *testing.T, seed uint64, events []history.Event) {
	t.Helper()
	violations := history.Check(events)
	if len(violations) == 0 {
		return
	}
	var report strings.Builder
	reported := map[history.Rule]bool{}
	for _, v := range violations {
		if !reported[v.Rule] {
			reported[v.Rule] = true
			fmt.Fprintln(&report, v)
		}
	}
	t.Errorf("seed %d has %d violations. The first of each rule:\n%s%s", seed, len(violations), &report, history.FormatTimeline(events, violations[0]))
}

// startWatchdog panics with the seed and all goroutine stacks if a run's virtual time stops
// advancing. Call it outside the synctest bubble.
func startWatchdog(t *testing.T) {
	timer := time.AfterFunc(5*time.Minute, func() {
		debug.SetTraceback("all")
		panic(t.Name() + " is stuck")
	})
	t.Cleanup(func() { timer.Stop() })
}

// useTmpfs puts the test's data directories on tmpfs, if available. Power loss is simulated
// in memory, so fsync would only cost time.
func useTmpfs(t *testing.T) {
	if dir, err := os.MkdirTemp("/dev/shm", "doyen-chaos-"); err == nil {
		t.Setenv("GOTMPDIR", dir)
		t.Cleanup(func() { _ = os.RemoveAll(dir) })
	}
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
