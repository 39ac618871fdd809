package ledger

import (
	"slices"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

func TestAttachWithFilterReplaysOnlyListedCheckpoints(t *testing.T) {
	for _, mode := range []pb.Mode{pb.Mode_FENCED, pb.Mode_TOLERANT} {
		r := newHarness(t, newLedger(mode))
		session := r.openSessions(1)[0]
		r.mustApply(newCommand(session, &pb.Join{Group: "g", Request: 1, Spec: &pb.GroupSpec{Partitions: 2}, Worker: &pb.WorkerSpec{Name: "w"}}))
		table := r.watchedTables["g"]
		r.mustApply(newCommand(0, &pb.Plan{Group: "g", Generation: table.Group.Generation, Partitions: []uint32{0, 1}, Targets: []int32{0, 0}, Standbys: []int32{-1, -1}}))
		for partition, token := range table.Tokens {
			r.mustApply(newCommand(session, &pb.Save{Resource: resource.FormatPartition("g", partition), Epoch: token, Sequence: 1, Checkpoint: []byte("123")}))
		}
		for _, c := range []struct {
			filter   *pb.CheckpointFilter
			expected []int // for each grant, the included and the omitted bytes
		}{
			{new(pb.CheckpointFilter), []int{0, 3, 0, 3}},
			{&pb.CheckpointFilter{Tokens: table.Tokens[1:]}, []int{0, 3, 3, 0}},
			{nil, []int{3, 0, 3, 0}},
		} {
			var actual []int
			for _, reply := range r.mustApply(newCommand(session, &pb.Attach{Checkpoints: c.filter})).Replies {
				if grant := reply.GetGrant(); grant != nil {
					actual = append(actual, len(grant.Checkpoint), int(grant.OmittedCheckpointBytes))
				}
			}
			if !slices.Equal(actual, c.expected) {
				t.Errorf("%v, filter %v: got %v, expected %v", mode, c.filter, actual, c.expected)
			}
		}
	}
}
