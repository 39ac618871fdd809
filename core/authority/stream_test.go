package authority

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/watch"
)

func TestSubmitOnFollowerReportsLeaderAndServesAfterElection(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		stream, err := h.clients[1].Submit(h.Context())
		h.requireNoError(err)
		if frame, err := stream.Recv(); frame.GetLeader() != "member-0" || frame.Incarnation != "" {
			h.Fatalf("a follower sent %v, %v", frame, err)
		}
		h.electLeader(1)
		electionTime := time.Now()
		if frame, err := stream.Recv(); frame.GetIncarnation() != h.members[0].ClusterID() || time.Since(electionTime) != 0 {
			h.Fatalf("the new leader sent %v, %v after %v", frame, err, time.Since(electionTime))
		}
		if frame, err := stream.Recv(); err != nil || len(frame.Replies) != 0 || frame.Term.GetRevision() == 0 || time.Since(electionTime) != watch.HeartbeatInterval {
			h.Fatalf("an idle stream returned %v, %v after %v", frame, err, time.Since(electionTime))
		}
	})
}

func TestAppendFailureEndsTermWithoutAcknowledgement(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		termResult := h.electLeader(0)
		gateway := h.connectGateway(0)
		session := gateway.openSession(ttl)
		h.withLock(func() { h.failsAppends = true })
		gateway.sendCommands(newCommand(session, new(pb.Renew)), newCommand(0, new(pb.Probe)))
		if frame, err := gateway.stream.Recv(); errs.GetCode(errs.FromRPC(err)) != pb.Code_UNAVAILABLE {
			h.Errorf("the stream returned %v, %v", frame, err)
		}
		if err := <-termResult; !errors.Is(err, errDisk) {
			h.Errorf("the term ended with %v", err)
		}
	})
}

func TestApplyOfOtherLeaderEntryEndsTerm(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		termResult := h.electLeader(0)
		otherLeaderEntry, err := proto.Marshal(&pb.Entry{Commands: []*pb.Command{newCommand(0, newOpenRequest(ttl))}})
		h.requireNoError(err)
		h.members[0].Apply(otherLeaderEntry)
		if err := <-termResult; !errors.Is(err, errNotLeader) || h.getUsage(0).Sessions != 1 {
			h.Errorf("the term ended with %v, and the ledger has %+v", err, h.getUsage(0))
		}
	})
}

func TestApplyPanicsOnCorruptOrNewerEntry(t *testing.T) {
	for expected, data := range map[string][]byte{"damaged": {0xff}, "use a newer": {0x08, 0x7f}} {
		func() {
			defer func() {
				if text := fmt.Sprint(recover()); !strings.Contains(text, expected) {
					t.Errorf("%x returned %s", data, text)
				}
			}()
			New(Config{}).Apply(data)
		}()
	}
}

func TestSubmitRejectsInternalCommands(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		for _, op := range []proto.Message{new(pb.Expire), new(pb.Begin), new(pb.Timer), new(pb.Contact), new(pb.Acquire)} {
			if reply := gateway.submitCommand(0, op); reply.GetError().GetCode() != pb.Code_INVALID {
				h.Errorf("%T got %v", op, reply)
			}
		}
		h.endTerm()
		if len(h.entries) != 1 {
			h.Errorf("the log has %v", h.entries)
		}
	})
}

