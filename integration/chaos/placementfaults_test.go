package chaos

import (
	"context"
	"fmt"
	"time"

	"github.com/doyen/doyen/integration/history"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

// The coverage counters of the state at the end of a run.
const loadListedEvent, pinCheckedEvent = "load listed", "pin checked"

// evictWorker evicts a worker in one mode. Half of the time, its process receives nothing for a
// while, and so keeps using its leases until their deadline.
func (w *simulation) evictWorker() {
	i, mode := w.IntN(simClients), pickRandom(w.Rand, pb.Mode_FENCED, pb.Mode_FENCED, pb.Mode_FENCED, pb.Mode_TOLERANT)
	a, isCutOff := w.apps[i], w.IntN(2) == 0
	if w.faultSkipped = a == nil; w.faultSkipped {
		return
	}
	if isCutOff {
		w.blockRoutes("replies to "+sim.ClientIP(i), listRoutes(w.listEdgeIPs(), []string{sim.ClientIP(i)}), w.pickFaultDuration())
	}
	request := &pb.EvictWorkerRequest{Group: NamedGroup, Mode: mode, Worker: fmt.Sprint("w", i+1)}
	if mode == pb.Mode_TOLERANT {
		request.Group = TolerantGroup
	}
	w.startCommand(fmt.Sprint("evict ", request.Worker, " of ", request.Group), func(ctx context.Context, api pb.GatewayClient) error {
		return w.recordOperation(history.Event{Op: history.Evict, Resource: request.Group, Holder: a.name, TTL: a.ttl}, func() error {
			_, err := api.EvictWorker(ctx, request)
			return err
		})
	})
	w.scheduleRepair(simMaxTTL+time.Second, "the evicted session has expired", func() {})
}

// movePartitions moves a partition of each group, and may pin it. Half of the pins last until the
// recovery check.
func (w *simulation) movePartitions() {
	for _, target := range []string{
		resource.FormatPartition(FencedGroup, w.IntN(Partitions)),
		resource.FormatPartition(TolerantGroup, w.IntN(Partitions)),
		resource.FormatNamedPartition(NamedGroup, pickRandom(w.Rand, partitionNames...)),
	} {
		request := &pb.MovePartitionRequest{Resource: target, Worker: fmt.Sprint("w", 1+w.IntN(simClients)), Pin: w.IntN(3) > 0}
		w.startCommand(fmt.Sprintf("move %s to %s, pin %v", target, request.Worker, request.Pin), func(ctx context.Context, api pb.GatewayClient) error {
			_, err := api.MovePartition(ctx, request)
			return err
		})
		if request.Pin && w.IntN(2) == 0 {
			w.scheduleRepair(w.pickFaultDuration(), "end the pin", func() {
				w.startCommand("unpin "+target, func(ctx context.Context, api pb.GatewayClient) error {
					_, err := api.UnpinPartition(ctx, &pb.UnpinPartitionRequest{Resource: target})
					return err
				})
			})
		}
	}
}

// addNamedGroupStatus adds NamedGroup to status. A worker that is stuck or evicted is left out,
// which fails the recovery check. After an error the group has no workers.
func (w *simulation) addNamedGroupStatus(status *history.ClusterStatus) (hasLoad bool) {
	api := w.NewGatewayClient(0)
	status.Workers[NamedGroup], status.Pins = nil, map[string]string{}
	owners, err := api.ListOwners(w.T.Context(), &pb.ListOwnersRequest{Group: NamedGroup})
	if err != nil {
		return false
	}
	workers, _ := api.ListWorkers(w.T.Context(), &pb.ListWorkersRequest{Group: NamedGroup})
	activeProcesses := map[string]string{} // by worker name
	for _, summary := range workers.GetWorkers() {
		spec := summary.Worker.Spec
		if !summary.Worker.Stuck && !summary.Worker.Evicted {
			status.Workers[NamedGroup] = append(status.Workers[NamedGroup], spec.Address)
		}
		if summary.State == "active" {
			activeProcesses[spec.Name] = spec.Address
		}
	}
	for _, owner := range owners.Owners {
		name := resource.FormatNamedPartition(NamedGroup, owner.Name)
		status.Partitions, hasLoad = append(status.Partitions, name), hasLoad || owner.Load > 0
		if process := activeProcesses[owner.Pinned]; process != "" {
			status.Pins[name] = process
		}
	}
	return hasLoad
}
