package ledger

import (
	"fmt"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

func TestListingPageHasBoundedWork(t *testing.T) {
	const groupCount = 8
	r := newHarness(t, newLedger(pb.Mode_FENCED))
	for i := range groupCount {
		r.mustApply(newCommand(0, &pb.SetGroupRequest{Group: fmt.Sprint("g", i), Spec: &pb.GroupSpec{Partitions: limits.MaxPartitions}}))
	}
	owners := r.Read(newCommand(0, &pb.ListOwnersRequest{Group: "g0"})).GetOwners()
	if len(owners.Owners) != 4096 || owners.Next != 4096 {
		t.Errorf("got %d owners and Next %d, expected 4096 for both", len(owners.Owners), owners.Next)
	}
	firstPage := r.Read(newCommand(0, new(pb.ListGroupsRequest))).GetGroups()
	lastPage := r.Read(newCommand(0, &pb.ListGroupsRequest{From: firstPage.Next})).GetGroups()
	if firstPage.Next == "" || len(firstPage.Groups)+len(lastPage.Groups) != groupCount {
		t.Errorf("got pages of %d and %d groups, expected %d groups in two pages", len(firstPage.Groups), len(lastPage.Groups), groupCount)
	}
}

// BenchmarkScans times one page of each listing, which is how long a scan delays the apply loop.
func BenchmarkScans(b *testing.B) {
	r := newHarness(b, newLedger(pb.Mode_FENCED))
	sessions, plan := r.createLargestGroup("g")
	r.mustApply(plan)
	for i := range uint64(10_000) {
		r.mustApply(newCommand(sessions[i%100], &pb.Acquire{Name: fmt.Sprint("lock-", i), Request: 100 + i}))
	}
	for name, scan := range map[string]*pb.Command{
		"owners":  newCommand(0, &pb.ListOwnersRequest{Group: "g"}),
		"workers": newCommand(0, &pb.ListWorkersRequest{Group: "g"}),
		"groups":  newCommand(0, new(pb.ListGroupsRequest)),
		"locks":   newCommand(0, new(pb.ListLocksRequest)),
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				r.Read(scan)
			}
		})
	}
}
