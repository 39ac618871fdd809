package clusterid

import (
	"fmt"
	"math"
	"testing"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

// newTerm takes revisions, and times in seconds, as {start, last} pairs.
func newTerm(clusterID, termID string, revisions [2]resource.Revision, times [2]int, ttlSeconds int, divergedTermIDs ...string) *Term {
	toSeconds := func(count int) time.Duration { return time.Duration(count) * time.Second }
	return &Term{
		Key: Key{clusterID, termID}, StartRevision: revisions[0], Revision: revisions[1], StartTime: toSeconds(times[0]), ReportTime: toSeconds(times[1]),
		StartTTL: toSeconds(ttlSeconds), LongestTTL: toSeconds(ttlSeconds), DivergedTermIDs: divergedTermIDs,
	}
}

func TestCheckReturnsActionForEachTermHistory(t *testing.T) {
	type (
		revisions = [2]resource.Revision
		times     = [2]int
	)
	old := newTerm("A", "old", revisions{10, 20}, times{0, 100}, 10) // its leases end at 113
	for _, test := range []struct {
		name     string
		terms    []*Term // the last term is current, and its ReportTime is now
		expected Action
		conflict bool
	}{
		{"election", []*Term{old, newTerm("A", "new", revisions{20, 25}, times{99, 101}, 10)}, Allow, false},
		{"deposed leader", []*Term{old, newTerm("A", "deposed", revisions{0, 10}, times{0, 101}, 10)}, Allow, false},
		{"upgrade", []*Term{newTerm("A", "", revisions{}, times{0, 100}, 10), newTerm("A", "new", revisions{5, 9}, times{99, 101}, 10)}, Allow, false},
		{"replacement", []*Term{old, newTerm("B", "new", revisions{0, 1}, times{101, 112}, 0)}, VoidSessions, false},
		{"replacement at lease end", []*Term{old, newTerm("B", "new", revisions{0, 1}, times{101, 113}, 0)}, BlockGrants, false},
		{"replacement after lease end", []*Term{old, newTerm("B", "new", revisions{0, 1}, times{101, 114}, 0)}, Allow, false},
		{"other cluster has leases", []*Term{old, newTerm("B", "new", revisions{0, 1}, times{90, 101}, 0)}, Disconnect, true},
		{"other cluster started after the last report", []*Term{newTerm("B", "stray", revisions{0, 1}, times{100, 101}, 10), old}, BlockGrants, false},
		{"other cluster is empty", []*Term{newTerm("B", "stray", revisions{0, 1}, times{0, 100}, 0), old}, BlockGrants, true},
		{"rollback by one revision", []*Term{old, newTerm("A", "new", revisions{19, 90}, times{101, 102}, 0)}, VoidSessions, false},
		{"rollback to an earlier term", []*Term{old, newTerm("A", "new", revisions{3, 5}, times{101, 102}, 0, "old")}, VoidSessions, false},
		{"late rollback with sessions", []*Term{old, newTerm("A", "new", revisions{15, 16}, times{900, 930}, 30)}, VoidSessions, false},
		{"restart during a rollback", []*Term{old, newTerm("A", "new", revisions{15, 16}, times{900, 920}, 30), newTerm("A", "next", revisions{16, 17}, times{921, 950}, 30)}, VoidSessions, false},
		{"election after a rollback", []*Term{old, newTerm("A", "new", revisions{15, 16}, times{900, 950}, 30), newTerm("A", "next", revisions{16, 17}, times{951, 952}, 30)}, Allow, false},
		{"two copies", []*Term{old, newTerm("A", "copy", revisions{15, 16}, times{90, 101}, 10)}, Disconnect, true},
	} {
		current := test.terms[len(test.terms)-1]
		_, conflict := FindConflict(test.terms, current.ReportTime)
		if verdict := Check(test.terms, current, current.ReportTime); verdict.Action != test.expected || conflict != test.conflict || (verdict.Cause == nil) != (test.expected == Allow) {
			t.Errorf("%s: verdict %+v and conflict %v, expected action %d and conflict %v", test.name, verdict, conflict, test.expected, test.conflict)
		}
	}
}

func TestReportTimeIgnoresLocalPauseAndRecoversFromLeaderSuspend(t *testing.T) {
	var now time.Duration
	registry := NewRegistry(func() time.Duration { return now })
	mergeReport := func(localTime time.Duration, elapsedMillis uint64) (ageMillis uint64) {
		now = localTime
		registry.MergeReports(&pb.TermReport{ClusterId: "A", TermId: "t", ElapsedMillis: elapsedMillis})
		return registry.ExportTerm(Key{"A", "t"}).AgeMillis
	}
	mergeReport(0, 0)
	mergeReport(time.Minute, 1000)
	if age := mergeReport(time.Minute, 2000); age < 57_000 {
		t.Errorf("AgeMillis = %d for a report that was buffered for 58 s", age)
	}
	mergeReport(time.Hour, 3000)
	if age := mergeReport(time.Hour+time.Second, 4000); age != 0 {
		t.Errorf("AgeMillis = %d after the leader resumed, expected 0", age)
	}
}

func TestForwardedReportDoesNotGainTransitTime(t *testing.T) {
	for _, termID := range []string{"t", ""} {
		var now time.Duration
		getTime := func() time.Duration { return now }
		sender, receiver := NewRegistry(getTime), NewRegistry(getTime)
		sender.MergeReports(&pb.TermReport{ClusterId: "A", TermId: termID})
		for range 100 {
			reports, _ := sender.ExportSince(0)
			now += 200 * time.Millisecond
			receiver.MergeReports(reports...)
			sender, receiver = receiver, sender
		}
		if age := sender.ExportTerm(Key{"A", termID}).AgeMillis; age != 20_000 {
			t.Errorf("term id %q: AgeMillis = %d, expected 20000", termID, age)
		}
	}
}

func TestMergeBoundsItsInput(t *testing.T) {
	registry := NewRegistry(func() time.Duration { return 0 })
	registry.MergeReports(nil, &pb.TermReport{}, &pb.TermReport{ClusterId: "A", TermId: "\x00"})
	if version := registry.GetVersion(); version != 0 {
		t.Errorf("GetVersion() = %d after malformed reports, expected 0", version)
	}
	for i := range 3 * maxTerms {
		registry.MergeReports(&pb.TermReport{ClusterId: fmt.Sprint(i), AgeMillis: math.MaxUint64, ElapsedMillis: math.MaxUint64, LongestTtlMillis: math.MaxUint32})
	}
	reports, _ := registry.ExportSince(0)
	if _, conflict := registry.FindConflict(); len(reports) != maxTerms || conflict {
		t.Errorf("%d terms and conflict %v, expected %d and false", len(reports), conflict, maxTerms)
	}
}
