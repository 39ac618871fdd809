package membership

import (
	"slices"
	"testing"
	"time"
)

const testRole = "mailer"

// withRoleOn gives testRole to the named edges.
func withRoleOn(names ...string) func(*Config) {
	return func(cfg *Config) {
		cfg.Roles = []string{"mail", "other"}
		if slices.Contains(names, cfg.Name) {
			cfg.Roles = append(cfg.Roles, testRole)
		}
	}
}

func (c *cluster) listRoleLeaders(quorum int) (names []string) {
	for _, e := range c.edges {
		if e.getView().GetRoleLeadership(testRole, quorum) != 0 {
			names = append(names, e.cfg.Name)
		}
	}
	return names
}

func (c *cluster) waitForRoleLeaders(timeout time.Duration, quorum int, expected ...string) {
	c.t.Helper()
	c.waitUntil(timeout, "role leadership", func() bool { return slices.Equal(c.listRoleLeaders(quorum), expected) })
}

// expectSteadyRoleLeader checks for duration that only leader leads testRole, without interruption.
func (c *cluster) expectSteadyRoleLeader(duration time.Duration, quorum int, leader *edge) {
	c.t.Helper()
	leadershipID := leader.getView().GetRoleLeadership(testRole, quorum)
	for start := time.Now(); time.Since(start) < duration; time.Sleep(5 * time.Millisecond) {
		if got := c.listRoleLeaders(quorum); len(got) != 1 || leader.getView().GetRoleLeadership(testRole, quorum) != leadershipID {
			c.t.Fatalf("after %v the role's leaders are %q, expected only %s, uninterrupted", time.Since(start), got, leader.cfg.Name)
		}
	}
}

func TestOldestMemberOfRoleLeadsAcrossDoyenFailures(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(7, withRoleOn("e4", "e5", "e6"), func(cfg *Config) { cfg.NoLead = cfg.Name == "e4" })
		c.waitForRoleLeaders(time.Second, 4, "e4")
		e[0].kill()
		c.expectSteadyRoleLeader(5*time.Second, 4, e[3])
		c.net.Isolate(e[1].ip)
		c.expectSteadyRoleLeader(5*time.Second, 4, e[3])

		e[3].leave(t)
		c.waitForRoleLeaders(time.Second, 0, "e5")
		e[4].kill()
		c.waitForRoleLeaders(4*time.Second, 0, "e6")
	})
}

func TestRoleQuorumStopsMinorityLeaderOfSplit(t *testing.T) {
	for name, minorityStart := range map[string]int{"with the doyen": 0, "without the doyen": 1} {
		t.Run(name, func(t *testing.T) {
			runSimulation(t, func(c *cluster) {
				e := c.formCluster(5, withRoleOn("e2", "e4"))
				minority := e[minorityStart : minorityStart+2]
				majority := slices.Concat(e[:minorityStart], e[minorityStart+2:])
				c.waitForRoleLeaders(time.Second, 3, "e2")
				c.net.Partition(listIPs(minority...), listIPs(majority...))
				c.waitForRoleLeaders(3500*time.Millisecond, 3, "e4")
				c.expectSteadyRoleLeader(5*time.Second, 3, e[3])
				c.waitForRoleLeaders(0, 0, "e2", "e4")

				c.net.Heal()
				c.waitForConvergence(time.Minute, e...)
				c.waitForRoleLeaders(time.Second, 0, "e2")
			})
		})
	}
}

func TestRoleLeaderWithoutAnyDoyenStops(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(3, withRoleOn("e2", "e3"), func(cfg *Config) { cfg.NoLead = cfg.Name == "e2" })
		c.waitForRoleLeaders(time.Second, 0, "e2")
		c.net.Isolate(e[1].ip)
		c.waitForRoleLeaders(3500*time.Millisecond, 0, "e3")
	})
}

func TestUnjoinedEdgeLeadsNoRole(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.startEdge(2, withRoleOn("e2"))
		c.waitUntil(5*time.Second, "cluster of one", func() bool { return e.getView().IsLeader })
		c.waitForRoleLeaders(0, 0)
	})
}
