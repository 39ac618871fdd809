//go:build linux

package main

import (
	"fmt"
	"time"

	"github.com/doyen/doyen/integration/procs"
)

const (
	// metricsInterval is long because reading the metrics competes with the measured work.
	metricsInterval = 200 * time.Millisecond

	followersNote = "The doyen, two successors and one more edge are real processes. Light followers speak the Peer protocol over mutual TLS, " +
		"with an edge's timeouts, and share the CPUs with the doyen. They leave out gossip (memberlist), decoding and storing the member list, " +
		"the hop from a follower to its relay, core term reports, client traffic and network latency."
)

// followersRun is one run of the followers scenario.
type followersRun struct {
	*scenarioRun
	cluster                     *doyenCluster
	pool                        *followerPool
	followerCount, relayedCount int
}

// runFollowersScenario measures a real doyen under followerCount light followers, and two failovers.
func runFollowersScenario(s *scenarioRun, followerCount int) {
	s.note = followersNote
	cluster := procs.Start(s.trial, procs.Options{Cores: 1, Edges: 3, TLS: true})
	r := &followersRun{
		scenarioRun: s, cluster: &doyenCluster{Cluster: cluster, httpClient: newHTTPClient(s.trial)},
		pool: newFollowerPool(s.trial, cluster), followerCount: followerCount,
	}
	doyen, successor := cluster.Edges[0], cluster.Edges[1]
	s.recordValue(fmt.Sprintf("Time to admit all, %d at a time", maxConcurrentJoins), unitSeconds, measureSeconds(func() {
		r.relayedCount = r.pool.startFollowers(followerCount)
	}))
	r.waitForFollowers(0)
	var youngest *procs.Server
	s.recordValue("Time to start and admit one real edge", unitSeconds, measureSeconds(func() { youngest = cluster.AddEdge() }))
	r.waitForConvergence(0, youngest)
	_, initialFailureCount := r.pool.getStats(0)
	s.recordValue("Streams that failed while the cluster formed", unitCount, float64(initialFailureCount))

	rates := measureUsageRates(s.trial, s.getIdleWindow(), doyen.Process, youngest.Process)
	_, doyenPeak := readMemory(s.trial, doyen.Process)
	youngestSize, _ := readMemory(s.trial, youngest.Process)
	_, failureCount := r.pool.getStats(0)
	s.recordBoundedValue(0.5, "CPU of the idle doyen", unitCPUs, rates[0].cpuSeconds)
	s.recordBoundedValue(512<<20, "Peak RSS of the doyen", unitBytes, doyenPeak)
	s.recordValue("Bytes read and written by the idle doyen", unitBytesPerSecond, rates[0].ioBytes)
	s.recordValue("CPU of an idle real follower", unitCPUs, rates[1].cpuSeconds)
	s.recordValue("RSS of an idle real follower", unitBytes, youngestSize)
	s.recordBoundedValue(0, "Streams that failed while idle", unitCount, float64(failureCount-initialFailureCount))

	r.measureFailover(0, "SIGKILL", (*procs.Process).Kill, youngest)
	_, successorPeak := readMemory(s.trial, successor.Process)
	s.recordBoundedValue(512<<20, "Peak RSS of the new doyen", unitBytes, successorPeak)
	r.measureFailover(1, "SIGSTOP", (*procs.Process).Pause, youngest)
}

// waitForFollowers waits until every light follower has a heartbeat from the edge at edgeIndex by its
// final route, and returns the time of the last.
func (r *followersRun) waitForFollowers(edgeIndex int) (lastAdmissionTime time.Time) {
	r.waitUntil("every follower's heartbeat", func() error {
		stats, _ := r.pool.getStats(edgeIndex)
		if stats.followerCount != r.followerCount || stats.relayedCount < r.relayedCount {
			return fmt.Errorf("%d of %d follow, %d of %d through a relay", stats.followerCount, r.followerCount, stats.relayedCount, r.relayedCount)
		}
		lastAdmissionTime = stats.lastAdmissionTime
		return nil
	})
	return lastAdmissionTime
}

// waitForConvergence waits until observer lists every member but the failed doyens as up and converged.
func (r *followersRun) waitForConvergence(doyenIndex int, observer *procs.Server) {
	expectedCount := float64(r.followerCount + len(r.cluster.Edges) - doyenIndex)
	r.waitUntil(observer.Name+" to report convergence", func() error {
		r.sleep(metricsInterval)
		upCount := r.cluster.readMetric(r.trial, observer, "doyen_edge_members", "up")
		if upCount != expectedCount || r.cluster.readMetric(r.trial, observer, "doyen_edge_converged") != 1 {
			return fmt.Errorf("%v of %v members are up", upCount, expectedCount)
		}
		return nil
	})
}

func (r *followersRun) measureFailover(doyenIndex int, signal string, sendSignal func(*procs.Process), realFollower *procs.Server) {
	startTime := time.Now()
	sendSignal(r.cluster.Edges[doyenIndex].Process)
	r.recordBoundedValue(3, "Time until all follow the successor after "+signal, unitSeconds, r.waitForFollowers(doyenIndex+1).Sub(startTime).Seconds())
	r.waitForConvergence(doyenIndex+1, realFollower)
	r.recordValue("Time until a real follower reports convergence after "+signal, unitSeconds, time.Since(startTime).Seconds())
}
