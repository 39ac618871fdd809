package core

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/doyen/doyen/core/internal/peering"
	"github.com/doyen/doyen/proto/transport"
)

func (c *cluster) requireDurationAtMost(timeout time.Duration, operation string, elapsed time.Duration) {
	c.t.Helper()
	if elapsed > timeout {
		c.t.Fatalf("%s took %v of virtual time, over %v", operation, elapsed, timeout)
	}
}

func TestFailoverAfterLeaderCrashPrecedesElectionTimeout(t *testing.T) {
	for name, size := range map[string]int{"three": 3, "five": 5} {
		t.Run(name, func(t *testing.T) {
			runWithCluster(t, size, func(t *testing.T, c *cluster) {
				client := c.newClient()
				check := client.holdLease()
				for range 6 {
					leader := c.waitForLeader()
					leader.killNode()
					c.requireDurationAtMost(150*time.Millisecond, "the first grant", client.acquireAndRelease(0))
					c.startCores(leader)
					check()
				}
			})
		})
	}
}

func TestFailoverAfterLeaderPauseTakesAboutOneSecond(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		check := client.holdLease()
		previous := c.waitForLeader()
		c.network.Host(previous.ip).Pause()
		c.waitUntil(1300*time.Millisecond, func() error {
			if leader := c.findLeader(); leader == nil || leader == previous {
				return peering.ErrNoLeader
			}
			return nil
		})
		newLeader := c.waitForLeader()
		client.runWorkload(15 * time.Second)
		c.network.Host(previous.ip).Resume()
		c.waitUntilReady(previous)
		check()
		if c.waitForLeader() != newLeader {
			t.Error("the resumed core became leader")
		}
	})
}

func TestRollingRestartTransfersLeadershipAndKeepsLeases(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		check := client.holdLease()
		for range 3 {
			leader := c.waitForLeader()
			followers := c.listFollowers()
			leader.closeNode()
			if followers[0].replica.LeaderAddress() == "" && followers[1].replica.LeaderAddress() == "" {
				t.Fatal("Close returned before there was a new leader")
			}
			c.requireDurationAtMost(100*time.Millisecond, "the first grant", client.acquireAndRelease(0))
			c.startCores(leader)
			check()
		}
		c.expectVoters(c.cores...)
	})
}

func TestRestartedFollowerReceivesEntriesWithoutBackoff(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		followers := c.listFollowers()
		followers[0].killNode()
		client.runWorkload(30 * time.Second)
		c.requireNoError(followers[0].startNode())
		followers[1].killNode()
		c.requireDurationAtMost(500*time.Millisecond, "a grant that needs the returning follower", client.acquireAndRelease(0))
	})
}

func TestSingleLinkFailureCausesNoElection(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		check := client.holdLease()
		leader, follower := c.waitForLeader(), c.listFollowers()[0]
		term := leader.getTerm()
		for _, breakLink := range []func(){
			func() { c.network.Partition([]string{leader.ip}, []string{follower.ip}) },
			func() { c.network.Block(leader.ip, follower.ip) },
			func() { c.network.Block(follower.ip, leader.ip) },
			func() { c.network.ResetConns(leader.ip, follower.ip) },
		} {
			breakLink()
			c.requireDurationAtMost(50*time.Millisecond, "a grant", client.runWorkload(10*time.Second))
			c.network.Heal()
			client.runWorkload(3 * time.Second)
			c.waitUntilReady(follower)
			check()
			if c.waitForLeader() != leader || follower.getTerm() != term {
				t.Fatalf("there was an election: term %d became %d", term, follower.getTerm())
			}
		}
	})
}

func TestSlowDisksCauseNoElection(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		term := c.waitForLeader().getTerm()
		for _, follower := range c.listFollowers() {
			follower.disk.setWriteDelay(1500 * time.Millisecond)
		}
		for range 20 {
			_, _ = client.submitOnce(client.newAcquireCommand("slow", nil)) // times out, but keeps the disks busy
		}
		if c.waitForLeader().getTerm() != term || c.waitForLeader().readMetric("elections_total") != 1 {
			t.Errorf("term %d became %d", term, c.waitForLeader().getTerm())
		}
	})
}

