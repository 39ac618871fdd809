package chaos

import (
	"context"
	"time"

	"github.com/doyen/doyen/integration/history"
	"github.com/doyen/doyen/integration/sim"
	"github.com/doyen/doyen/integration/simnet"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// recordOperation adds an operator's call on a group to the history.
func (w *simulation) recordOperation(e history.Event, call func() error) error {
	e.Kind, e.Process, e.ID, e.At = history.Invoked, "operator", w.lastOperationID.Add(1), w.now()
	w.recordEvent(e)
	err := call()
	e.Kind, e.Outcome, e.At = history.Returned, classifyOutcome(err, false), w.now()
	w.recordEvent(e)
	return err
}

func (w *simulation) resizeGroup(edgeIndex int, mode pb.Mode, timeout time.Duration) {
	request := &pb.ResizeGroupRequest{Group: getGroupName(mode), Mode: mode, Partitions: 2 * Partitions}
	w.sendCommand(edgeIndex, timeout, "resize "+request.Group, func(ctx context.Context, api pb.GatewayClient) error {
		return w.recordOperation(history.Event{Op: history.Resize, Resource: request.Group, Partitions: 2 * Partitions}, func() error {
			_, err := api.ResizeGroup(ctx, request)
			return err
		})
	})
}

// deleteGroup deletes the group for mode, which ends its Work calls. The processes then recreate it.
func (w *simulation) deleteGroup(edgeIndex int, mode pb.Mode) {
	request := &pb.DeleteGroupRequest{Group: getGroupName(mode), Mode: mode}
	w.recordEvent(history.Event{At: w.now(), Kind: history.Deleted, Resource: request.Group})
	w.sendCommand(edgeIndex, time.Second, "delete "+request.Group, func(ctx context.Context, api pb.GatewayClient) error {
		return w.recordOperation(history.Event{Op: history.Delete, Resource: request.Group}, func() error {
			_, err := api.DeleteGroup(ctx, request)
			return err
		})
	})
}

// resizeOrDeleteGroup doubles a group's partition count, or deletes the group.
func (w *simulation) resizeOrDeleteGroup() {
	if edgeIndex, mode := w.IntN(len(w.Edges)), pickRandom(w.Rand, pb.Mode_FENCED, pb.Mode_FENCED, pb.Mode_TOLERANT); w.IntN(3) > 0 {
		w.resizeGroup(edgeIndex, mode, time.Second)
	} else {
		w.deleteGroup(edgeIndex, mode)
	}
	w.scheduleRepair(simMaxTTL, "the hand-off timeout has passed", func() {})
}

// deleteDuringPartition deletes the fenced group while one of its workers is unreachable.
func (w *simulation) deleteDuringPartition() {
	ip := sim.ClientIP(w.IntN(simClients))
	w.blockRoutes(ip+" from all", listBidirectionalRoutes([]string{ip}, w.listHosts()), simMaxTTL+w.pickFaultDuration())
	w.deleteGroup(w.IntN(len(w.Edges)), pb.Mode_FENCED)
	w.advanceTime(simMaxTTL)
}

// delayResize delays a resize between its gateway and the cores until the caller has timed out and
// the group has been deleted and recreated.
func (w *simulation) delayResize() {
	const linkDelay = 300 * time.Millisecond
	const timeout = 3 * linkDelay / 2 // expires after the gateway's group lookup, while the resize is in transit
	edgeIndex := w.IntN(len(w.Edges))
	ip := sim.EdgeIP(edgeIndex)
	toCores := listRoutes([]string{ip}, sim.ListAddresses(len(w.Cores), sim.CoreIP))
	w.degradeRoutes(ip+" to the cores", toCores, simnet.Link{Delay: linkDelay}, timeout)
	w.resizeGroup(edgeIndex, pb.Mode_FENCED, timeout)
	w.advanceTime(timeout + time.Millisecond)
	duration := w.pickDuration(2*time.Second, 3*simMaxTTL)
	w.blockRoutes(ip+" to the cores", toCores, duration)
	w.deleteGroup((edgeIndex+1)%len(w.Edges), pb.Mode_FENCED)
	w.advanceTime(duration)
}
