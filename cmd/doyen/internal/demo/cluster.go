// Package demo implements `doyen dev`: an in-process cluster on loopback, sample workers and fault
// injection. It writes to one data directory.
package demo

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/transport"
)

const (
	anyPort = "127.0.0.1:0"
	// waitTimeout bounds each wait for a cluster state.
	waitTimeout = time.Minute
)

// Config sets a cluster's directory and addresses. Other listeners use ephemeral ports.
type Config struct {
	Dir          string // the core's data directory
	Listen, HTTP string // the first edge's addresses
	Logger       *slog.Logger
}

// Cluster is a core and three edges. The first edge starts as the gossip leader.
type Cluster struct {
	Core  *core.Node
	Edges []*edge.Node

	configs []edge.Config // indexed like Edges
	network *network
	log     *slog.Logger
}

// Start starts a cluster, and returns when every node is ready and the edges have converged.
func Start(ctx context.Context, cfg Config) (*Cluster, error) {
	// Check the ports before the core starts, so that a port conflict creates no data files.
	for _, l := range [][2]string{{"--listen", cfg.Listen}, {"--http", cfg.HTTP}} {
		if !transport.IsLoopback(l[1]) {
			return nil, fmt.Errorf("%s %q is not a loopback address like 127.0.0.1:7420; to serve other machines, run doyen-core and doyen-edge", l[0], l[1])
		}
		listener, err := transport.Endpoint{}.Listen(l[1])
		if err != nil {
			return nil, fmt.Errorf("%s: %w", l[0], err)
		}
		listener.Close()
	}
	coreNode, err := core.Start(ctx, core.Config{Name: "c1", Dir: cfg.Dir, Listen: anyPort, Raft: anyPort, Logger: cfg.Logger})
	if err != nil {
		return nil, err
	}
	c := &Cluster{Core: coreNode, network: &network{owner: map[socket]*host{}}, log: cfg.Logger}
	if err := c.startEdges(ctx, cfg); err != nil {
		_ = c.Close() // The startup error is returned instead.
		return nil, err
	}
	return c, nil
}

func (c *Cluster) startEdges(ctx context.Context, cfg Config) error {
	if err := waitUntil(ctx, c.Core.Ready); err != nil {
		return err
	}
	edgeConfig := edge.Config{Listen: cfg.Listen, HTTP: cfg.HTTP, Core: []string{c.Core.Addr()}}
	for _, edgeConfig.Name = range []string{"e1", "e2", "e3"} {
		edgeConfig.Logger, edgeConfig.Host = cfg.Logger.With("edge", edgeConfig.Name), c.network.newHost()
		node, err := edge.Start(ctx, edgeConfig)
		if err != nil {
			return err
		}
		c.Edges, c.configs = append(c.Edges, node), append(c.configs, edgeConfig)
		if err := waitUntil(ctx, node.Ready); err != nil {
			return err
		}
		edgeConfig.Listen, edgeConfig.HTTP, edgeConfig.Join = anyPort, anyPort, []string{c.Edges[0].GossipAddr()}
	}
	return c.waitForConvergence(ctx)
}

// restartEdge restarts the killed edge at index i, on its previous addresses.
func (c *Cluster) restartEdge(ctx context.Context, i int) error {
	cfg, old := c.configs[i], c.Edges[i]
	cfg.Listen, cfg.Gossip, cfg.HTTP, cfg.Join = old.Addr(), old.GossipAddr(), old.HTTPAddr(), nil
	for _, node := range c.Edges {
		if node != old {
			cfg.Join = append(cfg.Join, node.GossipAddr())
		}
	}
	node, err := edge.Start(ctx, cfg)
	if err != nil {
		return err
	}
	c.Edges[i] = node
	return c.waitForConvergence(ctx)
}

func (c *Cluster) waitForConvergence(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	for _, node := range slices.Backward(c.Edges) {
		if err := node.WaitConverged(ctx); err != nil {
			return err
		}
	}
	return nil
}

// waitUntil polls condition until it returns nil. After waitTimeout it returns the last error.
func waitUntil(ctx context.Context, condition func() error) error {
	deadline := time.Now().Add(waitTimeout)
	for err := condition(); err != nil; err = condition() {
		if time.Now().After(deadline) {
			return fmt.Errorf("timed out after %v: %w", waitTimeout, err)
		}
		if !leasetime.Sleep(ctx, 10*time.Millisecond) {
			return ctx.Err()
		}
	}
	return nil
}

