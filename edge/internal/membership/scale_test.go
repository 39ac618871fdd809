package membership

import (
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"
)

// runBenchmark runs scenario in virtual time and reports the mean of each metric. synctest requires a
// testing.T, so scenario runs as a separate test.
func runBenchmark(b *testing.B, scenario func(c *cluster, report func(unit string, value float64))) {
	sums := make(map[string]float64)
	runs := make(map[string]float64)
	test := testing.InternalTest{Name: "scenario", F: func(t *testing.T) {
		runSimulation(t, func(c *cluster) {
			scenario(c, func(unit string, value float64) {
				sums[unit] += value
				runs[unit]++
			})
		})
	}}
	for b.Loop() {
		if !testing.RunTests(func(_, _ string) (bool, error) { return true, nil }, []testing.InternalTest{test}) {
			b.FailNow()
		}
	}
	for unit, sum := range sums {
		b.ReportMetric(sum/runs[unit], unit)
	}
}

// startConcurrently starts count edges concurrently, and returns them, oldest first, and their
// convergence time.
func (c *cluster) startConcurrently(count int) ([]*edge, time.Duration) {
	edgesByName := make(map[string]*edge)
	for i := 1; i <= count; i++ {
		e := c.startEdge(i, withSeeds(1, 2, 3))
		edgesByName[e.cfg.Name] = e
	}
	took := c.waitForConvergence(5*time.Minute, c.edges...)
	var edges []*edge
	for _, m := range c.edges[0].getView().Members {
		edges = append(edges, edgesByName[m.Name])
	}
	return edges, took
}

// splitAndHeal partitions the older half of edges from the younger half for duration. It returns
// the convergence time after the partition, and after it heals.
func (c *cluster) splitAndHeal(edges []*edge, duration time.Duration) (splitTime, healTime time.Duration) {
	older, younger := edges[:len(edges)/2], edges[len(edges)/2:]
	c.net.Partition(listIPs(older...), listIPs(younger...))
	splitTime = c.waitForConvergence(time.Minute, younger...) + c.waitForConvergence(time.Minute, older...)
	time.Sleep(duration)
	c.net.Heal()
	return splitTime, c.waitForConvergence(time.Minute, edges...)
}

func BenchmarkSuccessionAt50Edges(b *testing.B) {
	runBenchmark(b, func(c *cluster, report func(string, float64)) {
		e, _ := c.startConcurrently(50)
		time.Sleep(10 * time.Second)
		e[0].kill()
		report("killed-s", c.waitForLeader(time.Minute, e[1], e[1:]...).Seconds())

		// Failure detection is slowest when the fault occurs just after a heartbeat.
		time.Sleep(10 * time.Second)
		e[1].mu.Lock()
		nextHeartbeat := e[1].leadership.latestUpdate.timestamp + LAN.heartbeatInterval()
		e[1].mu.Unlock()
		time.Sleep(nextHeartbeat - e[1].host.Uptime() + time.Millisecond)
		c.net.Isolate(e[1].ip)
		report("silent-s", c.waitForLeader(time.Minute, e[2], e[2:]...).Seconds())
		e[1].kill()

		_, healTime := c.splitAndHeal(e[2:], 2*time.Minute)
		report("healed-s", healTime.Seconds())
	})
}

// BenchmarkScale reports virtual times. Only CPU time is real: it covers the whole process,
// including the simulated network.
func BenchmarkScale(b *testing.B) {
	for _, size := range []int{100, 1000} {
		b.Run(fmt.Sprintf("edges=%d", size), func(b *testing.B) {
			runBenchmark(b, func(c *cluster, report func(string, float64)) {
				e, formed := c.startConcurrently(size - 1)
				report("form-s", formed.Seconds())
				e = append(e, c.startEdge(size, withSeeds(1, 2, 3)))
				report("admit-s", c.waitForConvergence(time.Minute, e...).Seconds())

				// Gossip keeps broadcasting the joins long after the roster has converged.
				time.Sleep(time.Duration(size)*50*time.Millisecond + 10*time.Second)
				const idle = 20 * time.Second
				leader, others, cpu := countTrafficBytes(e[:1]), countTrafficBytes(e[1:]), getCPUTime(c.t)
				time.Sleep(idle)
				report("doyen-B/s", (countTrafficBytes(e[:1])-leader)/idle.Seconds())
				report("edge-B/s", (countTrafficBytes(e[1:])-others)/idle.Seconds()/float64(size-1))
				report("edge-cpu-µs/s", float64((getCPUTime(c.t)-cpu).Microseconds())/idle.Seconds()/float64(size))

				successor := countTrafficBytes(e[1:2])
				e[0].kill()
				report("replace-s", c.waitForLeader(time.Minute, e[1], e[1:]...).Seconds())
				c.waitForConvergence(time.Minute, e[1:]...)
				report("replace-B", countTrafficBytes(e[1:2])-successor)

				splitTime, healTime := c.splitAndHeal(e[1:], 20*time.Second)
				report("split-s", splitTime.Seconds())
				report("heal-s", healTime.Seconds())
			})
		})
	}
}

// countTrafficBytes returns the bytes that the edges have sent and received.
func countTrafficBytes(edges []*edge) (bytes float64) {
	for _, e := range edges {
		t := e.host.Traffic()
		bytes += float64(t.Sent + t.Received)
	}
	return bytes
}

func getCPUTime(t testing.TB) time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		t.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func TestYoungerHalfOfLargeClusterElectsOldestMember(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(30)
		c.splitAndHeal(e, 0)
		for i, edge := range e[1:] {
			if leadershipCount := edge.getView().Leadership; (leadershipCount > 0) != (i+1 == 15) {
				t.Errorf("the edge of rank %d has led %d times", i+1, leadershipCount)
			}
		}
	})
}

func TestRejoinFetchesPeersMissedByGossip(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e, _ := c.startConcurrently(40)
		c.waitUntil(4*rejoinIntervalTicks*LAN.heartbeatInterval(), "full list of peers", func() bool {
			return !slices.ContainsFunc(e, func(e *edge) bool { return len(e.gossip.Peers()) != 39 })
		})
	})
}
