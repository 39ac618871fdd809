package placement

import (
	"context"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
)

func TestRemovedNameIsRevokedAndStartsEmptyWhenAddedAgain(t *testing.T) {
	runInBothModes(t, client.Group{Named: true}, func(f *fleet) {
		ctx := f.T.Context()
		f.startWorker("a", func(ctx context.Context, g *grant) error {
			<-ctx.Done()
			time.Sleep(time.Second)
			return g.Save([]byte("final"))
		})
		f.addNames("42", "acme")
		router, first, other := f.newRouter(), f.waitForGrant(10*time.Second, "a", "42"), f.waitForGrant(time.Second, "a", "acme")
		f.RequireNoError(first.Save([]byte("cursor")))
		f.WaitUntil("the router to locate 42", time.Second, func() bool { return router.Locate("42").Address == "a:80" })

		// The name is added again while its handler is still finishing.
		f.RequireNoError(getError(f.admin.RemovePartitions(ctx, groupName, "42")))
		f.addNames("42")
		<-first.Holding().Done()
		f.expectError(context.Cause(first.ctx), client.ErrRevoked)
		if second := f.waitForGrant(5*time.Second, "a", "42"); second.name != "42" || len(second.Checkpoint()) > 0 {
			f.T.Errorf("%q has the checkpoint %q, expected 42 with none", second.name, second.Checkpoint())
		}

		changes, err := f.admin.SyncPartitions(ctx, groupName, []string{"acme", "0", "0"})
		f.RequireNoError(err)
		f.waitForGrant(5*time.Second, "a", "0")
		f.WaitUntil("the router to drop 42", 5*time.Second, func() bool { return router.Locate("42").Partition == -1 })
		if changes != (client.PartitionChanges{Added: 1, Removed: 1}) || other.ctx.Err() != nil {
			f.T.Errorf("the sync made %+v, and acme's context has %v; expected one of each, and no error", changes, other.ctx.Err())
		}
	})
}

func TestNamedPartitionFailsOverToStandbyWithCheckpoint(t *testing.T) {
	runInBothModes(t, client.Group{Named: true}, func(f *fleet) {
		workers := map[string]*worker{}
		for _, name := range []string{"a", "b", "c"} {
			workers[name] = f.startWorker(name, waitForRevoke)
		}
		f.addNames(listNames(6)...)
		f.waitForCounts(10*time.Second, map[string]int{"a": 2, "b": 2, "c": 2})
		router, held := f.newRouter(), f.listHeld()[0]
		f.RequireNoError(held.Save([]byte("cursor")))
		standby, err := held.Standby(f.T.Context())
		f.RequireNoError(err)
		if standby.Address != standby.Worker+":80" || standby != router.LocateStandby(held.name) {
			f.T.Fatalf("the owner sees the standby %+v, and the router %+v", standby, router.LocateStandby(held.name))
		}
		f.Net.Host(workers[held.worker].ip).Crash()
		if next := f.waitForGrant(defaultTTL+time.Second, standby.Worker, held.name); string(next.Checkpoint()) != "cursor" {
			f.T.Errorf("the standby got the checkpoint %q, expected cursor", next.Checkpoint())
		}
	})
}

// The new gossip leader may assign other indexes, and loads must still reach the right names.
func TestTolerantNamedGroupKeepsClaimsAndLoadsAcrossSuccession(t *testing.T) {
	runFleet(t, sim.Options{Edges: 3}, client.Group{Named: true}, func(f *fleet) {
		f.startWorker("a", func(ctx context.Context, g *grant) error {
			f.RequireNoError(g.ReportLoad(float64(len(g.name))))
			return waitForRevoke(ctx, g)
		})
		f.addNames("removed", "x", "yyy")
		f.waitForCounts(10*time.Second, map[string]int{"a": 3})
		f.RequireNoError(getError(f.admin.RemovePartitions(f.T.Context(), groupName, "removed")))
		f.waitForCounts(time.Second, map[string]int{"a": 2})
		time.Sleep(2 * time.Second)
		f.KillEdge(0)
		time.Sleep(20 * time.Second)
		if loads := f.listLoads(); len(loads) != 2 || loads["x"] != 1 || loads["yyy"] != 3 || len(f.listGrants()) != 3 || len(f.listHeld()) != 2 {
			f.T.Errorf("the loads are %v after %d grants, expected x:1 and yyy:3 after 3", loads, len(f.listGrants()))
		}
	})
}
