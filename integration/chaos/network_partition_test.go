//go:build system

package chaos

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/doyen/doyen/integration/netns"
	"github.com/doyen/doyen/integration/procs"
)

// The network partition lasts for $SPLIT, such as 10m. The first gossip leader is on the
// minority side.
func TestFiveEdgesConvergeAfterThreeToTwoNetworkPartition(t *testing.T) {
	const partitions = 10
	partitionDuration, err := time.ParseDuration(cmp.Or(os.Getenv("SPLIT"), "30s"))
	requireNoError(t, err)
	network := netns.New(t)
	c := procs.Start(t, procs.Options{Cores: 3, Edges: 5, SelectHost: network.Host})
	startWorkers := func(group string, flags ...string) (workers []*procs.Worker) {
		for i, edge := range c.Edges {
			workers = append(workers, c.NewCLI(edge).StartWorker(group, fmt.Sprint("w", i+1), append(flags, "--partitions", fmt.Sprint(partitions))...))
		}
		return workers
	}
	fenced, tolerant, quorumWorkers := startWorkers("orders"), startWorkers("sensors", "--mode", "tolerant"), startWorkers("doors", "--mode", "tolerant", "--quorum", "3")
	waitForFullBalance := func() {
		for _, workers := range [][]*procs.Worker{fenced, tolerant, quorumWorkers} {
			procs.WaitForBalance(t, partitions, workers...)
		}
	}
	waitForFullBalance()
	before := getOwners(tolerant)

	network.Partition([]string{"e1", "e2"}, []string{"e3", "e4", "e5", "c1", "c2", "c3"})
	startTime := time.Now()
	waitForPartitionedBalance := func() {
		for _, workers := range [][]*procs.Worker{fenced[2:], tolerant[:2], tolerant[2:], quorumWorkers[2:]} {
			procs.WaitForBalance(t, partitions, workers...)
		}
		procs.WaitUntil(t, "the smaller side to stop", func() error {
			if leases, claims := getOwners(fenced[:2]), getOwners(quorumWorkers[:2]); len(leases)+len(claims) > 0 {
				return fmt.Errorf("it has the leases %v and the quorum group's claims %v", leases, claims)
			}
			return nil
		})
	}
	waitForPartitionedBalance()
	t.Logf("both sides converged %v after the network partition", time.Since(startTime).Round(time.Millisecond))
	all := slices.Concat(fenced, tolerant, quorumWorkers)
	grantCount := len(listIntervals(all))
	time.Sleep(partitionDuration - time.Since(startTime))
	waitForPartitionedBalance()
	if len(listIntervals(all)) != grantCount {
		t.Errorf("%d partitions were granted after both sides had converged", len(listIntervals(all))-grantCount)
	}

	network.Heal()
	healTime := time.Now()
	procs.WaitUntil(t, "one cluster under its first gossip leader", func() error {
		for _, edge := range c.Edges {
			var status struct {
				Doyen     string
				Converged bool
			}
			if err := c.NewCLI(edge).RunJSON(&status, "status"); err != nil || status.Doyen != "e1" || !status.Converged {
				return fmt.Errorf("%s says %+v (%v)", edge.Name, status, err)
			}
		}
		return nil
	})
	t.Logf("one cluster again %v after the heal", time.Since(healTime).Round(time.Millisecond))
	waitForFullBalance()

	if after := getOwners(tolerant); !maps.Equal(before, after) {
		t.Errorf("the tolerant group was held as %v before the split, and as %v after it", before, after)
	}
	if fencedOverlaps := findOverlaps(fenced); len(fencedOverlaps) > 0 {
		t.Errorf("fenced partitions had two owners: %v", fencedOverlaps)
	}
	actual := findOverlaps(tolerant)
	if len(actual) != 2*partitions {
		t.Errorf("each partition should have had two holders, but the overlaps are %v", actual)
	}
	procs.WaitUntil(t, "reports that match what overlapped", func() error { return matchReports(tolerant, actual) })
}

func getOwners(workers []*procs.Worker) map[int]string {
	held := map[int]string{}
	for _, w := range workers {
		for partition := range w.ListHeld() {
			held[partition] = w.Name
		}
	}
	return held
}

// interval is the period in which a worker reports holding a partition.
type interval struct {
	worker    string
	partition int
	from, to  time.Time
}

func listIntervals(workers []*procs.Worker) (intervals []*interval) {
	farFuture := time.Now().Add(time.Hour)
	for _, w := range workers {
		open := map[int]*interval{}
		for _, e := range w.ListEvents() {
			switch e.Event {
			case "acquired":
				open[e.Partition] = &interval{w.Name, e.Partition, e.Time, farFuture}
				intervals = append(intervals, open[e.Partition])
			case "released", "lost":
				open[e.Partition].to = e.Time
			}
		}
	}
	return intervals
}

// overlapKey identifies one holder's side of an overlap.
type overlapKey struct {
	worker, other string
	partition     int
	kept          bool
}

func findOverlaps(workers []*procs.Worker) map[overlapKey]time.Duration {
	violations, intervals := map[overlapKey]time.Duration{}, listIntervals(workers)
	for _, a := range intervals {
		for _, b := range intervals {
			overlap := min(a.to.Sub(a.from), a.to.Sub(b.from), b.to.Sub(a.from), b.to.Sub(b.from))
			if a != b && a.partition == b.partition && overlap > 0 {
				violations[overlapKey{a.worker, b.worker, a.partition, a.to.After(b.to)}] += overlap
			}
		}
	}
	return violations
}

// matchReports requires exactly one "merged" event for each side of each overlap.
func matchReports(workers []*procs.Worker, actual map[overlapKey]time.Duration) error {
	const tolerance = 2 * time.Second // the gossip leader resolves an overlap before the loser is notified
	unreported := maps.Clone(actual)
	for _, w := range workers {
		for _, e := range w.ListEvents() {
			if e.Event != "merged" {
				continue
			}
			side := overlapKey{w.Name, e.Other, e.Partition, e.Kept}
			duration, exists := unreported[side]
			if reported, err := time.ParseDuration(e.Overlap); err != nil || !exists || (reported-duration).Abs() > tolerance {
				return fmt.Errorf("%s reports %+v, and the overlaps were %v", w.Name, e, actual)
			}
			delete(unreported, side)
		}
	}
	if len(unreported) > 0 {
		return fmt.Errorf("there is no report of %v", unreported)
	}
	return nil
}
