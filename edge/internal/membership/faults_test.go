package membership

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestLongPartitionElectsLeaderPerSideAndHeals(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(5)
		small, large := []*edge{e[0], e[3]}, []*edge{e[1], e[2], e[4]}
		c.net.Partition(listIPs(small...), listIPs(large...))
		c.waitUntil(2*time.Second, "fall in contact", func() bool { return e[0].getView().ContactCount == 2 })
		c.waitForConvergence(5*time.Second, small...)
		c.waitForConvergence(5*time.Second, large...)
		time.Sleep(10 * time.Minute)
		c.expectMembers(e[3], "e1*:up e2:failed e3:failed e4:up e5:failed")
		c.expectMembers(e[4], "e1:failed e2*:up e3:up e4:failed e5:up")
		if contactCount := e[1].getView().ContactCount; contactCount != 3 {
			t.Errorf("the larger side's leader is in contact with %d", contactCount)
		}
		c.net.Heal()
		c.waitForConvergence(10*time.Second, e...)
		c.expectMembers(e[4], "e1*:up e2:up e3:up e4:up e5:up")
		for _, edge := range e {
			c.expectEvents(edge, SplitSuspected, "")
			c.expectEvents(edge, Merged, "e1")
		}
		c.expectEvents(e[4], Failed, "e1", "e4")
		c.waitUntil(time.Minute, "healing of gossip", func() bool {
			return !slices.ContainsFunc(e, func(e *edge) bool { return len(e.gossip.Peers()) != 4 })
		})
	})
}

func TestPartitionHealsAfterFailedMembersExpire(t *testing.T) {
	for name, side := range map[string]int{"one alone": 1, "equal halves": 2} {
		t.Run(name, func(t *testing.T) {
			runSimulation(t, func(c *cluster) {
				all := c.formCluster(5, func(cfg *Config) { cfg.Profile = WAN })
				all[0].kill() // With the only seed stopped, the partition can heal only through gossip.LostAddrs.
				e := all[1:]
				c.waitForConvergence(5*time.Second, e...)
				c.net.Partition(listIPs(e[:side]...), listIPs(e[side:]...))
				time.Sleep(failedRetention + time.Minute)
				if list := e[0].formatMembers() + e[3].formatMembers(); strings.Contains(list, "failed") {
					t.Fatalf("still remembered: %s", list)
				}
				c.net.Heal()
				c.waitForConvergence(3*time.Minute, e...)
				c.expectMembers(e[3], "e2*:up e3:up e4:up e5:up")
			})
		})
	}
}

func withSeedHostname(cfg *Config) { cfg.Join = []string{"edges.test" + gossipPort} }

func TestIsolatedEdgeRejoinsAfterSeedsAreReplaced(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		c.net.SetName("edges.test", formatIP(1), formatIP(2))
		e := c.formCluster(3, withSeedHostname)
		c.net.Isolate(e[2].ip)
		e[2].host.FailDNS(true)
		fresh := []*edge{c.startEdge(4, withSeedHostname), c.startEdge(5, withSeedHostname)}
		c.waitForConvergence(10*time.Second, e[0], e[1], fresh[0], fresh[1])
		e[0].leave(t)
		e[1].leave(t)
		c.net.SetName("edges.test", formatIP(4), formatIP(5))
		time.Sleep(3 * time.Minute)
		c.net.Heal()
		e[2].host.FailDNS(false)
		c.waitForConvergence(10*time.Second, e[2], fresh[0], fresh[1])
		c.expectEvents(e[2], Merged, "e3")
		c.expectEvents(fresh[1], Merged, "e3")
	})
}

func TestSeedHostnameIsResolvedOnEachAttempt(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := []*edge{c.startEdge(1, withSeedHostname), c.startEdge(2, withSeedHostname), c.startEdge(3, withSeedHostname)}
		time.Sleep(30 * time.Second)
		for _, edge := range e {
			if v := edge.getView(); v.Joined || !strings.Contains(v.JoinError, "edges.test") {
				t.Errorf("with no such name, %s sees %+v", v.Self.Name, v)
			}
		}
		c.net.Isolate(listIPs(e...)...)
		c.net.SetName("edges.test", formatIP(1))
		time.Sleep(30 * time.Second)
		if !e[0].getView().Joined || e[1].getView().Joined {
			t.Errorf("with a name for e1 alone, Joined is %v there and %v elsewhere", e[0].getView().Joined, e[1].getView().Joined)
		}
		c.net.SetName("edges.test", listIPs(e...)...)
		c.net.Heal()
		c.waitForConvergence(20*time.Second, e...)

		c.net.SetName("edges.test", formatIP(4))
		e = append(e, c.startEdge(4, withSeedHostname))
		c.waitForConvergence(10*time.Second, e...)
		if v := e[3].getView(); v.Members[3].ID != v.Self.ID || !e[1].getView().Joined {
			t.Errorf("after the name moved: %s", e[3].formatMembers())
		}
	})
}