func TestOverloadRejectsNewWorkAndAcceptsRenewals(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		const latency = 200 * time.Millisecond
		h.electLeader(0)
		gateway := h.connectGateway(0)
		session := gateway.openSession(ttl)
		epoch := gateway.mustSubmit(session, &pb.Acquire{Name: "held"}).Epoch
		h.withLock(func() { h.latency = latency })
		var acquires []*pb.Command
		for range 12 {
			frame := make([]*pb.Command, 2000)
			for i := range frame {
				n := len(acquires) + i + 1
				frame[i] = newCommand(session, &pb.Acquire{Name: fmt.Sprint(n), Request: uint64(n), Value: make([]byte, 400)})
			}
			gateway.sendCommands(frame...)
			acquires = append(acquires, frame...)
		}
		renew, release, sendTime := newCommand(session, new(pb.Renew)), newCommand(session, &pb.Release{Resource: "held", Epoch: epoch}), time.Now()
		gateway.sendCommands(release, renew)
		if reply := gateway.waitForReply(acquires[len(acquires)-1]); reply.GetError().GetCode() != pb.Code_OVERLOADED || time.Since(sendTime) != 0 {
			h.Fatalf("new work got %v after %v", reply, time.Since(sendTime))
		}
		if reply := gateway.waitForReply(renew); reply.TtlMillis == 0 || time.Since(sendTime) > 2*latency || gateway.replies[release.Call] != nil {
			h.Fatalf("the renewal got %v after %v, expected it before the queued commands", reply, time.Since(sendTime))
		}
		if reply := gateway.waitForReply(release); !reply.ResultBit {
			h.Fatalf("the release got %v", reply)
		}
		granted := 0
		for _, c := range acquires {
			if gateway.waitForReply(c).Epoch != 0 {
				granted++
			}
		}
		synctest.Wait()
		if granted < 16<<10 || h.getUsage(1).Locks != granted {
			h.Errorf("%d were granted, and the follower has %+v", granted, h.getUsage(1))
		}
		h.endTerm()
		if len(h.entries) > 20 {
			h.Errorf("the commands took %d entries", len(h.entries))
		}
	})
}

func TestRenewalHasPriorityOverQueuedScans(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		session := gateway.openSession(ttl)
		h.withLock(func() { h.latency, h.confirmLatency = time.Millisecond, time.Millisecond })
		var scans []*pb.Command
		for range 1000 {
			scans = append(scans, newCommand(0, new(pb.ListLocksRequest)))
		}
		gateway.sendCommands(scans...)
		synctest.Wait()
		before := len(gateway.replies)
		gateway.mustSubmit(session, new(pb.Renew))
		if len(gateway.replies)-before > 2*maxScansPerRound {
			h.Errorf("%d scans completed before the renewal", len(gateway.replies)-before-1)
		}
	})
}

func TestNoticesReachEveryAttachedGateway(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		first, second, unattached := h.connectGateway(0), h.connectGateway(0), h.connectGateway(0)
		session := first.openSession(ttl)
		second.mustSubmit(session, new(pb.Attach))
		epoch := unattached.mustSubmit(session, &pb.Acquire{Name: "x"}).Epoch
		unattached.mustSubmit(0, &pb.RevokeRequest{Resource: "x", Epoch: epoch})
		if first.receiveNotification().GetRevoke().GetEpoch() != epoch || second.receiveNotification().GetRevoke().GetEpoch() != epoch || len(unattached.notifications) > 0 {
			h.Error("the revoke should reach the gateways that attached, and only those")
		}
		// Closing a stream releases no lease.
		h.requireNoError(first.stream.CloseSend())
		h.requireNoError(second.stream.CloseSend())
		synctest.Wait()
		if !unattached.mustSubmit(0, &pb.CheckRequest{Resource: "x", Epoch: epoch}).ResultBit {
			h.Error("the lease ended with its streams")
		}
	})
}

// startInMemory runs a on an in-memory log until stop is called.
func startInMemory(ctx context.Context, a *Authority) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var worker sync.WaitGroup
	worker.Go(func() { _ = a.ServeInMemory(ctx) }) // it returns when ctx ends
	return func() { cancel(); worker.Wait(); a.DiscardState() }
}

func TestInMemoryLedgerIsResetBetweenRuns(t *testing.T) {
	runWithHarness(t, pb.Mode_TOLERANT, func(h *harness) {
		stop := startInMemory(h.Context(), h.members[0])
		session, first := h.connectGateway(0).openSession(ttl), h.members[0].ClusterID()
		stop()
		defer startInMemory(h.Context(), h.members[0])()
		if reply := h.connectGateway(0).submitCommand(session, new(pb.Renew)); reply.GetError() == nil || h.members[0].ClusterID() == first {
			h.Errorf("a renewal got %v, and ledger id %q followed %q", reply, h.members[0].ClusterID(), first)
		}
	})
}

