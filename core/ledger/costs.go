package ledger

import (
	"slices"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

// setCosts stores the costs of req, and asks for a plan even if none has changed, so that balancing continues after
// a plan that used up its move budget. If names have changed since req.Generation, a reused index may get its
// predecessor's cost, until the next commit.
func (l *Ledger) setCosts(req *pb.SetCosts) *pb.Reply {
	g, errorReply := l.findGroup(req.Group)
	if errorReply != nil {
		return errorReply
	}
	if l.format < 2 || !g.isUsableGeneration(req.Generation) {
		return newErrorReply(pb.Code_CONFLICT, "the costs for %q are stale: they have generation %d; the current generation is %d", req.Group, req.Generation, g.Group.Generation)
	}
	if len(req.Costs) != len(req.Partitions) || slices.ContainsFunc(req.Partitions, func(p uint32) bool { return p >= uint32(len(g.partitions)) }) {
		return newErrorReply(pb.Code_INVALID, "the costs for %q name a partition that the group does not have", req.Group)
	}
	for i, index := range req.Partitions {
		if p := int(index); g.IsPlaceable(p) && g.Cost(p) != req.Costs[i] {
			g.SetCost(p, req.Costs[i])
			l.markPartitionDirty(g, p)
		}
	}
	l.editHeader(g).CostUnit = req.CostUnit
	l.advanceGeneration(g)
	return newOKReply()
}

// IsSessionKey reports whether id is an open session with the given key.
func (l *Ledger) IsSessionKey(id resource.SessionID, key uint64) bool {
	return l.authenticateSession(id, key) != nil
}

// GetTable returns the named group's table, or nil. The caller must not modify it, or use it after the next Apply.
func (l *Ledger) GetTable(name string) *assignment.Table {
	if g, found := l.groups.Get(name); found {
		return &g.Table
	}
	return nil
}

// ClonePlannedTable returns a copy of the named group's table, or nil. A partition that a handler failure has
// displaced has its planned worker as its target, so that the temporary imbalance moves no healthy partition.
func (l *Ledger) ClonePlannedTable(name string) *assignment.Table {
	g, found := l.groups.Get(name)
	if !found {
		return nil
	}
	t := g.CloneColumns()
	for p := range g.partitions {
		if d := g.partitions[p].displaced; d.token != 0 && g.Worker(d.plannedSlot) != nil {
			t.Targets[p] = d.plannedSlot
		}
	}
	return &t
}
