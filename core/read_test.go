package core

import (
	"fmt"
	"testing"
	"time"

	"github.com/doyen/doyen/integration/simnet"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func newCheckCommand(name string, epoch uint64) *pb.Command {
	return &pb.Command{Op: &pb.Command_Check{Check: &pb.CheckRequest{Resource: name, Epoch: epoch}}}
}

func runWithClusterSize(t *testing.T, coreCount int, test func(*testing.T, *cluster)) {
	t.Run(fmt.Sprint(coreCount, " cores"), func(t *testing.T) { runWithCluster(t, coreCount, test) })
}

func TestReadsWaitForNoDisk(t *testing.T) {
	for _, coreCount := range []int{1, 3} {
		runWithClusterSize(t, coreCount, func(t *testing.T, c *cluster) {
			client := c.newClient()
			epoch := client.acquireLock("x")
			leader := c.waitForLeader()
			for _, core := range c.cores {
				core.disk.setWriteDelay(400 * time.Millisecond)
			}
			start, lastIndex := time.Now(), leader.replica.LastIndex()
			if !client.isHeld("x", epoch) || len(client.listLocks()) != 1 || leader.replica.LastIndex() != lastIndex {
				t.Errorf("the reads missed the lock, or moved the log from index %d to %d", lastIndex, leader.replica.LastIndex())
			}
			c.requireDurationAtMost(50*time.Millisecond, "two reads", time.Since(start))

			// A read does not wait for a write that is in progress either.
			c.requireNoError(client.stream.Send(&pb.Commands{Commands: []*pb.Command{{Call: 1 << 40, Op: &pb.Command_Probe{Probe: new(pb.Probe)}}}}))
			time.Sleep(50 * time.Millisecond)
			start = time.Now()
			if !client.isHeld("x", epoch) || leader.replica.LastIndex() != lastIndex+1 {
				t.Errorf("the read missed the lock, or the probe appended no entry after index %d", lastIndex)
			}
			c.requireDurationAtMost(50*time.Millisecond, "a read during a write", time.Since(start))
		})
	}
}

func TestReadsContinueWithoutEitherFollower(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		epoch := client.acquireLock("x")
		for _, follower := range c.listFollowers() {
			c.network.Isolate(follower.ip)
			start := time.Now()
			for range 10 {
				if !client.isHeld("x", epoch) {
					t.Fatal("the lease was lost")
				}
			}
			c.requireDurationAtMost(100*time.Millisecond, "ten reads", time.Since(start))
			c.network.Heal()
			client.runWorkload(4 * time.Second)
		}
	})
}

func TestReadNeedsMajorityOfVoters(t *testing.T) {
	for _, test := range []struct{ coreCount, blockedCount int }{{3, 2}, {5, 3}} {
		runWithClusterSize(t, test.coreCount, func(t *testing.T, c *cluster) {
			client := c.newClient()
			epoch := client.acquireLock("x")
			client.isHeld("x", epoch)
			for _, follower := range c.listFollowers()[:test.blockedCount] {
				c.network.Isolate(follower.ip)
			}
			if reply, err := client.submitOnce(newCheckCommand("x", epoch)); err == nil {
				t.Errorf("a leader without %d of %d voters answered %v", test.blockedCount, test.coreCount, reply)
			}
		})
	}
}

func TestReadIgnoresNonvoter(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		epoch := client.acquireLock("x")
		leader, followers := c.waitForLeader(), c.listFollowers()
		// The joiner answers heartbeats, but the leader cannot probe it, and so does not promote it.
		joiner := c.addCores(1)[0]
		c.network.BlockPort(leader.ip, joiner.ip, 7400)
		c.requireNoError(joiner.startNode())
		client.runWorkload(3 * time.Second)
		if self, isMember := joiner.replica.View().FindMember(string(joiner.self.ID)); !isMember || self.Voter {
			t.Fatalf("the joiner is %+v, expected a non-voter that receives entries", self)
		}
		for _, follower := range followers {
			c.network.Isolate(follower.ip)
		}
		if reply, err := client.submitOnce(newCheckCommand("x", epoch)); err == nil {
			t.Errorf("a leader that reaches only a non-voter answered %v", reply)
		}
	})
}

func TestReadIgnoresHeartbeatSentBeforeIt(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		epoch := client.acquireLock("x")
		leader, followers := c.waitForLeader(), c.listFollowers()
		// With both links slow, a round asks both followers, and so opens a connection to each.
		for _, follower := range followers {
			c.network.SetLink(follower.ip, leader.ip, simnet.Link{Delay: 20 * time.Millisecond})
		}
		client.runWorkload(time.Second)
		client.isHeld("x", epoch)
		c.network.SetLink(followers[1].ip, leader.ip, simnet.Link{Delay: 300 * time.Millisecond})
		time.Sleep(400 * time.Millisecond)
		client.isHeld("x", epoch)
		// The slow follower's acknowledgement of that read is still in transit.
		for _, follower := range followers {
			c.network.Block(leader.ip, follower.ip)
		}
		if reply, err := client.submitOnce(newCheckCommand("x", epoch)); err == nil {
			t.Errorf("a leader whose new heartbeats reach no follower answered %v", reply)
		}
	})
}
