package integration

import (
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
)

func TestClusterToleratesOneFullDiskAndRecoversFromAll(t *testing.T) {
	var full [3]atomic.Bool
	injectFullDisk := func(i int, cfg *core.Config) {
		cfg.WrapWrite = func(write func() error) error {
			if full[i].Load() {
				return syscall.ENOSPC
			}
			return write()
		}
	}
	sim.Run(t, sim.Options{Cores: 3, Edges: 1, Core: injectFullDisk}, func(c *sim.Cluster) {
		cl := c.NewClient(0, client.Config{}, 0)
		before := acquireLock(c, cl, "backup")
		full[c.FindCoreLeader()].Store(true)
		time.Sleep(15 * time.Second)
		assertLeaseHeld(c, cl, before)

		for i := range full {
			full[i].Store(true)
		}
		_, err := cl.TryLock(c.T.Context(), "unsaved")
		expectError(c, err, client.ErrUnavailable)
		if before.Valid() {
			c.T.Error("a lease was renewed while every disk was full")
		}

		for i := range full {
			full[i].Store(false)
		}
		contender := c.NewClient(1, client.Config{}, 0)
		for _, name := range []string{"backup", "unsaved"} {
			if after := acquireLock(c, contender, name); after.Epoch() <= before.Epoch() {
				c.T.Errorf("%s has epoch %d, after %d", name, after.Epoch(), before.Epoch())
			}
		}
	})
}
