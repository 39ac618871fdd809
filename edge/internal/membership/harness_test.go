package membership

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	"github.com/doyen/doyen/integration/simnet"
)

const (
	gossipPort  = ":7410"
	gatewayPort = ":7420"
)

// cluster runs edges on a simulated network, in virtual time.
type cluster struct {
	t     testing.TB
	net   *simnet.Network
	edges []*edge
}

type edge struct {
	*Node
	ip     string
	host   *simnet.Host
	server *grpc.Server
}

func runSimulation(t *testing.T, scenario func(*cluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{t: t, net: simnet.New(1)}
		c.net.SetDefaultLink(simnet.Link{Delay: 250 * time.Microsecond, Jitter: 250 * time.Microsecond})
		defer func() {
			for _, e := range c.edges {
				e.kill()
			}
			time.Sleep(2 * time.Minute) // Wait for memberlist's in-flight probes to time out.
		}()
		scenario(c)
	})
}

func formatIP(i int) string { return fmt.Sprintf("10.0.%d.%d", i/250, i%250) }

func withSeeds(numbers ...int) func(*Config) {
	return func(cfg *Config) {
		cfg.Join = nil
		for _, i := range numbers {
			cfg.Join = append(cfg.Join, formatIP(i)+gossipPort)
		}
	}
}

func withNoLead(cfg *Config) { cfg.NoLead = true }

// startEdge starts edge number i. By default, its seed is edge 1.
func (c *cluster) startEdge(i int, options ...func(*Config)) *edge {
	c.t.Helper()
	e := &edge{ip: formatIP(i), host: c.net.Host(formatIP(i))}
	cfg := Config{Name: fmt.Sprint("e", i), Gossip: e.ip + gossipPort, Gateway: e.ip + gatewayPort, Join: []string{formatIP(1) + gossipPort}}
	cfg.Endpoint.Host, cfg.Endpoint.Insecure = e.host, true
	for _, option := range options {
		option(&cfg)
	}
	listener, err := cfg.Endpoint.Listen(cfg.Gateway)
	if err != nil {
		c.t.Fatal(err)
	}
	if e.Node, err = Start(cfg); err != nil {
		c.t.Fatal(err)
	}
	e.server = cfg.Endpoint.NewServer()
	e.Register(e.server)
	go func() { _ = e.server.Serve(listener) }() // Serve fails when the host crashes.
	c.edges = append(c.edges, e)
	return e
}

// formCluster starts edges 1 to count, each after the previous edge is admitted.
func (c *cluster) formCluster(count int, options ...func(*Config)) []*edge {
	c.t.Helper()
	var edges []*edge
	for i := 1; i <= count; i++ {
		e := c.startEdge(i, options...)
		edges = append(edges, e)
		c.waitUntil(5*time.Second, "admission", func() bool { return e.getView().Leader.ID != "" })
	}
	c.waitForConvergence(5*time.Second, edges...)
	return edges
}

func (e *edge) kill() {
	e.host.Crash()
	e.Close()
	e.server.Stop()
}

func (e *edge) leave(t testing.TB) {
	if err := e.Leave(context.Background()); err != nil {
		t.Error(err)
	}
	e.kill()
}

func (e *edge) getView() View {
	v, _ := e.View()
	return v
}

// formatMembers returns the edge's members, as "e1*:up e2:failed".
func (e *edge) formatMembers() string {
	var entries []string
	for _, m := range e.getView().Members {
		entries = append(entries, m.Name+map[bool]string{true: "*"}[m.IsLeader]+":"+m.Status.String())
	}
	return strings.Join(entries, " ")
}

// listEventMembers returns the members named by the edge's events of one kind.
func (e *edge) listEventMembers(kind Kind) []string {
	var names []string
	for _, event := range e.RecentEvents() {
		if event.Kind == kind {
			names = append(names, event.Member.Name)
		}
	}
	return names
}

func listIPs(edges ...*edge) []string {
	var list []string
	for _, e := range edges {
		list = append(list, e.ip)
	}
	return list
}

// waitUntil waits for condition to be true, and returns the elapsed virtual time.
func (c *cluster) waitUntil(timeout time.Duration, description string, condition func() bool) time.Duration {
	c.t.Helper()
	start := time.Now()
	for !condition() {
		if time.Since(start) > timeout {
			for _, e := range c.edges[:min(len(c.edges), 25)] {
				if v := e.getView(); e.ctx.Err() == nil {
					c.t.Logf("%s via %q, converged %v: %.300s", v.Self.Name, v.NextHop.Name, v.Converged, e.formatMembers())
				}
			}
			c.t.Fatalf("no %s within %v", description, timeout)
		}
		time.Sleep(10 * time.Millisecond)
	}
	return time.Since(start)
}

// waitForConvergence waits until edges share one converged view whose live members are exactly
// edges.
func (c *cluster) waitForConvergence(timeout time.Duration, edges ...*edge) time.Duration {
	c.t.Helper()
	return c.waitUntil(timeout, "agreement", func() bool {
		first := edges[0].getView()
		live := 0
		for _, m := range first.Members {
			if m.Status.IsLive() {
				live++
			}
		}
		return live == len(edges) &&
			!slices.ContainsFunc(edges, func(e *edge) bool { return !e.getView().Converged || e.getView().Leader != first.Leader }) &&
			!slices.ContainsFunc(edges, func(e *edge) bool { return !slices.Equal(e.getView().Members, first.Members) })
	})
}

// waitForLeader waits until each of edges reports leader as its leader.
func (c *cluster) waitForLeader(timeout time.Duration, leader *edge, edges ...*edge) time.Duration {
	c.t.Helper()
	return c.waitUntil(timeout, "succession", func() bool {
		return !slices.ContainsFunc(edges, func(e *edge) bool { return e.getView().Leader.ID != leader.id })
	})
}

func (c *cluster) expectMembers(e *edge, expected string) {
	c.t.Helper()
	if got := e.formatMembers(); got != expected {
		c.t.Fatalf("%s lists %q, expected %q", e.cfg.Name, got, expected)
	}
}

func (c *cluster) expectEvents(e *edge, kind Kind, expected ...string) {
	c.t.Helper()
	if got := e.listEventMembers(kind); !slices.Equal(got, expected) {
		c.t.Errorf("%s saw %q for %q, expected %q", e.cfg.Name, kind, got, expected)
	}
}

// expectNoLeaderChange checks that Stats.LeaderChanges is 0 for each of edges.
func (c *cluster) expectNoLeaderChange(edges ...*edge) {
	c.t.Helper()
	for _, e := range edges {
		if e.Stats().LeaderChanges != 0 {
			c.t.Errorf("%s has followed %q", e.cfg.Name, e.listEventMembers(LeaderChanged))
		}
	}
}
