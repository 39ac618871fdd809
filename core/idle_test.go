package core

import (
	"fmt"
	"testing"
	"time"
)

// idleDuration is long enough for every loop that waits for events to be parked.
const idleDuration = 2 * time.Second

func (c *cluster) requireAppliedIndex(core *testCore, expected uint64) {
	c.t.Helper()
	if actual := core.replica.FSM.AppliedIndex(); actual != expected {
		c.t.Fatalf("the core at %s has applied index %d, expected %d", core.ip, actual, expected)
	}
}

func TestFollowersApplyLastEntryWithoutAnotherWrite(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client, leader := c.newClient(), c.waitForLeader()
		for i := range 3 {
			client.acquireLock(fmt.Sprint("x", i))
			lastIndex := leader.replica.LastIndex()
			time.Sleep(150 * time.Millisecond)
			for _, follower := range c.listFollowers() {
				c.requireAppliedIndex(follower, lastIndex)
			}
		}
	})
}

func TestRestartedFollowerOfIdleLeaderReplaysItsLog(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		for range 20 { // Raft's own polling would meet one deadline by chance.
			time.Sleep(idleDuration)
			follower := c.listFollowers()[0]
			follower.killNode()
			c.requireNoError(follower.startNode())
			time.Sleep(450 * time.Millisecond)
			c.requireAppliedIndex(follower, c.waitForLeader().replica.LastIndex())
		}
	})
}
