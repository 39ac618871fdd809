package placement

import (
	"context"
	"maps"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// listLoads returns the smoothed load of each name, rounded to an integer.
func (f *fleet) listLoads() map[string]float64 {
	response, err := f.NewGatewayClient(1).ListOwners(f.T.Context(), &pb.ListOwnersRequest{Group: groupName})
	f.RequireNoError(err)
	loads := map[string]float64{}
	for _, owner := range response.Owners {
		loads[owner.Name] = math.Round(owner.Load)
	}
	return loads
}

func TestReportedLoadSpreadsHeavyPartitions(t *testing.T) {
	runInBothModes(t, client.Group{Named: true}, func(f *fleet) {
		isHeavy, loadsKnown := map[string]bool{}, make(chan struct{})
		getLoad := func(g *grant) float64 {
			if isHeavy[g.name] {
				return 50
			}
			return 1
		}
		for _, name := range []string{"a", "b", "c", "d"} {
			f.startWorker(name, func(ctx context.Context, g *grant) error {
				select {
				case <-loadsKnown:
					f.RequireNoError(g.ReportLoad(getLoad(g)))
				case <-ctx.Done():
				}
				return waitForRevoke(ctx, g)
			})
		}
		f.addNames(listNames(300)...)
		f.waitForCounts(15*time.Second, map[string]int{"a": 75, "b": 75, "c": 75, "d": 75})
		for _, g := range f.listHeld() { // all three start on one worker
			if g.worker == "a" && len(isHeavy) < 3 {
				isHeavy[g.name] = true
			}
		}
		close(loadsKnown)
		const meanLoad = (297 + 3*50) / 4.0
		elapsed := f.WaitUntil("the busiest worker to be within 1.1 times the mean", time.Minute, func() bool {
			loads, held := map[string]float64{}, f.listHeld()
			for _, g := range held {
				loads[g.worker] += getLoad(g)
			}
			return len(held) == 300 && slices.Max(slices.Collect(maps.Values(loads))) <= 1.1*meanLoad
		})
		if load := f.listLoads()[slices.Collect(maps.Keys(isHeavy))[0]]; load != 50 {
			f.T.Errorf("a heavy partition is listed with the load %v, expected 50", load)
		}
		time.Sleep(15 * time.Second)
		grantCount := len(f.listGrants())
		f.T.Logf("balanced after %v and %d moves", elapsed, grantCount-300)
		time.Sleep(time.Minute)
		if moveCount := len(f.listGrants()) - grantCount; moveCount > 0 {
			f.T.Errorf("%d partitions moved under a steady load, expected none", moveCount)
		}
	})
}

func TestWeightChangesWhileWorkerRuns(t *testing.T) {
	runInBothModes(t, client.Group{Partitions: 12}, func(f *fleet) {
		a := f.startWorker("a", waitForRevoke)
		f.startWorker("b", waitForRevoke)
		f.waitForCounts(10*time.Second, map[string]int{"a": 6, "b": 6})
		f.RequireNoError(a.SetWeight(groupName, 3))
		f.waitForCounts(5*time.Second, map[string]int{"a": 9, "b": 3})
		f.RequireNoError(f.admin.SetWorkerWeight(f.T.Context(), groupName, "b", 6))
		f.waitForCounts(5*time.Second, map[string]int{"a": 4, "b": 8})

		// Both weights outlive their sessions.
		f.RequireNoError(getError(f.admin.EvictWorker(f.T.Context(), groupName, "a")))
		f.waitForCounts(defaultTTL, map[string]int{"b": 12})
		f.waitForCounts(3*defaultTTL, map[string]int{"a": 4, "b": 8})
		f.RequireNoError(getError(f.admin.EvictWorker(f.T.Context(), groupName, "b")))
		f.waitForCounts(defaultTTL, map[string]int{"a": 12})
		f.waitForCounts(3*defaultTTL, map[string]int{"a": 4, "b": 8})
	})
}

func TestPinnedPartitionReturnsToRestartedWorker(t *testing.T) {
	runInBothModes(t, client.Group{Named: true}, func(f *fleet) {
		ctx := f.T.Context()
		f.startWorker("a", waitForRevoke)
		b := f.startWorker("b", waitForRevoke)
		f.addNames("x", "y")
		f.waitForCounts(10*time.Second, map[string]int{"a": 1, "b": 1})
		for _, name := range []string{"x", "y"} {
			f.RequireNoError(f.admin.PinPartition(ctx, formatResource(name), "b"))
		}
		f.waitForCounts(5*time.Second, map[string]int{"b": 2})
		f.expectError(f.admin.MovePartition(ctx, formatResource("x"), "a"), client.ErrPinned)

		f.RequireNoError(b.stop())
		f.waitForCounts(time.Second, map[string]int{"a": 2})
		f.startWorker("b", waitForRevoke)
		f.waitForCounts(5*time.Second, map[string]int{"b": 2})
		f.RequireNoError(f.admin.UnpinPartition(ctx, formatResource("x")))
		f.waitForGrant(5*time.Second, "a", "x")
	})
}
