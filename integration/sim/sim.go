// Package sim runs whole clusters in one process, with the real core, edge and SDK. It uses a
// simulated network, virtual time and Bolt files on disk. It is for tests, and is not stable API.
package sim

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/core/filesystem"
	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/simnet"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

// Options configure a cluster.
type Options struct {
	Cores, Edges int
	Seed         uint64
	// Core and Edge may adjust each member's configuration, at every start.
	Core func(i int, cfg *core.Config)
	Edge func(i int, cfg *edge.Config)
}

// Cluster is a running cluster. Member indexes start at 0, and names at c1 and e1. Edges start
// in order, so e1 is the first gossip leader.
type Cluster struct {
	T     *testing.T
	Net   *simnet.Network
	Cores []*core.Node // nil for a stopped core
	Edges []*edge.Node // nil for a stopped edge

	options    Options
	dir        string
	clients    []*client.Client
	goroutines sync.WaitGroup
}

// Run starts a cluster in a synctest bubble, waits until it is ready, runs scenario, and stops
// the cluster. A leaked goroutine fails the test. Set SIM_LOG=1 to print every member's log.
func Run(t *testing.T, options Options, scenario func(*Cluster)) {
	t.Helper()
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		c := &Cluster{T: t, Net: simnet.New(options.Seed), options: options, dir: dir}
		c.Net.SetDefaultLink(simnet.Link{Delay: 200 * time.Microsecond})
		defer c.close()
		for i := range options.Cores {
			c.StartCore(i)
		}
		for i := range options.Edges {
			c.StartEdge(i)
			c.WaitUntil("the edge to be admitted", 10*time.Second, func() bool { return c.Edges[i].Self().Status == edge.Up })
		}
		if options.Cores > 0 {
			c.WaitUntil("a core leader", 10*time.Second, func() bool { return c.FindCoreLeader() >= 0 })
		}
		scenario(c)
	})
}

func (c *Cluster) close() {
	c.Net.Heal()
	var closeGroup sync.WaitGroup
	for _, cl := range c.clients {
		closeGroup.Go(func() { _ = cl.Close() })
	}
	closeGroup.Wait()
	c.goroutines.Wait()
	for i := range c.Edges {
		c.KillEdge(i)
	}
	for i := range c.Cores {
		c.KillCore(i)
	}
	time.Sleep(2 * time.Minute) // lets memberlist's pending probes time out
}

// CoreIP returns the IP address of core i. The addresses exist only in the simulated network.
func CoreIP(i int) string { return formatIP(1, i) }

// EdgeIP returns the IP address of edge i.
func EdgeIP(i int) string { return formatIP(2, i) }

// ClientIP returns the IP address of application host i.
func ClientIP(i int) string { return formatIP(3, i) }

func formatIP(kind, i int) string { return fmt.Sprintf("10.%d.%d.%d", kind, (i+1)/256, (i+1)%256) }

// CoreAddr returns the gRPC address of core i.
func CoreAddr(i int) string { return CoreIP(i) + ":7400" }

// GatewayAddr returns the gRPC address of edge i.
func GatewayAddr(i int) string { return EdgeIP(i) + ":7420" }

// GossipAddr returns the gossip address of edge i.
func GossipAddr(i int) string { return EdgeIP(i) + ":7410" }

// ListAddresses returns getAddress(i) for i from 0 to count-1.
func ListAddresses(count int, getAddress func(int) string) (list []string) {
	for i := range count {
		list = append(list, getAddress(i))
	}
	return list
}

// NewLogger returns a logger for the named member. It discards output unless SIM_LOG is set.
func NewLogger(name string) *slog.Logger {
	if os.Getenv("SIM_LOG") == "" {
		return slog.New(slog.DiscardHandler)
	}
	return slog.New(slog.NewTextHandler(os.Stderr, nil)).With("at", name)
}

// CoreDir returns the data directory of core i.
func (c *Cluster) CoreDir(i int) string { return filepath.Join(c.dir, fmt.Sprint("c", i+1)) }

