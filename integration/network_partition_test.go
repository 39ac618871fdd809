package integration

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// listSiteHosts returns the IPs of the given edges and of the clients with the same indexes.
func listSiteHosts(edges ...int) (ips []string) {
	for _, i := range edges {
		ips = append(ips, sim.EdgeIP(i), sim.ClientIP(i))
	}
	return ips
}

func listWorkerNames(edges ...int) (names []string) {
	for _, i := range edges {
		names = append(names, fmt.Sprint("w", i+1))
	}
	return names
}

func holdNoPartitions(pool *sim.WorkerPool, workers ...string) bool {
	counts := pool.CountPartitions()
	return !slices.ContainsFunc(workers, func(w string) bool { return counts[w] > 0 })
}

func hasOneGossipLeader(c *sim.Cluster) bool {
	leaderIDs := map[string]bool{}
	for _, e := range c.Edges {
		if e != nil {
			gossipLeader, _ := e.Doyen()
			leaderIDs[gossipLeader.ID] = true
		}
	}
	return len(leaderIDs) == 1 && !leaderIDs[""]
}

func TestTenMinuteNetworkPartitionConvergesInEveryMode(t *testing.T) {
	for name, sides := range map[string][2][]int{
		"doyen on the larger side":  {{0, 1, 2}, {3, 4}},
		"doyen on the smaller side": {{2, 3, 4}, {0, 1}},
	} {
		t.Run(name, func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: 3, Edges: 5}, func(c *sim.Cluster) { partitionAndHeal(c, sides[0], sides[1]) })
		})
	}
}

func partitionAndHeal(c *sim.Cluster, majority, minority []int) {
	t := c.T
	fenced := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 20})
	tolerant := c.NewTolerantWorkerPool(client.Group{Name: "caches", Partitions: 20})
	withQuorum := c.NewTolerantWorkerPool(client.Group{Name: "sweeps", Partitions: 20, Quorum: 3})
	workerNames := listWorkerNames(0, 1, 2, 3, 4)
	for i, name := range workerNames {
		cl := c.NewClient(i, client.Config{}, i)
		for _, pool := range []*sim.WorkerPool{fenced, tolerant, withQuorum} {
			pool.StartWorker(cl, client.Worker{Name: name}, func(ctx context.Context, _ int, _ func() []byte, save func([]byte) error) error {
				_ = save([]byte(name))
				<-ctx.Done()
				return nil
			})
		}
	}
	for _, pool := range []*sim.WorkerPool{fenced, tolerant, withQuorum} {
		pool.WaitForBalance(15*time.Second, workerNames...)
	}
	time.Sleep(5 * time.Second)
	before := tolerant.ListHeld()

	c.Net.Partition(append(listSiteHosts(majority...), sim.ListAddresses(3, sim.CoreIP)...), listSiteHosts(minority...))
	fenced.WaitForBalance(10*time.Second, listWorkerNames(majority...)...)
	tolerant.WaitForBalance(15*time.Second, listWorkerNames(majority...)...)
	tolerant.WaitForBalance(15*time.Second, listWorkerNames(minority...)...)
	withQuorum.WaitForBalance(15*time.Second, listWorkerNames(majority...)...)
	time.Sleep(10 * time.Minute)
	if !holdNoPartitions(fenced, listWorkerNames(minority...)...) || !holdNoPartitions(withQuorum, listWorkerNames(minority...)...) {
		t.Fatalf("the smaller side holds %v of the fenced group and %v of the one with a quorum", fenced.CountPartitions(), withQuorum.CountPartitions())
	}
	heldDuringPartition := tolerant.ListHeld()

	c.Net.Heal()
	c.WaitUntil("one doyen", 10*time.Second, func() bool { return hasOneGossipLeader(c) })
	for _, pool := range []*sim.WorkerPool{fenced, tolerant, withQuorum} {
		pool.WaitForBalance(20*time.Second, workerNames...)
	}
	time.Sleep(30 * time.Second)
	for p, holders := range tolerant.ListHeld() {
		if len(holders) != 1 || holders[0].Claim != before[p][0].Claim {
			t.Errorf("partition %d is held as %v, and before the split as %v", p, holders, before[p])
		}
	}
	assertMergeReports(c, tolerant, heldDuringPartition, workerNames)
	for _, w := range workerNames {
		if reports := withQuorum.ListMerges(w); len(reports) > 0 {
			t.Errorf("%s received merge reports in the group with a quorum: %v", w, reports)
		}
	}
}

