package replica

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/doyen/doyen/edge/internal/election"
	"github.com/doyen/doyen/edge/internal/membership"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

func newRandomEntry(random *rand.Rand) *pb.StateEntry {
	kinds := []pb.StateEntry_Kind{pb.StateEntry_REPORT, pb.StateEntry_PARTITION, pb.StateEntry_CHECKPOINT}
	entry := &pb.StateEntry{Kind: kinds[random.IntN(len(kinds))], Group: fmt.Sprint(random.IntN(3)), Name: fmt.Sprint(random.IntN(8)), GroupUid: 1, Evicted: random.IntN(8) == 0}
	if random.IntN(40) == 0 {
		entry.Kind, entry.Name, entry.Evicted = pb.StateEntry_TOMBSTONE, "1", false
	}
	entry.Body = &pb.StateEntry_Report{Report: &pb.Overlap{LoserCheckpoint: make([]byte, random.IntN(100_000))}}
	return entry
}

func TestCopyEqualsLeaderAfterInterleavedPages(t *testing.T) {
	for seed := range uint64(10) {
		random, leader, follower := rand.New(rand.NewPCG(seed, 0)), newStore(), newStore()
		stale := newRandomEntry(random)
		stale.Group, stale.Leadership, stale.Revision = "stale", 1, 1
		follower.putEntry(stale)
		follower.startReplacing()
		var revision, sentRevision uint64
		sendPage := func() {
			var page []*pb.StateEntry
			page, sentRevision = leader.readChanges(sentRevision)
			if size := (&pb.MergeState{Entries: page}).SizeVT(); size > limits.MessageBytes {
				t.Fatalf("a page has %d bytes", size)
			}
			for _, entry := range page {
				follower.putEntry(entry)
			}
			if sentRevision == revision {
				follower.setPosition(leader.position)
			}
		}
		for range 200 {
			entry := newRandomEntry(random)
			revision++
			entry.Leadership, entry.Revision = 2, revision
			leader.putEntry(entry)
			leader.setPosition(&pb.StatePosition{Leadership: 2, Revision: revision})
			if random.IntN(20) == 0 {
				sendPage()
			}
		}
		for sentRevision < revision {
			sendPage()
		}
		if !slices.Equal(follower.entries.Items(), leader.entries.Items()) {
			t.Errorf("seed %d: the copy has %d entries, which differ from the leader's %d", seed, follower.entries.Len(), leader.entries.Len())
		}
		if unmerged := follower.listUnmerged([]*pb.StatePosition{leader.position}); len(unmerged) > 0 {
			t.Errorf("seed %d: the copy would upload %d entries to their own leader", seed, len(unmerged))
		}
	}
}

func TestEvictionsAreBounded(t *testing.T) {
	s := newStore()
	for revision := range uint64(maxEvictions + 5) {
		s.putEntry(&pb.StateEntry{Kind: pb.StateEntry_REPORT, Name: fmt.Sprint(revision), Evicted: true, Leadership: 1, Revision: revision + 1})
	}
	if s.log.Len() != maxEvictions || s.minResumeRevision != 5 {
		t.Errorf("the log has %d entries, and resumes from revision %d", s.log.Len(), s.minResumeRevision)
	}
}

func TestQueueingDelayDoesNotShiftTimes(t *testing.T) {
	const senderAhead, networkDelay = time.Hour, 5 * time.Millisecond
	var offset clockOffset
	for _, queueDelay := range []time.Duration{0, 500 * time.Millisecond} {
		page := &pb.StatePage{Now: int64(senderAhead + time.Second), Position: &pb.StatePosition{Time: int64(senderAhead)}}
		offset.convertPage(page, int64(time.Second+networkDelay+queueDelay))
		if lateness := time.Duration(page.Position.Time); lateness < networkDelay || lateness > networkDelay+queueDelay/maxDriftDivisor {
			t.Errorf("after %v in a queue, a time is late by %v", queueDelay, lateness)
		}
	}
}

func TestOldestEdgesAndOnePerZoneAreSelected(t *testing.T) {
	var v membership.View
	for i, zone := range "aaaaaaaaaabbcc" {
		v.Members = append(v.Members, membership.Member{Member: election.Member{ID: election.ID(fmt.Sprint(i)), Zone: string(zone), Status: election.Up}})
	}
	v.Leader, v.Members[2].Status, v.Members[12].NoLead = v.Members[0], election.Failed, true
	var selected []int
	for i := 1; i < len(v.Members); i++ {
		if v.Self = v.Members[i]; isSelected(v) {
			selected = append(selected, i)
		}
	}
	if expected := []int{1, 3, 4, 5, 6, 7, 10, 13}; !slices.Equal(selected, expected) {
		t.Errorf("the replicas are %v, expected %v", selected, expected)
	}
}
