package membership

import (
	"slices"
	"testing"
	"time"
)

const testRelayCount = 4

// withSmallTree makes a cluster of more than 8 edges behave like a large one.
func withSmallTree(cfg *Config) {
	cfg.treeThreshold, cfg.relayCount, cfg.membersPerTick = 8, testRelayCount, 4
}

func (e *edge) isRelayed() bool {
	view := e.getView()
	return view.NextHop.ID != view.Leader.ID
}

// waitForTree waits until exactly the oldest testRelayCount of edges follow directly.
func (c *cluster) waitForTree(edges []*edge) {
	c.t.Helper()
	c.waitForConvergence(20*time.Second, edges...)
	c.waitUntil(10*time.Second, "tree", func() bool {
		return !slices.ContainsFunc(edges, func(e *edge) bool {
			return e.getView().Leader.ID == "" || e.isRelayed() != (slices.Index(edges, e) >= testRelayCount)
		})
	})
}

func TestTreeFailsOverThroughRelays(t *testing.T) {
	for name, injectFault := range map[string]func(*cluster, *edge){
		"crash":   func(_ *cluster, e *edge) { e.kill() },
		"silence": func(c *cluster, e *edge) { c.net.Isolate(e.ip) },
		"leave":   func(c *cluster, e *edge) { e.leave(c.t) },
	} {
		t.Run(name, func(t *testing.T) {
			runSimulation(t, func(c *cluster) {
				e := c.formCluster(13, withSmallTree)
				c.waitForTree(e)
				time.Sleep(2 * time.Second)
				// The followers of e3 and e4 must stay with them.
				stable := slices.DeleteFunc(slices.Clone(e[testRelayCount+1:]), func(f *edge) bool { return f.getView().NextHop.ID == e[1].id })
				injectFault(c, e[0])
				c.waitForLeader(2500*time.Millisecond, e[1], e[1:]...)
				for _, follower := range stable {
					if !follower.isRelayed() {
						t.Errorf("%s connected to the successor, expected it to keep its relay", follower.cfg.Name)
					}
				}
				c.waitForTree(e[1:])
				for _, failed := range e[1].listEventMembers(Failed) {
					if failed != "e1" {
						t.Errorf("%s was marked as failed", failed)
					}
				}
			})
		})
	}
}

func TestTreeSurvivesSilentRelayAndSplit(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(13, withSmallTree)
		c.waitForTree(e)
		relayIndex := slices.IndexFunc(e, func(relay *edge) bool { return relay.id == e[12].getView().NextHop.ID })
		c.net.Isolate(e[relayIndex].ip)
		remaining := slices.Delete(slices.Clone(e), relayIndex, relayIndex+1)
		c.waitForTree(remaining)
		c.expectNoLeaderChange(remaining...)
		c.expectEvents(e[0], Failed, e[relayIndex].cfg.Name)

		c.net.Heal()
		c.waitForTree(e)
		c.splitAndHeal(e, 5*time.Second)
		c.waitForTree(e)
	})
}

func TestPacedFollowersKeepContactAndReceiveChanges(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(13, withSmallTree)
		c.waitForTree(e)
		youngest, heartbeats := e[12], map[int64]bool{}
		for start := time.Now(); time.Since(start) < 10*time.Second; time.Sleep(50 * time.Millisecond) {
			youngest.mu.Lock()
			heartbeats[youngest.upstream.timestamp] = true
			youngest.mu.Unlock()
			if count := e[0].getView().ContactCount; count != len(e) {
				t.Fatalf("the contact count is %d, expected %d", count, len(e))
			}
		}
		if count := len(heartbeats); count < 10 || count > 11 {
			t.Errorf("the youngest edge saw %d heartbeats in 10s, expected one each second", count)
		}
		_, err := youngest.SetTags(map[string]string{"a": "1"}, nil)
		requireNoError(t, err)
		c.waitForTags("e13", map[string]string{"a": "1"}, e...)
		youngest.leave(t)
		c.waitForConvergence(5*time.Second, e[:12]...)
		c.expectEvents(e[11], Left, "e13")
		c.expectEvents(e[11], Failed)
	})
}

func TestJoinsBeyondSnapshotBudgetWaitWithoutFoundingCluster(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(1, func(cfg *Config) { cfg.snapshotBytesPerSecond = 400 })
		for i := 2; i <= 7; i++ {
			e = append(e, c.startEdge(i))
		}
		if took := c.waitForConvergence(20*time.Second, e...); took < 3*time.Second {
			t.Errorf("the joins took %v, expected the budget to delay them", took)
		}
		for _, joined := range e[1:] {
			if joined.getView().Leadership != 0 {
				t.Errorf("%s founded a cluster while it was queued", joined.cfg.Name)
			}
		}
	})
}
