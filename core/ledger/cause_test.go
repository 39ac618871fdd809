package ledger

import (
	"regexp"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestRepliesHaveCauseAndNameNoCommand(t *testing.T) {
	h := newHarness(t, newLedger(pb.Mode_FENCED))
	h.mustApply(newCommand(0, &pb.SetGroupRequest{Group: "g", Spec: &pb.GroupSpec{Partitions: 2}}))
	for request, expected := range map[proto.Message]pb.Cause{
		&pb.DeleteGroupRequest{Group: "absent"}:                             pb.Cause_CAUSE_GROUP_NOT_FOUND,
		&pb.SetGroupRequest{Group: "absent"}:                                pb.Cause_CAUSE_PARTITION_COUNT_REQUIRED,
		&pb.DeleteGroupRequest{Group: "g", GroupUid: 99}:                    pb.Cause_CAUSE_GROUP_UID_MISMATCH,
		&pb.SetGroupRequest{Group: "g", Spec: &pb.GroupSpec{Partitions: 4}}: pb.Cause_CAUSE_RESIZE_REQUIRED,
		&pb.DrainRequest{Group: "g", Worker: "absent"}:                      pb.Cause_CAUSE_WORKER_NOT_FOUND,
		&pb.RevokeRequest{Resource: "g#0", Epoch: 1}:                        pb.Cause_CAUSE_TOKEN_MISMATCH,
		&pb.DeleteOnceKeysRequest{Name: "absent"}:                           pb.Cause_CAUSE_ONCE_KEY_NOT_FOUND,
	} {
		actual := h.applyEntry(&pb.Entry{Commands: []*pb.Command{newCommand(0, request)}}).Replies[0].GetError()
		if actual.GetCauseCode() != expected || !regexp.MustCompile("^[^`]+; [a-z ,]+$").MatchString(actual.Message) {
			t.Errorf("%v returned %v, expected %v and an interface-neutral next step", request, actual, expected)
		}
	}
	explanation := h.Read(newCommand(0, &pb.ExplainRequest{Resource: "g#0"})).GetExplanation()
	if explanation.CauseCode != pb.Cause_CAUSE_NO_WORKERS || explanation.Advice != "start a worker" {
		t.Errorf("explanation is %v, expected CAUSE_NO_WORKERS", explanation)
	}
}
