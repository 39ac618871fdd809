//go:build linux

package main

import (
	"fmt"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/limits"
)

// The scenarios in this file flood one edge's HTTP API.

func runStalledWatchersScenario(r *stressRun) {
	r.runReadFlood(loadWatchers, r.scaleSize(300), "watches", "%d HTTP watchers of %d partitions stop reading")
}

func runListersScenario(r *stressRun) {
	r.runReadFlood(loadListers, r.scaleSize(1000), "pages", "%d HTTP callers list %d owners")
}

// runReadFlood reads a group whose worker is on another edge. A scale above 1 adds only callers,
// because the group is already at the limit.
func (r *stressRun) runReadFlood(kind loadKind, callerCount int, callNoun, descriptionFormat string) {
	cluster, edge := r.startFloodTarget(procs.Options{})
	spec, partitionCount := buildWorkerSpec(min(r.scaleSize(limits.MaxPartitions), limits.MaxPartitions), saveNever, cluster.Edges[1])
	r.startWellBehavedLoad(spec, partitionCount)
	readers := r.startLoad(loadSpec{Kind: kind, ClientCount: callerCount, Addrs: []string{edge.HTTP}, Groups: spec.Groups})
	r.observeFault(stressFault{
		description: fmt.Sprintf(descriptionFormat, callerCount, partitionCount), inject: readers.runFlood,
		collectEvidence: func(restRates) []finding {
			return []finding{readers.describeFlood(callNoun, readers.stats.StartedCount < callerCount || readers.stats.DoneCount == 0)}
		},
	})
}

func runLargeBodiesScenario(r *stressRun) {
	_, edge := r.startFloodTarget(procs.Options{})
	callerCount := r.scaleSize(200)
	callers := r.startLoad(loadSpec{Kind: loadBodies, ClientCount: callerCount, Addrs: []string{edge.HTTP}})
	r.observeFault(stressFault{
		description: fmt.Sprintf("%d HTTP callers post 1 MiB of `{}`", callerCount), inject: callers.runFlood,
		collectEvidence: func(restRates) []finding {
			return []finding{callers.describeFlood("posts", callers.stats.StartedCount < callerCount || callers.stats.RefusedCount == 0)}
		},
	})
}
