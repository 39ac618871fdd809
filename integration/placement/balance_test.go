package placement

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/resource"
)

const (
	skewedPartitionCount = 48
	// settlingTime is how long after a change of load the authority still corrects a small imbalance.
	settlingTime = 4 * time.Minute
)

// skewedLoad has three workers whose partitions report a load of 10, with noise. Those of one
// residue modulo 3, which placement by count puts on one worker, report 30.
type skewedLoad struct {
	*fleet
	heavyResidue atomic.Int64
}

func startSkewedLoad(f *fleet, noise float64) *skewedLoad {
	s := &skewedLoad{fleet: f}
	for _, name := range []string{"a", "b", "c"} {
		f.startWorker(name, func(ctx context.Context, g *grant) error {
			for random := rand.New(rand.NewPCG(uint64(getPartitionIndex(g)), 0)); ; {
				_ = g.ReportLoad(s.getLoad(g) * (1 + noise*(2*random.Float64()-1))) // it fails only after the lease has ended
				if !leasetime.Sleep(ctx, time.Second) {
					return nil
				}
			}
		})
	}
	s.waitForEvenLoad()
	return s
}

func getPartitionIndex(g *grant) int {
	_, text, _ := resource.Split(g.Resource())
	index, _ := strconv.Atoi(text)
	return index
}

func (s *skewedLoad) getLoad(g *grant) float64 {
	if int64(getPartitionIndex(g)%3) == s.heavyResidue.Load() {
		return 30
	}
	return 10
}

// waitForEvenLoad also waits for the hand-offs of any second plan.
func (s *skewedLoad) waitForEvenLoad() {
	s.T.Helper()
	s.WaitUntil("the busiest worker to be within 1.1 times the mean", time.Minute, func() bool {
		loads, held := map[string]float64{}, s.listHeld()
		for _, g := range held {
			loads[g.worker] += s.getLoad(g)
		}
		return len(held) == skewedPartitionCount && slices.Max(slices.Collect(maps.Values(loads))) <= 1.1*(16*30+32*10)/3
	})
	time.Sleep(15 * time.Second)
}

// listLoggedCommands stops the first core, and returns the commands in its Raft log. Renewals are not commands.
func (f *fleet) listLoggedCommands() (commands []*pb.Command, times []time.Time) {
	f.RequireNoError(f.Cores[0].Close()) // moves the journal's entries to raft.db
	f.KillCore(0)
	store, err := raftboltdb.NewBoltStore(filepath.Join(f.CoreDir(0), "raft.db"))
	f.RequireNoError(err)
	defer store.Close()
	index, err := store.FirstIndex()
	f.RequireNoError(err)
	for record := new(raft.Log); store.GetLog(index, record) == nil; index++ {
		entry := new(pb.Entry)
		if record.Type == raft.LogCommand {
			f.RequireNoError(entry.UnmarshalVT(record.Data))
		}
		for _, command := range entry.Commands {
			commands, times = append(commands, command), append(times, time.Unix(0, entry.Time))
		}
	}
	return commands, times
}

func TestSteadyReportsAddNothingToRaftLogWithTwoGossipLeaders(t *testing.T) {
	runFleet(t, sim.Options{Cores: 1, Edges: 2}, client.Group{Partitions: skewedPartitionCount}, func(f *fleet) {
		f.Net.Partition([]string{sim.EdgeIP(0)}, []string{sim.EdgeIP(1)})
		hasTwoLeaders := func() bool { return f.Edges[0].Self().Doyen && f.Edges[1].Self().Doyen }
		f.WaitUntil("two gossip leaders", 30*time.Second, hasTwoLeaders)
		s := startSkewedLoad(f, 0.25)
		s.heavyResidue.Store(1)
		s.waitForEvenLoad()
		time.Sleep(settlingTime)
		steadyStart := time.Now()
		f.expectNoGrants(time.Minute)
		if moveCount := len(f.listGrants()) - skewedPartitionCount; moveCount >= skewedPartitionCount || !hasTwoLeaders() {
			f.T.Errorf("%d moves for two loads, expected fewer than one for each partition; two gossip leaders: %v", moveCount, hasTwoLeaders())
		}
		commands, times := f.listLoggedCommands()
		commitCount, planCounts := 0, map[uint64]int{}
		for i, command := range commands {
			if command.GetReportLoad() != nil || times[i].After(steadyStart) {
				f.T.Errorf("the log has %v, %v into the steady minute", command, times[i].Sub(steadyStart))
			}
			if command.GetSetCosts() != nil {
				commitCount++
			}
			if plan := command.GetPlan(); plan != nil {
				planCounts[plan.Generation]++
			}
		}
		if commitCount < 2 || slices.Max(slices.Collect(maps.Values(planCounts))) < 2 {
			f.T.Errorf("the log has %d commits of costs and these plans by generation: %v; expected both leaders to plan both loads", commitCount, planCounts)
		}
	})
}

func TestLoadBalanceSurvivesChangeOfAuthorityWithoutMoves(t *testing.T) {
	for name, options := range map[string]sim.Options{"fenced": {Cores: 3, Edges: 2}, "tolerant": {Edges: 2}} {
		t.Run(name, func(t *testing.T) {
			runFleet(t, options, client.Group{Partitions: skewedPartitionCount}, func(f *fleet) {
				s := startSkewedLoad(f, 0) // with noise, a correction while settling could coincide with the change
				if f.isTolerant {
					f.KillEdge(0)
				} else {
					f.KillCore(f.FindCoreLeader())
				}
				f.expectNoGrants(30 * time.Second)
				s.heavyResidue.Store(1)
				s.waitForEvenLoad()
			})
		})
	}
}

