//go:build linux

package main

import (
	"fmt"
	"net"
	"time"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/limits"
)

// The scenarios in this file move many 4 KiB checkpoints.

// buildWorkerSpec spreads about partitionCount partitions over as few groups as the limit allows, with
// one worker for each. It returns the exact total.
func buildWorkerSpec(partitionCount int, mode saveMode, edges ...*procs.Server) (spec loadSpec, totalCount int) {
	groupCount := (partitionCount + limits.MaxPartitions - 1) / limits.MaxPartitions
	spec = loadSpec{
		Kind: loadWorkers, ClientCount: groupCount, PartitionCount: partitionCount / groupCount, SaveMode: mode,
		Addrs: listAddrs(edges...), AllowedAddrs: listAddrs(edges...),
	}
	for range groupCount {
		spec.Groups = append(spec.Groups, newUniqueName())
	}
	return spec, groupCount * spec.PartitionCount
}

func runWANFailoverScenario(r *stressRun) {
	const roundTrip, workerCount = 80 * time.Millisecond, 10
	proxies := make(map[string]net.Listener)
	cluster, edge := r.startFloodTarget(procs.Options{ProxyCore: func(addr string) string {
		proxies[addr] = startDelayProxy(r.trial, addr, roundTrip, r.recordProxyAccept)
		return proxies[addr].Addr().String()
	}})
	// All workers use one edge, so that its link to the core carries all their traffic.
	spec, partitionCount := buildWorkerSpec(r.scaleSize(40_000), saveGradually, edge)
	spec.ClientCount = workerCount
	workers := r.startWellBehavedLoad(spec, partitionCount)
	workers.requireStats("a checkpoint for each partition", func(s loadStats) bool { return s.CheckpointedCount == partitionCount })
	leader := cluster.WaitForCoreLeader()
	r.observeFault(stressFault{
		description: fmt.Sprintf("core leader killed; %d partitions, %v away", partitionCount, roundTrip), skipsLatencyTarget: true,
		inject: func() {
			r.killProcess(leader.Process)
			proxies[leader.Addr].Close() // Refuse connections, as the killed core's host would.
		},
		collectEvidence: func(restRates) []finding {
			fastestSeconds := lockCallTimeout.Seconds()
			for _, call := range r.probe.stats.LockCalls {
				if !call.Failed {
					fastestSeconds = min(fastestSeconds, call.Seconds)
				}
			}
			return []finding{
				workers.describeFlood("saves in the setup", workers.stats.DoneCount < partitionCount),
				newFinding(fastestSeconds < roundTrip.Seconds(), "fastest lock call %s", unitSeconds.format(fastestSeconds)),
			}
		},
	})
}

// runSaveLoopScenario reports the leases that the greedy client loses, but does not judge them.
func runSaveLoopScenario(r *stressRun) {
	cluster := r.startCluster(procs.Options{})
	floodedEdge, killedEdge := cluster.Edges[0], cluster.Edges[2]
	r.startProbe(floodedEdge, "")
	holders := r.startWellBehavedLoad(loadSpec{
		Kind: loadHolders, ClientCount: bystanderCount, Addrs: listAddrs(killedEdge), AllowedAddrs: listAddrs(killedEdge, floodedEdge),
	}, bystanderCount)
	spec, partitionCount := buildWorkerSpec(r.scaleSize(10_000), saveInLoop, floodedEdge)
	saver := r.startLoad(spec)
	saver.waitForLeases(partitionCount)
	var killEvidence finding
	r.observeFault(stressFault{
		description: fmt.Sprintf("%d partitions save in a loop; another edge killed", partitionCount),
		inject: func() {
			// The flood outlasts the kill by more than the TTL, so the holders must move during it.
			saver.startFlood()
			r.sleep(r.timing.floodDuration / 4)
			killEvidence = r.killEdge(killedEdge, holders)
			r.sleep(r.timing.floodDuration * 3 / 4)
			saver.stopFlood()
		},
		collectEvidence: func(restRates) []finding {
			return []finding{
				saver.describeFlood("saves", saver.stats.StartedCount < partitionCount || saver.stats.DoneCount == 0), killEvidence,
				newFinding(false, "the saver lost %d leases", saver.stats.LostCount),
			}
		},
	})
}

func runSaveOnceScenario(r *stressRun) {
	_, edge := r.startFloodTarget(procs.Options{})
	spec, partitionCount := buildWorkerSpec(r.scaleSize(100_000), saveOnce, edge)
	saver := r.startWellBehavedLoad(spec, partitionCount)
	var saveSeconds float64
	r.observeFault(stressFault{
		description: fmt.Sprintf("%d partitions save once", partitionCount),
		inject: func() {
			saver.startFlood()
			saveSeconds = measureSeconds(func() {
				// A lost lease already decides the row.
				saver.waitForStats(r.timing.loadTimeout, func(s loadStats) bool { return s.CheckpointedCount == partitionCount || s.LostCount > 0 })
			})
		},
		collectEvidence: func(restRates) []finding {
			return []finding{saver.describeFlood("saves", saver.stats.DoneCount < partitionCount), newFinding(false, "flood of %s", unitSeconds.format(saveSeconds))}
		},
	})
}
