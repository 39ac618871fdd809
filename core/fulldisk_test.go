//go:build system && linux

package core

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

// The other disk tests inject errors. This test makes Bolt receive a real ENOSPC.
func TestSmallVolumeFillsAndRecovers(t *testing.T) {
	volume := t.TempDir()
	if err := syscall.Mount("tmpfs", volume, "tmpfs", 0, "size=4m"); err != nil {
		t.Fatalf("mounting a small volume needs root: %v", err)
	}
	t.Cleanup(func() { _ = syscall.Unmount(volume, syscall.MNT_DETACH) })
	runSimulation(t, 1, func(t *testing.T, c *cluster) {
		core := c.cores[0]
		core.cfg.Dir = filepath.Join(volume, "data")
		c.startCores(core)
		client := c.newClient()
		check := client.holdLease()

		fillerPath := filepath.Join(volume, "ballast")
		if err := os.WriteFile(fillerPath, make([]byte, 4<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("filling the volume: %v", err)
		}
		granted := map[string]uint64{}
		for i := range 1000 {
			name := fmt.Sprint("lock", i)
			reply, err := client.submitOnce(client.newAcquireCommand(name, make([]byte, 4096)))
			if err != nil {
				break
			}
			granted[name] = client.recordGrant(reply)
		}
		c.waitUntil(time.Second, func() error { return checkErrorContains(core.Healthy(), "is full") })

		c.requireNoError(os.Remove(fillerPath))
		c.waitUntilReady(core)
		check()
		core.killNode()
		c.startCores(core)
		check()
		for name, epoch := range granted {
			if !client.isHeld(name, epoch) {
				t.Errorf("%s was granted but not saved", name)
			}
		}
	})
}
