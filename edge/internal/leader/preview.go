package leader

import (
	"slices"

	"github.com/doyen/doyen/core/placement"
	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

// These limits bound the lists in a preview.
const (
	maxPreviewRows = 1000
	maxHotRows     = 100
)

// PreviewPlan returns the assignment that would result from req.Add and req.Remove. It modifies t.
// Its loads are the committed costs, from which the gossip leader would plan.
func PreviewPlan(t *assignment.Table, req *pb.PreviewPlanRequest) (*pb.PreviewPlanResponse, error) {
	if len(t.Workers)+len(req.Add) > limits.MaxWorkers {
		return nil, errs.New(pb.Code_LIMIT, "a group has at most %d workers; add fewer", limits.MaxWorkers)
	}
	for _, name := range req.Remove {
		found := false
		for slot, w := range t.Workers {
			if w != nil && w.Spec.GetName() == name {
				t.Workers[slot], found = &pb.Worker{Spec: w.Spec, Draining: true}, true
			}
		}
		if !found {
			return nil, errs.New(pb.Code_NOT_FOUND, "the group %q has no worker %q; list its workers to check the name", req.Group, name).WithCause(pb.Cause_CAUSE_WORKER_NOT_FOUND)
		}
	}
	for _, spec := range req.Add {
		w := &pb.Worker{Spec: spec, Rank: t.Group.Generation + 1}
		if i := slices.IndexFunc(t.Workers, func(o *pb.Worker) bool { return o.GetRank() != 0 && o.Spec.GetRevision() == spec.Revision }); i >= 0 {
			w.Rank = t.Workers[i].Rank
		}
		t.Workers = append(t.Workers, w)
	}

	preview := new(pb.PreviewPlanResponse)
	shares := map[int32]*pb.PreviewPlanResponse_Share{assignment.NoWorker: {}}
	for slot, w := range t.Workers {
		share := &pb.PreviewPlanResponse_Share{Worker: w.GetSpec().GetName()}
		shares[int32(slot)] = share
		if w != nil && len(preview.Shares) < maxPreviewRows {
			preview.Shares = append(preview.Shares, share)
		}
	}
	for p, to := range placement.PlanGroup(t, t.Group.Frozen).Targets {
		if !t.IsPlaceable(p) {
			continue
		}
		from, load := t.Holders[p], float64(t.Cost(p))*t.Group.CostUnit
		shares[from].Before++
		shares[from].LoadBefore += load
		shares[to].After++
		shares[to].LoadAfter += load
		if from == to {
			continue
		}
		preview.Moving++
		if len(preview.Moves) < maxPreviewRows {
			preview.Moves = append(preview.Moves, &pb.PreviewPlanResponse_Move{
				Partition: uint32(p), Name: t.Name(p), Load: load, From: t.WorkerName(from), To: t.WorkerName(to),
			})
		}
	}
	preview.Unowned = shares[assignment.NoWorker].After
	hotPartitions := placement.ListHotPartitions(t)
	for _, p := range hotPartitions[:min(len(hotPartitions), maxHotRows)] {
		preview.TooHot = append(preview.TooHot, t.BuildOwner(p))
	}
	return preview, nil
}