// assertMergeReports compares the merge reports with the ownerships that the handlers
// recorded.
func assertMergeReports(c *sim.Cluster, pool *sim.WorkerPool, heldDuringPartition map[int][]sim.Ownership, workers []string) {
	t := c.T
	ended := map[string]sim.Ownership{}
	for _, ownership := range pool.ListOwnerships() {
		ended[ownership.Claim] = ownership
	}
	reports := 0
	for _, w := range workers {
		for _, m := range pool.ListMerges(w) {
			reports++
			older, newer := heldDuringPartition[m.Partition][0], ended[heldDuringPartition[m.Partition][1].Claim]
			own, other := older, newer
			if !m.Kept {
				own, other = newer, older
			}
			if own.Worker != w || m.Claim != own.Claim || m.Other != other.Worker || m.OtherClaim != other.Claim ||
				string(m.LoserCheckpoint) != newer.Worker || !newer.Lost || (m.Overlap-newer.EndTime.Sub(newer.StartTime)).Abs() > 100*time.Millisecond {
				t.Errorf("%s received the report %+v; the holders were %+v and %+v", w, m, older, newer)
			}
		}
	}
	listed, err := c.NewGatewayClient(4).ListOverlaps(t.Context(), &pb.ListOverlapsRequest{Group: "caches"})
	c.RequireNoError(err)
	if reports != 2*len(heldDuringPartition) || len(listed.Overlaps) != len(heldDuringPartition) {
		t.Errorf("%d partitions overlapped; the holders got %d reports and the doyen lists %d", len(heldDuringPartition), reports, len(listed.Overlaps))
	}
}

func TestTolerantGroupsNeedNoCore(t *testing.T) {
	for name, cores := range map[string]int{"none configured": 0, "the core is down": 1} {
		t.Run(name, func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: cores, Edges: 3}, func(c *sim.Cluster) {
				expected := client.ErrNoCore
				if cores > 0 {
					c.KillCore(0)
					expected = client.ErrUnavailable
				}
				pool := c.NewTolerantWorkerPool(client.Group{Name: "caches", Partitions: 12})
				startWorkers(c, pool, 3)
				owners, err := c.NewGatewayClient(2).ListOwners(c.T.Context(), &pb.ListOwnersRequest{Group: "caches"})
				c.RequireNoError(err)
				for _, o := range owners.Owners {
					if o.Epoch != 0 || o.Claim == "" {
						c.T.Errorf("a claim is listed as %v", o)
					}
				}
				c.RequireNoError(c.Edges[1].Ready())
				// A fenced group never falls back to tolerant mode.
				fenced := c.NewWorkerPool(client.Group{Name: "caches", Partitions: 12})
				expectError(c, fenced.StartWorker(c.NewClient(5, client.Config{}, 0), client.Worker{Name: "f"}, nil).Wait(), expected)
			})
		})
	}
}

func TestGossipLeaderFailoverKeepsClaimsCheckpointsAndRules(t *testing.T) {
	sim.Run(t, sim.Options{Edges: 4}, func(c *sim.Cluster) {
		pool := c.NewTolerantWorkerPool(client.Group{Name: "caches", Partitions: 12, Quorum: 3})
		var resumed atomic.Int32
		var workers []*sim.Worker
		for i, name := range listWorkerNames(0, 1, 2) {
			workers = append(workers, pool.StartWorker(c.NewClient(i, client.Config{}, i), client.Worker{Name: name},
				func(ctx context.Context, p int, checkpoint func() []byte, save func([]byte) error) error {
					if string(checkpoint()) == fmt.Sprint("saved ", p) {
						resumed.Add(1)
					}
					_ = save(fmt.Append(nil, "saved ", p))
					<-ctx.Done()
					return nil
				}))
		}
		pool.WaitForBalance(10*time.Second, "w1", "w2", "w3")
		_, err := c.NewGatewayClient(1).SetGroup(c.T.Context(), &pb.SetGroupRequest{Group: "caches", Frozen: new(true)})
		c.RequireNoError(err)
		time.Sleep(3 * time.Second)
		assertNoReassignment(c, pool, func() { c.KillEdge(0) })

		groups, err := c.NewGatewayClient(3).ListGroups(c.T.Context(), new(pb.ListGroupsRequest))
		c.RequireNoError(err)
		if g := groups.Groups[0].Group; !g.Frozen || g.Spec.GetQuorum() != 3 {
			c.T.Errorf("the successor rebuilt the group as %v", g)
		}
		c.RequireNoError(workers[2].Stop())
		pool.WaitForBalance(time.Second, "w1", "w2")
		if resumed.Load() != 4 {
			c.T.Errorf("%d of 4 partitions came with their checkpoints", resumed.Load())
		}
	})
}

