package batch

import (
	"slices"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func TestRouterNotifiesSubscribersFromAttachUntilSessionEnd(t *testing.T) {
	var router Router
	newOutbox := func() *Outbox { return NewOutbox(NewFixedQuota(1<<20), t.Fail) }
	early, late, rejected, removed, truncated := newOutbox(), newOutbox(), newOutbox(), newOutbox(), newOutbox()
	attach := &pb.Command{Session: 7, Op: &pb.Command_Attach{Attach: new(pb.Attach)}}
	failure := errs.New(pb.Code_SESSION_EXPIRED, "ended").Reply(0).Body

	// Each reply's Epoch is its index in the sequence.
	router.StageReply(early, attach, &pb.Reply{Epoch: 1})
	router.StageReply(early, attach, &pb.Reply{Epoch: 2})
	router.StageReply(rejected, attach, &pb.Reply{Epoch: 3, Body: failure})
	router.StageReply(removed, attach, &pb.Reply{Epoch: 4})
	router.StageReply(truncated, attach, &pb.Reply{Epoch: 4, Truncated: true})
	router.RemoveOutbox(removed)
	router.StageReply(removed, attach, &pb.Reply{Epoch: 5})
	router.StageNotification(&pb.Reply{Session: 7, Epoch: 6})
	router.StageReply(late, attach, &pb.Reply{Epoch: 7})
	router.StageNotification(&pb.Reply{Session: 8, Epoch: 8})
	router.StageNotification(&pb.Reply{Session: 7, Epoch: 9, Body: failure})
	router.StageNotification(&pb.Reply{Session: 7, Epoch: 10})
	router.Flush()

	for o, expected := range map[*Outbox][]uint64{early: {1, 2, 6, 9}, late: {7, 9}, rejected: {3}, removed: nil, truncated: {4}} {
		var got []uint64
		for _, reply := range o.TakeFrame() {
			got = append(got, reply.Epoch)
		}
		if !slices.Equal(got, expected) {
			t.Errorf("got %v, expected %v", got, expected)
		}
	}
	if len(router.subscribers)+len(early.sessions) != 0 {
		t.Errorf("the ended session left %v behind", router.subscribers)
	}
}

func TestOutboxOverflowClosesStreamWithoutGap(t *testing.T) {
	const capacity = 3 * ItemMemoryBytes
	overflowCount, quota := 0, NewFixedQuota(capacity)
	o := NewOutbox(quota, func() { overflowCount++ })
	o.SendReply(nil, &pb.Reply{Call: 1})
	if overflowCount != 0 {
		t.Fatal("the first reply overflowed")
	}
	o.enqueueReplies([]*pb.Reply{{Call: 2}, {Call: 3}}, nil)
	o.SendReply(nil, &pb.Reply{Call: 4})
	if got := o.TakeFrame(); overflowCount != 1 || len(got) != 0 || !quota.TryAcquire(capacity) {
		t.Errorf("the stream has %v after %d overflows, expected no reply and a released quota", got, overflowCount)
	}
}

func TestRenewalAndOtherSessionsOvertakeBacklog(t *testing.T) {
	var router Router
	o := NewOutbox(NewFixedQuota(1<<30), t.Fail)
	for range 1000 {
		router.StageReply(o, &pb.Command{Session: 7}, &pb.Reply{Body: &pb.Reply_Grant{Grant: &pb.Grant{Checkpoint: make([]byte, 4096)}}})
	}
	renewal, otherReply := new(pb.Reply), new(pb.Reply)
	router.StageReply(o, &pb.Command{Session: 7, Op: &pb.Command_Renew{Renew: new(pb.Renew)}}, renewal)
	router.StageReply(o, &pb.Command{Session: 8}, otherReply)
	router.Flush()
	if frame := o.TakeFrame(); !slices.Contains(frame, renewal) || !slices.Contains(frame, otherReply) {
		t.Error("the first frame lacks the renewal's reply or the other session's")
	}
}
