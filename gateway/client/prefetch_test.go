package client

import (
	"context"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/doyen/doyen/integration/simnet"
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

func TestStandbyGatewayNameIsResolvedBeforeFailover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host := lookupRecordingHost{simnet.New(1).Host("10.0.0.1"), new(sync.Map)}
		g, err := newGatewayPool(transport.Endpoint{Host: host}, []string{"e1:7420", "e2:7420"}, nil)
		if err != nil {
			t.Fatal(err)
		}
		defer g.close()
		g.releaseConn(g.acquireConn())
		synctest.Wait()
		if _, found := host.names.Load("e2"); !found {
			t.Error("e2 has not been resolved")
		}
	})
}
