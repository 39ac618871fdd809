package core

import (
	"context"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/proto/transport"
)

type lookupRecordingHost struct {
	transport.Host
	names *sync.Map
}

func (h lookupRecordingHost) Lookup(ctx context.Context, name string) ([]netip.Addr, error) {
	h.names.Store(name, true)
	return h.Host.Lookup(ctx, name)
}

func TestFollowerResolvesRaftNamesThatItHasNotDialled(t *testing.T) {
	runSimulation(t, 3, func(t *testing.T, c *cluster) {
		var names sync.Map
		for _, core := range c.cores {
			core.cfg.AdvertiseRaft = core.cfg.Name + ".raft"
			c.network.SetName(core.cfg.AdvertiseRaft, core.ip)
		}
		c.cores[1].wrapHost = func(host transport.Host) transport.Host { return lookupRecordingHost{host, &names} }
		c.startCores(c.cores...)
		time.Sleep(2 * time.Second)
		if _, found := names.Load("c3.raft"); !found {
			t.Error("c2 has not resolved c3.raft")
		}
	})
}