// StartCore starts a core, or restarts one from its directory.
func (c *Cluster) StartCore(i int) {
	c.T.Helper()
	name := fmt.Sprint("c", i+1)
	cfg := core.Config{
		Name: name, Dir: c.CoreDir(i), Listen: CoreAddr(i), Raft: CoreIP(i) + ":7401", Peers: ListAddresses(max(c.options.Cores, i+1), CoreAddr),
		Endpoint: transport.Endpoint{Host: c.Net.Host(CoreIP(i)), Insecure: true}, Logger: NewLogger(name),
		FileSystem: filesystem.Unsynced{},
	}
	if c.options.Core != nil {
		c.options.Core(i, &cfg)
	}
	node, err := core.Start(context.Background(), cfg)
	c.RequireNoError(err)
	setNode(&c.Cores, i, node)
}

// StartEdge starts edge i, with the first three edges as its seeds.
func (c *Cluster) StartEdge(i int) {
	c.T.Helper()
	name := fmt.Sprint("e", i+1)
	cfg := edge.Config{
		Name: name, Listen: GatewayAddr(i), Gossip: GossipAddr(i), Join: ListAddresses(min(3, c.options.Edges), GossipAddr),
		Core: ListAddresses(c.options.Cores, CoreAddr), Host: c.Net.Host(EdgeIP(i)), Insecure: true, Logger: NewLogger(name),
	}
	if c.options.Edge != nil {
		c.options.Edge(i, &cfg)
	}
	node, err := edge.Start(context.Background(), cfg)
	c.RequireNoError(err)
	setNode(&c.Edges, i, node)
}

func setNode[T any](list *[]*T, i int, node *T) {
	for len(*list) <= i {
		*list = append(*list, nil)
	}
	(*list)[i] = node
}

// KillCore simulates SIGKILL for core i.
func (c *Cluster) KillCore(i int) {
	if node := c.Cores[i]; node != nil {
		c.Net.Host(CoreIP(i)).Crash()
		c.Cores[i] = nil
		node.Kill()
	}
}

// KillEdge simulates SIGKILL for edge i.
func (c *Cluster) KillEdge(i int) {
	if node := c.Edges[i]; node != nil {
		c.Net.Host(EdgeIP(i)).Crash()
		c.Edges[i] = nil
		node.Kill()
	}
}

// FindCoreLeader returns the index of the core leader, or -1.
func (c *Cluster) FindCoreLeader() int {
	for i, node := range c.Cores {
		if node != nil && node.Leading() {
			return i
		}
	}
	return -1
}

// NewClient starts an SDK client on ClientIP(host), with the given edges as its gateways.
func (c *Cluster) NewClient(host int, cfg client.Config, edges ...int) *client.Client {
	c.T.Helper()
	for _, i := range edges {
		cfg.Gateways = append(cfg.Gateways, GatewayAddr(i))
	}
	if cfg.Name == "" {
		cfg.Name = fmt.Sprint("w", host+1)
	}
	cfg.Host, cfg.Logger = c.Net.Host(ClientIP(host)), NewLogger(cfg.Name)
	cl, err := client.New(cfg)
	c.RequireNoError(err)
	c.clients = append(c.clients, cl)
	return cl
}

// NewGatewayClient returns a gRPC client for edge i that connects from the edge's own host.
func (c *Cluster) NewGatewayClient(i int) pb.GatewayClient {
	return pb.NewGatewayClient(c.Edges[i].Client().Conn())
}

// Go runs f in a goroutine. f must return once the clients are closed.
func (c *Cluster) Go(f func()) { c.goroutines.Go(f) }

// RequireNoError fails the test if err is not nil.
func (c *Cluster) RequireNoError(err error) {
	c.T.Helper()
	if err != nil {
		c.T.Fatal(err)
	}
}

// WaitUntil polls condition in virtual time, and returns the elapsed time. It fails the test
// after timeout.
func (c *Cluster) WaitUntil(description string, timeout time.Duration, condition func() bool) time.Duration {
	c.T.Helper()
	startTime := time.Now()
	for !condition() {
		if time.Since(startTime) > timeout {
			c.T.Fatalf("waited %v for %s", timeout, description)
		}
		time.Sleep(max(5*time.Millisecond, time.Since(startTime)/100))
	}
	return time.Since(startTime)
}