// PrintAddresses prints the listen addresses of the core and of each edge.
func (c *Cluster) PrintAddresses(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "  core c1\t%s\n", c.Core.Addr())
	for _, node := range c.Edges {
		fmt.Fprintf(table, "  edge %s\t%s\tgossip %s\t%s\n", node.Self().Name, node.Addr(), node.GossipAddr(), formatDashboardURL(node))
	}
	fmt.Fprintf(table, "\nThe dashboard and the HTTP API are at %s\n", formatDashboardURL(c.Edges[0]))
	return table.Flush()
}

func formatDashboardURL(node *edge.Node) string { return "http://" + node.HTTPAddr() }

// PrintSampleCommands prints sample invocations of program, ending with extraCommands.
func (c *Cluster) PrintSampleCommands(out io.Writer, program string, extraCommands ...string) {
	fmt.Fprint(out, "\nTry these in another terminal:\n\n")
	if addr := c.Edges[0].Addr(); addr != client.DefaultGateway {
		fmt.Fprintf(out, "  export DOYEN_GATEWAY=%s\n", addr)
	}
	for _, command := range append([]string{"status", "members", "lock backup -- sh -c 'echo holding epoch $DOYEN_EPOCH'"}, extraCommands...) {
		fmt.Fprintf(out, "  %s %s\n", program, command)
	}
}

// Close stops the edges in reverse start order, and then the core.
func (c *Cluster) Close() error {
	for _, node := range slices.Backward(c.Edges) {
		node.Kill() // A graceful leave is unnecessary, because every edge stops.
	}
	return c.Core.Close()
}

// stepDelay lets the user read the output, and the workers advance their checkpoints.
const stepDelay = 1500 * time.Millisecond

// StopHint is the last line of the startup output.
const StopHint = "\nPress Ctrl-C to stop.\n"

// RunDemo starts sample workers and shows a hand-off. It then runs the fault scenarios read from in,
// until ctx is cancelled. program is the doyen command's argv[0].
func (c *Cluster) RunDemo(ctx context.Context, in io.Reader, out io.Writer, program string) error {
	workers := &workerPool{cluster: c}
	defer workers.close()
	defer c.network.heal() // so that the workers can close their sessions
	if err := c.showHandOff(ctx, out, workers); err != nil {
		return err
	}
	c.PrintSampleCommands(out, program, "owners "+fencedGroup, "work "+fencedGroup+" --name mine", "locate "+fencedGroup+" customer-42", "history '"+fencedGroup+"#0'")
	d := &faultInjector{Cluster: c, pool: workers, out: out}
	d.printMenu()
	fmt.Fprint(out, StopHint)
	d.readCommands(ctx, in)
	return nil
}

func (c *Cluster) showHandOff(ctx context.Context, out io.Writer, workers *workerPool) error {
	fmt.Fprintf(out, "\nWorkers w1, w2 and w3 join the fenced group %q and the tolerant group %q.\n"+
		"In %[1]q each counts orders on its partitions, and saves the count as a checkpoint.\n\n", fencedGroup, tolerantGroup)
	for range c.Edges {
		if _, err := workers.startWorker(ctx); err != nil {
			return err
		}
	}
	before, err := workers.waitForBalance(ctx)
	if err != nil {
		return err
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "  PARTITION\tOWNER\tEPOCH")
	for p := range partitionCount {
		fmt.Fprintf(table, "  %d\t%s\t%d\n", p, before[p].worker, before[p].epoch)
	}
	if err := table.Flush(); err != nil {
		return err
	}

	if !leasetime.Sleep(ctx, stepDelay) {
		return ctx.Err()
	}
	fmt.Fprint(out, "\nStopping w2. Its partitions move, with their checkpoints and higher epochs:\n\n")
	workers.removeWorker(1).stop()
	after, err := workers.waitForBalance(ctx)
	if err != nil {
		return err
	}
	retainedCount := 0
	for p := range partitionCount {
		if previous, current := before[p], after[p]; previous == current {
			retainedCount++
		} else {
			fmt.Fprintf(table, "  partition %d\t%s -> %s\tepoch %d -> %d\tresumes after order %d\n", p, previous.worker, current.worker, previous.epoch, current.epoch, current.initialCheckpoint)
		}
	}
	fmt.Fprintf(table, "\nThe other %d kept their owners and epochs. A store that refuses lower epochs can take no late write from w2.\n", retainedCount)
	return table.Flush()
}
