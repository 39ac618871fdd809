package api

import (
	"bytes"
	"maps"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

// poller is a worker that implements the polling protocol of docs/http.md.
type poller struct {
	gateway  *apiClient
	request  *pb.SyncGroupRequest
	response *pb.SyncGroupResponse
	held     map[uint32]*pb.Held
	grants   map[uint32]*pb.Assignment // the latest assignment with Fresh set, by partition
	merges   []*pb.MergeReport
}

func newPoller(gateway *apiClient, name string, mode pb.Mode, partitions uint32) *poller {
	return &poller{gateway: gateway, held: map[uint32]*pb.Held{}, grants: map[uint32]*pb.Assignment{}, request: &pb.SyncGroupRequest{
		Group: "orders", Mode: mode, Spec: &pb.GroupSpec{Partitions: partitions}, Worker: &pb.WorkerSpec{Name: name},
		Ttl: longTTL, Wait: durationpb.New(20 * time.Millisecond),
	}}
}

func (p *poller) buildRequest() *pb.SyncGroupRequest {
	p.request.Sequence++
	p.request.Cursor, p.request.Held = p.response.GetCursor(), slices.Collect(maps.Values(p.held))
	return proto.CloneOf(p.request)
}

func (p *poller) sendSync(request *pb.SyncGroupRequest) (response *pb.SyncGroupResponse) {
	p.gateway.t.Helper()
	waitUntil(p.gateway.t, "an answer", func() bool {
		response = new(pb.SyncGroupResponse)
		err := p.gateway.post("/v1/groups/sync", request, response)
		if !errs.IsTransient(err) {
			requireNoError(p.gateway.t, err)
		}
		return err == nil
	})
	return response
}

// syncOnce makes one sync call, and marks every revoked partition as released.
func (p *poller) syncOnce() {
	p.gateway.t.Helper()
	p.response = p.sendSync(p.buildRequest())
	before := p.held
	p.held, p.merges = map[uint32]*pb.Held{}, append(p.merges, p.response.Merges...)
	for _, a := range p.response.Assignment {
		h := before[a.Partition]
		if a.Fresh {
			h, p.grants[a.Partition] = &pb.Held{Partition: a.Partition, Name: a.Name, Epoch: a.Epoch, Claim: a.Claim, HeldFor: durationpb.New(0)}, a
		} else if h == nil || h.Epoch != a.Epoch || h.Claim != a.Claim {
			p.gateway.t.Fatalf("%v is neither fresh nor held", a)
		}
		p.held[a.Partition] = h
		if a.Revoke != nil {
			h.Ended = pb.Reason_RELEASED
		}
	}
}

func (p *poller) syncUntilHeld(partitionCount int) {
	p.gateway.t.Helper()
	waitUntil(p.gateway.t, "the assignment", func() bool { p.syncOnce(); return len(p.held) == partitionCount })
}

func (p *poller) leave() {
	p.request.Leave = true
	waitUntil(p.gateway.t, "leaving", func() bool { p.syncOnce(); return p.response.Left })
}

func TestPollingWorkersHandOffWithCheckpoints(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 2)
	for _, mode := range []pb.Mode{pb.Mode_FENCED, pb.Mode_TOLERANT} {
		a, b := newPoller(c.connectPlaintext(0), "a", mode, 4), newPoller(c.connectPlaintext(1), "b", mode, 4)
		a.syncUntilHeld(4)
		a.gateway = c.connectPlaintext(1)
		for _, h := range a.held {
			h.Checkpoint = []byte("old")
		}
		delayed := a.buildRequest()
		for _, h := range a.held {
			h.Checkpoint = []byte("new")
		}
		a.syncOnce()
		for _, h := range a.held {
			h.Checkpoint = nil
		}
		a.sendSync(delayed)
		waitUntil(t, "a balanced assignment with standbys", func() bool { a.syncOnce(); b.syncOnce(); return len(b.held) == 2 && len(b.response.Inherits) == 2 })
		a.leave()
		b.syncUntilHeld(4)
		for p, grant := range b.grants {
			if string(grant.Checkpoint) != "new" || grant.Previous != "a" || !grant.Clean {
				t.Errorf("%v: b got %v", mode, grant)
			}
			if fenced := mode == pb.Mode_FENCED; (grant.Epoch > a.grants[p].Epoch) != fenced || (grant.Claim == "") != fenced {
				t.Errorf("%v: %v followed %v", mode, grant, a.grants[p])
			}
		}
		if repeated := a.sendSync(a.buildRequest()); !repeated.Left || len(repeated.Assignment) > 0 {
			t.Errorf("%v: repeating the leave gave %v", mode, repeated)
		}
	}
}

func TestSyncReplacesDroppedLeaseAndIgnoresDelayedCall(t *testing.T) {
	t.Parallel()
	w := newPoller(startCluster(t, 1).connectPlaintext(0), "w", pb.Mode_FENCED, 1)
	w.syncUntilHeld(1)
	first := w.held[0].Epoch
	clear(w.held) // simulates the expiry of the worker's lease deadline
	delayed := w.buildRequest()
	var lost *pb.SyncGroupResponse
	waitUntil(t, "a new grant", func() bool { lost = w.sendSync(delayed); return len(lost.Assignment) == 1 })
	w.syncUntilHeld(1)
	second := w.held[0].Epoch
	if second <= first || second != lost.Assignment[0].Epoch {
		t.Fatalf("after dropping %d and losing the answer %v, the worker got %d", first, lost, second)
	}
	w.sendSync(delayed)
	w.syncOnce()
	if w.held[0].GetEpoch() != second || w.response.Assignment[0].Fresh {
		t.Fatalf("a delayed call changed the lease %d: %v", second, w.response)
	}
}

