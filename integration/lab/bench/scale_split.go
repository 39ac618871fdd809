//go:build linux

package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/doyen/doyen/integration/netns"
	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/transport"
)

// runSplitScenario runs edgeCount edges on two sites, and partitions the network until each site
// has marked the other as failed. It requires root, iproute2 and nftables.
func runSplitScenario(s *scenarioRun, edgeCount int) {
	network := netns.New(s.trial)
	sites := []string{"east", "west"}
	edges := make([]edge, edgeCount)
	for i := range edges {
		host := network.Host(sites[2*i/edgeCount])
		server := &procs.Server{Name: fmt.Sprint("e", i+1), Addr: fmt.Sprint(host.IP, ":", 10000+i), Gossip: fmt.Sprint(host.IP, ":", 20000+i)}
		args := []string{procs.GetBinaryPath(s.trial, "doyen-edge"), "--insecure", "--name", server.Name, "--listen", server.Addr, "--gossip", server.Gossip}
		if i > 0 {
			args = append(args, "--join", edges[0].Gossip)
		}
		server.Process = host.Start(s.trial, args...)
		edges[i] = edge{server, dialGateway(s.trial, namespaceHost{namespace: host.Prefix[len(host.Prefix)-1]}, server.Addr)}
	}
	waitForAllUp(s.trial, edges)

	halves := [][]edge{edges[:(edgeCount+1)/2], edges[(edgeCount+1)/2:]}
	s.recordValue("Time from the cut until each half has a doyen", unitSeconds, measureSeconds(func() {
		network.Partition(sites[:1], sites[1:])
		for _, half := range halves {
			waitForGossipLeader(s.trial, half)
		}
	}))
	for _, half := range halves {
		waitForAllUp(s.trial, half)
	}
	s.sleep(20 * s.Duration)
	s.recordBoundedValue(10, "Time from the heal until all follow one doyen and list all as up", unitSeconds, measureSeconds(func() {
		network.Heal()
		waitForGossipLeader(s.trial, edges)
		waitForAllUp(s.trial, edges)
	}))
}

// namespaceHost is a transport.Host that dials from a network namespace.
type namespaceHost struct {
	transport.System
	namespace string
}

// Dial implements transport.Host.
func (h namespaceHost) Dial(ctx context.Context, addr string) (conn net.Conn, err error) {
	file, err := os.Open("/run/netns/" + h.namespace)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	runInGoroutine(func() {
		runtime.LockOSThread() // Never unlocked, so the thread exits with the goroutine.
		err = unix.Setns(int(file.Fd()), unix.CLONE_NEWNET)
		if err == nil {
			conn, err = h.System.Dial(ctx, addr)
		}
	})
	return conn, err
}
