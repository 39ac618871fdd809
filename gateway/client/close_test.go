package client_test

import (
	"context"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/gateway/client"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// isTolerantSessionOpen opens sessionID with another key, which the gossip leader denies
// while that session exists.
func isTolerantSessionOpen(t *testing.T, api pb.GatewayClient, sessionID uint64) bool {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stream, err := api.Connect(ctx)
	requireNoError(t, err)
	open := &pb.Command{Call: 1, Session: sessionID, Key: 1, Op: &pb.Command_Open{Open: &pb.Open{Name: "probe", Ttl: durationpb.New(time.Second)}}}
	requireNoError(t, stream.Send(&pb.Commands{Mode: pb.Mode_TOLERANT, Commands: []*pb.Command{open}}))
	frame, err := stream.Recv()
	requireNoError(t, err)
	reply := frame.Replies[0]
	if reply.GetError() != nil && reply.GetError().Code != pb.Code_DENIED {
		t.Fatalf("Open returned %v, expected success or DENIED", reply)
	}
	return reply.GetError() != nil
}

func TestCloseEndsTolerantSessionImmediately(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		c := h.dialClient("a")
		workResult := startCall(func() error { return c.WorkTolerant(context.Background(), newGroup(1), waitForCancel) })
		requireNoError(t, h.Grant("g", "a"))
		api := pb.NewGatewayClient(h.dialClient("probe").Conn())
		list, err := api.ListWorkers(t.Context(), &pb.ListWorkersRequest{Group: "g", Mode: pb.Mode_TOLERANT})
		requireNoError(t, err)
		sessionID := list.Workers[0].Worker.Session
		if !isTolerantSessionOpen(t, api, sessionID) {
			t.Fatalf("session %d is not open before Close", sessionID)
		}
		startTime := time.Now()
		requireNoError(t, c.Close())
		requireNoError(t, <-workResult)
		if elapsed := time.Since(startTime); elapsed > 100*time.Millisecond {
			t.Fatalf("Close took %v, expected at most 100ms", elapsed)
		}
		if isTolerantSessionOpen(t, api, sessionID) {
			t.Fatalf("session %d is still open after Close", sessionID)
		}
	})
}

func TestCloseReleasesOwnershipsBeforeTTL(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		a, b := h.dialClient("a"), h.dialClient("b")
		lease := h.acquireLock(a, "held-by-a")
		h.acquireLock(b, "held-by-b")
		lockResult := startCall(func() error { _, err := a.Lock(t.Context(), "held-by-b"); return err })
		workResult := startCall(func() error {
			return a.Work(context.Background(), newGroup(1), func(ctx context.Context, p *client.Partition) error {
				<-ctx.Done()
				time.Sleep(time.Second)
				return p.Save([]byte("final checkpoint"))
			})
		})
		successor := h.startReportingWorker("c", newGroup(1))
		requireNoError(t, h.Grant("g", "a"))

		startTime := time.Now()
		requireNoError(t, a.Close())
		requireNoError(t, a.Close())
		requireNoError(t, <-workResult)
		expectError(t, <-lockResult, client.ErrClosed)
		expectError(t, context.Cause(lease.Context()), client.ErrReleased)
		_, err := b.TryLock(t.Context(), "held-by-a")
		requireNoError(t, err)
		if p := <-successor; string(p.Checkpoint()) != "final checkpoint" || time.Since(startTime) > 1100*time.Millisecond {
			t.Fatalf("the successor got %q after %v", p.Checkpoint(), time.Since(startTime))
		}
	})
}

func TestClientAfterCloseRejectsEveryCall(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		c := h.dialClient("a")
		requireNoError(t, c.Close())
		for name, call := range listCalls(t.Context(), c, "x") {
			t.Log(name)
			expectError(t, call(), client.ErrClosed)
		}
	})
}
