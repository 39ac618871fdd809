package integration

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	"github.com/doyen/doyen/proto/transport"
)

// recordingHost records the connections that it dials.
type recordingHost struct {
	transport.Host
	mu    sync.Mutex
	conns []*recordedConn
}

// recordedConn discards what it writes while isBlackholed is set.
type recordedConn struct {
	net.Conn
	writeCount   atomic.Int64
	isBlackholed atomic.Bool
}

func (h *recordingHost) Dial(ctx context.Context, addr string) (net.Conn, error) {
	conn, err := h.Host.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.conns = append(h.conns, &recordedConn{Conn: conn})
	return h.conns[len(h.conns)-1], nil
}

func (h *recordingHost) listConns() []*recordedConn {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.conns
}

func (c *recordedConn) Write(data []byte) (int, error) {
	c.writeCount.Add(1)
	if c.isBlackholed.Load() {
		return len(data), nil
	}
	return c.Conn.Write(data)
}

func (c *recordedConn) Read(buffer []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(buffer); err != nil || !c.isBlackholed.Load() {
			return n, err
		}
	}
}

// findBusiestConn returns the connection with the most writes during action.
func (h *recordingHost) findBusiestConn(action func()) (busiest *recordedConn) {
	for _, conn := range h.listConns() {
		conn.writeCount.Store(0)
	}
	action()
	for _, conn := range h.listConns() {
		if conn.RemoteAddr().String() == sim.CoreAddr(0) && (busiest == nil || conn.writeCount.Load() > busiest.writeCount.Load()) {
			busiest = conn
		}
	}
	return busiest
}

func TestBlackholeOfEitherUpstreamConnectionLosesNoLease(t *testing.T) {
	for _, blackholed := range []string{"commands", "renewals"} {
		t.Run(blackholed, func(t *testing.T) {
			host := new(recordingHost)
			wrapHost := func(_ int, cfg *edge.Config) { host.Host, cfg.Host = cfg.Host, host }
			sim.Run(t, sim.Options{Cores: 1, Edges: 1, Edge: wrapHost}, func(c *sim.Cluster) {
				cl := c.NewClient(0, client.Config{TTL: 3 * time.Second}, 0)
				lease := acquireLock(c, cl, "backup")
				time.Sleep(3 * time.Second)
				conns := map[string]*recordedConn{
					"renewals": host.findBusiestConn(func() { time.Sleep(10 * time.Second) }),
					"commands": host.findBusiestConn(func() { assertLeaseHeld(c, cl, lease) }),
				}
				if conns["renewals"] == conns["commands"] {
					c.T.Fatal("renewals and other commands share a connection")
				}
				conns[blackholed].isBlackholed.Store(true)
				time.Sleep(10 * time.Second)
				assertLeaseHeld(c, cl, lease)
			})
		})
	}
}

// startHolders starts count clients of the first edge that dial through host, each with one lock.
func startHolders(c *sim.Cluster, host *recordingHost, count int) (leases []*client.Lease, closeClients func()) {
	var clients []*client.Client
	host.Host = c.Net.Host(sim.ClientIP(0))
	for i := range count {
		cl, err := client.New(client.Config{Gateways: sim.ListAddresses(len(c.Edges), sim.GatewayAddr), Host: host, Logger: sim.NewLogger("holder")})
		c.RequireNoError(err)
		clients, leases = append(clients, cl), append(leases, acquireLock(c, cl, fmt.Sprint("lock", i)))
	}
	return leases, func() {
		for _, cl := range clients {
			_ = cl.Close()
		}
	}
}

// assertDialsDuringStalls stalls the core stallCount times, and checks the holders' new connections and leases.
func assertDialsDuringStalls(t *testing.T, holderCount, stallCount, maxDialCount int) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 3}, func(c *sim.Cluster) {
		host := new(recordingHost)
		leases, closeClients := startHolders(c, host, holderCount)
		defer closeClients()
		time.Sleep(3 * time.Second)
		startCount := len(host.listConns())
		for range stallCount {
			c.Net.Host(sim.CoreIP(0)).Pause()
			time.Sleep(1400 * time.Millisecond)
			c.Net.Host(sim.CoreIP(0)).Resume()
			time.Sleep(600 * time.Millisecond)
		}
		if dialCount := len(host.listConns()) - startCount; dialCount > maxDialCount {
			c.T.Errorf("the clients opened %d connections, expected at most %d", dialCount, maxDialCount)
		}
		assertLeasesValid(c, leases)
	})
}

// The first hedge dials each gateway. Later hedges redial only the gateway that did not answer.
func TestRepeatedHedgesReuseConnections(t *testing.T) { assertDialsDuringStalls(t, 10, 5, 10*(2+5)) }

func TestManyClientsDoNotHedgeDuringShortStall(t *testing.T) { assertDialsDuringStalls(t, 400, 1, 0) }

func TestManyClientsRideThroughSilentGateway(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 3}, func(c *sim.Cluster) {
		leases, closeClients := startHolders(c, new(recordingHost), 450)
		defer closeClients()
		time.Sleep(3 * time.Second)
		c.Net.Isolate(sim.EdgeIP(0))
		time.Sleep(8 * time.Second)
		assertLeasesValid(c, leases)
	})
}

func assertLeasesValid(c *sim.Cluster, leases []*client.Lease) {
	c.T.Helper()
	for _, lease := range leases {
		if !lease.Valid() {
			c.T.Fatalf("the lease on %s was lost", lease.Resource())
		}
	}
}

func TestManyClientsDoNotDelayFailoverPastShortTTL(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 2}, func(c *sim.Cluster) {
		_, closeClients := startHolders(c, new(recordingHost), 430)
		defer closeClients()
		var leases []*client.Lease
		for i := range 20 {
			leases = append(leases, acquireLock(c, c.NewClient(1, client.Config{TTL: time.Second}, 0, 1), fmt.Sprint("short", i)))
		}
		time.Sleep(time.Second)
		c.KillEdge(0)
		time.Sleep(3 * time.Second)
		assertLeasesValid(c, leases)
	})
}
