package service

import (
	"context"
	"math/rand/v2"
	"slices"

	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

const maxPingGateways = 8

// GossipEdge is an Edge that is a member of a gossip cluster. The SDK's test server is not one.
type GossipEdge interface {
	Edge
	// GetRoleLeadership is GetLeadership for the oldest member with role. It fails if the edge lacks role.
	GetRoleLeadership(role string, quorum int) (uint64, <-chan struct{}, error)
	SetMemberTags(context.Context, *pb.SetMemberTagsRequest) (*pb.Member, error)
	ForgetMember(ctx context.Context, nameOrID string) error
}

var errNoGossip = errs.New(pb.Code_INVALID, "this gateway belongs to no gossip cluster, so it has no roles, tags or failed members")

// SetMemberTags changes the tags of any edge.
func (s *Service) SetMemberTags(ctx context.Context, _ auth.Caller, req *pb.SetMemberTagsRequest) (*pb.Member, error) {
	edge, isMember := s.cfg.Edge.(GossipEdge)
	if !isMember {
		return nil, errNoGossip
	}
	return edge.SetMemberTags(ctx, req)
}

// ForgetMember removes a failed edge from every member list.
func (s *Service) ForgetMember(ctx context.Context, _ auth.Caller, req *pb.ForgetMemberRequest) (*pb.Done, error) {
	edge, isMember := s.cfg.Edge.(GossipEdge)
	if !isMember {
		return nil, errNoGossip
	}
	return new(pb.Done), edge.ForgetMember(ctx, req.Member)
}

// getLeadership returns the leadership id that req asks for, and a channel that closes when it may have changed.
func (s *Service) getLeadership(req *pb.WatchLeadRequest) (uint64, <-chan struct{}, error) {
	if req.Role == "" {
		leadershipID, changed := s.cfg.Edge.GetLeadership(int(req.Quorum))
		return leadershipID, changed, nil
	}
	edge, isMember := s.cfg.Edge.(GossipEdge)
	if !isMember {
		return 0, nil, errNoGossip
	}
	return edge.GetRoleLeadership(req.Role, int(req.Quorum))
}

// sampleGateways returns up to maxPingGateways other edges' gateways, in order of preference.
// Standalone edges precede embedded ones, which share a process with an application and restart with it.
func sampleGateways(view View) []string {
	var sameZone, otherZones []*pb.Member
	for _, member := range view.Members {
		switch {
		case member.Status != pb.MemberStatus_MEMBER_STATUS_UP || member.Id == view.Self.Id:
		case member.Zone == view.Self.Zone:
			sameZone = append(sameZone, member)
		default:
			otherZones = append(otherZones, member)
		}
	}
	// Reserve up to half of the list for other zones, so that a client survives a zone failure.
	sameZone = sampleMembers(sameZone, maxPingGateways-min(len(otherZones), maxPingGateways/2))
	otherZones = sampleMembers(otherZones, maxPingGateways-len(sameZone))
	var gateways []string
	for _, member := range slices.Concat(splitByEmbedding(slices.Concat(sameZone, otherZones))) {
		gateways = append(gateways, member.Gateway)
	}
	return gateways
}

// sampleMembers returns up to count random members, with embedded ones only if too few are standalone.
func sampleMembers(members []*pb.Member, count int) []*pb.Member {
	rand.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })
	return slices.Concat(splitByEmbedding(members))[:min(count, len(members))]
}

func splitByEmbedding(members []*pb.Member) (standalone, embedded []*pb.Member) {
	for _, member := range members {
		if member.Embedded {
			embedded = append(embedded, member)
		} else {
			standalone = append(standalone, member)
		}
	}
	return standalone, embedded
}