func TestExpiredWorkerRejoinsWithHigherEpoch(t *testing.T) {
	t.Parallel()
	gateway := startCluster(t, 1).connectPlaintext(0)
	w := newPoller(gateway, "w", pb.Mode_FENCED, 1)
	w.request.Ttl = durationpb.New(time.Second)
	w.syncUntilHeld(1)
	first := w.held[0].Epoch
	waitUntil(t, "the session to expire", func() bool {
		response, err := gateway.Check(t.Context(), &pb.CheckRequest{Resource: "orders#0", Epoch: first})
		return err == nil && !response.Current
	})
	w.syncUntilHeld(1)
	if w.held[0].Epoch <= first {
		t.Fatalf("%d came back as %d", first, w.held[0].Epoch)
	}
}

func TestLongPollWaitsForChangeAndCountsValidityFromSend(t *testing.T) {
	t.Parallel()
	gateway := startCluster(t, 1).connectPlaintext(0)
	w := newPoller(gateway, "w", pb.Mode_FENCED, 1)
	w.syncUntilHeld(1)
	w.request.Wait = durationpb.New(300 * time.Millisecond)
	sent := time.Now()
	w.syncOnce()
	elapsed, holds := time.Since(sent), w.response.HoldsFor.AsDuration()
	if elapsed < 300*time.Millisecond || holds < 57*time.Second || holds > (elapsed+time.Minute)*95/100 {
		t.Fatalf("an idle poll took %v and holds for %v", elapsed, holds)
	}

	w.request.Wait = nil
	revoke := &pb.RevokeRequest{Resource: "orders#0", Epoch: w.held[0].Epoch}
	defer time.AfterFunc(100*time.Millisecond, func() { _, _ = gateway.Revoke(t.Context(), revoke) }).Stop()
	w.syncOnce()
	// A poll that waited its full 12 s would report a longer HoldsFor.
	if w.response.Assignment[0].Revoke == nil || w.response.HoldsFor.AsDuration() >= 68*time.Second {
		t.Fatalf("the revoke did not end the poll: %v", w.response)
	}
}

func TestLargeCheckpointsSpanSeveralResponses(t *testing.T) {
	t.Parallel()
	const partitions = 320 // the checkpoints exceed apiClient's response limit of 1 MiB
	gateway, full := startCluster(t, 1).connectPlaintext(0), bytes.Repeat([]byte{'x'}, 4<<10)
	a, b := newPoller(gateway, "a", pb.Mode_FENCED, partitions), newPoller(gateway, "b", pb.Mode_FENCED, partitions)
	a.syncUntilHeld(partitions)
	for p := range uint32(partitions) {
		a.held[p].Checkpoint = full
		if p%80 == 79 {
			a.syncOnce()
			for _, h := range a.held {
				h.Checkpoint = nil
			}
		}
	}
	a.leave()
	b.syncUntilHeld(partitions)
	for p, grant := range b.grants {
		if !bytes.Equal(grant.Checkpoint, full) {
			t.Fatalf("partition %d came with %d bytes", p, len(grant.Checkpoint))
		}
	}
}

func TestMergeKeepsOldestClaimAndNotifiesBothOnce(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	c.addEdge() // no seeds, so it forms a separate cluster, as in a network partition
	older, newer := newPoller(c.connectPlaintext(0), "elder", pb.Mode_TOLERANT, 1), newPoller(c.connectPlaintext(1), "younger", pb.Mode_TOLERANT, 1)
	older.syncUntilHeld(1)
	newer.syncUntilHeld(1)
	claim := older.held[0].Claim
	newer.held[0].Checkpoint = []byte("7")
	newer.syncOnce()

	older.gateway, older.held[0].HeldFor = newer.gateway, durationpb.New(time.Hour)
	for range 2 {
		older.syncOnce()
		newer.syncOnce()
	}
	if older.held[0].GetClaim() != claim || len(newer.held) != 0 || len(older.merges) != 1 || len(newer.merges) != 1 {
		t.Fatalf("the older worker holds %v with reports %v; the newer holds %v with reports %v", older.held, older.merges, newer.held, newer.merges)
	}
	if m := older.merges[0]; !m.Kept || newer.merges[0].Kept || m.Overlap.WinnerClaim != claim || string(m.Overlap.LoserCheckpoint) != "7" {
		t.Fatalf("the reports are %v and %v", m, newer.merges[0])
	}
}

func TestSyncReportsSpecConflictAndDeletedGroup(t *testing.T) {
	t.Parallel()
	gateway := startCluster(t, 1).connectPlaintext(0)
	w := newPoller(gateway, "w", pb.Mode_FENCED, 2)
	w.syncUntilHeld(2)
	_, err := gateway.SyncGroup(t.Context(), newPoller(gateway, "odd", pb.Mode_FENCED, 3).buildRequest())
	expectCode(t, err, pb.Code_CONFLICT)
	requireNoError(t, gateway.post("/v1/groups/delete", &pb.DeleteGroupRequest{Group: "orders"}, new(pb.Group)))
	waitUntil(t, "the worker to leave", func() bool { w.syncOnce(); return w.response.Left })
	w.syncOnce()
	expectCode(t, gateway.get("/v1/groups/owners?group=orders", new(pb.ListOwnersResponse)), pb.Code_NOT_FOUND)
}
