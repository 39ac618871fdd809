package ledger

import (
	"fmt"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// namedGroup is the group that the generator creates as named.
const namedGroup = "n"

func (c *entryGenerator) generateNames() (names []string) {
	for range 1 + c.IntN(3) {
		names = append(names, pickRandom(c, "0", "1", "07", "a", "b", "c", "d d"))
	}
	return names
}

// generatePlacementCommand returns a command that needs format 2, or nil.
func (c *entryGenerator) generatePlacementCommand(g *group) *pb.Command {
	w, requestID := pickRandom(c, g.Workers...), pickRandom(c, "", fmt.Sprint(c.requests))
	switch n := c.IntN(40); {
	case n < 7 || len(g.partitions) == 0:
		return newCommand(0, &pb.AddPartitionsRequest{Group: pickRandom(c, namedGroup, g.Group.Name), Names: c.generateNames(), RequestId: requestID})
	case n < 10:
		return newCommand(0, &pb.RemovePartitionsRequest{Group: pickRandom(c, namedGroup, g.Group.Name), Names: c.generateNames(), RequestId: requestID})
	case n < 12:
		return newCommand(0, &pb.SetCosts{
			Group: g.Group.Name, Generation: g.Group.Generation, CostUnit: 0.5,
			Partitions: []uint32{uint32(c.IntN(len(g.partitions)))}, Costs: []uint32{pickRandom[uint32](c, 0, 1, 100, 5000)},
		})
	case n < 14:
		return newCommand(0, &pb.UnpinPartitionRequest{Resource: g.FormatResource(c.IntN(len(g.partitions))), RequestId: requestID})
	case w == nil:
		return nil
	case n < 15 && c.IntN(2) == 0:
		return newCommand(0, &pb.EvictWorkerRequest{Group: pickRandom(c, "", g.Group.Name), Worker: w.Spec.Name, RequestId: requestID})
	case n < 16:
		return newCommand(0, &pb.SetWorkerWeightRequest{Group: g.Group.Name, Worker: w.Spec.Name, Weight: pickRandom(c, 0.5, 3), RequestId: requestID})
	case n < 20:
		return newCommand(w.Session, &pb.UpdateWorker{Request: w.Request, Sequence: c.requests, Stuck: c.IntN(3) == 0, Weight: pickRandom(c, nil, new(2.0))})
	case n < 30:
		return newCommand(0, &pb.MovePartitionRequest{Resource: g.FormatResource(c.IntN(len(g.partitions))), Worker: w.Spec.Name, Pin: c.IntN(3) == 0, RequestId: requestID})
	}
	if preparation := pickRandom(c, g.listPreparations(w.Slot)...); preparation != nil {
		return newCommand(w.Session, &pb.Ready{Request: w.Request, Partition: preparation.Partition, Id: preparation.Id})
	}
	return nil
}
