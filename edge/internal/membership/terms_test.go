package membership

import (
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestRemoveEchoedTermsKeepsEveryNewFact(t *testing.T) {
	known := &pb.TermReport{ClusterId: "c", TermId: "t", ElapsedMillis: 5, Revision: 7}
	legacy := &pb.TermReport{ClusterId: "c", ElapsedMillis: 5, Revision: 7}
	for _, c := range []struct {
		name          string
		modify        func(*pb.TermReport)
		expectedCount int
	}{
		{"only older", func(r *pb.TermReport) { r.AgeMillis++ }, 0},
		{"later", func(r *pb.TermReport) { r.ElapsedMillis++ }, 1},
		{"higher revision", func(r *pb.TermReport) { r.Revision++ }, 1},
		{"another cluster", func(r *pb.TermReport) { r.ClusterId = "d" }, 1},
		{"diverged", func(r *pb.TermReport) { r.DivergedTermIds = []string{"u"} }, 1},
		{"earlier release", func(r *pb.TermReport) { r.TermId = "" }, 1},
	} {
		report := proto.CloneOf(known)
		c.modify(report)
		if kept := removeEchoedTerms([]*pb.TermReport{report}, []*pb.TermReport{known, legacy}); len(kept) != c.expectedCount {
			t.Errorf("%s: kept %d reports, expected %d", c.name, len(kept), c.expectedCount)
		}
	}
}
