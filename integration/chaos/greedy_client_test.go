package chaos

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
)

// Calls take no virtual time beyond the network's delay, so the flood comes in bursts to bound its
// real cost.
const (
	greedyPartitionCount = 64
	greedyChecksPerSave  = 4
	greedyBurstInterval  = 500 * time.Millisecond
	greedyDuration       = 3 * time.Second
)

// The coverage counters of the greedy client's successful calls.
const greedySaveEvent, greedyCheckEvent = "greedy save ok", "greedy check ok"

// startGreedyClient floods its own group with full-size checkpoints and Check calls. It shares a host
// with a workload process, so other faults reach it too. Its calls are not part of the history.
func (w *simulation) startGreedyClient() {
	name, edgeIndex := fmt.Sprint("greedy", w.lastOperationID.Add(1)), w.IntN(len(w.Edges))
	sdk := w.NewClient(w.IntN(simClients), client.Config{Name: name, TTL: simMaxTTL}, edgeIndex)
	ctx, stop := context.WithTimeout(context.Background(), greedyDuration)
	w.logEvent("%s floods e%d", name, edgeIndex+1)
	w.scheduleRepair(greedyDuration, "stop "+name, stop)
	w.Go(func() {
		group := client.Group{Name: name, Partitions: greedyPartitionCount}
		// Other faults can make either call fail.
		_ = sdk.Work(ctx, group, func(ctx context.Context, p *client.Partition) error {
			for burstIndex := 0; ctx.Err() == nil; burstIndex++ {
				w.sendGreedyBurst(ctx, sdk, p, burstIndex)
				leasetime.Sleep(ctx, greedyBurstInterval)
			}
			return nil
		})
		_ = sdk.Close()
	})
}

func (w *simulation) sendGreedyBurst(ctx context.Context, sdk *client.Client, p *client.Partition, burstIndex int) {
	var checks sync.WaitGroup
	defer checks.Wait()
	for range greedyChecksPerSave {
		checks.Go(func() {
			if _, err := sdk.Check(ctx, p.Resource(), p.Epoch()); err == nil {
				w.coverage.increment(greedyCheckEvent)
			}
		})
	}
	if p.Save(fmt.Appendf(nil, "%*d", limits.ValueBytes, burstIndex)) == nil {
		w.coverage.increment(greedySaveEvent)
	}
}
