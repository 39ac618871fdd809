package integration

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
)

const (
	balancerIP      = "10.4.0.1"
	balancerAddress = balancerIP + ":7420"
)

// startLoadBalancer forwards each connection to a random edge, with no health check.
func startLoadBalancer(c *sim.Cluster) {
	host := c.Net.Host(balancerIP)
	listener, err := host.Listen(balancerAddress)
	c.RequireNoError(err)
	var connections sync.WaitGroup
	c.T.Cleanup(func() { host.Crash(); listener.Close(); connections.Wait() })
	forward := func(clientConn net.Conn, backendAddress string) {
		defer clientConn.Close()
		backendConn, err := host.Dial(c.T.Context(), backendAddress)
		if err != nil {
			return
		}
		defer backendConn.Close()
		connections.Go(func() { _, _ = io.Copy(backendConn, clientConn); backendConn.Close() })
		_, _ = io.Copy(clientConn, backendConn)
	}
	random, edgeCount := rand.New(rand.NewPCG(1, 2)), len(c.Edges)
	connections.Go(func() {
		for clientConn, err := listener.Accept(); err == nil; clientConn, err = listener.Accept() {
			backendAddress := sim.GatewayAddr(random.IntN(edgeCount))
			connections.Go(func() { forward(clientConn, backendAddress) })
		}
	})
}

func TestEdgeFailureBehindLoadBalancerLosesNoLease(t *testing.T) {
	const holderCount = 36
	for name, injectFault := range map[string]func(*sim.Cluster){
		"loses the core": func(c *sim.Cluster) { c.Net.Partition([]string{sim.EdgeIP(1)}, []string{sim.CoreIP(0)}) },
		"paused":         func(c *sim.Cluster) { c.Net.Host(sim.EdgeIP(1)).Pause() },
		"killed":         func(c *sim.Cluster) { c.KillEdge(1) },
	} {
		t.Run(name, func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: 1, Edges: 3}, func(c *sim.Cluster) {
				startLoadBalancer(c)
				c.Net.Partition(sim.ListAddresses(holderCount, sim.ClientIP), sim.ListAddresses(3, sim.EdgeIP))
				var leases []*client.Lease
				for i := range holderCount {
					leases = append(leases, acquireLock(c, c.NewClient(i, client.Config{Gateways: []string{balancerAddress}}), fmt.Sprint("lock", i)))
				}
				time.Sleep(2 * time.Second)
				injectFault(c)
				time.Sleep(12 * time.Second)
				for _, lease := range leases {
					if !lease.Valid() {
						c.T.Errorf("%s was lost", lease.Resource())
					}
				}
				c.Net.Host(sim.EdgeIP(1)).Resume()
			})
		})
	}
}
