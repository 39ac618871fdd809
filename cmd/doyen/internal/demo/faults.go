package demo

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/doyen/doyen/edge"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
)

const maxWorkers = 6

// faultInjector runs one scenario at a time, and prints the observed result. The first edge is never
// isolated, so it can always reach the core.
type faultInjector struct {
	*Cluster
	pool *workerPool
	out  io.Writer

	isolatedWorker *worker // nil unless the network is partitioned
	splitAt        time.Time
}

type faultScenario struct {
	name, description string
	requiresSplit     bool
	run               func(*faultInjector, context.Context) error
}

var faultScenarios = []faultScenario{
	{"worker", "kill a worker", false, (*faultInjector).killWorker},
	{"add", "add a worker", false, (*faultInjector).addWorker},
	{"load", "make one partition hot", false, (*faultInjector).shiftLoad},
	{"doyen", "kill the doyen", false, (*faultInjector).killDoyen},
	{"split", "split the network", false, (*faultInjector).partitionNetwork},
	{"heal", "heal it", true, (*faultInjector).healNetwork},
}

func (d *faultInjector) printMenu() {
	fmt.Fprintf(d.out, "\nOpen the dashboard at %s, then type a letter here and press Enter:\n\n", formatDashboardURL(d.Edges[0]))
	for _, item := range faultScenarios {
		fmt.Fprintf(d.out, "  %s  %s\n", item.name[:1], item.description)
	}
}

// readCommands runs the scenario that each line of in names, until ctx is cancelled.
func (d *faultInjector) readCommands(ctx context.Context, in io.Reader) {
	lines := make(chan string)
	// A terminal read cannot be cancelled, so this goroutine may run until the process exits.
	go func() {
		for scanner := bufio.NewScanner(in); scanner.Scan(); {
			select {
			case lines <- scanner.Text():
			case <-ctx.Done():
				return
			}
		}
	}()
	for {
		select {
		case line := <-lines:
			if err := d.runScenario(ctx, strings.ToLower(strings.TrimSpace(line))); err != nil && ctx.Err() == nil {
				fmt.Fprintf(d.out, "\nNot done: %v.\n", err)
			}
		case <-ctx.Done():
			return
		}
	}
}

func (d *faultInjector) runScenario(ctx context.Context, input string) error {
	i := slices.IndexFunc(faultScenarios, func(item faultScenario) bool { return input == item.name || input == item.name[:1] })
	switch split := d.isolatedWorker != nil; {
	case input == "":
		return nil
	case i < 0:
		fmt.Fprintf(d.out, "\nThere is no drill %q.\n", input)
		d.printMenu()
		return nil
	case split && !faultScenarios[i].requiresSplit:
		return errors.New("the network is split; type h to heal it first")
	case !split && faultScenarios[i].requiresSplit:
		return errors.New("the network is whole; type s to split it first")
	}
	return faultScenarios[i].run(d, ctx)
}

// waitForOwners waits until the first edge lists an owner other than excludedWorker for every
// partition of group.
func (d *faultInjector) waitForOwners(ctx context.Context, group string, mode pb.Mode, excludedWorker string) (owners []*pb.Owner, err error) {
	err = waitUntil(ctx, func() error {
		ctx, cancel := context.WithTimeout(ctx, waitTimeout)
		defer cancel()
		list, err := d.newGatewayClient().ListOwners(ctx, &pb.ListOwnersRequest{Group: group, Mode: mode})
		owners = list.GetOwners()
		if slices.ContainsFunc(owners, func(o *pb.Owner) bool { return o.Owner == "" || o.Owner == excludedWorker }) {
			return fmt.Errorf("not every partition of %q has a running owner", group)
		}
		return err
	})
	return owners, err
}

func (d *faultInjector) newGatewayClient() pb.GatewayClient {
	return pb.NewGatewayClient(d.Edges[0].Client().Conn())
}

// waitForPartialOwnership waits until w owns some, but not all, partitions of both groups.
func waitForPartialOwnership(ctx context.Context, w *worker) error {
	return waitUntil(ctx, func() error {
		leases, claims := w.countOwned()
		if min(leases, claims) == 0 || max(leases, claims) == partitionCount {
			return fmt.Errorf("%s holds %d partitions of %q and %d of %q", w.name, leases, fencedGroup, claims, tolerantGroup)
		}
		return nil
	})
}

func (d *faultInjector) addWorker(ctx context.Context) error {
	if len(d.pool.workers) == maxWorkers {
		return fmt.Errorf("the demo runs at most %d workers; type w to kill one", maxWorkers)
	}
	w, err := d.pool.startWorker(ctx)
	if err == nil {
		err = waitForPartialOwnership(ctx, w)
	}
	if err == nil {
		fmt.Fprintf(d.out, "\nAdded %s. The others are handing it a share of both groups.\n", w.name)
	}
	return err
}

// ensureTwoWorkers adds a worker if needed, so that one remains after a failure.
func (d *faultInjector) ensureTwoWorkers(ctx context.Context) error {
	if len(d.pool.workers) > 1 {
		return nil
	}
	return d.addWorker(ctx)
}

func (d *faultInjector) shiftLoad(ctx context.Context) error {
	if err := d.ensureTwoWorkers(ctx); err != nil {
		return err
	}
	return d.pool.startTenants().showHotPartition(ctx, d.out, d.pool.workers[0].sdk, len(d.pool.workers))
}

