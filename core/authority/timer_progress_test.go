package authority

import (
	"testing"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

func TestHandoffTimerCountsServedTimeAcrossElections(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		const timeout = limits.DefaultHandoffTimeout + ttl
		h.electLeader(0)
		gateway := h.connectGateway(0)
		session := gateway.openSession(ttl)
		gateway.mustSubmit(0, &pb.RevokeRequest{Resource: "x", Epoch: gateway.mustSubmit(session, &pb.Acquire{Name: "x"}).Epoch})
		var servedTime time.Duration
		for gateway.submitCommand(session, new(pb.Renew)).GetError().GetCode() != pb.Code_OVERDUE {
			if servedTime > timeout+2*expiryGracePeriod {
				h.Fatalf("a timer of %v has not fired after %v", timeout, servedTime)
			}
			if servedTime > 0 && servedTime%(4*time.Second) == 0 {
				h.endTerm()
				time.Sleep(3 * time.Second)
				leader := int(servedTime/(4*time.Second)) % 2
				h.electLeader(leader)
				gateway = h.connectGateway(leader)
			}
			time.Sleep(time.Second)
			servedTime += time.Second
		}
		if servedTime < timeout {
			h.Errorf("a timer of %v fired after %v", timeout, servedTime)
		}
	})
}
