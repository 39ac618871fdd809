package authority

import (
	"strings"
	"testing"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// holdPartitions gives a new session all partitions of the new group g, and returns a report with a load of 3 for each.
func (gateway *testGateway) holdPartitions(partitionCount int) (session uint64, report *pb.ReportLoad) {
	session = gateway.mustSubmit(0, newOpenRequest(limits.DefaultMaxTTL)).Session
	gateway.mustSubmit(session, &pb.Join{Group: "g", Request: 1, Spec: &pb.GroupSpec{Partitions: uint32(partitionCount)}, Worker: &pb.WorkerSpec{Name: "w"}})
	plan := &pb.Plan{Group: "g", Generation: gateway.mustSubmit(0, new(pb.ListGroupsRequest)).GetGroups().Groups[0].Group.Generation}
	for p := range uint32(partitionCount) {
		plan.Partitions, plan.Targets, plan.Standbys = append(plan.Partitions, p), append(plan.Targets, 0), append(plan.Standbys, -1)
	}
	gateway.mustSubmit(0, plan)
	report = &pb.ReportLoad{Group: "g"}
	for _, owner := range gateway.listOwners() {
		report.Partitions, report.Tokens, report.Loads = append(report.Partitions, owner.Partition), append(report.Tokens, owner.Epoch), append(report.Loads, 3)
	}
	return session, report
}

func (gateway *testGateway) listOwners() []*pb.Owner {
	return gateway.mustSubmit(0, &pb.ListOwnersRequest{Group: "g"}).GetOwners().Owners
}

func (h *harness) countTrackers() int {
	a := h.members[0]
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.term.loads)
}

func TestReportLoadNeedsHolderAndNoLeadershipConfirmation(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		session, report := gateway.holdPartitions(2)
		gateway.mustSubmit(gateway.openSession(ttl), report)
		gateway.mustSubmit(session, &pb.ReportLoad{Group: "absent", Partitions: report.Partitions, Tokens: report.Tokens, Loads: report.Loads})
		wrongKey := newCommand(session, report)
		wrongKey.Key = 1
		gateway.sendCommands(wrongKey)
		gateway.waitForReply(wrongKey)
		if count := h.countTrackers(); count != 0 {
			h.Errorf("reports from other callers created %d trackers, expected none", count)
		}

		h.withLock(func() { h.confirmLatency = time.Second })
		start := time.Now()
		gateway.mustSubmit(session, report)
		if elapsed, load := time.Since(start), gateway.listOwners()[1].Load; elapsed != 0 || load != 3 {
			h.Errorf("the report took %v and the load is %v, expected 0s and 3", elapsed, load)
		}
	})
}

func TestCommittedLoadSurvivesElection(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		gateway.mustSubmit(gateway.holdPartitions(2))
		time.Sleep(11 * time.Second)
		h.electLeader(1)
		workers := h.connectGateway(1).mustSubmit(0, &pb.ListWorkersRequest{Group: "g"}).GetWorkers().Workers
		if workers[0].Load != 6 {
			h.Errorf("the new leader lists the load %v, expected 6", workers[0].Load)
		}
	})
}

func TestExplanationNamesLoadFloor(t *testing.T) {
	for load, expected := range map[float64]bool{0.001: true, 1: false} {
		runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
			h.electLeader(0)
			gateway := h.connectGateway(0)
			session, report := gateway.holdPartitions(2)
			report.Loads = []float64{load, load}
			gateway.mustSubmit(session, report)
			if cause := gateway.mustSubmit(0, &pb.ExplainRequest{Resource: "g#0"}).GetExplanation().Cause; strings.Contains(cause, "floor of 0.1") != expected {
				h.Errorf("with the load %v, the cause is %q", load, cause)
			}
		})
	}
}

func TestDeletedGroupLosesItsTracker(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		session, report := gateway.holdPartitions(2)
		gateway.mustSubmit(session, report)
		countBefore := h.countTrackers()
		gateway.mustSubmit(session, new(pb.Close))
		gateway.mustSubmit(0, &pb.DeleteGroupRequest{Group: "g", RequestId: "delete"})
		time.Sleep(11 * time.Second)
		if countAfter := h.countTrackers(); countBefore != 1 || countAfter != 0 {
			h.Errorf("%d trackers before the delete and %d after it, expected 1 and 0", countBefore, countAfter)
		}
	})
}

func TestCommandThatNeedsFormat2IsRefusedBeforeLog(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.format = 1
		h.electLeader(0)
		reply := h.connectGateway(0).submitCommand(0, &pb.SetGroupRequest{Group: "g", Spec: &pb.GroupSpec{Named: true}, RequestId: "create"})
		h.withLock(func() {
			if reply.GetError().GetCauseCode() != pb.Cause_CAUSE_FORMAT_TOO_OLD || len(h.entries) != 1 {
				h.Errorf("the reply is %v after %d entries, expected CAUSE_FORMAT_TOO_OLD after only Begin", reply, len(h.entries))
			}
		})
	})
}
