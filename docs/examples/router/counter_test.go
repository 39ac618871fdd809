package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/integration/sim"
	"github.com/doyen/doyen/integration/simnet"
)

// instance is the service on a simulated host.
type instance struct {
	name, url string
	node      *edge.Node
	stop      func()
}

func newSimTransport(host *simnet.Host) *http.Transport {
	return &http.Transport{MaxIdleConnsPerHost: 256, DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return host.Dial(ctx, address) }}
}

// startEdge starts an edge that joins the edge with the previous index.
func startEdge(c *sim.Cluster, index int, noLead bool) *edge.Node {
	name := fmt.Sprint("i", index)
	node, err := edge.Start(c.T.Context(), edge.Config{
		Name: name, Listen: sim.GatewayAddr(index), Gossip: sim.GossipAddr(index), Join: []string{sim.GossipAddr(max(0, index-1))},
		NoLead: noLead, Host: c.Net.Host(sim.EdgeIP(index)), Insecure: true, Logger: sim.NewLogger(name),
	})
	c.RequireNoError(err)
	return node
}

func startInstance(c *sim.Cluster, index int, revision string) *instance {
	host, node := c.Net.Host(sim.EdgeIP(index)), startEdge(c, index, false)
	listener, err := host.Listen(host.IP() + ":80")
	c.RequireNoError(err)
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error, 1)
	go func() { served <- serve(ctx, node, listener, newSimTransport(host), revision) }()
	return &instance{node.Self().Name, "http://" + host.IP() + ":80", node, sync.OnceFunc(func() {
		cancel()
		defer node.Close()
		if err := <-served; err != nil {
			c.T.Error(err)
		}
	})}
}

func TestInstancesForwardKeyToSingleOwner(t *testing.T) {
	sim.Run(t, sim.Options{}, func(c *sim.Cluster) {
		first := startInstance(c, 0, "")
		defer first.stop()
		time.Sleep(5 * time.Second)
		second := startInstance(c, 1, "")
		defer second.stop()
		time.Sleep(10 * time.Second)
		transport := newSimTransport(c.Net.Host(sim.ClientIP(0)))
		defer transport.CloseIdleConnections()

		for round, test := range []struct {
			entry              *instance
			expectedOwnerCount int
		}{{first, 2}, {second, 2}, {first, 1}} {
			if test.expectedOwnerCount == 1 {
				second.stop()
			}
			owners := map[string]bool{}
			for i := range 20 {
				owner, count, err := postHit(c.T.Context(), transport, fmt.Sprint(test.entry.url, "/hits/key", i))
				if owners[owner] = true; err != nil || count != round+1 {
					c.T.Fatalf("key%d has count %d and error %v, expected %d", i, count, err, round+1)
				}
			}
			if len(owners) != test.expectedOwnerCount {
				c.T.Errorf("in round %d the owners are %v, expected %d", round, owners, test.expectedOwnerCount)
			}
		}
	})
}

// The deploy also replaces the gossip leader, which is the group's authority, at every step.
func TestRollingDeployFailsNoRequestAndMovesEachPartitionOnce(t *testing.T) {
	sim.Run(t, sim.Options{}, func(c *sim.Cluster) {
		// With this delay, many requests arrive during a hand-off.
		c.Net.SetDefaultLink(simnet.Link{Delay: 5 * time.Millisecond, Jitter: 2 * time.Millisecond})
		var instances []*instance
		defer func() {
			for _, i := range instances {
				i.stop()
			}
		}()
		for i := range instanceCount {
			instances = append(instances, startInstance(c, i, "v1"))
			time.Sleep(time.Second)
		}
		caller := startEdge(c, instanceCount, true)
		defer caller.Close()
		c.RequireNoError(caller.WaitConverged(c.T.Context()))
		monitor := newDeployMonitor(c.T, caller.Client())
		waitForShare := func(i *instance) {
			c.WaitUntil(i.name+" to hold its share", time.Minute, func() bool { return monitor.countPartitions(i.name) == partitionCount/instanceCount })
		}
		time.Sleep(10 * time.Second)
		for _, i := range instances {
			waitForShare(i)
		}

		monitor.startLoad(caller.Client(), newSimTransport(c.Net.Host(sim.EdgeIP(instanceCount))))
		defer monitor.stop()
		for i := range instanceCount {
			replacement := startInstance(c, instanceCount+1+i, "v2")
			instances = append(instances, replacement)
			time.Sleep(time.Second)
			instances[i].stop()
			waitForShare(replacement)
		}
		time.Sleep(2 * time.Second)
		monitor.checkResults()
	})
}
