package core

import (
	"fmt"
	"testing"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func TestBootstrapWaitsForEveryPeer(t *testing.T) {
	runSimulation(t, 3, func(t *testing.T, c *cluster) {
		c.requireNoError(c.cores[0].startNode())
		c.requireNoError(c.cores[1].startNode())
		time.Sleep(10 * time.Second)
		c.requireErrorContains(c.cores[0].Ready(), "waiting for peer 10.0.0.3:7400")
		c.requireNoError(c.cores[0].Healthy())
		c.startCores(c.cores[2])
		c.expectVoters(c.cores...)
		for _, core := range c.cores {
			for _, m := range c.listMembers(core).GetMembers() {
				if m.GetLeader() != (m.GetName() == c.waitForLeader().cfg.Name) {
					t.Errorf("%s reports %v", core.cfg.Name, m)
				}
			}
		}
	})
}

func TestPeerWithDifferentClusterNameIsRejected(t *testing.T) {
	runWithCluster(t, 1, func(t *testing.T, c *cluster) {
		otherClusterCore := c.addCores(1)[0]
		otherClusterCore.cfg.Cluster = "shop"
		c.requireNoError(otherClusterCore.startNode())
		time.Sleep(3 * time.Second)
		c.requireErrorContains(otherClusterCore.Ready(), `belongs to cluster "doyen", not "shop"`)
		c.expectVoters(c.cores[0])
	})
}

func TestClusterGrowsToFiveAndShrinksToOneOnline(t *testing.T) {
	runSimulation(t, 1, func(t *testing.T, c *cluster) {
		c.cores[0].cfg.Peers = nil
		c.startCores(c.cores[0])
		check := c.newClient().holdLease()
		for range 2 {
			c.startCores(c.addCores(2)...)
			c.expectVoters(c.cores...)
			check()
		}
		for len(c.cores) > 1 {
			// Remove a leader and a follower alternately.
			removed, entryCore := c.waitForLeader(), c.listFollowers()[0]
			if len(c.cores)%2 == 0 {
				removed, entryCore = entryCore, removed
			}
			c.requireNoError(c.removeCore(entryCore, removed.cfg.Name))
			check()
			c.waitUntil(3*time.Second, func() error { return checkErrorContains(removed.Ready(), "is not a member") })
			removed.closeNode()
			c.cores = append(c.listFollowers(), c.waitForLeader())
			c.expectVoters(c.cores...)
			check()
		}
		c.requireErrorContains(c.removeCore(c.cores[0], c.cores[0].cfg.Name), "only voter")
	})
}

func TestNewCoreIsPromotedOnlyAfterCatchingUp(t *testing.T) {
	runWithCluster(t, 1, func(t *testing.T, c *cluster) {
		client := c.newClient()
		joiner := c.addCores(1)[0]
		c.network.BlockPort(c.cores[0].ip, joiner.ip, 7401)
		c.requireNoError(joiner.startNode())
		c.requireDurationAtMost(50*time.Millisecond, "a grant", client.runWorkload(5*time.Second))
		if m := c.listMembers(c.cores[0]).GetMembers(); len(m) != 2 || m[1].GetVoter() || m[1].GetHealthy() {
			t.Fatalf("members are %v", m)
		}
		c.network.Heal()
		c.expectVoters(c.cores...)
	})
}

func TestRemovalWithoutHealthyMajorityIsRejected(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		leader, followers := c.waitForLeader(), c.listFollowers()
		dead, live := followers[0], followers[1]
		dead.killNode()
		c.requireErrorContains(c.removeCore(live, live.cfg.Name), "no majority: repair or remove "+dead.cfg.Name)
		if err := c.removeCore(live, "nobody"); errs.GetCode(err) != pb.Code_NOT_FOUND {
			t.Errorf("removing an unknown core: %v", err)
		}
		c.requireNoError(c.removeCore(live, " "+dead.cfg.Name+" "))

		// The removed core has not seen its removal, and must not rejoin with its old log.
		term := leader.getTerm()
		c.requireNoError(dead.startNode())
		time.Sleep(10 * time.Second)
		c.requireErrorContains(dead.Ready(), "is not a member")
		c.expectVoters(leader, live)
		if leader.getTerm() != term {
			t.Error("the removed core caused an election")
		}
	})
}

func TestWipedCoreReplacesMemberWithSameName(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		check := c.newClient().holdLease()
		for _, core := range c.cores {
			previous := core.self.ID
			core.wipeDirectory()
			c.startCores(core)
			c.expectVoters(c.cores...)
			check()
			if core.self.ID == previous {
				t.Fatal("a wiped core kept its id")
			}
		}
	})
}

func TestJoinWithNameOfRunningCoreIsRejected(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		duplicate := c.addCores(1)[0]
		duplicate.cfg.Name = "c2"
		c.requireNoError(duplicate.startNode())
		c.waitUntil(3*time.Second, func() error { return checkErrorContains(duplicate.Ready(), "choose another --name") })
		c.expectVoters(c.cores[:3]...)
	})
}

