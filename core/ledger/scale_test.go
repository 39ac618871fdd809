package ledger

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

func buildMaxLengthName(prefix any) string {
	text := fmt.Sprint(prefix, "-")
	return text + strings.Repeat("x", limits.NameBytes-len(text))
}

func (r *harness) openSessions(n int) (ids []uint64) {
	var opens []*pb.Command
	for i := range n {
		opens = append(opens, newCommand(0, &pb.Open{Name: buildMaxLengthName(i), Ttl: durationpb.New(time.Second)}))
	}
	for _, reply := range r.mustApply(opens...).Replies {
		ids = append(ids, reply.Session)
	}
	return ids
}

// createLargestGroup creates a group with the maximum worker and partition counts, and returns a plan in
// which one worker is the standby for all partitions.
func (r *harness) createLargestGroup(name string) (sessions []uint64, plan *pb.Command) {
	spec := &pb.GroupSpec{Partitions: limits.MaxPartitions}
	for i := range limits.MaxLabels {
		spec.Require = append(spec.Require, buildMaxLengthName(i))
	}
	joins := []*pb.Command{newCommand(0, &pb.SetGroupRequest{Group: name, Spec: spec})}
	sessions = r.openSessions(limits.MaxWorkers)
	for i, id := range sessions {
		worker := &pb.WorkerSpec{Name: buildMaxLengthName(i), Address: buildMaxLengthName("a"), Zone: buildMaxLengthName("z"), Revision: buildMaxLengthName("r"), Labels: spec.Require}
		joins = append(joins, newCommand(id, &pb.Join{Group: name, Request: 1, Worker: worker}))
	}
	r.mustApply(joins...)
	p := &pb.Plan{Group: name, Generation: r.watchedTables[name].Group.Generation}
	for i := range int32(limits.MaxPartitions) {
		p.Partitions, p.Targets, p.Standbys = append(p.Partitions, uint32(i)), append(p.Targets, i%limits.MaxWorkers), append(p.Standbys, limits.MaxWorkers-1)
	}
	return sessions, newCommand(0, p)
}

func (r *harness) buildExpireCommand(sessions []uint64) *pb.Command {
	e := &pb.Expire{Sessions: sessions}
	for _, id := range sessions {
		e.Renewals = append(e.Renewals, uint64(r.sessions[resource.SessionID(id)].renewalRevision))
	}
	return newCommand(0, e)
}

// The harness checks the size of every reply and update.
func TestLargestGroupRepliesFitMessageLimit(t *testing.T) {
	r, name := newHarness(t, newLedger(pb.Mode_FENCED)), buildMaxLengthName("g")
	r.mustApply(newCommand(0, &pb.Begin{Incarnation: "large", Floor: limits.MaxEpoch - 1<<40}))
	sessions, plan := r.createLargestGroup(name)
	if err := command.Validate(plan, pb.Mode_FENCED); err != nil {
		t.Fatal(err)
	}
	if grants := r.mustApply(plan).GrantCount; grants != limits.MaxPartitions {
		t.Fatalf("%d partitions were granted", grants)
	}
	extra := newCommand(sessions[0], &pb.Join{Group: name, Request: 2, Worker: &pb.WorkerSpec{Name: "extra"}})
	if reply := r.applyEntry(&pb.Entry{Commands: []*pb.Command{extra}}).Replies[0]; reply.GetError().GetCode() != pb.Code_LIMIT {
		t.Errorf("join above the worker limit returned %v, expected LIMIT", reply.Reply)
	}

	g, _ := r.groups.Get(name)
	checkpoint := bytes.Repeat([]byte{1}, limits.ValueBytes)
	for _, p := range g.held.listPartitions(0) {
		r.mustApply(newCommand(sessions[0], &pb.Save{Resource: g.FormatResource(int(p)), Epoch: g.Tokens[p], Sequence: 1, Checkpoint: checkpoint}))
	}
	r.mustApply(newCommand(sessions[0], new(pb.Attach)), newCommand(sessions[limits.MaxWorkers-1], new(pb.Attach)))

	owners, workers := 0, 0
	for from, more := uint32(0), true; more; more = from != 0 {
		reply := r.Read(newCommand(0, &pb.ListOwnersRequest{Group: name, From: from}))
		r.assertMessageSize(reply)
		owners, from = owners+len(reply.GetOwners().Owners), reply.GetOwners().Next
	}
	for from, more := uint32(0), true; more; more = from != 0 {
		reply := r.Read(newCommand(0, &pb.ListWorkersRequest{Group: name, From: from}))
		r.assertMessageSize(reply)
		workers, from = workers+len(reply.GetWorkers().Workers), reply.GetWorkers().Next
	}
	if owners != limits.MaxPartitions || workers != limits.MaxWorkers {
		t.Errorf("the pages list %d partitions and %d workers", owners, workers)
	}
	r.applyUpdates(name, g.EncodeSnapshot())

	r.mustApply(r.buildExpireCommand(sessions[:limits.MaxWorkers*9/10]))
	if unowned := r.CountUnownedPartitions(); unowned != 0 {
		t.Errorf("failover left %d partitions unowned", unowned)
	}
	r.checkInvariants()
}

func TestLockListIsPaginatedAndHistoryIsBounded(t *testing.T) {
	r := newHarness(t, newLedger(pb.Mode_FENCED))
	id, value := r.openSessions(1)[0], bytes.Repeat([]byte{1}, limits.ValueBytes)
	const n = 1000
	for i := range uint64(n) {
		r.mustApply(newCommand(id, &pb.Acquire{Name: buildMaxLengthName(i), Request: 2 * i, Value: value}))
		epoch := r.mustApply(newCommand(id, &pb.Acquire{Name: "busy", Request: 2*i + 1})).Replies[0].Epoch
		r.mustApply(newCommand(id, &pb.Release{Resource: "busy", Epoch: epoch}))
	}
	listed := map[string]int{}
	for from, more := "", true; more; more = from != "" {
		reply := r.Read(newCommand(0, &pb.ListLocksRequest{From: from}))
		r.assertMessageSize(reply)
		for _, k := range reply.GetLocks().Locks {
			listed[k.Name]++
			if listed[k.Name] > 1 {
				t.Fatal("listed twice:", k.Name)
			}
		}
		from = reply.GetLocks().Next
	}
	if len(listed) != n {
		t.Errorf("%d of %d locks were listed", len(listed), n)
	}
	changes := r.Read(newCommand(0, &pb.HistoryRequest{Resource: "busy"})).GetHistory().Changes
	if len(changes) != maxResponseHistory+1 || changes[maxResponseHistory-1].Epoch != r.counter {
		t.Errorf("the history has %d rows, expected the latest %d grants and a release", len(changes), maxResponseHistory)
	}
	if finished := len(r.sessions[resource.SessionID(id)].finishedRequests); finished != maxFinishedRequests {
		t.Errorf("the session retains %d requests", finished)
	}
}
