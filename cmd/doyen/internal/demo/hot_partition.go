package demo

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync/atomic"
	"text/tabwriter"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/leasetime"
)

const (
	namedGroup       = "tenants"
	tenantsPerWorker = 12
	// The loads of a tenant, in requests per second.
	normalLoad, hotLoad = 10, 100
	// balancedRatio is the highest load of a worker, relative to the mean, that counts as balanced.
	balancedRatio = 1.15
)

// tenantSet is the workload of namedGroup, in which at most one tenant is hot.
type tenantSet struct {
	hotName atomic.Value // a string
}

func (s *tenantSet) getLoad(name string) int {
	if s.hotName.Load() == name {
		return hotLoad
	}
	return normalLoad
}

// work runs one worker of namedGroup until ctx ends.
func (s *tenantSet) work(ctx context.Context, sdk *client.Client) error {
	return sdk.Work(ctx, client.Group{Name: namedGroup, Named: true}, func(ctx context.Context, p *client.Partition) error {
		for {
			if err := p.ReportLoad(float64(s.getLoad(p.Name))); err != nil || !leasetime.Sleep(ctx, orderInterval) {
				return err
			}
		}
	})
}

// tenantPlacement is the worker of each tenant.
type tenantPlacement map[string]string

func (s *tenantSet) sumLoads(placement tenantPlacement) (workerLoads map[string]int) {
	workerLoads = map[string]int{}
	for name, worker := range placement {
		workerLoads[worker] += s.getLoad(name)
	}
	return workerLoads
}

// waitForBalance waits until tenantCount tenants have owners, at least workerCount workers have
// tenants, and none has more than balancedRatio times the mean load.
func (s *tenantSet) waitForBalance(ctx context.Context, router *client.Router, tenantCount, workerCount int) (placement tenantPlacement, err error) {
	err = waitUntil(ctx, func() error {
		placement = tenantPlacement{}
		totalLoad := 0
		for owner := range router.Owners() {
			if owner.Worker != "" {
				placement[owner.Name] = owner.Worker
				totalLoad += s.getLoad(owner.Name)
			}
		}
		loads := s.sumLoads(placement)
		if len(placement) != tenantCount || len(loads) < workerCount || float64(slices.Max(slices.Collect(maps.Values(loads)))*len(loads)) > balancedRatio*float64(totalLoad) {
			return fmt.Errorf("the workers of %q have the loads %v", namedGroup, loads)
		}
		return nil
	})
	return placement, err
}

// showHotPartition raises one tenant's load, and prints how the planner evens out the loads of the
// workerCount workers that run s.work.
func (s *tenantSet) showHotPartition(ctx context.Context, out io.Writer, sdk *client.Client, workerCount int) error {
	names := make([]string, tenantsPerWorker*workerCount)
	for i := range names {
		names[i] = fmt.Sprintf("tenant-%02d", i+1)
	}
	fmt.Fprintf(out, "\nThe workers share the named group %q. Its %d tenants report their requests per second.\n", namedGroup, len(names))
	err := waitUntil(ctx, func() error { // fails until a worker has created the group
		_, err := sdk.SyncPartitions(ctx, namedGroup, names)
		return err
	})
	if err != nil {
		return err
	}
	router, err := sdk.Router(ctx, namedGroup)
	if err != nil {
		return err
	}
	defer router.Close()
	before, err := s.waitForBalance(ctx, router, len(names), workerCount)
	if err != nil {
		return err
	}

	// On a repeat the load shifts to another worker's tenant.
	previousName, _ := s.hotName.Load().(string)
	hotName := names[slices.IndexFunc(names, func(name string) bool { return before[name] != before[previousName] })]
	initialLoads, startTime := s.sumLoads(before), time.Now()
	s.hotName.Store(hotName)
	peakLoads := s.sumLoads(before)
	fmt.Fprintf(out, "%s, on %s, goes from %d to %d. The planner waits to see that this lasts.\n\n", hotName, before[hotName], normalLoad, hotLoad)
	after, err := s.waitForBalance(ctx, router, len(names), workerCount)
	if err != nil {
		return err
	}

	table, finalLoads := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0), s.sumLoads(after)
	fmt.Fprintln(table, "  WORKER\tLOAD BEFORE\tWITH THE HOT TENANT\tNOW")
	for _, worker := range slices.Sorted(maps.Keys(finalLoads)) {
		fmt.Fprintf(table, "  %s\t%d\t%d\t%d\n", worker, initialLoads[worker], peakLoads[worker], finalLoads[worker])
	}
	maps.DeleteFunc(after, func(name, worker string) bool { return before[name] == worker })
	fmt.Fprintf(table, "\nThe load evened out in %.0f s, and %d of %d tenants moved.\n", time.Since(startTime).Seconds(), len(after), len(names))
	return table.Flush()
}