func TestPartiallyConnectedEdgeCausesNoReassignment(t *testing.T) {
	for name, impaired := range map[string]int{"a young edge": 3, "the oldest edge": 0} {
		t.Run(name, func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: 1, Edges: 5}, func(c *sim.Cluster) {
				fenced, tolerant := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 20}), c.NewTolerantWorkerPool(client.Group{Name: "caches", Partitions: 20})
				startWorkers(c, fenced, 5)
				startWorkers(c, tolerant, 5)
				time.Sleep(3 * time.Second)
				assertNoReassignment(c, fenced, func() {
					assertNoReassignment(c, tolerant, func() {
						var others []string
						for i := range c.Edges {
							if i != impaired && i != 2 {
								others = append(others, sim.EdgeIP(i))
							}
						}
						c.Net.Partition([]string{sim.EdgeIP(impaired)}, others)
						time.Sleep(10 * time.Minute)
						if !hasOneGossipLeader(c) {
							c.T.Error("the edges have different gossip leaders")
						}
						c.Net.Heal()
					})
				})
			})
		})
	}
}

func TestOneWayPartitionFromGossipLeaderKeepsFencedOwners(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 3}, func(c *sim.Cluster) {
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 12})
		startWorkers(c, pool, 3)
		assertNoReassignment(c, pool, func() {
			c.Net.Block(sim.EdgeIP(0), sim.EdgeIP(1))
			time.Sleep(2 * time.Minute)
			c.Net.Heal()
		})
		if !hasOneGossipLeader(c) {
			c.T.Error("the edges have different gossip leaders")
		}
	})
}

func TestTwoGossipLeadersCauseNoFencedReassignment(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 4}, func(c *sim.Cluster) {
		c.Net.Partition(sim.ListAddresses(2, sim.EdgeIP), []string{sim.EdgeIP(2), sim.EdgeIP(3)})
		c.WaitUntil("two doyens", 10*time.Second, func() bool { return c.Edges[0].Self().Doyen && c.Edges[2].Self().Doyen })
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 24})
		startWorkers(c, pool, 4)
		assertNoReassignment(c, pool, func() {})
		if n := len(pool.ListOwnerships()); n != 24 {
			c.T.Errorf("24 partitions took %d grants", n)
		}
	})
}

func TestAnotherEdgePlansWhenGossipLeaderCannotReachCore(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 3}, func(c *sim.Cluster) {
		c.Net.Partition([]string{sim.EdgeIP(0)}, []string{sim.CoreIP(0)})
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 8})
		pool.StartWorker(c.NewClient(0, client.Config{}, 1), client.Worker{Name: "w1"}, nil)
		pool.WaitForBalance(10*time.Second, "w1")
	})
}

func TestLeadRunsOnGossipLeaderSubjectToQuorum(t *testing.T) {
	sim.Run(t, sim.Options{Edges: 5}, func(c *sim.Cluster) {
		var plain, withQuorum [5]atomic.Bool
		ctx, stop := context.WithCancel(c.T.Context())
		defer stop()
		for i, node := range c.Edges {
			for flag, options := range map[*atomic.Bool][]edge.LeadOption{&plain[i]: nil, &withQuorum[i]: {edge.WithQuorum(3)}} {
				c.Go(func() {
					_ = node.Lead(ctx, func(ctx context.Context) error {
						flag.Store(true)
						defer flag.Store(false)
						<-ctx.Done()
						return ctx.Err()
					}, options...)
				})
			}
		}
		matchLeaders := func(expectedPlain, expectedWithQuorum string) func() bool {
			return func() bool {
				var p, g string
				for i := range plain {
					if plain[i].Load() {
						p += fmt.Sprint(i + 1)
					}
					if withQuorum[i].Load() {
						g += fmt.Sprint(i + 1)
					}
				}
				return p == expectedPlain && g == expectedWithQuorum
			}
		}
		c.WaitUntil("the oldest to lead", 3*time.Second, matchLeaders("1", "1"))
		c.Net.Partition(listSiteHosts(0, 1), listSiteHosts(2, 3, 4))
		c.WaitUntil("each side to have a doyen, and the larger the quorum", 5*time.Second, matchLeaders("13", "3"))
		c.Net.Heal()
		c.WaitUntil("the oldest to lead alone", 10*time.Second, matchLeaders("1", "1"))
		c.RequireNoError(c.Edges[0].Close())
		if plain[0].Load() {
			c.T.Error("Close returned while its Lead was still working")
		}
		c.WaitUntil("the next oldest to lead", time.Second, matchLeaders("2", "2"))
	})
}
