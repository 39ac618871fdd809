//go:build linux

package main

import (
	"slices"

	"github.com/doyen/doyen/integration/procs"
)

// stressScenario starts a dedicated cluster and its clients, and observes one or more faults.
// Adjacent scenarios with one name are selected together.
type stressScenario struct {
	name          string
	isRideThrough bool
	run           func(*stressRun)
}

var stressScenarios = []stressScenario{
	{name: "edge-kill", run: runEdgeKillScenario},
	{name: "mass-start", run: runMassStartScenario},
	{name: "wan-failover", run: runWANFailoverScenario},
	{name: "save-loop", run: runSaveLoopScenario},
	{name: "save-once", run: runSaveOnceScenario},
	{name: "stalled-watchers", run: runStalledWatchersScenario},
	{name: "listers", run: runListersScenario},
	{name: "large-bodies", run: runLargeBodiesScenario},
	{name: "polling-worker", run: runPollingWorkerScenario},
	{name: "ride-through", isRideThrough: true, run: func(r *stressRun) { runDoyenRideThrough(r, false) }},
	{name: "ride-through-tls", isRideThrough: true, run: func(r *stressRun) { runDoyenRideThrough(r, true) }},
	{name: "ride-through-etcd", isRideThrough: true, run: runEtcdFollowerKill},
	{name: "ride-through-etcd", isRideThrough: true, run: func(r *stressRun) { runEtcdLeaderFault(r, leaderPause) }},
	{name: "ride-through-etcd", isRideThrough: true, run: func(r *stressRun) { runEtcdLeaderFault(r, leaderKill) }},
}

func listStressScenarioNames() (names []string) {
	for _, s := range stressScenarios {
		names = append(names, s.name)
	}
	return slices.Compact(names)
}

func listAddrs(servers ...*procs.Server) (addrs []string) {
	for _, s := range servers {
		addrs = append(addrs, s.Addr)
	}
	return addrs
}

// startProbe starts the client whose lock calls are timed. It cannot leave edge.
func (r *stressRun) startProbe(edge *procs.Server, certs string) {
	r.probe = r.startWellBehavedLoad(loadSpec{Kind: loadProbe, Addrs: listAddrs(edge), AllowedAddrs: listAddrs(edge), Certs: certs}, 1)
}

const bystanderCount = 20

// startFloodTarget starts a cluster with well-behaved holders on every edge. It returns the edge to
// flood, which is the gossip leader and serves the probe.
func (r *stressRun) startFloodTarget(options procs.Options) (*procs.Cluster, *procs.Server) {
	cluster := r.startCluster(options)
	r.startProbe(cluster.Edges[0], "")
	r.startWellBehavedLoad(loadSpec{Kind: loadHolders, ClientCount: bystanderCount, Addrs: listAddrs(cluster.Edges...)}, bystanderCount)
	return cluster, cluster.Edges[0]
}
