package main

import (
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/doyen/doyen/edge"
)

// startLoadBalancer forwards connections to backendAddresses in round-robin order.
func startLoadBalancer(t *testing.T, backendAddresses ...string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var connections sync.WaitGroup
	t.Cleanup(func() { listener.Close(); connections.Wait() })
	connections.Go(func() {
		for i := 0; ; i++ {
			clientConn, err := listener.Accept()
			if err != nil {
				return
			}
			connections.Go(func() {
				defer clientConn.Close()
				if backendConn, err := net.Dial("tcp", backendAddresses[i%len(backendAddresses)]); err == nil {
					connections.Go(func() { _, _ = io.Copy(backendConn, clientConn); backendConn.Close() })
					_, _ = io.Copy(clientConn, backendConn)
				}
			})
		}
	})
	return listener.Addr().String()
}

func TestCommandFaultyBackendRedialsLoadBalancer(t *testing.T) {
	r := newHarness(t)
	closingAddress := startLoadBalancer(t, "") // accepts each connection, and closes it immediately
	coreless := r.startEdge(edge.Config{Name: "e2", Core: []string{closingAddress}, Join: []string{r.edge.GossipAddr()}})
	if err := coreless.WaitConverged(t.Context()); err != nil {
		t.Fatal(err)
	}
	for name, faultyAddress := range map[string]string{"without a core": coreless.Addr(), "dead": closingAddress} {
		if call := r.withFlags("--gateway", startLoadBalancer(t, faultyAddress, r.edge.Addr())).runCommand("locks"); call.code != 0 {
			t.Errorf("first edge %s: exit code %d, expected 0: %s", name, call.code, call.stderr.String())
		}
	}
}

func TestStatusGatewaysOfTwoClustersReportsConflict(t *testing.T) {
	first, second := newHarness(t), newHarness(t)
	both := first.withFlags("--gateway", first.edge.Addr()+","+second.edge.Addr())
	both.waitUntil("status reports the conflict", func() bool {
		call := both.runCommand("status")
		return call.code == 1 && strings.Contains(call.stdout.String(), "cluster conflict")
	})
}
