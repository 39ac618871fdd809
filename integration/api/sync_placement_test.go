package api

import (
	"math"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func newNamedPoller(gateway *apiClient, name string, mode pb.Mode) *poller {
	p := newPoller(gateway, name, mode, 0)
	p.request.Spec.Named, p.request.Worker.Address = true, name+":80"
	return p
}

func (p *poller) getSummary() *pb.WorkerSummary {
	p.gateway.t.Helper()
	page, err := p.gateway.ListWorkers(p.gateway.t.Context(), &pb.ListWorkersRequest{Group: p.request.Group, Mode: p.request.Mode, Worker: p.request.Worker.Name})
	requireNoError(p.gateway.t, err)
	return page.Workers[0]
}

func TestPollingWorkersPrepareNamedPartitionAndReportLoad(t *testing.T) {
	t.Parallel()
	api := startCluster(t, 1).connectPlaintext(0)
	for _, mode := range bothModes {
		api.createNamedGroup("orders", mode, "42")
		a, b := newNamedPoller(api, "a", mode), newNamedPoller(api, "b", mode)
		b.request.Worker.PrepareTimeout = durationpb.New(time.Hour)
		a.syncUntilHeld(1)
		requireNoError(t, api.post("/v1/partitions/move", &pb.MovePartitionRequest{Resource: "orders#42", Mode: mode, Worker: "a", Pin: true}, new(pb.Done)))
		a.held[0].Checkpoint, a.held[0].Load = []byte("offset"), new(7.5)
		waitUntil(t, "the load", func() bool { a.syncOnce(); return math.Abs(a.getSummary().Load-7.5) < 0.01 })
		waitUntil(t, "the standby's name", func() bool { b.syncOnce(); return slices.Equal(b.response.InheritedNames, []string{"42"}) })
		owner, err := api.Locate(t.Context(), &pb.LocateRequest{Group: "orders", Mode: mode, Key: "42"})
		if err != nil || owner.Name != "42" || owner.Pinned != "a" || owner.HeirAddress != "b:80" {
			t.Errorf("%v: Locate returned %v, %v", mode, owner, err)
		}

		requireNoError(t, api.post("/v1/partitions/move", &pb.MovePartitionRequest{Resource: "orders#42", Mode: mode, Worker: "b", Pin: true}, new(pb.Done)))
		waitUntil(t, "the preparation", func() bool { b.syncOnce(); return len(b.response.Preparations) == 1 })
		preparation := b.response.Preparations[0]
		a.syncOnce()
		if preparation.Name != "42" || preparation.HolderAddress != "a:80" || a.response.Assignment[0].Revoke != nil {
			t.Fatalf("%v: before the target was ready, it had %v and the holder %v", mode, preparation, a.response.Assignment)
		}
		b.request.Ready = []uint64{preparation.Id}
		waitUntil(t, "the hand-off", func() bool { b.syncOnce(); a.syncOnce(); return len(b.held) == 1 })
		if grant := b.grants[0]; grant.Name != "42" || string(grant.Checkpoint) != "offset" || !grant.Clean {
			t.Errorf("%v: b got %v", mode, grant)
		}

		api.expectChanges("/v1/partitions/remove", &pb.RemovePartitionsRequest{Group: "orders", Mode: mode, Names: []string{"42"}}, 0, 1)
		b.syncUntilHeld(0)
	}
}

func TestPollingWorkerStateSurvivesLostResponse(t *testing.T) {
	t.Parallel()
	api := startCluster(t, 1).connectPlaintext(0)
	for _, mode := range bothModes {
		p := newPoller(api, "w", mode, 1)
		p.syncUntilHeld(1)
		expectState := func(weight float64, isStuck bool) {
			t.Helper()
			if worker := p.getSummary().Worker; worker.Spec.GetWeight() != weight || worker.Stuck != isStuck {
				t.Fatalf("%v: got %v; expected weight %v and stuck %v", mode, worker, weight, isStuck)
			}
		}
		p.request.Worker.Weight = new(2.0)
		p.syncOnce()
		expectState(2, false)

		lost := p.buildRequest()
		lost.Worker.Weight, lost.Stuck = new(5.0), true
		p.sendSync(lost)
		expectState(5, true)
		p.syncOnce()
		p.sendSync(lost) // a delayed duplicate
		expectState(2, false)

		requireNoError(t, api.post("/v1/groups/weight", &pb.SetWorkerWeightRequest{Group: "orders", Mode: mode, Worker: "w", Weight: 3}, new(pb.Done)))
		p.request.Stuck = true
		p.syncOnce()
		expectState(3, true)

		requireNoError(t, api.post("/v1/groups/evict", &pb.EvictWorkerRequest{Group: "orders", Mode: mode, Worker: "w"}, new(pb.EvictWorkerResponse)))
		p.syncOnce()
		if !p.response.Evicted || p.response.HoldsFor.AsDuration() != 0 {
			t.Errorf("%v: an evicted worker got %v", mode, p.response)
		}
	}
}

func TestPollingNamedGroupRefusesInvalidRequests(t *testing.T) {
	t.Parallel()
	api := startCluster(t, 1).connectPlaintext(0)
	api.createNamedGroup("orders", pb.Mode_FENCED, "acme")
	p := newNamedPoller(api, "w", pb.Mode_FENCED)
	p.syncUntilHeld(1)
	for _, corrupt := range []func(*pb.SyncGroupRequest){
		func(r *pb.SyncGroupRequest) { r.Held[0].Load = new(-1.0) },
		func(r *pb.SyncGroupRequest) { r.Held[0].Load = new(math.NaN()) },
		func(r *pb.SyncGroupRequest) { r.Held[0].Name = "" },
		func(r *pb.SyncGroupRequest) { r.Held[0].Name = "a#b" },
		func(r *pb.SyncGroupRequest) { r.Spec = nil },
		func(r *pb.SyncGroupRequest) { r.Stuck, r.Sequence = true, 0 },
	} {
		request := p.buildRequest()
		corrupt(request)
		expectCode(t, api.post("/v1/groups/sync", request, new(pb.SyncGroupResponse)), pb.Code_INVALID)
	}
	expectCode(t, api.post("/v1/groups/sync", newPoller(api, "hashed", pb.Mode_FENCED, 0).buildRequest(), new(pb.SyncGroupResponse)), pb.Code_CONFLICT)
}
