//go:build linux

package main

import (
	"fmt"
	"slices"

	"github.com/doyen/doyen/integration/procs"
)

// The scenarios in this file have many separate clients, each of which holds one lock.

func runEdgeKillScenario(r *stressRun) {
	cluster, clientCount := r.startCluster(procs.Options{}), r.scaleSize(1000)
	r.startProbe(cluster.Edges[0], "")
	holders := r.startWellBehavedLoad(loadSpec{Kind: loadHolders, ClientCount: clientCount, Addrs: listAddrs(cluster.Edges...)}, clientCount)
	var killEvidence finding
	r.observeFault(stressFault{
		description:     fmt.Sprintf("edge killed under %d clients", clientCount),
		inject:          func() { killEvidence = r.killEdge(cluster.Edges[2], holders) },
		collectEvidence: func(restRates) []finding { return []finding{killEvidence} },
	})
}

// killEdge kills edge. It is a miss if no client of holders used it.
func (r *stressRun) killEdge(edge *procs.Server, holders *loadProcess) finding {
	r.killProcess(edge.Process)
	clientCount := holders.stats.ClientsByGateway[edge.Addr] // as of the baseline
	return newFinding(clientCount == 0, "%d clients were on the killed edge", clientCount)
}

// runMassStartScenario takes its baseline from as many clients started gradually. The state after the
// start cannot be the baseline, because a permanent overload would then count as recovered.
func runMassStartScenario(r *stressRun) {
	cluster, clientCount := r.startCluster(procs.Options{}), r.scaleSize(2000)
	r.startProbe(cluster.Edges[0], "")
	spec := loadSpec{Kind: loadHolders, ClientCount: clientCount, Addrs: listAddrs(cluster.Edges...), RetryRefusal: true}
	gradualHolders := r.startWellBehavedLoad(spec, clientCount)
	baseline := r.measureBaseline()
	gradualHolders.closeClients()

	spec.StartTogether = true
	holders := r.startLoad(spec)
	holders.expectedLeaseCount = clientCount
	r.observeFault(stressFault{
		description: fmt.Sprintf("%d clients start together", clientCount), baseline: &baseline, inject: holders.startFlood,
		collectEvidence: func(restRates) []finding { return []finding{describeAdmission(holders)} },
	})
}

// describeAdmission is a miss if no client was admitted, if a refusal was slow, or if a call that is not
// retried failed with an error other than ErrOverloaded.
func describeAdmission(holders *loadProcess) finding {
	s := holders.stats
	f := newFinding(s.AdmittedCount == 0, "%d of %d clients admitted, %d first calls refused (%d as OVERLOADED)",
		s.AdmittedCount, holders.spec.ClientCount, len(s.RefusalSeconds), s.OverloadedCount)
	if len(s.RefusalSeconds) > 0 {
		slowest := slices.Max(s.RefusalSeconds)
		f.text += fmt.Sprintf(" after a median of %s and at most %s (`%.140s`)", unitSeconds.format(computeMedian(s.RefusalSeconds)), unitSeconds.format(slowest), s.LastRefusal)
		f.isMiss = f.isMiss || slowest > maxRefusalTime.Seconds() || !holders.spec.RetryRefusal && s.OverloadedCount < len(s.RefusalSeconds)
	}
	return f
}