func TestLeaderAndFollowersSyncConcurrently(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		leader := c.waitForLeader()
		const sync = 100 * time.Millisecond
		// A commit waits for the leader's sync and one follower's, which run concurrently.
		for _, slow := range [][]*testCore{{leader}, c.listFollowers(), c.cores} {
			for _, core := range slow {
				core.disk.setWriteDelay(sync)
			}
			start := time.Now()
			client.renewSession()
			if elapsed := time.Since(start); elapsed < sync || elapsed > sync*3/2 {
				t.Errorf("with %d slow disks a commit took %v", len(slow), elapsed)
			}
			for _, core := range slow {
				core.disk.setWriteDelay(0)
			}
			time.Sleep(2 * sync)
		}
	})
}

func TestEntrySyncedByMinorityIsNotApplied(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		leader, followers := c.waitForLeader(), c.listFollowers()
		time.Sleep(time.Second)
		applied := leader.replica.FSM.AppliedIndex()
		leader.disk.stallWrites()
		followers[1].disk.stallWrites()
		if reply, err := client.submitOnce(client.newAcquireCommand("unsaved", nil)); err == nil {
			t.Fatalf("granted %v", reply)
		}
		if followers[0].replica.LastIndex() <= applied {
			t.Fatal("the entry did not reach the working follower")
		}
		for _, core := range c.cores {
			if now := core.replica.FSM.AppliedIndex(); now != applied {
				t.Errorf("%s applied up to %d, past %d", core.cfg.Name, now, applied)
			}
		}
	})
}

func TestCrashOfAllCoresPreservesAcknowledgedWrites(t *testing.T) {
	runSimulation(t, 3, func(t *testing.T, c *cluster) {
		for _, core := range c.cores {
			core.cfg.SnapshotBytes = 32 << 10
		}
		c.startCores(c.cores...)
		client := c.newClient()
		check := client.holdLease()
		id := c.listMembers(c.cores[0]).GetClusterId()
		for round := range 4 {
			for range 7 * round {
				client.acquireAndRelease(0)
			}
			name := string(rune('a' + round))
			epoch := client.acquireLock(name)
			for _, core := range c.cores {
				core.killNode()
			}
			c.startCores(c.cores...)
			check()
			if !client.isHeld(name, epoch) || c.listMembers(c.cores[0]).GetClusterId() != id {
				t.Fatal("the last grant or the cluster id was lost")
			}
		}
	})
}

// lowMTUHost drops large writes on the connections that it dials, like a path with an MTU black hole.
type lowMTUHost struct{ transport.Host }

func (h lowMTUHost) Dial(ctx context.Context, addr string) (net.Conn, error) {
	conn, err := h.Host.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	return lowMTUConn{conn}, nil
}

type lowMTUConn struct{ net.Conn }

func (c lowMTUConn) Write(p []byte) (int, error) {
	if len(p) > 4000 {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func TestLeaderStepsDownWhenOnlyHeartbeatsAreDelivered(t *testing.T) {
	runSimulation(t, 3, func(t *testing.T, c *cluster) {
		lowMTUCore := c.cores[0]
		lowMTUCore.wrapHost = func(h transport.Host) transport.Host { return lowMTUHost{h} }
		c.startCores(c.cores...)
		if c.waitForLeader() != lowMTUCore {
			t.Fatal("the bootstrap node is not the leader")
		}
		client := c.newClient()
		check := client.holdLease()
		client.recordGrant(client.submitWithRetry(client.newAcquireCommand("large", make([]byte, 4096))))
		check()
		if c.waitForLeader() == lowMTUCore {
			t.Error("the core with the low MTU is still the leader")
		}
	})
}

func TestCoreWithLogDivergingAfterSnapshotCatchesUp(t *testing.T) {
	runSimulation(t, 3, func(t *testing.T, c *cluster) {
		for _, core := range c.cores {
			c.requireNoError(core.startNode())
		}
		// Kill bootstrapNode after it has sent the first snapshot, and before it sends the next entry.
		bootstrapNode := c.cores[0]
		for c.cores[1].peering.BuildStatus().GetLastIndex() == 0 || c.cores[2].peering.BuildStatus().GetLastIndex() == 0 {
			time.Sleep(100 * time.Microsecond)
		}
		bootstrapNode.killNode()
		check := c.newClient().holdLease()
		c.startCores(bootstrapNode)
		c.waitForLeader().killNode()
		check()
	})
}
