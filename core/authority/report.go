package authority

import (
	"crypto/rand"
	"sync/atomic"
	"time"

	"github.com/doyen/doyen/core/ledger"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/watch"
)

// termReporter builds each pb.TermReport of a term. It is written under Authority.mu,
// and streams read it without that lock.
type termReporter struct {
	// These fields are set by the term's first entry, before any stream is served.
	clusterID, termID string
	startRevision     uint64
	startTime         time.Time
	startTTLMillis    uint32

	revision         atomic.Uint64
	longestTTLMillis atomic.Uint32
	refreshTime      time.Time // when longestTTLMillis was last recomputed
}

// recordEntry runs for each of the term's entries, before its replies are sent.
func (r *termReporter) recordEntry(l *ledger.Ledger, output *ledger.Output) {
	if r.termID == "" {
		r.clusterID, r.termID, r.startRevision, r.startTime = l.Incarnation(), rand.Text()[:12], l.Revision()-1, time.Now()
		r.startTTLMillis = findLongestTTLMillis(l.ListRenewals())
		r.longestTTLMillis.Store(r.startTTLMillis)
	}
	r.revision.Store(l.Revision())
	r.longestTTLMillis.Store(max(r.longestTTLMillis.Load(), findLongestTTLMillis(output.Renewed)))
}

// refreshLongestTTL lowers the reported TTL after sessions end. It scans the sessions at most once per
// watch.HeartbeatInterval, regardless of the number of streams.
func (a *Authority) refreshLongestTTL(t *term) {
	if a.cfg.Mode != pb.Mode_FENCED {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if r := &t.reporter; t.ctx.Err() == nil && time.Since(r.refreshTime) >= watch.HeartbeatInterval {
		r.refreshTime = time.Now()
		r.longestTTLMillis.Store(findLongestTTLMillis(a.ledger.ListRenewals()))
	}
}

func findLongestTTLMillis(renewals []ledger.Renewal) uint32 {
	var longest time.Duration
	for _, renewal := range renewals {
		longest = max(longest, renewal.TTL)
	}
	return uint32(longest.Milliseconds())
}

// buildReport returns the fields that change during a term.
func (r *termReporter) buildReport() *pb.TermReport {
	return &pb.TermReport{
		Revision: r.revision.Load(), LongestTtlMillis: r.longestTTLMillis.Load(),
		ElapsedMillis: uint64(time.Since(r.startTime).Milliseconds()),
	}
}

func (r *termReporter) buildFullReport() *pb.TermReport {
	report := r.buildReport()
	report.ClusterId, report.TermId, report.StartRevision, report.StartTtlMillis = r.clusterID, r.termID, r.startRevision, r.startTTLMillis
	return report
}
