package membership

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/edge/internal/election"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

func buildRoster(count int, label string) election.Roster {
	members := make([]election.Member, count)
	for i := range members {
		members[i] = election.Member{ID: election.ID(fmt.Sprint("id", i)), Name: label, Zone: label, Gateway: label + gatewayPort, Gossip: formatIP(i) + gossipPort}
	}
	return election.NewRoster(members[0]).AdmitMembers("", members[1:]...)
}

func TestPaginatedRosterAppliesAtomically(t *testing.T) {
	large := buildRoster(2000, strings.Repeat("x", limits.NameBytes))
	var b rosterAssembler
	for _, next := range []election.Roster{large, large.Remove("id7", "id1999"), buildRoster(1, strings.Repeat("x", limits.NameBytes))} {
		before := b.roster
		for _, page := range encodeRosterPages(before, next) {
			if size := proto.Size(page); size > 1<<20 || b.roster.Version() != before.Version() {
				t.Fatalf("a page has %d bytes, or took effect early", size)
			}
			requireNoError(t, b.addPage(page))
		}
		if !slices.Equal(b.roster.Members(), next.Members()) {
			t.Fatalf("got %d members, expected %d", len(b.roster.Members()), len(next.Members()))
		}
	}
}

func TestAssemblerRejectsDigestMismatch(t *testing.T) {
	base := buildRoster(3, "e")
	b := rosterAssembler{roster: base.Remove("id1")}
	if err := b.addPage(encodeRosterPages(base, base.Remove("id2"))[0]); err == nil {
		t.Error("it was accepted")
	}
}

func FuzzPagesAndElectionStates(f *testing.F) {
	roster := buildRoster(3, "e")
	self := roster.Members()[1]
	self.Attributes = election.Attributes{Version: 1}.WithRoles([]string{"web"}).WithTags(map[string]string{"a": "b=c"})
	compressed := encodeRosterPages(election.Roster{}, buildRoster(minCompressedMembers, "e").Put(self))[0]
	requireNoError(f, compressPage(compressed))
	for _, message := range []proto.Message{
		compressed,
		encodeRosterPages(election.Roster{}, roster)[0],
		encodeElectionState("doyen", election.State{Self: self, Lineage: "id0", Leader: self}),
	} {
		data, err := proto.Marshal(message)
		requireNoError(f, err)
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var page pb.RosterPage
		var b, again rosterAssembler
		if proto.Unmarshal(data, &page) == nil && b.addPage(&page) == nil {
			for _, page := range encodeRosterPages(election.Roster{}, b.roster) {
				requireNoError(t, again.addPage(page))
			}
		}
		var encoded pb.ElectionState
		if proto.Unmarshal(data, &encoded) != nil {
			return
		}
		if s, err := decodeElectionState("doyen", &encoded); err == nil {
			if twice, err := decodeElectionState("doyen", encodeElectionState("doyen", s)); err != nil || twice != s {
				t.Fatalf("%+v came back as %+v, %v", s, twice, err)
			}
		}
	})
}

func TestCompressedPagesWithLargestAttributesRoundTrip(t *testing.T) {
	var roles []string
	tags := map[string]string{}
	for i := range limits.MaxRoles {
		roles = append(roles, fmt.Sprintf("%0*d", limits.MemberKeyBytes, i))
		tags[roles[i]] = ""
	}
	members := slices.Clone(buildRoster(520, strings.Repeat("x", limits.NameBytes)).Members())
	for i := range members {
		members[i].Attributes = election.Attributes{Version: 2, IsEmbedded: true}.WithRoles(roles).WithTags(tags)
	}
	var assembler rosterAssembler
	for _, page := range encodeRosterPages(election.Roster{}, election.NewRoster(members[0]).Put(members...)) {
		requireNoError(t, compressPage(page))
		if len(page.Members) > 0 {
			t.Fatal("a long page was not compressed")
		}
		requireNoError(t, assembler.addPage(page))
	}
	if !slices.Equal(assembler.roster.Members(), members) {
		t.Error("the members changed in transit")
	}
}

func TestAssemblerRejectsOversizedCompressedPage(t *testing.T) {
	page := &pb.RosterPage{Members: slices.Repeat([]*pb.Member{{Name: strings.Repeat("x", 1<<16)}}, minCompressedMembers+1)}
	requireNoError(t, compressPage(page))
	if err := new(rosterAssembler).addPage(page); err == nil || !strings.Contains(err.Error(), "limit of 1048576") {
		t.Errorf("addPage returned %v, expected the size limit", err)
	}
}

// An edge of an earlier release computes Digest from a roster without attributes.
func TestAttributesChangeOnlyAttributesDigest(t *testing.T) {
	roster := buildRoster(3, "e")
	member := roster.Members()[1]
	member.Attributes = election.Attributes{Version: 1}.WithRoles([]string{"web"})
	before, after := roster.Version(), roster.Put(member).Version()
	if after.Digest != before.Digest || before.AttributesDigest != 0 || after.AttributesDigest == 0 {
		t.Errorf("the version changed from %x to %x", before, after)
	}
}
