package membership

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/edge/internal/election"
	"github.com/doyen/doyen/edge/internal/gossip"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

const (
	maxMembers = 20_000
	maxAge     = 1 << 53

	// These limits keep a roster page under 1 MiB.
	maxPageEntries     = 512
	maxPageMemberBytes = 512 << 10
)

func encodeMember(m election.Member) *pb.Member {
	return &pb.Member{
		Id: string(m.ID), Name: m.Name, Age: uint64(m.Age), Status: pb.MemberStatus(m.Status),
		Zone: m.Zone, Gateway: m.Gateway, Gossip: m.Gossip, NoLead: m.NoLead,
		Roles: m.Attributes.Roles(), Tags: m.Attributes.Tags(), Embedded: m.Attributes.IsEmbedded, AttributesVersion: m.Attributes.Version,
	}
}

func decodeAttributes(m *pb.Member) (election.Attributes, error) {
	if err := cmp.Or(limits.ValidateRoles(m.GetRoles()), limits.ValidateTags(m.GetTags())); err != nil || m.GetAttributesVersion() == 0 {
		return election.Attributes{}, err
	}
	return election.Attributes{Version: m.AttributesVersion, IsEmbedded: m.Embedded}.WithRoles(m.Roles).WithTags(m.Tags), nil
}

func decodeMember(m *pb.Member) (election.Member, error) {
	gateway, gatewayErr := gossip.ParseGatewayAddress(m.GetGateway())
	_, gossipErr := netip.ParseAddrPort(m.GetGossip())
	attributes, attributesErr := decodeAttributes(m)
	err := cmp.Or(limits.ValidateName("edge id", m.GetId()), limits.ValidateName("edge name", m.GetName()), limits.ValidateText("zone", m.GetZone()),
		limits.ValidateText("gossip address", m.GetGossip()), gatewayErr, gossipErr, attributesErr)
	switch {
	case err != nil:
		return election.Member{}, err
	case m.Status < pb.MemberStatus_MEMBER_STATUS_JOINING || m.Status > pb.MemberStatus_MEMBER_STATUS_FAILED || m.Age > maxAge:
		return election.Member{}, fmt.Errorf("edge %q has status %d and age %d", m.Name, m.Status, m.Age)
	}
	return election.Member{
		ID: election.ID(m.Id), Name: m.Name, Age: election.Age(m.Age), Status: election.Status(m.Status),
		Zone: m.Zone, Gateway: gateway, Gossip: m.Gossip, NoLead: m.NoLead, Attributes: attributes,
	}, nil
}

func encodeElectionState(cluster string, s election.State) *pb.ElectionState {
	out := &pb.ElectionState{Cluster: cluster, Self: encodeMember(s.Self), Lineage: string(s.Lineage), Elapsed: durationpb.New(s.Elapsed)}
	if s.HasLeader() {
		out.Doyen = encodeMember(s.Leader)
	}
	return out
}

func decodeElectionState(cluster string, s *pb.ElectionState) (out election.State, err error) {
	if s.GetCluster() != cluster {
		return out, fmt.Errorf("an edge of cluster %.80q met one of cluster %q; check --join and --cluster", s.GetCluster(), cluster)
	}
	out.Lineage, out.Elapsed = election.ID(s.Lineage), s.Elapsed.AsDuration()
	if out.Self, err = decodeMember(s.Self); err == nil && s.Doyen != nil {
		out.Leader, err = decodeMember(s.Doyen)
	}
	return out, cmp.Or(err, limits.ValidateName("lineage", s.Lineage))
}

func encodeSummary(s summary, following []byte, elapsed time.Duration) *pb.FollowResponse_Summary {
	return &pb.FollowResponse_Summary{
		Doyen: string(s.leaderID), Elapsed: durationpb.New(elapsed), Following: following, Planner: string(s.planner),
		Converged: s.converged, Settled: s.stable, Merges: s.mergeCount, Merged: s.lastMergedName,
	}
}

func decodeSummary(s *pb.FollowResponse_Summary) (summary, error) {
	return summary{
		leaderID: election.ID(s.Doyen), followerBitmap: string(s.Following), planner: election.ID(s.Planner),
		converged: s.Converged, stable: s.Settled, mergeCount: s.Merges, lastMergedName: s.Merged,
	}, limits.ValidateText("edge", s.Merged)
}

// encodeRosterPages returns the diff between from and to, as pages.
func encodeRosterPages(from, to election.Roster) []*pb.RosterPage {
	c, version := to.DiffFrom(from), to.Version()
	var pages []*pb.RosterPage
	for {
		page := &pb.RosterPage{Whole: c.IsSnapshot, Lineage: string(c.Lineage), NextAge: uint64(c.NextAge), Digest: version.Digest, AttributesDigest: version.AttributesDigest}
		pages = append(pages, page)
		for byteCount := 0; len(c.Put) > 0 && len(page.Members) < maxPageEntries && byteCount < maxPageMemberBytes; c.Put = c.Put[1:] {
			member := encodeMember(c.Put[0])
			page.Members = append(page.Members, member)
			byteCount += proto.Size(member)
		}
		for ; len(c.Removed) > 0 && len(page.Removed) < maxPageEntries; c.Removed = c.Removed[1:] {
			page.Removed = append(page.Removed, string(c.Removed[0]))
		}
		page.Last = len(c.Put)+len(c.Removed) == 0
		if page.Last {
			return pages
		}
	}
}

// matchesVersion compares a local roster's version with a peer's. A peer that predates attributes
// has no digest of them.
func matchesVersion(local, remote election.Version, peerHasAttributes bool) bool {
	return local.Digest == remote.Digest && (!peerHasAttributes || local.AttributesDigest == remote.AttributesDigest)
}

// rosterAssembler applies pages to a roster, one complete change at a time.
type rosterAssembler struct {
	roster election.Roster // as of the latest complete change
	change election.Change
}

func (a *rosterAssembler) addPage(page *pb.RosterPage) error {
	if page == nil {
		return errors.New("expected a roster page")
	}
	if err := decompressPage(page); err != nil {
		return err
	}
	c := &a.change
	if len(c.Put)+len(page.Members) > maxMembers || len(c.Removed)+len(page.Removed) > maxMembers {
		return fmt.Errorf("roster exceeds the limit of %d edges", maxMembers)
	}
	for _, encoded := range page.Members {
		m, err := decodeMember(encoded)
		if err != nil {
			return err
		}
		if m.Age == 0 || m.Status == election.Joining {
			return fmt.Errorf("edge %q is listed but was never admitted", m.Name)
		}
		c.Put = append(c.Put, m)
	}
	for _, id := range page.Removed {
		if err := limits.ValidateName("edge id", id); err != nil {
			return err
		}
		c.Removed = append(c.Removed, election.ID(id))
	}
	if !page.Last {
		return nil
	}
	c.IsSnapshot, c.Lineage, c.NextAge = page.Whole, election.ID(page.Lineage), election.Age(min(page.NextAge, maxAge))
	roster := a.roster.Apply(*c)
	if expected := (election.Version{Digest: page.Digest, AttributesDigest: page.AttributesDigest}); !matchesVersion(roster.Version(), expected, page.AttributesDigest != 0) {
		return fmt.Errorf("roster has digests %x, expected %x", roster.Version(), expected)
	}
	*a = rosterAssembler{roster: roster}
	return nil
}
