package membership

import (
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/edge/internal/election"
	"github.com/doyen/doyen/integration/simnet"
)

func TestEdgeWithoutOtherSeedsBootstrapsImmediately(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		alone := c.startEdge(1, withSeeds())
		if v := alone.getView(); !v.IsLeader || !v.Joined || v.IsSuccessor || v.Leadership != 1 || v.ContactCount != 1 || v.Self.Age != 1 {
			t.Errorf("with no seeds: %+v", v)
		}
		own := c.startEdge(2, withSeeds(2))
		c.waitUntil(10*time.Millisecond, "founding", func() bool { return own.getView().IsLeader && own.getView().Joined })
		c.waitUntil(time.Second, "settling", func() bool { return own.getView().Stable })
	})
}

func TestAgesAreAssignedInJoinOrder(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(3)
		e = append(e, c.startEdge(4, withSeeds(3), func(cfg *Config) { cfg.Zone = "west" }))
		c.waitForConvergence(100*time.Millisecond, e...)
		c.expectMembers(e[3], "e1*:up e2:up e3:up e4:up")
		for i, m := range e[1].getView().Members {
			if m.Age != election.Age(i+1) || m.LeaderName != "e1" {
				t.Errorf("member %d is %+v", i, m)
			}
		}
		if v := e[3].getView(); v.NextHop.ID != e[0].id || !v.Joined || e[0].getView().Members[3].Zone != "west" || e[0].getView().ContactCount != 4 {
			t.Errorf("the joining edge sees %+v and the leader %+v", v, e[0].getView())
		}
		c.expectEvents(e[1], Joined, "e2", "e3", "e4")
	})
}

func TestConcurrentStartFormsOneCluster(t *testing.T) {
	for name, choose := range map[string]func(i int) func(*Config){
		"three shared seeds":    func(int) func(*Config) { return withSeeds(1, 2, 3) },
		"each knowing the next": func(i int) func(*Config) { return withSeeds(i%20 + 1) },
	} {
		t.Run(name, func(t *testing.T) {
			runSimulation(t, func(c *cluster) {
				for i := 1; i <= 20; i++ {
					c.startEdge(i, choose(i))
				}
				t.Log(c.waitForConvergence(30*time.Second, c.edges...))
				members := c.edges[0].getView().Members
				if !members[0].IsLeader || len(slices.CompactFunc(slices.Clone(members), func(a, b Member) bool { return a.Age == b.Age })) != 20 {
					t.Errorf("members: %+v", members)
				}
			})
		})
	}
}

func TestLeaderFailureElectsNextOldest(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(8)
		e[0].kill()
		c.waitForLeader(500*time.Millisecond, e[1], e[1:]...)
		if v := e[1].getView(); !v.IsLeader || !v.IsSuccessor || v.Leadership != 1 {
			t.Errorf("the successor sees %+v", v)
		}
		c.waitForConvergence(time.Second, e[1:]...)
		c.net.Isolate(e[1].ip)
		c.waitForLeader(2*time.Second, e[2], e[2:]...)
		c.waitForConvergence(time.Second, e[2:]...)
		c.expectEvents(e[7], LeaderChanged, "e1", "e2", "e3")
		c.expectEvents(e[7], Failed, "e1", "e2")
		c.expectEvents(e[7], Merged)
	})
}

func TestLeaveIsDistinguishedFromFailure(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(5)
		e[3].leave(t)
		e[4].kill()
		c.waitForConvergence(5*time.Second, e[:3]...)
		e[0].leave(t)
		c.waitForConvergence(100*time.Millisecond, e[1:3]...)
		c.expectMembers(e[2], "e1:left e2*:up e3:up e4:left e5:failed")
		c.expectEvents(e[2], Left, "e4", "e1")
		c.expectEvents(e[2], Failed, "e5")
		if v := e[0].getView(); v.IsLeader || v.Self.Status != election.Left {
			t.Errorf("after leaving: %+v", v)
		}
		time.Sleep(leftRetention + time.Second)
		c.expectMembers(e[2], "e2*:up e3:up e5:failed")
	})
}

func TestConcurrentLeaveOfAllMembersSucceeds(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		var all sync.WaitGroup
		for _, e := range c.formCluster(6) {
			all.Go(func() { e.leave(t) })
		}
		all.Wait()
	})
}

func TestFailedMemberKeepsAgeOnRejoin(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(3)
		c.net.Isolate(e[1].ip)
		c.waitForConvergence(5*time.Second, e[0], e[2])
		c.net.Heal()
		c.waitForConvergence(5*time.Second, e...)
		c.expectMembers(e[2], "e1*:up e2:up e3:up")
		c.expectEvents(e[2], Returned, "e2")
	})
}

