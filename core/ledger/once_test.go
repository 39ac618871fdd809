package ledger

import (
	"fmt"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// onceHarness runs once commands under locks that it acquires as needed.
type onceHarness struct {
	*harness
	now     time.Time
	holders map[string]*pb.Command // by job
}

func newOnceHarness(t *testing.T, format uint32) *onceHarness {
	h := &onceHarness{harness: newHarness(t, newLedger(pb.Mode_FENCED)), now: scenarioStartTime, holders: map[string]*pb.Command{}}
	h.format = format
	return h
}

func (h *onceHarness) applyCommand(c *pb.Command) *pb.Reply {
	return h.applyEntry(&pb.Entry{Time: h.now.UnixNano(), Commands: []*pb.Command{c}}).Replies[0].Reply
}

// runOnce applies a Once command in a session whose identity is job.
func (h *onceHarness) runOnce(job string, key int, record bool) *pb.Reply {
	if h.holders[job] == nil {
		session := h.applyCommand(newCommand(0, &pb.Open{Name: job, Identity: job, Ttl: durationpb.New(time.Second)})).Session
		h.holders[job] = newCommand(session, &pb.Once{Epoch: h.applyCommand(newCommand(session, &pb.Acquire{Name: job})).Epoch})
	}
	holder := h.holders[job]
	return h.applyCommand(newCommand(holder.Session, &pb.Once{Name: job, Epoch: holder.GetOnce().Epoch, Key: fmt.Sprint(key), Record: record}))
}

func (h *onceHarness) recordKeys(job string, count int) {
	h.Helper()
	for key := range count {
		if reply := h.runOnce(job, key, true); !command.GetResult[command.IsRecorded](reply) {
			h.Fatalf("recording key %d of %s: %v", key, job, reply)
		}
	}
}

func (h *onceHarness) reloadSnapshot() {
	bounds := h.bounds
	h.Ledger = loadSnapshot(h, encodeSnapshot(h, h.Snapshot()))
	h.bounds = bounds
}

func (h *onceHarness) expectRecorded(job string, key int, expected bool) {
	h.Helper()
	if reply := h.runOnce(job, key, false); command.GetResult[command.IsRecorded](reply) != expected || reply.GetError() != nil {
		h.Fatalf("key %d of %s at %v: reply %v, expected recorded=%t", key, job, h.now.Sub(scenarioStartTime), reply, expected)
	}
}

func TestOnceKeyIsRetainedWhileRecentOrAmongLatest(t *testing.T) {
	h := newOnceHarness(t, Format)
	h.recordKeys("job", onceKeysPerLock+5)
	for range 30 {
		h.now = h.now.Add(24 * time.Hour)
		h.reloadSnapshot()
		h.expectRecorded("job", 0, true)
	}
	for range 2 {
		h.now = h.now.Add(24 * time.Hour)
		h.expectRecorded("job", 5, true)
	}
	h.expectRecorded("job", 4, false)
	if count := h.once.countByIdentity["job"]; count != onceKeysPerLock {
		t.Errorf("the identity is charged for %d keys, expected %d", count, onceKeysPerLock)
	}
}

func TestOnceKeySurvivesWrongLeaderClock(t *testing.T) {
	h := newOnceHarness(t, Format)
	h.recordKeys("job", onceKeysPerLock+1)
	for _, offset := range []time.Duration{365 * 24 * time.Hour, 0} {
		h.now = scenarioStartTime.Add(offset)
		h.expectRecorded("job", 0, true)
	}
}

func TestOnceQuotaRejectsLookupOnlyForIdentityAtLimit(t *testing.T) {
	h := newOnceHarness(t, Format)
	h.bounds.OnceKeysPerIdentity, h.bounds.OnceKeys = 10, 20
	h.recordKeys("saturated", 10)
	h.reloadSnapshot()
	expectLimit := func(job string, key int, record bool) {
		t.Helper()
		if reply := h.runOnce(job, key, record); reply.GetError().GetCode() != pb.Code_LIMIT {
			t.Fatalf("key %d of %s: reply %v, expected LIMIT", key, job, reply)
		}
	}
	expectLimit("saturated", 10, false)
	h.expectRecorded("saturated", 3, true)
	h.expectRecorded("other", 0, false)
	h.recordKeys("saturated", 11) // a job that was already running
	expectLimit("saturated", 11, true)
	h.recordKeys("other", 9)
	expectLimit("third", 0, false)

	h.mustApply(newCommand(0, &pb.DeleteOnceKeysRequest{Name: "saturated"}))
	h.expectRecorded("saturated", 3, false)
	h.expectRecorded("third", 0, false)
	h.expectRecorded("other", 3, true)
}

func TestOnceKeysAreListedInPagesAndDeletedInBatches(t *testing.T) {
	h := newOnceHarness(t, Format)
	const keyCount = 2*onceKeysPerCommand + 7
	h.recordKeys("job", keyCount)
	h.recordKeys("job2", 1)
	listed, pageCount := map[string]bool{}, 0
	for from := ""; pageCount == 0 || from != ""; pageCount++ {
		page := h.Read(newCommand(0, &pb.ListOnceKeysRequest{Name: "job", From: from})).GetOnceKeys()
		for _, k := range page.Keys {
			listed[k.Name+"#"+k.Key] = true
		}
		from = page.Next
	}
	if len(listed) != keyCount || pageCount < 2 {
		t.Fatalf("listed %d keys in %d pages, expected %d in several", len(listed), pageCount, keyCount)
	}
	before := h.Snapshot()
	for _, expected := range []uint32{onceKeysPerCommand, onceKeysPerCommand, 7} {
		batch := h.applyCommand(newCommand(0, &pb.DeleteOnceKeysRequest{Name: "job"})).GetDeletedOnceKeys()
		if batch.GetDeleted() != expected || batch.More != (expected != 7) {
			t.Fatalf("batch is %v, expected %d deleted", batch, expected)
		}
	}
	h.reloadSnapshot()
	if left, saved := h.once.index.Len(), loadSnapshot(t, encodeSnapshot(t, before)).once.index.Len(); left != 1 || saved != keyCount+1 {
		t.Errorf("%d keys are left and the earlier snapshot has %d, expected 1 and %d", left, saved, keyCount+1)
	}
}

func TestOnceKeysInFormat1AreEvictedByCountAndMigrate(t *testing.T) {
	h := newOnceHarness(t, 1)
	h.recordKeys("job", onceKeysPerLock+1)
	h.reloadSnapshot()
	h.expectRecorded("job", 0, false)
	h.mustApply(newCommand(0, &pb.Begin{Format: 2}))
	h.runOnce("job", -1, true)
	for range 30 {
		h.now = h.now.Add(24 * time.Hour)
		h.reloadSnapshot()
		h.expectRecorded("job", 1, true)
	}
}
