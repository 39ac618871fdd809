package batch

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// newIntQueue returns a queue in which an item's value is its size.
func newIntQueue(capacity int) *Queue[int] {
	return New(NewFixedQuota(capacity), func(size int) int { return size })
}

func TestQueueReturnsUrgentItemsFirstInFIFOOrder(t *testing.T) {
	const largeSize = frameBytes * 2 / 3
	q := newIntQueue(math.MaxInt)
	q.Put(1, 2, largeSize, 3, 2*frameBytes, 4)
	q.PutUrgent(largeSize+1, largeSize+2, 5)
	for _, expected := range [][]int{{largeSize + 1}, {largeSize + 2, 5, 1, 2}, {largeSize, 3}, {2 * frameBytes}, {4}} {
		select {
		case <-q.Ready():
		default:
			t.Fatalf("the queue is not ready with %v", expected)
		}
		if got := q.TakeFrame(); !slices.Equal(got, expected) {
			t.Fatalf("got %v, expected %v", got, expected)
		}
	}
}

func TestQueuePutAtLimitIsAtomic(t *testing.T) {
	q := newIntQueue(35_000)
	if !q.Put(10_000, 10_000) || q.Put(10_000, 10_000) || !q.PutUrgent(10_000) || q.PutUrgent(10_000) || q.Len() != 3 {
		t.Errorf("the queue has %v", q.TakeFrame())
	}
	if len(q.TakeFrame()) != 3 || !q.Put(34_000) || len(q.Close()) != 1 || q.Put(1) {
		t.Error("expected TakeFrame to release the quota, and Close to reject later items")
	}
}

func TestBacklogIsSharedBetweenTenantsAndThenFlows(t *testing.T) {
	type item struct {
		flow     Flow
		sequence int
	}
	q := New(NewFixedQuota(math.MaxInt), func(item) int { return quantumBytes })
	flows := []Flow{{1, 1}, {1, 2}, {1, 3}, {2, 1}}
	for _, flow := range flows {
		for sequence := range 1000 {
			q.PutFair([]item{{flow, sequence}}, func(int) Flow { return flow })
		}
	}
	counts := map[Flow]int{}
	takeFrame := func() {
		for _, item := range q.TakeFrame() {
			if item.sequence != counts[item.flow] {
				t.Fatalf("got %v after %d items of its flow", item, counts[item.flow])
			}
			counts[item.flow]++
		}
	}
	takeFrame()
	if counts[flows[0]] != 43 || counts[flows[2]] != 42 || counts[flows[3]] != 127 {
		t.Errorf("the first frame has %v, expected half of its 254 items for each tenant", counts)
	}
	q.Put(item{})
	takeFrame()
	if counts[Flow{}] != 1 {
		t.Error("a new flow's item is not in the next frame")
	}
	for q.Len() > 0 {
		takeFrame()
	}
	for _, flow := range flows {
		if counts[flow] != 1000 {
			t.Errorf("flow %v delivered %d of 1000 items", flow, counts[flow])
		}
	}
}

func TestSendLoopSendsImmediatelyWhenIdleAndBatchesWhenBusy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newIntQueue(math.MaxInt)
		ctx, stop := context.WithCancelCause(t.Context())
		var frames [][]int
		result := make(chan error)
		go func() {
			result <- q.RunSendLoop(ctx, func(frame []int) error {
				frames = append(frames, frame)
				time.Sleep(time.Second)
				return nil
			})
		}()
		for item := range 4 {
			q.Put(item)
			synctest.Wait()
		}
		time.Sleep(time.Minute)
		stop(io.EOF)
		if err := <-result; !errors.Is(err, io.EOF) || !slices.EqualFunc(frames, [][]int{{0}, {1, 2, 3}}, slices.Equal) {
			t.Errorf("sent %v, and ended with %v", frames, err)
		}
	})
}

func TestOutboxFullFrameFitsMessageLimit(t *testing.T) {
	emptyReply := &pb.Reply{Call: math.MaxUint64, Session: math.MaxUint64, Epoch: math.MaxUint64, TtlMillis: math.MaxUint32, More: true, Truncated: true, ResultBit: true}
	grant := &pb.Reply{Body: &pb.Reply_Grant{Grant: &pb.Grant{Checkpoint: make([]byte, limits.ValueBytes)}}}
	for _, reply := range []*pb.Reply{emptyReply, grant} {
		o := NewOutbox(NewFixedQuota(math.MaxInt), t.Fail)
		o.enqueueReplies(slices.Repeat([]*pb.Reply{reply}, 50_000), nil)
		if size := proto.Size(&pb.Replies{Replies: o.TakeFrame()}); size > limits.MessageBytes || size < limits.MessageBytes*3/4 {
			t.Errorf("a full frame has %d bytes", size)
		}
	}
}

func TestReplySizeCountsRevokedLocks(t *testing.T) {
	renewal := &pb.Reply{TtlMillis: 1, Revoked: []*pb.RevokedLock{{Name: string(make([]byte, 256))}}}
	if size := estimateReplySize(renewal); size < renewal.SizeVT() {
		t.Errorf("replySize is %d, below the encoded %d bytes", size, renewal.SizeVT())
	}
}
