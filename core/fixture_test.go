package core

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/doyen/doyen/core/backup"
	"github.com/doyen/doyen/core/internal/consensus"
	"github.com/doyen/doyen/core/ledger"
)

// Each ledger format has a data directory and a backup under testdata, which every later build must open.
// They are never rewritten. Add the current format's fixture with: go test ./core -run Fixture -add-fixture
var addFixture = flag.Bool("add-fixture", false, "write the fixture of the current ledger format")

func getFixturePath(format uint32) string {
	return filepath.Join("testdata", fmt.Sprint("format", format))
}

func buildFixtureCheckpoints() map[string]string {
	return map[string]string{"orders#0": "offset in orders#0", "orders#1": "offset in orders#1", "orders#2": "offset in orders#2"}
}

// writeFixture stores a group in the directory's snapshot, and a lock in its log.
func writeFixture(t *testing.T, c *cluster) {
	core, client, path := c.cores[0], c.newClient(), getFixturePath(ledger.Format)
	c.requireNoError(os.MkdirAll("testdata", 0o755))
	c.requireNoError(os.Mkdir(path, 0o755))
	client.saveCheckpoints()
	c.requireNoError(core.replica.TakeSnapshot(0))
	client.recordGrant(client.submitWithRetry(client.newAcquireCommand("nightly", []byte("value"))))
	_, err := backup.Save(filepath.Join(path, "backup"), c.newBackupDownloader(core))
	c.requireNoError(err)
	core.closeNode()
	c.requireNoError(os.CopyFS(filepath.Join(path, "data"), os.DirFS(core.cfg.Dir)))
	t.Log("wrote", path)
}

func TestFixturesOfEveryFormatOpen(t *testing.T) {
	if *addFixture {
		runWithCluster(t, 1, writeFixture)
		return
	}
	for format := uint32(consensus.FirstFormat); format <= ledger.Format; format++ {
		t.Run(fmt.Sprint("directory ", format), func(t *testing.T) {
			runSimulation(t, 1, func(t *testing.T, c *cluster) {
				core := c.cores[0]
				c.requireNoError(os.CopyFS(core.cfg.Dir, os.DirFS(filepath.Join(getFixturePath(format), "data"))))
				c.startCores(core)
				client := &testClient{c: c}
				locks := client.listLocks()
				if len(locks) != 1 || locks[0].GetName() != "nightly" || string(locks[0].GetValue()) != "value" {
					t.Fatalf("locks are %v", locks)
				}
				client.epoch = locks[0].GetEpoch()
				client.acquireWithRetry("nightly") // succeeds after the holder's session expires
				client.expectCheckpoints(buildFixtureCheckpoints(), false)
			})
		})
		t.Run(fmt.Sprint("backup ", format), func(t *testing.T) {
			runSimulation(t, 1, func(t *testing.T, c *cluster) {
				c.cores[0].cfg.Restore = filepath.Join(getFixturePath(format), "backup")
				c.startCores(c.cores[0])
				client := &testClient{c: c}
				if locks := client.listLocks(); len(locks) != 0 {
					t.Fatalf("locks are %v", locks)
				}
				client.acquireWithRetry("nightly")
				client.expectCheckpoints(buildFixtureCheckpoints(), true)
			})
		})
	}
}
