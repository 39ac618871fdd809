package authority

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

type watcher struct {
	*harness
	assignment.Table
	stream pb.Authority_FollowClient
	stop   func()
}

// startWatch starts a watch, or resumes it from the watcher's revision.
func (w *watcher) startWatch(member int, group, lock string) *watcher {
	ctx, cancel := context.WithTimeout(w.Context(), time.Hour)
	w.Cleanup(cancel)
	stream, err := w.clients[member].Follow(ctx, &pb.WatchRequest{Group: group, Lock: lock, Incarnation: w.Incarnation, Revision: w.Revision})
	w.requireNoError(err)
	w.stream, w.stop = stream, cancel
	return w
}

func (w *watcher) receiveUpdate() *pb.Update {
	w.Helper()
	u, err := w.stream.Recv()
	w.requireNoError(err)
	w.requireNoError(w.Apply([]*pb.Update{u}))
	return u
}

func newJoinRequest(request uint64) *pb.Join {
	return &pb.Join{Group: "g", Request: request, Spec: &pb.GroupSpec{Partitions: 2}, Worker: &pb.WorkerSpec{Name: "w"}}
}

func TestWatchResumesByRevisionAfterLeaderChange(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway, w := h.connectGateway(0), (&watcher{harness: h}).startWatch(0, "g", "")
		if u := w.receiveUpdate(); !u.Snapshot || u.Group != nil {
			h.Fatalf("a group that does not exist began with %v", u)
		}
		session := gateway.openSession(time.Minute)
		gateway.mustSubmit(session, newJoinRequest(1))
		if u := w.receiveUpdate(); u.Snapshot || len(w.Holders) != 2 {
			h.Fatalf("its creation came as %v", u)
		}
		gateway.mustSubmit(session, new(pb.Renew))
		if u := w.receiveUpdate(); !u.Beat {
			h.Fatalf("an idle second returned %v", u)
		}

		h.electLeader(1)
		if _, err := w.stream.Recv(); errs.GetCode(errs.FromRPC(err)) != pb.Code_UNAVAILABLE {
			h.Fatalf("the former leader's watch returned %v", err)
		}
		gateway = h.connectGateway(1)
		gateway.mustSubmit(0, &pb.Plan{Group: "g", Generation: w.Group.Generation, Partitions: []uint32{1}, Targets: []int32{0}, Standbys: []int32{-1}})
		if u := w.startWatch(1, "g", "").receiveUpdate(); u.Snapshot || len(u.Partitions) != 1 || w.BuildOwner(1).Owner != "w" {
			h.Fatalf("the watch resumed with %v", u)
		}

		w.Incarnation = "another cluster"
		if u := w.startWatch(1, "g", "").receiveUpdate(); !u.Snapshot || w.BuildOwner(1).Owner != "w" {
			h.Fatalf("a watcher from another cluster got %v", u)
		}
		gateway.mustSubmit(0, &pb.DeleteGroupRequest{Group: "g"})
		gateway.mustSubmit(session, new(pb.Close))
		w.receiveUpdate()
		if !w.receiveUpdate().Deleted || w.Group != nil {
			h.Fatalf("after the delete the watcher has %v", w.Group)
		}
	})
}

func TestSlowWatcherIsResyncedWithoutBlockingOthers(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		slow, fast := (&watcher{harness: h}).startWatch(0, "", "x"), (&watcher{harness: h}).startWatch(0, "", "x")
		slow.receiveUpdate()
		fast.receiveUpdate()
		session, startTime := gateway.openSession(time.Minute), time.Now()
		var epochs []uint64
		for request := range uint64(800) {
			if request > 0 {
				gateway.mustSubmit(session, &pb.Release{Resource: "x", Epoch: epochs[request-1]})
				fast.receiveUpdate()
			}
			epochs = append(epochs, gateway.mustSubmit(session, &pb.Acquire{Name: "x", Request: request, Value: make([]byte, limits.ValueBytes)}).Epoch)
			if u := fast.receiveUpdate(); u.Snapshot || fast.Lock.Epoch != epochs[request] || time.Since(startTime) != 0 {
				h.Fatalf("the fast watcher missed grant %d, or waited", request)
			}
		}
		for seen := 0; !slow.receiveUpdate().Snapshot; seen++ {
			if seen%2 == 0 && slow.Lock.Epoch != epochs[seen/2] {
				h.Fatalf("change %d follows a silent gap", seen)
			}
		}
		if slow.Lock.Epoch != fast.Lock.Epoch {
			h.Errorf("the resync gave epoch %d, not %d", slow.Lock.Epoch, fast.Lock.Epoch)
		}

		slow.stop()
		fast.stop()
		synctest.Wait()
		h.endTerm()
		if len(h.members[0].topics.locks) != 0 {
			h.Error("the lock's feed outlived its watchers")
		}
	})
}

func TestWatchIsRejectedOnFollowerOrWithTwoTopics(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		for expected, w := range map[pb.Code]*watcher{
			pb.Code_UNAVAILABLE: (&watcher{harness: h}).startWatch(1, "g", ""),
			pb.Code_INVALID:     (&watcher{harness: h}).startWatch(0, "g", "x"),
		} {
			if _, err := w.stream.Recv(); errs.GetCode(errs.FromRPC(err)) != expected {
				h.Errorf("got %v, expected %v", err, expected)
			}
		}
	})
}

func TestUnplannedStreamsEachGenerationWithoutPlan(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		session := gateway.openSession(time.Minute)
		gateway.mustSubmit(0, &pb.Plan{Group: "planned", Generation: gateway.mustSubmit(0, &pb.SetGroupRequest{Group: "planned", Spec: &pb.GroupSpec{Partitions: 1}}).GetGroup().Generation})
		gateway.mustSubmit(session, newJoinRequest(1))

		h.electLeader(1)
		gateway = h.connectGateway(1)
		stream, err := h.clients[1].Unplanned(h.Context(), new(pb.UnplannedRequest))
		h.requireNoError(err)
		for request := range uint64(3) {
			group, err := stream.Recv()
			h.requireNoError(err)
			if group.Name != "g" {
				h.Fatalf("%v needs no plan", group)
			}
			gateway.mustSubmit(0, &pb.Plan{Group: "g", Generation: group.Generation})
			gateway.mustSubmit(session, newJoinRequest(request+2))
		}
	})
}
