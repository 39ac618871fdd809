//go:build linux

package main

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"time"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/auth"
)

// The scenarios in this file put 5,000 separate clients through the loss of a server that has a third of
// them, and through a pause and a kill of the Raft leader.

// leaderFault is a fault of the Raft leader.
type leaderFault struct {
	description string
	inject      func(r *stressRun, leader *procs.Process)
}

var (
	leaderPause = leaderFault{"leader paused for 1 s", func(r *stressRun, leader *procs.Process) {
		leader.Pause()
		r.sleep(time.Second)
		leader.Resume()
	}}
	leaderKill = leaderFault{"leader killed", (*stressRun).killProcess}
)

func runDoyenRideThrough(r *stressRun, useTLS bool) {
	cluster := r.startCluster(procs.Options{TLS: useTLS})
	certs, edge := cluster.GetCertsDirectory(auth.Client), cluster.Edges[2]
	r.startProbe(cluster.Edges[0], certs)
	holders := r.startArrivals(loadSpec{Addrs: listAddrs(cluster.Edges...), Certs: certs})
	r.observeFrontendKill("edge killed", holders, func() []finding { return []finding{r.killEdge(edge, holders)} })
	edge.Restart()
	cluster.WaitUntilReady()
	r.monitorProcess(edge.Process, roleEdge)
	for _, fault := range []leaderFault{leaderPause, leaderKill} {
		r.observeLeaderFault(fault, r.measureBaseline(), cluster.WaitForCoreLeader().Process)
	}
}

// startEtcdRideThrough starts a cluster and its clients. Each fault has its own, because a cluster may
// not recover from the previous one.
func startEtcdRideThrough(r *stressRun) (*etcdCluster, *loadProcess) {
	r.isReference = true
	cluster := startEtcd(r.trial, procs.Host{}, r.command.Tools)
	for _, member := range cluster.members {
		r.monitorProcess(member, roleCore)
	}
	r.probe = r.startWellBehavedLoad(loadSpec{Kind: loadProbe, Addrs: cluster.addrs, UseEtcd: true}, 1)
	return cluster, r.startArrivals(loadSpec{Addrs: cluster.addrs, UseEtcd: true})
}

// runEtcdFollowerKill kills a follower instead of an edge, because etcd's members serve clients directly.
func runEtcdFollowerKill(r *stressRun) {
	cluster, holders := startEtcdRideThrough(r)
	follower := cluster.members[(findLoadedEtcdLeader(r.trial, cluster)+1)%len(cluster.members)]
	r.observeFrontendKill("follower killed", holders, func() []finding {
		r.killProcess(follower)
		return nil
	})
}

// runEtcdLeaderFault reports the leases lost before the fault separately, as Doyen's leader rows exclude them.
func runEtcdLeaderFault(r *stressRun, fault leaderFault) {
	cluster, holders := startEtcdRideThrough(r)
	baseline, leader := r.measureBaseline(), cluster.members[findLoadedEtcdLeader(r.trial, cluster)]
	r.refreshStats()
	r.observeLeaderFault(fault, baseline, leader, describeAdmission(holders), newFinding(false, "lost before the fault: %s", r.judgeLeases().text))
}

// findLoadedEtcdLeader returns the leader's index. Unlike waitForLeader it makes no linearizable read,
// which an overloaded cluster may never complete.
func findLoadedEtcdLeader(t *trial, e *etcdCluster) (leaderIndex int) {
	t.waitUntil("an etcd leader", func() error {
		for i, addr := range e.addrs {
			ctx, cancel := context.WithTimeout(t.ctx, controlTimeout)
			status, err := e.adminClients[i].Status(ctx, addr)
			cancel()
			if err == nil && status.Leader == status.Header.MemberId {
				leaderIndex = i
				return nil
			}
		}
		return errors.New("no member reports that it is the leader")
	})
	return leaderIndex
}

// startArrivals starts the holders, and waits for the first lock call of each. Only those that were
// admitted are judged. A refused client does not retry.
func (r *stressRun) startArrivals(spec loadSpec) *loadProcess {
	spec.Kind, spec.ClientCount = loadHolders, r.scaleSize(5000)
	startTime, holders := time.Now(), r.startLoad(spec)
	r.sleep(time.Duration(spec.ClientCount) * gradualStartInterval / 2)
	saveProfiles := r.startProfiling("arrival")
	holders.requireStats("every client's first lock call", func(s loadStats) bool { return s.AdmittedCount+len(s.RefusalSeconds) == spec.ClientCount })
	saveProfiles()
	r.logTimeline(startTime, r.refreshStats())
	slog.Info("all clients have arrived", "scenario", r.name, "leases", holders.describeLeases())
	holders.expectedLeaseCount = holders.stats.AdmittedCount
	return holders
}

// saturatedCPUFraction is the share of the machine's CPUs in use at rest above which refusing clients
// is correct.
const saturatedCPUFraction = 0.75

// observeFrontendKill observes killServer, which returns its evidence, and judges the admission of holders.
func (r *stressRun) observeFrontendKill(description string, holders *loadProcess, killServer func() []finding) {
	var killEvidence []finding
	r.observeFault(stressFault{
		description: description, skipsLatencyTarget: true,
		inject: func() { killEvidence = killServer() },
		collectEvidence: func(baseline restRates) []finding {
			admission := describeAdmission(holders)
			isSaturated := baseline.serverCPUs+baseline.loadCPUs > saturatedCPUFraction*float64(runtime.NumCPU())
			admission.isMiss = admission.isMiss || holders.stats.AdmittedCount < holders.spec.ClientCount && !isSaturated
			return append(killEvidence, admission)
		},
	})
}

func (r *stressRun) observeLeaderFault(fault leaderFault, baseline restRates, leader *procs.Process, evidence ...finding) {
	r.observeFault(stressFault{
		description: fault.description, baseline: &baseline, skipsLatencyTarget: true, inject: func() { fault.inject(r, leader) },
		collectEvidence: func(restRates) []finding { return evidence },
	})
}
