package tolerant

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/history"
	"github.com/doyen/doyen/integration/sim"
	"github.com/doyen/doyen/integration/simnet"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed")
	seedCount = flag.Uint64("seeds", 4, "the number of seeds")
)

const (
	faultSiteCount      = 3
	faultPartitionCount = 5
	// recoveryTime covers a heal, the expiry of unconfirmed claims, the reports and the merges.
	recoveryTime = 30 * time.Second
)

// faultRun drives one seed.
type faultRun struct {
	*sites
	random  *rand.Rand
	outages []history.Outage
}

func TestReportsAndCheckpointsUnderSeededFaults(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*seedCount; seed++ {
		t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) {
			t.Parallel()
			group := client.Group{Name: "g", Partitions: faultPartitionCount, MergeCheckpoints: mergeCounts}
			if seed%3 == 0 {
				group.Partitions, group.Named = 0, true
			}
			runSites(t, seed, faultSiteCount, 2*faultSiteCount, group, func(s *sites) {
				(&faultRun{sites: s, random: rand.New(rand.NewPCG(seed, 0))}).runEpisodes()
			})
		})
	}
}

func (r *faultRun) runEpisodes() {
	r.Net.SetDefaultLink(simnet.Link{Delay: time.Duration(1+r.random.IntN(20)) * time.Millisecond})
	for i := range r.Edges {
		r.Net.Host(sim.EdgeIP(i)).Drift(1 + (r.random.Float64()-0.5)/500)
	}
	for site := range faultSiteCount {
		r.startWorker(site)
	}
	if r.group.Named {
		time.Sleep(time.Second)
		_, err := r.getGateway(0).AddPartitions(r.T.Context(), &pb.AddPartitionsRequest{Group: "g", Mode: pb.Mode_TOLERANT, Names: []string{"a", "b", "c", "7", "e"}})
		r.RequireNoError(err)
	}
	r.waitForOwners(faultPartitionCount)
	time.Sleep(2 * time.Second)
	for range 3 {
		r.runEpisode()
	}
	run := r.collectRun(r.outages)
	r.T.Logf("%d claims, %d reports", len(run.Claims), len(run.Reports))
	r.checkRun(run)
}

func (r *faultRun) logEvent(format string, args ...any) {
	r.T.Logf("%8.3fs %s", r.getElapsed().Seconds(), fmt.Sprintf(format, args...))
}

func (r *faultRun) sleepUpTo(limit time.Duration) {
	time.Sleep(time.Duration(r.random.Int64N(int64(limit))))
}

// runEpisode starts from a reconciled cluster, and returns to one.
func (r *faultRun) runEpisode() {
	outage, site := history.Outage{Start: r.getElapsed()}, r.random.IntN(faultSiteCount)
	others := []int{(site + 1) % faultSiteCount, (site + 2) % faultSiteCount}
	splitCount := r.random.IntN(4)
	if splitCount > 0 {
		r.logEvent("split site %d off", site)
		r.splitSites(site, others[0])
		r.splitSites(site, others[1])
	}
	if splitCount == 3 {
		r.sleepUpTo(8 * time.Second)
		r.logEvent("split the other sites")
		r.splitSites(others[0], others[1])
	}
	for range r.random.IntN(6) {
		r.sleepUpTo(8 * time.Second)
		r.applyChurn(&outage)
	}
	r.sleepUpTo(6 * time.Second)
	if splitCount == 3 && r.random.IntN(2) == 0 {
		r.logEvent("heal sites %d and %d", site, others[0])
		for _, a := range r.listIPs(site) {
			for _, b := range r.listIPs(others[0]) {
				r.Net.Unblock(a, b)
				r.Net.Unblock(b, a)
			}
		}
		r.sleepUpTo(15 * time.Second)
	}
	r.logEvent("heal")
	r.Net.Heal()
	r.restartStopped()
	time.Sleep(recoveryTime)
	r.waitForOwners(faultPartitionCount)
	if outage.End = r.getElapsed(); splitCount > 0 || len(outage.CrashTimes) > 0 {
		r.outages = append(r.outages, outage)
	}
}

func (r *faultRun) listRunningWorkers(site int) []*worker {
	return slices.DeleteFunc(slices.Clone(r.workers), func(w *worker) bool { return !w.isRunning || w.site != site })
}

func (r *faultRun) applyChurn(outage *history.Outage) {
	site := r.random.IntN(faultSiteCount)
	workers, doyen := r.listRunningWorkers(site), r.findDoyen(site)
	// Each site keeps a running edge, since a side's state is only in its edges' memory.
	canStopDoyen := doyen >= 0 && !slices.ContainsFunc(r.listEdges(doyen%faultSiteCount), func(i int) bool { return r.Edges[i] == nil })
	switch action := r.random.IntN(6); {
	case action == 0 && canStopDoyen:
		r.logEvent("crash the doyen e%d", doyen+1)
		outage.CrashTimes = append(outage.CrashTimes, r.getElapsed())
		r.KillEdge(doyen)
	case action == 1 && canStopDoyen:
		r.logEvent("stop the doyen e%d", doyen+1)
		r.stopEdgeGracefully(doyen)
	case action == 2 && len(workers) > 0:
		r.logEvent("crash a worker of site %d", site)
		workers[0].isRunning, workers[0].crashTime = false, r.getElapsed()
		r.Net.Host(sim.ClientIP(workers[0].host)).Crash()
	case action <= 3 && len(workers) > 0:
		r.logEvent("stop a worker of site %d", site)
		workers[0].stopGracefully()
	default:
		r.logEvent("start a worker in site %d", site)
		r.startWorker(site)
	}
}

func (r *faultRun) restartStopped() {
	for i, node := range r.Edges {
		if node == nil {
			r.StartEdge(i)
		}
	}
	for site := range faultSiteCount {
		if len(r.listRunningWorkers(site)) == 0 {
			r.startWorker(site)
		}
	}
}
