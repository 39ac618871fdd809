package ledger

import (
	"fmt"
	"slices"
	"testing"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

func TestPagedReplayHasEachMissingGrantOnceInEpochOrder(t *testing.T) {
	const partitionCount, checkpointCount = 10_000, 600
	r := newHarness(t, newLedger(pb.Mode_FENCED))
	r.mustApply(newCommand(0, &pb.Begin{Incarnation: "paged"}))
	session := r.mustApply(newCommand(0, &pb.Open{Name: "a", Ttl: durationpb.New(limits.DefaultTTL)})).Replies[0].Session
	r.mustApply(newCommand(session, &pb.Join{Group: "g", Request: 1, Spec: &pb.GroupSpec{Partitions: partitionCount}, Worker: &pb.WorkerSpec{Name: "a"}}))
	g, _ := r.groups.Get("g")
	plan := &pb.Plan{Group: "g", Generation: g.Group.Generation, Targets: make([]int32, partitionCount), Standbys: slices.Repeat([]int32{-1}, partitionCount)}
	for p := range uint32(partitionCount) {
		plan.Partitions = append(plan.Partitions, p)
	}
	r.mustApply(newCommand(0, plan))
	expected := slices.Sorted(slices.Values(g.Tokens))
	var commands []*pb.Command
	for p := range checkpointCount {
		commands = append(commands, newCommand(session, &pb.Save{Resource: fmt.Sprint("g#", p), Epoch: g.Tokens[p], Sequence: 1, Checkpoint: make([]byte, limits.ValueBytes)}))
	}
	r.mustApply(commands...)
	expected = append(expected, r.mustApply(newCommand(session, &pb.Acquire{Name: "x", Request: 2})).Replies[0].Epoch)

	received := []uint64{expected[0]}
	fetchPage := func() (isTruncated bool) {
		replies := r.mustApply(newCommand(session, &pb.Attach{Highest: received[len(received)-1], Paged: true})).Replies
		pageBytes, startCount := 0, len(received)
		for _, reply := range replies {
			if grant := reply.GetGrant(); grant != nil {
				received, pageBytes = append(received, grant.Epoch), pageBytes+grant.SizeVT()
			}
		}
		if pageBytes > replayPageBytes+2*limits.ValueBytes || len(received)-startCount > replayPageGrants {
			t.Errorf("a page has %d grants in %d bytes", len(received)-startCount, pageBytes)
		}
		return replies[len(replies)-1].Truncated
	}
	for pageCount := 1; fetchPage(); pageCount++ {
		if pageCount > 10 {
			t.Fatal("the replay does not end")
		}
	}
	if fetchPage() || !slices.Equal(received, expected) {
		t.Errorf("received %d epochs, expected %d in order", len(received), len(expected))
	}
}

func TestTolerantSessionResumesAtItsIncarnationAndFetchesListedClaims(t *testing.T) {
	r := newHarness(t, newLedger(pb.Mode_TOLERANT))
	r.mustApply(newCommand(0, &pb.Begin{Incarnation: "current"}))
	for _, c := range []struct {
		incarnation string
		expected    bool
	}{{"current", false}, {"current", true}, {"earlier", false}, {"", false}} {
		reply := r.mustApply(newCommand(7, &pb.Open{Name: "a", Ttl: durationpb.New(limits.DefaultTTL), Incarnation: c.incarnation})).Replies[0]
		if isResumed := command.GetResult[command.IsResumed](reply.Reply); isResumed != c.expected {
			t.Errorf("incarnation %q: IsResumed is %v, expected %v", c.incarnation, isResumed, c.expected)
		}
	}
	r.mustApply(newCommand(7, &pb.Join{Group: "g", Request: 1, Spec: &pb.GroupSpec{Partitions: 3}, Worker: &pb.WorkerSpec{Name: "a"}}))
	for p := range uint32(3) {
		r.mustApply(newCommand(7, &pb.Adopt{Request: 1, Partition: p, Partitions: 3, Claim: uint64(10 + p), HeldFor: durationpb.New(0), Checkpoint: []byte("x")}))
	}
	for expected, tokens := range map[string][]uint64{"[10: 11: 12:]": nil, "[11:x]": {11, 99}} {
		var grants []string
		for _, reply := range r.mustApply(newCommand(7, &pb.Attach{Paged: true, Checkpoints: &pb.CheckpointFilter{Tokens: tokens}})).Replies {
			if grant := reply.GetGrant(); grant != nil {
				grants = append(grants, fmt.Sprintf("%d:%s", grant.Epoch, grant.Checkpoint))
			}
		}
		if actual := fmt.Sprint(grants); actual != expected {
			t.Errorf("tokens %v: the replay has %s, expected %s", tokens, actual, expected)
		}
	}
}