func TestMetricsCountGrantsAndExpiriesOnLeader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		registry := prometheus.NewRegistry()
		a := New(Config{Metrics: registry})
		defer startInMemory(t.Context(), a)()
		for i, sessionTTL := range []time.Duration{ttl, time.Minute} {
			openTime, err := a.ExecuteCommand(t.Context(), newCommand(0, newOpenRequest(sessionTTL)))
			if err == nil {
				_, err = a.ExecuteCommand(t.Context(), newCommand(openTime.Session, &pb.Acquire{Name: fmt.Sprint(i)}))
			}
			if err != nil {
				t.Fatal(err)
			}
		}
		time.Sleep(2 * ttl)
		families, err := registry.Gather()
		if err != nil {
			t.Fatal(err)
		}
		actual := map[string]float64{}
		for _, f := range families {
			actual[f.GetName()] = f.Metric[0].GetCounter().GetValue() + f.Metric[0].GetGauge().GetValue()
		}
		for name, expected := range map[string]float64{"doyen_grants_total": 2, "doyen_session_expiries_total": 1, "doyen_sessions": 1, "doyen_locks": 1} {
			if actual[name] != expected {
				t.Errorf("%s is %v, not %v", name, actual[name], expected)
			}
		}
	})
}

// scriptedStream is a Submit stream that delivers one frame, and ends a second later.
type scriptedStream struct {
	pb.Authority_SubmitServer
	t           *testing.T
	frame       *pb.Commands
	replyCounts map[uint64]int
}

func (s *scriptedStream) Context() context.Context { return s.t.Context() }

func (s *scriptedStream) Recv() (*pb.Commands, error) {
	if frame := s.frame; frame != nil {
		s.frame = nil
		return frame, nil
	}
	time.Sleep(time.Second)
	return nil, io.EOF
}

func (s *scriptedStream) Send(frame *pb.Replies) error {
	if data, err := proto.Marshal(frame); err != nil || len(data) > limits.MessageBytes {
		s.t.Errorf("a frame has %d bytes; error: %v", len(data), err)
	}
	for _, reply := range frame.Replies {
		if reply.Call != 0 && !reply.More {
			s.replyCounts[reply.Call]++
		}
	}
	return nil
}

func FuzzSubmit(f *testing.F) {
	// A fenced ledger's ids start at the Unix time in microseconds, which synctest fixes.
	const session = 946_684_800_000_001
	seed, err := proto.Marshal(&pb.Commands{Commands: []*pb.Command{
		newCommand(session, newOpenRequest(ttl)), newCommand(session, new(pb.Attach)), newCommand(session, new(pb.Renew)),
		newCommand(session, &pb.Acquire{Name: "x", Request: 1, Wait: true}),
		newCommand(session, &pb.Join{Group: "g", Request: 2, Spec: &pb.GroupSpec{Partitions: 2}, Worker: &pb.WorkerSpec{Name: "w"}}),
		newCommand(session, &pb.Adopt{Request: 2, Partitions: 2, Claim: 9}),
		newCommand(0, &pb.Plan{Group: "g", Generation: session + 4, Partitions: []uint32{1}, Targets: []int32{0}, Standbys: []int32{-1}}),
		newCommand(0, &pb.ResizeGroupRequest{Group: "g", Partitions: 4}), newCommand(0, &pb.ExplainRequest{Resource: "g#1"}),
		newCommand(0, &pb.ListWorkersRequest{Group: "g"}), newCommand(session, &pb.Leave{Request: 2}),
	}})
	if err != nil {
		f.Fatal(err)
	}
	f.Add(int32(pb.Mode_FENCED), seed)
	f.Add(int32(pb.Mode_TOLERANT), seed)
	f.Fuzz(func(t *testing.T, mode int32, data []byte) {
		frame := new(pb.Commands)
		if proto.Unmarshal(data, frame) != nil {
			return
		}
		for i, c := range frame.Commands {
			c.Call = uint64(i + 1)
		}
		synctest.Test(t, func(t *testing.T) {
			a := New(Config{Mode: pb.Mode(2 - mode&1)})
			defer startInMemory(t.Context(), a)()
			stream := &scriptedStream{t: t, frame: frame, replyCounts: map[uint64]int{}}
			if err := a.Submit(stream); !errors.Is(err, io.EOF) {
				t.Errorf("the stream ended with %v", err)
			}
			for i, c := range frame.Commands {
				if n := stream.replyCounts[uint64(i+1)]; n != 1 {
					t.Errorf("%v was answered %d times", c, n)
				}
			}
			if _, err := a.ExecuteCommand(t.Context(), newCommand(0, new(pb.Probe))); err != nil {
				t.Error(err)
			}
		})
	})
}
