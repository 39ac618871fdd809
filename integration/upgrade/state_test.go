//go:build system

package upgrade

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/google/go-cmp/cmp"

	"github.com/doyen/doyen/integration/procs"
)

// fixture is one of each kind of ledger state, written by the old CLI and SDK.
// Every name starts with prefix.
type fixture struct {
	cluster *procs.Cluster
	prefix  string
	holder  *procs.Process
	workers []*procs.Worker // "active" and "drained"
	// groups, history, owners and locks are the old CLI's output before the upgrade.
	groups, history, owners, locks string
}

// createFixtures returns one fixture that is in every core's snapshot, and one
// that is only in the log.
func createFixtures(c *procs.Cluster) []*fixture {
	inSnapshot := createFixture(c, "snapshot")
	runOldSDK(c, "fill")
	for _, core := range c.Cores {
		procs.WaitForPage(c.T, "http://"+core.Metrics+"/metrics", http.StatusOK, `doyen_core_snapshots_total{outcome="ok"} 1`)
	}
	return []*fixture{inSnapshot, createFixture(c, "log")}
}

func createFixture(c *procs.Cluster, prefix string) *fixture {
	f, cli, group := &fixture{cluster: c, prefix: prefix}, c.CLI(), prefix+"-orders"
	cli.MustRun("group", "set", prefix+"-rules", "--partitions", "3", "--require", "ssd", "--return-delay", "30s", "--max-moves", "7")
	cli.MustRun("group", "resize", prefix+"-rules", "6")
	cli.MustRun("freeze", prefix+"-rules")
	cli.MustRun("once", prefix+"-job", "first", "--", "true")
	f.holder = cli.Start("lock", prefix+"-held", "--", "sh", "-c", "echo started; exec sleep 600")
	f.workers = []*procs.Worker{cli.StartWorker(group, "active", "--partitions", "4"), cli.StartWorker(group, "drained", "--partitions", "4")}
	runOldSDK(c, "checkpoint", prefix+"-checkpoint", "saved in the "+prefix)
	f.holder.WaitForOutput("started")
	procs.WaitForBalance(c.T, 4, f.workers...)
	cli.MustRun("drain", group, "drained")
	procs.WaitForBalance(c.T, 4, f.workers[0])
	f.groups, f.history, f.owners, f.locks = f.listGroups(), f.listHistory(), f.listOwners(), f.listLocks()
	return f
}

func (f *fixture) listGroups() string {
	return f.cluster.CLI().MustRun("groups", f.prefix+"-rules", "--mode", "fenced", "--json")
}

func (f *fixture) listHistory() string {
	cli := f.cluster.CLI()
	return cli.MustRun("history", f.prefix+"-checkpoint#0", "--mode", "fenced", "--json") + cli.MustRun("history", f.prefix+"-job", "--json")
}

func (f *fixture) listOwners() string {
	return f.cluster.CLI().MustRun("owners", f.prefix+"-orders", "--mode", "fenced", "--json")
}

func (f *fixture) listLocks() string {
	return f.cluster.CLI().MustRun("locks", f.prefix+"-held", "--json")
}

func (f *fixture) assertEqual(subject, expected, actual string) {
	f.cluster.T.Helper()
	if diff := cmp.Diff(expected, actual); diff != "" {
		f.cluster.T.Errorf("%s fixture: %s (-expected +actual):\n%s", f.prefix, subject, diff)
	}
}

// assertLeasesKept requires the same holders and epochs, at the core and at the holders.
func (f *fixture) assertLeasesKept() {
	f.assertEqual("owners", f.owners, f.listOwners())
	f.assertEqual("locks", f.locks, f.listLocks())
	isLost := func(e procs.Event) bool { return e.Event == "lost" }
	if active := f.workers[0]; !f.holder.IsRunning() || !active.IsRunning() || len(active.ListHeld()) != 4 || slices.ContainsFunc(active.ListEvents(), isLost) {
		f.cluster.T.Errorf("%s fixture: a lease ended; lock holder running: %v; worker events: %+v", f.prefix, f.holder.IsRunning(), active.ListEvents())
	}
}

// assertDataKept checks the state that outlives sessions. It changes the history
// and the checkpoint, so call it once for each copy of the ledger.
func (f *fixture) assertDataKept() {
	c, cli := f.cluster, f.cluster.CLI()
	f.assertEqual("groups", f.groups, f.listGroups())
	f.assertEqual("history", f.history, f.listHistory())
	f.assertEqual("checkpoint", "saved in the "+f.prefix, runOldSDK(c, "checkpoint", f.prefix+"-checkpoint", "replaced"))
	f.assertEqual("output for a recorded once key", "", cli.MustRun("once", f.prefix+"-job", "first", "--", "echo", "ran"))
	f.assertEqual("output for a new once key", "ran\n", cli.MustRun("once", f.prefix+"-job", "second", "--", "echo", "ran"))
	var workers []struct{ Name, State string }
	procs.WaitUntil(c.T, "both workers to be listed", func() error {
		requireNoError(c.T, cli.RunJSON(&workers, "workers", f.prefix+"-orders", "--mode", "fenced"))
		if len(workers) != 2 {
			return fmt.Errorf("the workers are %v", workers)
		}
		return nil
	})
	slices.SortFunc(workers, func(a, b struct{ Name, State string }) int { return strings.Compare(a.Name, b.Name) })
	f.assertEqual("worker states", "[{active active} {drained drained}]", fmt.Sprint(workers))
}