func TestNoLeadEdgeIsNeverElected(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		first := c.startEdge(1, withNoLead)
		time.Sleep(10 * time.Second)
		c.expectMembers(first, "e1:joining")
		second := c.startEdge(2)
		c.waitForConvergence(5*time.Second, first, second)
		third := c.startEdge(3)
		c.waitForConvergence(time.Second, first, second, third)
		second.kill()
		c.waitForConvergence(time.Second, first, third)
		c.expectMembers(first, "e2:failed e1:up e3*:up")
		third.kill()
		time.Sleep(10 * time.Second)
		if v := first.getView(); v.Leader.ID != "" || v.Leadership != 0 || v.Converged {
			t.Errorf("left alone, it sees %+v", v)
		}
		c.waitForConvergence(5*time.Second, first, c.startEdge(4))
	})
}

func TestRestartedEdgeIsYoungestAfterBootstrap(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(3, withSeeds(1, 2, 3))
		e[0].kill()
		c.net.Isolate(e[0].ip)
		again := c.startEdge(1, withSeeds(1, 2, 3))
		time.Sleep(time.Minute)
		if v := again.getView(); !v.IsLeader || v.Joined || v.JoinError == "" {
			t.Fatalf("cut off from its seeds, it sees %+v", v)
		}
		c.net.Heal()
		c.waitForConvergence(10*time.Second, again, e[1], e[2])
		time.Sleep(time.Second)
		c.expectMembers(again, "e2*:up e3:up e1:up")
		c.expectEvents(e[2], LeaderChanged, "e1", "e2")
		c.expectEvents(e[2], Merged, "e2")
	})
}

func TestRestartedFounderWithoutSeedsIsReadmitted(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(3)
		e[0].kill()
		again := c.startEdge(1, withSeeds())
		c.waitForConvergence(3*time.Second, again, e[1], e[2])
		time.Sleep(time.Second)
		c.expectMembers(again, "e2*:up e3:up e1:up")
	})
}

func TestRollingRestartWithSameNamesConverges(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(5, withSeeds(1, 2, 3))
		for _, other := range e[:4] {
			c.net.SetLink(other.ip, e[4].ip, simnet.Link{Delay: 50 * time.Millisecond, Jitter: 50 * time.Millisecond})
		}
		for i := range e {
			e[i].kill()
			e[i] = c.startEdge(i+1, withSeeds(1, 2, 3))
			time.Sleep(700 * time.Millisecond)
		}
		c.waitForConvergence(10*time.Second, e...)
		time.Sleep(time.Second)
		c.expectMembers(e[4], "e1*:up e2:up e3:up e4:up e5:up")
		if age := e[0].getView().Self.Age; age <= 5 {
			t.Errorf("a restarted edge has age %d", age)
		}
	})
}

func TestPlannerIsOldestEdgeWithCoreConnectivity(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(3)
		for _, step := range []struct{ reach, plan [3]bool }{
			{[3]bool{true, true, true}, [3]bool{true, false, false}},
			{[3]bool{false, true, true}, [3]bool{false, true, false}},
			{[3]bool{false, false, true}, [3]bool{false, false, true}},
			{},
		} {
			for i := range e {
				e[i].SetCoreReachable(step.reach[i])
			}
			c.waitUntil(100*time.Millisecond, "change of planner", func() bool {
				return [3]bool{e[0].getView().IsPlanner, e[1].getView().IsPlanner, e[2].getView().IsPlanner} == step.plan
			})
		}
	})
}

// All edges in a synctest bubble share one wall clock, so this varies Uptime, which membership reads:
// the younger edge's host has the larger value.
func TestLineagePriorityUsesElapsedTime(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		c.net.Host(formatIP(3)).Suspend(1000 * time.Hour)
		c.net.Partition([]string{formatIP(1), formatIP(2)}, []string{formatIP(3), formatIP(4), formatIP(5)})
		c.formCluster(2)
		time.Sleep(time.Second)
		younger := []*edge{c.startEdge(3, withSeeds())}
		for _, i := range []int{5, 4} {
			younger = append(younger, c.startEdge(i, withSeeds(1, 3)))
			c.waitForConvergence(5*time.Second, younger...)
		}
		c.net.Heal()
		c.waitForConvergence(15*time.Second, c.edges...)
		c.expectMembers(younger[0], "e1*:up e2:up e3:up e5:up e4:up")
	})
}

func TestWANProfileToleratesHighLatency(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		c.net.SetDefaultLink(simnet.Link{Delay: 150 * time.Millisecond, Jitter: 30 * time.Millisecond, Loss: 0.01})
		wan := func(cfg *Config) { cfg.Profile = " WAN" }
		e := []*edge{c.startEdge(1, wan), c.startEdge(2, wan), c.startEdge(3, wan)}
		c.waitForConvergence(20*time.Second, e...)
		time.Sleep(2 * time.Minute)
		c.expectNoLeaderChange(e...)
		e[0].kill()
		c.waitForConvergence(10*time.Second, e[1:]...)
	})
}
