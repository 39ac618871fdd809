package ledger

import (
	"github.com/doyen/doyen/core/placement"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

// spreadCounts caches placement.SpreadCounts during one entry. The ledger spreads small groups, and not the planner,
// because each decision depends on all earlier ones, in every group.
type spreadCounts struct {
	revision resource.Revision
	byName   placement.SpreadCounts
}

func (l *Ledger) getSpreadCounts() placement.SpreadCounts {
	if l.spreadCounts.revision != l.revision || l.spreadCounts.byName == nil {
		l.spreadCounts = spreadCounts{l.revision, placement.SpreadCounts{}}
		for _, g := range l.groups.Scan {
			if placement.IsSmall(&g.Table) {
				l.spreadCounts.byName.AddTargets(&g.Table, g.Targets, 1)
			}
		}
	}
	return l.spreadCounts.byName
}

func (l *Ledger) isSpread(g *group) bool {
	return l.format >= 2 && l.groups.Len() > 1 && placement.IsSmall(&g.Table)
}

// spreadPlan returns the plan to apply instead of the valid plan. It must precede the update of Group.Planned.
func (l *Ledger) spreadPlan(g *group, plan *pb.Plan) *pb.Plan {
	if !plan.Spread || !l.isSpread(g) {
		return plan
	}
	return l.getSpreadCounts().SpreadPlan(&g.Table, plan)
}

// assignOrphans returns a target for each orphan, as placement.AssignOrphans does.
func (l *Ledger) assignOrphans(g *group, orphans []placement.Orphan) []int32 {
	targets := placement.AssignOrphans(&g.Table, orphans)
	if l.isSpread(g) {
		l.getSpreadCounts().SpreadOrphans(&g.Table, orphans, targets)
	}
	return targets
}