func TestListingsPreviewAndExplainShowLoadAndHotPartition(t *testing.T) {
	runInBothModes(t, client.Group{Named: true}, func(f *fleet) {
		ctx, gateway := f.T.Context(), f.NewGatewayClient(1)
		for _, name := range []string{"a", "b"} {
			f.startWorker(name, func(ctx context.Context, g *grant) error {
				f.RequireNoError(g.ReportLoad(map[bool]float64{false: 2, true: 64}[g.name == "hot"]))
				return waitForRevoke(ctx, g)
			})
		}
		f.addNames("removed", "hot", "x", "y", "z")
		f.RequireNoError(getError(f.admin.RemovePartitions(ctx, groupName, "removed")))
		f.WaitUntil("the hot partition to have a worker to itself", 30*time.Second, func() bool {
			response, err := gateway.ListWorkers(ctx, &pb.ListWorkersRequest{Group: groupName})
			f.RequireNoError(err)
			loads := []float64{}
			for _, worker := range response.Workers {
				loads = append(loads, worker.Load)
			}
			return slices.Equal(slices.Sorted(slices.Values(loads)), []float64{6, 64})
		})

		groups, err := gateway.ListGroups(ctx, new(pb.ListGroupsRequest))
		f.RequireNoError(err)
		explanation, err := gateway.Explain(ctx, &pb.ExplainRequest{Resource: formatResource("hot")})
		f.RequireNoError(err)
		if groups.Groups[0].Load != 70 || explanation.CauseCode != pb.Cause_CAUSE_TOO_HOT || explanation.Partition.Load != 64 {
			f.T.Errorf("the groups are %v and the explanation is %v", groups, explanation)
		}
		preview, err := gateway.PreviewPlan(ctx, &pb.PreviewPlanRequest{Group: groupName, Remove: []string{explanation.Holder}})
		f.RequireNoError(err)
		if preview.Moving != 1 || preview.Unowned != 0 || preview.Moves[0].Name != "hot" || preview.Moves[0].Load != 64 ||
			max(preview.Shares[0].LoadAfter, preview.Shares[1].LoadAfter) != 70 {
			f.T.Errorf("the preview without %s is %v", explanation.Holder, preview)
		}
		preview, err = gateway.PreviewPlan(ctx, &pb.PreviewPlanRequest{Group: groupName})
		f.RequireNoError(err)
		if preview.Moving != 0 || len(preview.TooHot) != 1 || preview.TooHot[0].Name != "hot" {
			f.T.Errorf("the preview is %v", preview)
		}

		f.RequireNoError(f.admin.PinPartition(ctx, formatResource("x"), explanation.Holder))
		f.waitForGrant(5*time.Second, explanation.Holder, "x")
		explanation, err = gateway.Explain(ctx, &pb.ExplainRequest{Resource: formatResource("x")})
		f.RequireNoError(err)
		if !strings.Contains(explanation.Cause, "pinned") {
			f.T.Errorf("the explanation of a pinned partition is %v", explanation)
		}
	})
}

func TestSmallGroupsSpreadOverWorkersThatStartInTurn(t *testing.T) {
	const groupCount = 60
	runInBothModes(t, client.Group{}, func(f *fleet) {
		stopFunctions := map[string]context.CancelFunc{}
		startWorker := func(name, revision string) {
			ctx, cancel := context.WithCancel(context.Background())
			stopFunctions[name] = cancel
			cl := f.NewClient(len(stopFunctions), client.Config{Name: name}, 1)
			for i := range groupCount {
				group := client.Group{Name: fmt.Sprint("g", i), Partitions: 1, Worker: client.Worker{Name: name, Revision: revision}}
				f.Go(func() { // the counts below show a worker that has failed
					if f.isTolerant {
						_ = cl.WorkTolerant(ctx, group, func(ctx context.Context, c *client.Claim) error {
							return waitForRevoke(ctx, f.recordGrant(&grant{partition: c, worker: name}))
						})
						return
					}
					_ = cl.Work(ctx, group, func(ctx context.Context, p *client.Partition) error {
						return waitForRevoke(ctx, f.recordGrant(&grant{partition: p, worker: name, epoch: p.Epoch()}))
					})
				})
			}
		}
		expectGrantCount := func(expected int) {
			time.Sleep(2 * time.Second)
			if actual := len(f.listGrants()); actual != expected {
				f.T.Errorf("%d grants in all, expected %d", actual, expected)
			}
		}
		expected := map[string]int{}
		for _, name := range []string{"a", "b", "c"} {
			startWorker(name, "1")
			expected[name] = 0
			for running := range expected {
				expected[running] = groupCount / len(expected)
			}
			f.waitForCounts(15*time.Second, expected)
		}
		expectGrantCount(60 + 30 + 20)

		for _, name := range []string{"a", "b", "c"} { // a rolling deploy
			startWorker(name+"2", "2")
			time.Sleep(2 * time.Second)
			stopFunctions[name]()
			expected[name+"2"] = expected[name]
			delete(expected, name)
			f.waitForCounts(5*time.Second, expected)
		}
		expectGrantCount(60 + 30 + 20 + 60)
	})
}
