package core

import (
	"fmt"
	"os"
	"testing"
	"time"
)

// copyDirectories stops and restarts cores, and returns a function that restarts them from copies of their
// directories taken at the first stop.
func (c *cluster) copyDirectories(cores ...*testCore) (rollBack func()) {
	var copies []string
	for _, core := range cores {
		core.killNode()
		copies = append(copies, c.t.TempDir())
		c.requireNoError(os.CopyFS(copies[len(copies)-1], os.DirFS(core.cfg.Dir)))
	}
	c.startCores(cores...)
	return func() {
		for i, core := range cores {
			core.killNode()
			core.cfg.Dir = copies[i]
		}
		c.startCores(cores...)
	}
}

// verifyRollback fails if an epoch or a session id is issued again after rollBack.
func (client *testClient) verifyRollback(rollBack func()) {
	client.openSession()
	lostSession := client.session
	for range 5 {
		client.acquireAndRelease(0)
	}
	rollBack()
	client.openSession()
	if client.session <= lostSession {
		client.c.t.Errorf("got session id %d, expected more than %d", client.session, lostSession)
	}
	client.acquireAndRelease(0) // fails unless the epoch increases
}

func TestEpochsRiseAfterAllDirectoriesRollBack(t *testing.T) {
	for _, coreCount := range []int{1, 3} {
		t.Run(fmt.Sprint(coreCount), func(t *testing.T) {
			runWithCluster(t, coreCount, func(_ *testing.T, c *cluster) {
				c.newClient().verifyRollback(c.copyDirectories(c.cores...))
			})
		})
	}
}

func TestLeaseSurvivesRollbackOfOneFollower(t *testing.T) {
	runWithCluster(t, 3, func(_ *testing.T, c *cluster) {
		rollBack := c.copyDirectories(c.listFollowers()[0])
		check := c.newClient().holdLease()
		rollBack()
		check()
		c.waitForLeader().killNode()
		check()
	})
}

func TestEpochsRiseAfterRollbackToFormat1(t *testing.T) {
	runSimulation(t, 3, func(_ *testing.T, c *cluster) {
		for _, core := range c.cores {
			core.cfg.format = 1
		}
		c.startCores(c.cores...)
		client := c.newClient()
		for _, core := range c.cores {
			core.cfg.format = 2 // applies at the next start
		}
		client.verifyRollback(c.copyDirectories(c.cores...))
	})
}

func TestEpochFloorAppliesToRunningCluster(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client, follower := c.newClient(), c.listFollowers()[0]
		follower.closeNode()
		follower.cfg.EpochFloor = 1 << 51
		c.startCores(follower)
		time.Sleep(2 * time.Second)
		if epoch := client.acquireLock("x"); epoch <= 1<<51 {
			t.Errorf("epoch is %d, expected more than 2^51", epoch)
		}
	})
}

func TestOneWrongClockOfThreeDoesNotAffectEpochs(t *testing.T) {
	for _, offset := range []time.Duration{-24 * time.Hour, 50 * 365 * 24 * time.Hour} {
		t.Run(offset.String(), func(t *testing.T) {
			runSimulation(t, 3, func(t *testing.T, c *cluster) {
				faulty := c.cores[0]
				faulty.cfg.wallClock = func() time.Time { return time.Now().Add(offset) }
				c.startCores(c.cores...)
				client, faultyTermCount := c.newClient(), 0
				for range 6 {
					termStart, leader := time.Now(), c.waitForLeader()
					leader.killNode()
					client.acquireAndRelease(0)
					if client.epoch < uint64(termStart.UnixMicro()) || client.epoch > uint64(time.Now().UnixMicro()) {
						t.Fatalf("epoch is %d in a term that began at %d", client.epoch, termStart.UnixMicro())
					}
					if c.waitForLeader() == faulty {
						faultyTermCount++
					}
					c.startCores(leader)
					time.Sleep(time.Second)
				}
				if faultyTermCount == 0 {
					t.Error("the core with the wrong clock was never elected")
				}
			})
		})
	}
}

func TestImplausibleClockOfSingleCoreIsIgnored(t *testing.T) {
	runWithCluster(t, 1, func(t *testing.T, c *cluster) {
		client, core := c.newClient(), c.cores[0]
		core.killNode()
		core.cfg.wallClock = func() time.Time { return time.Now().AddDate(300, 0, 0) }
		c.startCores(core)
		if epoch := client.acquireLock("x"); epoch > uint64(time.Now().UnixMicro()) {
			t.Errorf("epoch is %d, expected at most %d", epoch, time.Now().UnixMicro())
		}
	})
}