func TestPartialConnectivityCausesNoLeaderChange(t *testing.T) {
	for name, impaired := range map[string]int{"the leader": 0, "its successor": 1, "the youngest": 5} {
		t.Run(name, func(t *testing.T) {
			runSimulation(t, func(c *cluster) {
				e := c.formCluster(6)
				beyond := slices.DeleteFunc(slices.Clone(e), func(other *edge) bool { return other == e[impaired] || other == e[3] })
				c.net.Partition(listIPs(e[impaired]), listIPs(beyond...))
				time.Sleep(10 * time.Minute)
				c.waitForConvergence(time.Second, e...)
				c.expectNoLeaderChange(e...)
				c.expectEvents(e[3], Failed)
				relayed := e[max(impaired, 1)]
				if relayed.getView().NextHop.ID == e[0].id || e[0].getView().ContactCount != 6 {
					t.Errorf("%s has next hop %s, and the leader's contact is %d", relayed.cfg.Name, relayed.getView().NextHop.Name, e[0].getView().ContactCount)
				}
				c.net.Heal()
				c.waitUntil(5*time.Second, "direct path", func() bool { return relayed.getView().NextHop.ID == e[0].id })
			})
		})
	}
}

func TestAsymmetricPartitionKeepsSingleLeader(t *testing.T) {
	for name, cut := range map[string][2]int{"outward": {1, 2}, "inward": {2, 1}} {
		t.Run(name, func(t *testing.T) {
			runSimulation(t, func(c *cluster) {
				e := c.formCluster(3)
				c.net.Block(formatIP(cut[0]), formatIP(cut[1]))
				time.Sleep(time.Minute)
				c.waitForConvergence(time.Second, e...)
				if nextHop := e[1].getView().NextHop.Name; nextHop != "e3" {
					t.Errorf("e2 has next hop %q", nextHop)
				}
				c.net.Heal()
				c.waitUntil(5*time.Second, "direct path", func() bool { return e[1].getView().NextHop.Name == "e1" })
				c.waitForConvergence(time.Second, e...)
				c.expectNoLeaderChange(e...)
			})
		})
	}
}

func TestDisconnectedLeadersMergeThroughRelay(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(4)
		c.net.Partition(listIPs(e[0], e[2]), listIPs(e[1], e[3]))
		c.waitForConvergence(6*time.Second, e[1], e[3])
		c.net.Unblock(e[0].ip, e[3].ip)
		c.net.Unblock(e[3].ip, e[0].ip)
		c.waitForConvergence(20*time.Second, e...)
		c.expectMembers(e[1], "e1*:up e2:up e3:up e4:up")
	})
}

func TestPausedEdgeDoesNotRestoreRemovedLeader(t *testing.T) {
	for name, paused := range map[string]int{"its successor": 1, "a younger edge": 3} {
		t.Run(name, func(t *testing.T) {
			runSimulation(t, func(c *cluster) {
				e := c.formCluster(4)
				e[paused].host.Pause()
				time.Sleep(time.Second)
				e[0].leave(t)
				time.Sleep(leftRetention + 10*time.Second)
				if list := e[2].formatMembers(); strings.Contains(list, "e1") {
					t.Fatalf("still remembered: %s", list)
				}
				e[paused].host.Resume()
				c.waitForConvergence(10*time.Second, e[1:]...)
				c.expectMembers(e[2], "e2*:up e3:up e4:up")
			})
		})
	}
}

func TestBlockedGossipMarksNoMemberFailed(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(3)
		for _, other := range e[1:] {
			c.net.BlockPort(other.ip, e[0].ip, 7410)
			c.net.BlockPort(e[0].ip, other.ip, 7410)
		}
		c.waitUntil(2*time.Minute, "loss of gossip", func() bool { return len(e[0].gossip.Peers()) == 0 })
		c.waitForConvergence(0, e...)
		c.expectNoLeaderChange(e...)
		c.expectEvents(e[0], Failed)
	})
}

func TestViewStabilizesDespiteFlappingMember(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(3)
		go func() {
			for range 40 {
				time.Sleep(300 * time.Millisecond)
				c.net.ResetConns(e[0].ip, e[2].ip)
			}
		}()
		c.waitForConvergence(time.Second, append(e, c.startEdge(4))...)
		c.waitUntil(6*time.Second, "settling", func() bool { return e[0].getView().Stable })
		time.Sleep(15 * time.Second)
		c.expectNoLeaderChange(e...)
	})
}

// After a suspend or CPU starvation, the clock has advanced but the timers have not fired.
func TestClockJumpMarksNoMemberFailed(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(3)
		for range 5 {
			for _, edge := range e {
				edge.host.Suspend(time.Minute)
			}
			time.Sleep(time.Second)
		}
		c.waitForConvergence(0, e...)
		c.expectNoLeaderChange(e...)
		c.expectEvents(e[0], Failed)
	})
}

func TestResumedLeaderIgnoresStaleContact(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(3)
		c.net.Isolate(e[0].ip)
		e[0].host.Suspend(time.Minute)
		c.waitUntil(LAN.heartbeatInterval()+10*time.Millisecond, "fall in contact", func() bool { return e[0].getView().ContactCount == 1 })
	})
}