func TestWipedMajorityDoesNotBootstrapAgain(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		c.newClient().holdLease()
		remainingCore := c.cores[2]
		remainingCore.killNode()
		for _, core := range c.cores[:2] {
			core.wipeDirectory()
		}
		for _, core := range c.cores {
			c.requireNoError(core.startNode())
			time.Sleep(10 * time.Second)
			if leader := c.findLeader(); leader != nil {
				t.Fatalf("%s leads", leader.cfg.Name)
			}
		}
		for _, core := range c.cores[:2] {
			if last := core.peering.BuildStatus().GetLastIndex(); last != 0 {
				t.Errorf("%s holds %d entries", core.cfg.Name, last)
			}
		}
		if m := c.listMembers(remainingCore).GetMembers()[0]; m.GetHealthy() || m.GetProblem() != fmt.Sprintf("another core, %s, answers at 10.0.0.1:7400", c.cores[0].self.ID) {
			t.Errorf("the remaining core reports %v", m)
		}
	})
}

func TestCoresKeepIDsAfterAddressChange(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		check := c.newClient().holdLease()
		before := c.listMembers(c.cores[0]).GetMembers()
		for round, movedCores := range [][]*testCore{c.listFollowers()[:1], c.cores} {
			for i, core := range movedCores {
				core.killNode()
				core.ip = fmt.Sprintf("10.0.%d.%d", round+1, i+1)
			}
			c.updatePeerLists()
			c.startCores(movedCores...)
			check()
			c.expectVoters(c.cores...)
			for i, m := range c.listMembers(c.cores[0]).GetMembers() {
				if m.GetId() != before[i].GetId() {
					t.Errorf("%s became %s", before[i].GetId(), m.GetId())
				}
			}
		}
	})
}

func TestNewFormatWaitsForEveryCoreInAnyOrderOfUpgrade(t *testing.T) {
	for _, order := range [][]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
		t.Run(fmt.Sprint(order), func(t *testing.T) {
			runSimulation(t, 3, func(t *testing.T, c *cluster) {
				for _, core := range c.cores {
					core.cfg.format = 1
				}
				c.startCores(c.cores...)
				client := c.newClient()
				check := client.holdLease()
				restartWithFormat := func(i int, format, activeFormat uint32) {
					t.Helper()
					c.cores[i].closeNode()
					c.cores[i].cfg.format = format
					c.startCores(c.cores[i])
					client.runWorkload(2 * time.Second)
					check()
					if actual := c.listMembers(c.waitForLeader()).GetFormat(); actual != activeFormat {
						t.Fatalf("the leader uses format %d, expected %d", actual, activeFormat)
					}
				}
				restartWithFormat(order[0], 2, 1)
				restartWithFormat(order[1], 2, 1)
				restartWithFormat(order[0], 1, 1) // a downgrade is allowed until the last core is upgraded
				restartWithFormat(order[0], 2, 1)
				restartWithFormat(order[2], 2, 2)

				downgraded := c.cores[order[0]]
				downgraded.closeNode()
				downgraded.cfg.format = 1
				c.requireErrorContains(downgraded.startNode(), "is in a newer format")
				downgraded.wipeDirectory()
				c.requireNoError(downgraded.startNode())
				c.waitUntil(3*time.Second, func() error { return checkErrorContains(downgraded.Ready(), "upgrade it") })
				check()
			})
		})
	}
}

func TestDowngradedCoreIsDisabledByNewerFormatEntry(t *testing.T) {
	runSimulation(t, 3, func(t *testing.T, c *cluster) {
		laggingCore := c.cores[2]
		c.cores[0].cfg.format, c.cores[1].cfg.format, laggingCore.cfg.format = 2, 2, 1
		c.startCores(c.cores...)
		client := c.newClient()
		check := client.holdLease()
		laggingCore.closeNode()
		c.network.BlockPort(c.waitForLeader().ip, laggingCore.ip, 7401)
		laggingCore.cfg.format = 2
		c.requireNoError(laggingCore.startNode())
		client.runWorkload(2 * time.Second)
		laggingCore.closeNode()
		c.network.Heal()
		laggingCore.cfg.format = 1
		c.requireNoError(laggingCore.startNode())
		client.runWorkload(4 * time.Second)
		c.requireErrorContains(laggingCore.Healthy(), "upgrade this core")
		laggingCore.closeNode()
		laggingCore.cfg.format = 2
		c.startCores(laggingCore)
		check()
	})
}

func TestWipedBootstrapNodeRejoinsWithoutPeerList(t *testing.T) {
	for _, downtime := range []time.Duration{0, 3 * time.Second} {
		t.Run(fmt.Sprint("down for ", downtime), func(t *testing.T) {
			runWithCluster(t, 3, func(t *testing.T, c *cluster) {
				check := c.newClient().holdLease()
				bootstrapNode := c.cores[0]
				if downtime == 0 && bootstrapNode.Leading() { // The leader that must find it is idle, not newly elected.
					bootstrapNode.closeNode()
					c.startCores(bootstrapNode)
					time.Sleep(time.Second)
				}
				bootstrapNode.wipeDirectory()
				bootstrapNode.cfg.Peers = nil
				time.Sleep(downtime)
				c.startCores(bootstrapNode)
				c.expectVoters(c.cores...)
				check()
			})
		})
	}
}

func TestCoreWithUncommittedAdmissionJoinsUnderNextLeader(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		previous, others := c.waitForLeader(), c.listFollowers()
		joiner := c.addCores(1)[0]
		others[0].killNode()
		others[1].killNode()
		c.requireNoError(joiner.startNode())
		time.Sleep(5 * time.Second)
		if joiner.peering.BuildStatus().GetLastIndex() == 0 {
			t.Fatalf("the old leader alone should have admitted the joining core: %v", joiner.peering.BuildStatus())
		}
		previous.killNode()
		c.startCores(others...)
		c.startCores(previous)
		c.expectVoters(c.cores...)
	})
}
