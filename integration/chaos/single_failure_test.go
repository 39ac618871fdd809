package chaos

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
)

// Other tests overlap faults, and so may lose leases. In this test one server fails and recovers at
// a time, at default settings, and no handler may stop.
func TestSeededSingleServerFailuresLoseNoLease(t *testing.T) {
	useTmpfs(t)
	for seed := *firstSeed; seed < *firstSeed+max(1, *seedCount/4); seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			startWatchdog(t)
			w := newSimulation(seed, new(coverage))
			sim.Run(t, sim.Options{Cores: 3, Edges: 3, Seed: seed}, func(c *sim.Cluster) {
				w.Cluster, w.startTime = c, time.Now()
				w.runSingleServerFailures()
			})
		})
	}
}

func (w *simulation) runSingleServerFailures() {
	const partitions = 6
	pool, names := w.NewWorkerPool(client.Group{Name: FencedGroup, Partitions: partitions}), []string{"w1", "w2", "w3"}
	for i, name := range names {
		w.Net.Host(sim.ClientIP(i)).Drift(pickRandom(w.Rand, 0.981, 1, 1.019))
		pool.StartWorker(w.NewClient(i, client.Config{}, i, (i+1)%len(w.Edges)), client.Worker{Name: name}, nil)
	}
	pool.WaitForBalance(recoveryTimeout, names...)
	for range faultsPerRun {
		w.advanceTime(w.pickDuration(0, 2*time.Second))
		d := w.pickFaultDuration()
		w.failServer(d)
		w.advanceTime(d)
		w.WaitUntil("every server to be ready", recoveryTimeout, func() bool { return len(w.listUnreadyServers()) == 0 })
	}
	w.advanceTime(5 * time.Second)
	if all := pool.ListOwnerships(); len(all) != partitions || slices.ContainsFunc(all, func(t sim.Ownership) bool { return !t.EndTime.IsZero() }) {
		w.T.Errorf("handlers were restarted: %+v", all)
		for _, e := range w.getHistory() {
			w.T.Log(e)
		}
	}
}

func (w *simulation) failServer(d time.Duration) {
	i, getIP, kill, start := w.pickCore(), sim.CoreIP, w.KillCore, w.StartCore
	if w.IntN(2) == 0 {
		i, getIP, kill, start = w.pickEdge(), sim.EdgeIP, w.KillEdge, w.StartEdge
	}
	ip, failureKind := getIP(i), pickRandom(w.Rand, "kill", "pause", "cut", "power off")
	if failureKind == "pause" {
		w.pauseHost(ip, d)
	}
	if failureKind == "cut" || failureKind == "power off" {
		w.blockRoutes(ip+" from all", listBidirectionalRoutes([]string{ip}, w.listHosts()), d)
	}
	if failureKind == "kill" || failureKind == "power off" {
		w.logEvent("kill %s", ip)
		kill(i)
		w.scheduleRepair(d, "start "+ip, func() { start(i) })
	}
}
