package edge

import (
	"context"
	"iter"
	"sync/atomic"

	"github.com/doyen/doyen/edge/internal/leader"
	"github.com/doyen/doyen/edge/internal/membership"
	"github.com/doyen/doyen/gateway"
	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// gatewayAdapter exposes the edge's membership state to the gateway.
type gatewayAdapter struct {
	members    *membership.Node
	cachedView atomic.Pointer[convertedView]
}

// convertedView saves each Ping from converting every member.
type convertedView struct {
	view    gateway.View
	changed <-chan struct{} // identifies the membership view
}

func (a *gatewayAdapter) View() gateway.View {
	v, changed := a.members.View()
	if cached := a.cachedView.Load(); cached != nil && cached.changed == changed {
		return cached.view
	}
	view := gateway.View{Self: v.Self.Proto(), Joined: v.Joined, Converged: v.Converged, JoinError: v.JoinError}
	if v.Leader.ID != "" {
		view.Doyen = v.Leader.Proto()
	}
	for _, m := range v.Members {
		view.Members = append(view.Members, m.Proto())
	}
	a.cachedView.Store(&convertedView{view, changed})
	return view
}

func (a *gatewayAdapter) WatchEvents(ctx context.Context, recent bool) iter.Seq[*pb.ClusterEvent] {
	events := a.members.Events(ctx)
	var past []membership.Event
	if recent {
		past = a.members.RecentEvents()
	}
	return func(yield func(*pb.ClusterEvent) bool) {
		replayed := map[membership.Event]bool{}
		for _, e := range past {
			replayed[e] = true
			if !yield(e.Proto()) {
				return
			}
		}
		for e := range events {
			if !replayed[e] && !yield(e.Proto()) {
				return
			}
		}
	}
}

func (a *gatewayAdapter) GetLeadership(quorum int) (uint64, <-chan struct{}) {
	v, changed := a.members.View()
	return getJoinedLeadership(v, quorum), changed
}

func (a *gatewayAdapter) GetRoleLeadership(role string, quorum int) (uint64, <-chan struct{}, error) {
	v, changed := a.members.View()
	return v.GetRoleLeadership(role, quorum), changed, requireRole(v, role)
}

func (a *gatewayAdapter) SetMemberTags(ctx context.Context, req *pb.SetMemberTagsRequest) (*pb.Member, error) {
	return a.members.SetMemberTags(ctx, req)
}

func (a *gatewayAdapter) ForgetMember(ctx context.Context, nameOrID string) error {
	return a.members.ForgetMember(ctx, nameOrID)
}

func (*gatewayAdapter) PreviewPlan(t *assignment.Table, req *pb.PreviewPlanRequest) (*pb.PreviewPlanResponse, error) {
	return leader.PreviewPlan(t, req)
}
