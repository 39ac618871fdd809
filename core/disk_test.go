package core

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

func TestLeaderWithDiskFaultStepsDownWithoutLaterElections(t *testing.T) {
	for cause, fault := range map[string]struct {
		inject   func(*testDisk)
		maxDelay time.Duration
	}{
		"has stalled": {(*testDisk).stallWrites, 2700 * time.Millisecond},
		"is failing":  {func(d *testDisk) { d.failWrites(syscall.EIO) }, 200 * time.Millisecond},
	} {
		t.Run(cause, func(t *testing.T) {
			runWithCluster(t, 3, func(t *testing.T, c *cluster) {
				client := c.newClient()
				check := client.holdLease()
				faulty := c.waitForLeader()
				fault.inject(&faulty.disk)
				c.requireDurationAtMost(fault.maxDelay, "the first grant", client.acquireAndRelease(0))
				newLeader := c.waitForLeader()
				term := newLeader.getTerm()
				c.requireDurationAtMost(50*time.Millisecond, "a later grant", client.runWorkload(15*time.Second))
				c.requireErrorContains(faulty.Healthy(), cause)
				if faulty.Leading() || faulty.readMetric("disk_healthy") != 0 {
					t.Error("the faulty core reports that it leads or that its disk is healthy")
				}
				faulty.disk.clearFaults()
				c.expectVoters(c.cores...)
				check()
				if c.waitForLeader() != newLeader || newLeader.getTerm() != term {
					t.Errorf("the faulty core caused an election: term %d became %d", term, newLeader.getTerm())
				}
			})
		})
	}
}

func TestFollowerWithDiskFaultReportsLagAndCatchesUp(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		check := client.holdLease()
		leader, follower := c.waitForLeader(), c.listFollowers()[0]
		for round := range 4 {
			if round%2 == 0 {
				follower.disk.stallWrites()
			} else {
				follower.disk.failWrites(syscall.EIO)
			}
			c.requireDurationAtMost(50*time.Millisecond, "a grant", client.runWorkload(4*time.Second))
			for _, m := range c.listMembers(follower).GetMembers() {
				if isFaulty := m.GetName() == follower.cfg.Name; m.GetHealthy() == isFaulty || isFaulty && m.GetLag() < 20 {
					t.Fatalf("round %d: %v", round, m)
				}
			}
			if lag := leader.readMetric("member_lag_entries"); lag < 15 {
				t.Fatalf("the lag metric reads %v", lag)
			}
			follower.disk.clearFaults()
			c.expectVoters(c.cores...)
		}
		leader.killNode()
		c.requireDurationAtMost(time.Second, "failover", client.acquireAndRelease(0))
		check()
	})
}

func TestFullDisksBlockGrantsUntilSpaceIsFreed(t *testing.T) {
	for _, size := range []int{1, 3} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			runWithCluster(t, size, func(t *testing.T, c *cluster) {
				client := c.newClient()
				check := client.holdLease()
				leader := c.waitForLeader()
				for _, core := range c.cores {
					core.disk.failWrites(syscall.ENOSPC)
				}
				for range 20 {
					if reply, err := client.submitOnce(client.newAcquireCommand("unsaved", nil)); err == nil {
						t.Fatalf("granted %v", reply)
					}
					time.Sleep(time.Second)
				}
				c.requireErrorContains(leader.Ready(), leader.cfg.Dir+" is full")
				for _, core := range c.cores {
					core.disk.clearFaults()
				}
				c.waitUntilReady(c.cores...)
				check()
			})
		})
	}
}

func TestCoreStartsAndStopsOnAFullDisk(t *testing.T) {
	runWithCluster(t, 1, func(t *testing.T, c *cluster) {
		core := c.cores[0]
		core.closeNode()
		core.disk.failWrites(syscall.ENOSPC)
		c.requireNoError(core.startNode())
		c.waitUntil(time.Second, func() error { return checkErrorContains(core.Ready(), "is full") })
		core.closeNode()
		core.disk.clearFaults()
		c.startCores(core)
		c.newClient().acquireAndRelease(0)
	})
}

func TestCloseTimesOutOnStalledDisk(t *testing.T) {
	runWithCluster(t, 1, func(t *testing.T, c *cluster) {
		client, core := c.newClient(), c.cores[0]
		core.disk.stallWrites()
		_, _ = client.submitOnce(client.newAcquireCommand("stuck", nil)) // starts a write
		c.requireErrorContains(core.Close(), "timed out after 10s waiting for the disk")
	})
}

func measureDiskUsage(dir string) (bytes int64) {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, _ error) error {
		if info, err := entry.Info(); err == nil && !entry.IsDir() {
			bytes += info.Size()
		}
		return nil
	})
	return bytes
}

func TestCompactionBoundsDiskUsage(t *testing.T) {
	runSimulation(t, 1, func(t *testing.T, c *cluster) {
		core := c.cores[0]
		core.cfg.SnapshotBytes = 64 << 10
		c.startCores(core)
		client := c.newClient()
		const cycles, size = 400, 4096
		for range cycles {
			client.acquireAndRelease(size)
		}
		if used := measureDiskUsage(core.cfg.Dir); used > cycles*size/2 || core.readMetric("snapshots_total") < 10 {
			t.Errorf("%d bytes of values left %d on disk, after %v snapshots", cycles*size, used, core.readMetric("snapshots_total"))
		}
	})
}

func TestLaggingFollowerCatchesUpFromSnapshot(t *testing.T) {
	runSimulation(t, 3, func(t *testing.T, c *cluster) {
		for _, core := range c.cores {
			core.cfg.SnapshotBytes = 16 << 10
		}
		c.startCores(c.cores...)
		client := c.newClient()
		leader, followers := c.waitForLeader(), c.listFollowers()
		followers[0].killNode()
		check := client.holdLease()
		client.runWorkload(10 * time.Second)
		first, err := leader.replica.Store.Log.FirstIndex()
		c.requireNoError(err)
		if first < 20 {
			t.Fatalf("the log was trimmed only to %d", first)
		}
		c.startCores(followers[0])
		// Only the restarted core has the next entry when the leader is killed, so it must be elected.
		followers[1].killNode()
		client.acquireAndRelease(0)
		leader.killNode()
		c.startCores(followers[1])
		check()
		if c.waitForLeader() != followers[0] {
			t.Error("the leader is not the core with the longest log")
		}
	})
}
