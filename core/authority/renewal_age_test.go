package authority

import (
	"bytes"
	"testing"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func (h *harness) reloadMember(index int) {
	var state bytes.Buffer
	h.requireNoError(h.members[index].Snapshot().Encode(&state))
	h.requireNoError(h.members[index].Restore(&state))
}

func TestMergedAgeIsDiscountedOnceAndSkipsLaterRenewals(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		dead, renewed, startTime := gateway.openSession(time.Minute), gateway.openSession(time.Minute), time.Now()
		for i := range 10 {
			time.Sleep(5 * time.Second)
			h.reloadMember(i % 2)
			h.members[i%2].MergeRenewalAges(h.members[1-i%2].GetRenewalAges())
		}
		ages := h.members[0].GetRenewalAges()
		h.reloadMember(1)
		h.electLeader(1)
		gateway = h.connectGateway(1)
		gateway.attachSession(dead)
		gateway.attachSession(renewed)
		gateway.mustSubmit(renewed, new(pb.Renew))
		renewalTime := time.Now()
		h.members[1].MergeRenewalAges(ages)
		gateway.requireExpiry(dead, startTime.Add(time.Minute+time.Second)) // The extra second is the 2% discount on the 50 s renewal age.
		gateway.requireExpiry(renewed, renewalTime.Add(time.Minute))
	})
}

func TestAgesFromAnotherClusterAreIgnored(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		session := gateway.openSession(ttl)
		h.members[0].MergeRenewalAges(&pb.RenewalAges{ClusterId: "other", Ages: []*pb.RenewalAge{{Revision: 100, AgeMillis: 60_000}}})
		gateway.requireExpiry(session, time.Now().Add(ttl))
	})
}
