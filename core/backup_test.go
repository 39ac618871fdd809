package core

import (
	"io"
	"os"
	"testing"
	"time"

	"github.com/doyen/doyen/core/backup"
	"github.com/doyen/doyen/core/internal/storage"
)

// acquireWithRetry opens a new session, tries to acquire lock once per second, and returns the elapsed time.
func (client *testClient) acquireWithRetry(lock string) time.Duration {
	start := time.Now()
	client.openSession()
	for time.Since(start) < 2*time.Minute {
		client.renewSession()
		if reply, _ := client.submitOnce(client.newAcquireCommand(lock, nil)); reply.GetEpoch() != 0 {
			client.recordGrant(reply)
			return time.Since(start)
		}
		time.Sleep(time.Second)
	}
	client.c.t.Fatal("nothing was granted")
	return 0
}

func TestRestoreDropsLeasesDelaysGrantsAndIncreasesEpochs(t *testing.T) {
	for name, restoreIndexes := range map[string][]int{"on every core": {0, 1, 2}, "on one core": {1}, "on two": {0, 2}} {
		t.Run(name, func(t *testing.T) {
			runWithCluster(t, 3, func(t *testing.T, c *cluster) {
				client := c.newClient()
				heldEpoch := client.acquireLock("kept")
				file := c.saveBackup(c.newBackupDownloader(c.listFollowers()[0]))
				oldID := c.listMembers(c.cores[0]).GetClusterId()
				client.runWorkload(2 * time.Second) // issues epochs after the backup

				for _, core := range c.cores {
					core.wipeDirectory()
				}
				for _, i := range restoreIndexes {
					c.cores[i].cfg.Restore = file
				}
				c.startCores(c.cores...)
				c.expectVoters(c.cores...)
				if client.isHeld("kept", heldEpoch) || c.listMembers(c.cores[0]).GetClusterId() == oldID {
					t.Error("a lease or the cluster id survived")
				}
				c.waitForLeader().killNode()
				if elapsed := client.acquireWithRetry("kept"); elapsed < c.cores[0].cfg.MaxTTL {
					t.Errorf("granted after %v, while an old lease could still be valid", elapsed)
				}
			})
		})
	}
}

func TestRestoreFromStoppedCoreRecoversFromQuorumLoss(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		client := c.newClient()
		remainingCore := c.waitForLeader()
		checkpoints := client.saveCheckpoints()
		for _, lost := range c.listFollowers() {
			lost.wipeDirectory()
		}
		backUpSurvivor := func(w io.Writer) error { return BackupDir(remainingCore.cfg.Dir, w) }
		c.requireErrorContains(backUpSurvivor(io.Discard), storage.ErrLocked.Error())
		c.requireErrorContains(BackupDir(t.TempDir(), io.Discard), "holds no core's data")
		remainingCore.closeNode()

		c.saveBackup(backUpSurvivor)
		remainingCore.cfg.Restore, remainingCore.cfg.Dir, remainingCore.cfg.EpochFloor = remainingCore.cfg.Dir, t.TempDir(), 1<<52
		c.startCores(c.cores...)
		client.epoch = 1 << 52
		client.acquireWithRetry("any")
		client.expectCheckpoints(checkpoints, true)
	})
}

func TestBackupFailsOnPartitionedLeader(t *testing.T) {
	runWithCluster(t, 3, func(t *testing.T, c *cluster) {
		previous := c.waitForLeader()
		c.network.Partition([]string{previous.ip}, []string{c.listFollowers()[0].ip, c.listFollowers()[1].ip})
		c.requireErrorContains(c.newBackupDownloader(previous)(io.Discard), "no backup was taken")
	})
}

func TestInvalidRestoreFailsWithCauseAndCreatesNoFiles(t *testing.T) {
	runWithCluster(t, 1, func(t *testing.T, c *cluster) {
		previous := c.cores[0]
		validBackup, err := os.ReadFile(c.saveBackup(c.newBackupDownloader(previous)))
		c.requireNoError(err)
		newCore := c.addCores(1)[0]
		newCore.cfg.Restore = t.TempDir() + "/backup"
		c.requireErrorContains(newCore.startNode(), "no such file")
		expectRestoreError := func(data []byte, cause string) {
			t.Helper()
			c.requireNoError(os.WriteFile(newCore.cfg.Restore, data, 0o600))
			c.requireErrorContains(newCore.startNode(), cause)
		}
		buildBackup := func(h backup.Header) []byte {
			data, err := os.ReadFile(c.saveBackup(func(w io.Writer) error { return backup.Write(w, h, func(io.Writer) error { return nil }) }))
			c.requireNoError(err)
			return data
		}
		expectRestoreError(validBackup[:len(validBackup)/2], "truncated")
		expectRestoreError([]byte("SQLite format 3\x00"), "not a Doyen backup")
		expectRestoreError(append(validBackup[:len(validBackup)-1:len(validBackup)-1], ^validBackup[len(validBackup)-1]), "checksum")
		expectRestoreError(buildBackup(backup.Header{Cluster: "shop", Format: 1}), `backup of cluster "shop"`)
		expectRestoreError(buildBackup(backup.Header{Cluster: "doyen", Format: 99}), "newer format")
		expectRestoreError(buildBackup(backup.Header{Cluster: "doyen", Format: 1}), "cannot restore")
		if createdFiles, _ := os.ReadDir(newCore.cfg.Dir); len(createdFiles) > 0 {
			t.Errorf("the directory now holds %v", createdFiles)
		}

		expectRestoreError(validBackup, "old cores stopped")
		previous.closeNode()
		previous.cfg.Restore = newCore.cfg.Restore
		c.requireErrorContains(previous.startNode(), "is not empty")
	})
}
