package clusterid

import (
	"testing"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestWatchTermsSignalsOnlyChangesThatCanRestrictCurrentTerm(t *testing.T) {
	now := time.Hour
	registry := NewRegistry(func() time.Duration { return now })
	for i, step := range []struct {
		delay                         time.Duration
		report                        *pb.TermReport
		expectsSignal, expectsSeveral bool
	}{
		{0, &pb.TermReport{TermId: "a"}, true, false},
		{time.Second, &pb.TermReport{TermId: "a", ElapsedMillis: 1000}, false, false},
		{0, &pb.TermReport{TermId: "b"}, true, true},
		{3 * time.Second, &pb.TermReport{TermId: "b", ElapsedMillis: 3000}, false, true},
		{3 * time.Second, &pb.TermReport{TermId: "b", ElapsedMillis: 6000}, false, false}, // term a has expired
		{0, &pb.TermReport{TermId: "a", ElapsedMillis: 1000}, false, false},               // a repeated report
		{0, &pb.TermReport{TermId: "b", ElapsedMillis: 6000, DivergedTermIds: []string{"a"}}, true, false},
		{0, &pb.TermReport{TermId: "a", ElapsedMillis: 7000}, true, true},
	} {
		_, changed := registry.WatchTerms()
		now += step.delay
		step.report.ClusterId = "cluster"
		registry.MergeReports(step.report)
		isSignalled := false
		select {
		case <-changed:
			isSignalled = true
		default:
		}
		if hasSeveral, _ := registry.WatchTerms(); isSignalled != step.expectsSignal || hasSeveral != step.expectsSeveral {
			t.Errorf("step %d: got signal %t and several terms %t, expected %t and %t", i, isSignalled, hasSeveral, step.expectsSignal, step.expectsSeveral)
		}
	}
}