func (d *faultInjector) killWorker(ctx context.Context) error {
	if err := d.ensureTwoWorkers(ctx); err != nil {
		return err
	}
	before, err := d.waitForOwners(ctx, fencedGroup, pb.Mode_FENCED, "")
	if err != nil {
		return err
	}
	killedName, start := d.pool.killOldest().name, time.Now()
	fmt.Fprintf(d.out, "\nKilled %s. Nobody can be sure that it has stopped, so its leases stand until their TTL runs out.\n\n", killedName)
	after, err := d.waitForOwners(ctx, fencedGroup, pb.Mode_FENCED, killedName)
	if err != nil {
		return err
	}
	table := tabwriter.NewWriter(d.out, 0, 0, 2, ' ', 0)
	for p, previous := range before[:min(len(before), len(after))] {
		if previous.Owner == killedName {
			fmt.Fprintf(table, "  partition %d\t%s -> %s\tepoch %d -> %d\n", p, killedName, after[p].Owner, previous.Epoch, after[p].Epoch)
		}
	}
	fmt.Fprintf(table, "\nFailover took %.1f s.\n", time.Since(start).Seconds())
	return table.Flush()
}

func (d *faultInjector) killDoyen(ctx context.Context) error {
	i := slices.IndexFunc(d.Edges, isDoyen)
	if i < 0 {
		return errors.New("none of the demo's edges is the doyen; stop any other edge that has joined")
	}
	killedName, before, start := d.Edges[i].Self().Name, d.pool.listOwnership(), time.Now()
	others := slices.Delete(slices.Clone(d.Edges), i, i+1)
	d.Edges[i].Kill()
	fmt.Fprintf(d.out, "\nKilled the doyen, %s. Until it restarts, use the dashboard at %s\n", killedName, formatDashboardURL(others[0]))
	var successor edge.Member
	err := waitUntil(ctx, func() error {
		successor, _ = others[0].Doyen()
		if successor.Name == "" || successor.Name == killedName {
			return errors.New("no edge has taken over")
		}
		return nil
	})
	if err != nil {
		return err
	}
	fmt.Fprintf(d.out, "%s, the next oldest, took over after %v, with no vote. Waiting one TTL, to see if any lease runs out.\n", successor.Name, time.Since(start).Round(time.Millisecond))
	if !leasetime.Sleep(ctx, limits.DefaultTTL) {
		return ctx.Err()
	}
	if err := d.restartEdge(ctx, i); err != nil {
		return err
	}
	retainedCount := 0
	for p, current := range d.pool.listOwnership() {
		if before[p] == current {
			retainedCount++
		}
	}
	fmt.Fprintf(d.out, "%d of the workers' %d leases kept their epochs. %s has restarted as the youngest edge, with its dashboard at %s\n", retainedCount, len(before), killedName, formatDashboardURL(d.Edges[i]))
	return nil
}

func isDoyen(node *edge.Node) bool { return node.Self().Doyen }

func (d *faultInjector) partitionNetwork(ctx context.Context) error {
	if err := d.ensureTwoWorkers(ctx); err != nil {
		return err
	}
	i := len(d.Edges) - 1
	if isDoyen(d.Edges[i]) {
		i--
	}
	isolatedEdge, w := d.Edges[i], d.pool.workers[len(d.pool.workers)-1]
	d.network.isolateHosts(d.configs[i].Host.(*host), w.host)
	d.isolatedWorker, d.splitAt = w, time.Now()
	fmt.Fprintf(d.out, "\nCut %s and %s off from the core and the rest. Their side's dashboard is at %s\n\n", isolatedEdge.Self().Name, w.name, formatDashboardURL(isolatedEdge))
	err := waitUntil(ctx, func() error {
		if leases, claims := w.countOwned(); leases > 0 || claims < partitionCount || !isDoyen(isolatedEdge) {
			return fmt.Errorf("the far side has not settled: %s holds %d leases and %d claims", w.name, leases, claims)
		}
		return nil
	})
	if err == nil {
		_, err = d.waitForOwners(ctx, fencedGroup, pb.Mode_FENCED, w.name)
	}
	if err == nil {
		_, err = d.waitForOwners(ctx, tolerantGroup, pb.Mode_TOLERANT, w.name)
	}
	if err != nil {
		return err
	}
	fmt.Fprintf(d.out, "  %s (fenced)     %s stopped by its deadline. The core's side holds every partition.\n", fencedGroup, w.name)
	fmt.Fprintf(d.out, "  %s (tolerant)  %s is a second doyen. Each side holds every partition.\n", tolerantGroup, isolatedEdge.Self().Name)
	fmt.Fprint(d.out, "\nType h to heal the split.\n")
	return nil
}

func (d *faultInjector) healNetwork(ctx context.Context) error {
	w := d.isolatedWorker
	d.network.heal()
	d.isolatedWorker = nil
	fmt.Fprint(d.out, "\nThe network is whole again.\n")
	if err := waitForPartialOwnership(ctx, w); err != nil {
		return err
	}
	if err := d.waitForConvergence(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	list, err := d.newGatewayClient().ListOverlaps(ctx, &pb.ListOverlapsRequest{Group: tolerantGroup})
	if err != nil {
		return err
	}
	recent := slices.DeleteFunc(list.Overlaps, func(o *pb.Overlap) bool { return o.Time.AsTime().Before(d.splitAt) })
	doyen, _ := d.Edges[0].Doyen()
	fmt.Fprintf(d.out, "%s is the one doyen, and %s is back in both groups. %d overlaps in %q were reported to their holders; the dashboard lists them.\n", doyen.Name, w.name, len(recent), tolerantGroup)
	return nil
}
