package clusterid

import (
	"cmp"
	"slices"
	"sync"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

const (
	// maxTerms bounds a registry. The least recently reported term is evicted.
	maxTerms = 16
	// maxDuration bounds the times in a report, so that no sum overflows.
	maxDuration = 50 * 365 * 24 * time.Hour
	// legacyResolution is the minimum increase in ReportTime that is accepted for a core of an earlier
	// release. Its reports have no sequence number, so a report that two edges exchange repeatedly would
	// otherwise advance by the transit time on each hop.
	legacyResolution = time.Second
	sampleInterval   = time.Second
)

// Registry holds the terms known to a process. It is safe for concurrent use.
type Registry struct {
	now func() time.Duration

	mu           sync.Mutex
	terms        []*Term // sorted by StartTime
	records      map[Key]*record
	version      uint64        // incremented at each change
	termsChanged chan struct{} // see WatchTerms; nil if it has no receiver
}

type record struct {
	Term
	elapsed                      time.Duration // the term's duration at ReportTime, on the leader's clock
	sampleTime, sampleElapsed    time.Duration // ReportTime and elapsed at an earlier report
	addedVersion, changedVersion uint64
}

// NewRegistry returns an empty registry that reads a monotonic clock.
func NewRegistry(now func() time.Duration) *Registry {
	return &Registry{now: now, records: map[Key]*record{}}
}

// GetKey returns the key of report, which must include the cluster id and term id.
func GetKey(report *pb.TermReport) Key { return Key{report.GetClusterId(), report.GetTermId()} }

func toDuration(millis uint64) time.Duration {
	return time.Duration(min(millis, uint64(maxDuration.Milliseconds()))) * time.Millisecond
}

func toTTL(millis uint32) time.Duration {
	return min(toDuration(uint64(millis)), limits.AbsoluteMaxTTL)
}

// MergeReports records up to maxTerms full reports, and ignores malformed reports.
func (r *Registry) MergeReports(reports ...*pb.TermReport) {
	for _, report := range reports[:min(len(reports), maxTerms)] {
		if limits.ValidateName("cluster id", report.GetClusterId()) == nil && (report.TermId == "" || limits.ValidateName("term id", report.TermId) == nil) {
			r.mu.Lock()
			r.mergeReport(report, report, r.now())
			r.mu.Unlock()
		}
	}
}

// ObserveReport records a stream's latest report, and returns the verdict on its term.
// first is the stream's first report, and latest may be nil.
func (r *Registry) ObserveReport(first, latest *pb.TermReport) Verdict {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := r.now()
	current := r.records[GetKey(first)]
	if latest != nil || current == nil {
		current = r.mergeReport(first, cmp.Or(latest, first), now)
	}
	return Check(r.terms, &current.Term, now)
}

func (r *Registry) mergeReport(first, latest *pb.TermReport, now time.Duration) *record {
	reportTime, elapsed, ttl := now-toDuration(latest.AgeMillis), toDuration(latest.ElapsedMillis), toTTL(latest.LongestTtlMillis)
	rec, revision := r.records[GetKey(first)], resource.Revision(latest.Revision)
	changed, wasRelevant := true, rec != nil && rec.isRelevant(now)
	switch {
	case rec == nil:
		rec = &record{elapsed: elapsed, sampleTime: reportTime, sampleElapsed: elapsed, addedVersion: r.version + 1, Term: Term{
			Key: GetKey(first), StartRevision: resource.Revision(first.StartRevision), Revision: revision,
			StartTime: reportTime - elapsed, ReportTime: reportTime, StartTTL: toTTL(first.StartTtlMillis), LongestTTL: ttl,
		}}
		if limits.ValidateText("leader address", first.LeaderAddress) == nil {
			rec.LeaderAddress = first.LeaderAddress
		}
		r.addRecord(rec)
	case rec.TermID == "":
		changed = ttl > rec.LongestTTL || reportTime >= rec.ReportTime+legacyResolution
		if changed {
			rec.ReportTime, rec.LongestTTL = max(rec.ReportTime, reportTime), max(rec.LongestTTL, ttl)
			rec.elapsed = rec.ReportTime - rec.StartTime
		}
	case elapsed > rec.elapsed || elapsed == rec.elapsed && revision > rec.Revision:
		rec.updateReportTime(reportTime, elapsed)
		rec.elapsed, rec.Revision, rec.LongestTTL = elapsed, max(rec.Revision, revision), ttl
	default:
		changed = false
	}
	hasDiverged := false
	for _, termID := range latest.DivergedTermIds {
		hasDiverged = limits.ValidateName("term id", termID) == nil && rec.addDivergedTerm(termID) || hasDiverged
	}
	if hasDiverged || changed && !wasRelevant {
		r.notifyWatchers()
	}
	if changed || hasDiverged {
		r.version++
		rec.changedVersion = r.version
	}
	return rec
}

// updateReportTime advances ReportTime by at most the leader's elapsed time plus 1/16, so a report buffered
// during a pause of this process does not count as recent. The leader's clock stops while the leader's
// machine is suspended, so the limit is removed once it has matched the local clock's rate for
// sampleInterval.
func (rec *record) updateReportTime(reportTime, elapsed time.Duration) {
	advance := elapsed - rec.elapsed
	limit := rec.ReportTime + advance + advance/16
	if interval := reportTime - rec.sampleTime; interval >= sampleInterval {
		if elapsed-rec.sampleElapsed >= interval-interval/16 {
			limit = reportTime
		}
		rec.sampleTime, rec.sampleElapsed = reportTime, elapsed
	}
	rec.ReportTime = max(rec.ReportTime, min(reportTime, limit))
}

func (rec *record) addDivergedTerm(termID string) (added bool) {
	added = len(rec.DivergedTermIDs) < maxTerms && !slices.Contains(rec.DivergedTermIDs, termID)
	if added {
		rec.DivergedTermIDs = append(rec.DivergedTermIDs, termID)
	}
	return added
}

func (r *Registry) addRecord(rec *record) {
	if len(r.terms) == maxTerms {
		oldest := slices.MinFunc(r.terms, compareReportTimes)
		delete(r.records, oldest.Key)
		r.terms = slices.DeleteFunc(r.terms, func(t *Term) bool { return t == oldest })
	}
	r.records[rec.Key], r.terms = rec, append(r.terms, &rec.Term)
	slices.SortStableFunc(r.terms, func(a, b *Term) int { return cmp.Compare(a.StartTime, b.StartTime) })
}

// CheckLatest returns the verdict on the most recently reported term.
func (r *Registry) CheckLatest() Verdict {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.terms) < 2 {
		return Verdict{}
	}
	return Check(r.terms, slices.MaxFunc(r.terms, compareReportTimes), r.now())
}

func compareReportTimes(a, b *Term) int { return cmp.Compare(a.ReportTime, b.ReportTime) }

// GetVersion returns a counter that increases with each change.
func (r *Registry) GetVersion() uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.version
}

// IsBehind reports whether a term with higher revisions is known, so that the leader of key has
// been either deposed or rolled back. RecordCommit distinguishes the two cases.
func (r *Registry) IsBehind(key Key) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.listTermsAhead(key, r.version)) > 0
}

// RecordCommit records that the leader of key committed a command which was sent
// after GetVersion returned version.
func (r *Registry) RecordCommit(key Key, version uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, ahead := range r.listTermsAhead(key, version) {
		if rec := r.records[key]; rec.addDivergedTerm(ahead.TermID) {
			r.version++
			rec.changedVersion = r.version
			r.notifyWatchers()
		}
	}
}

// listTermsAhead lists the terms, known at version, that appear to succeed key.
func (r *Registry) listTermsAhead(key Key, version uint64) (ahead []*Term) {
	rec := r.records[key]
	if rec == nil || key.TermID == "" {
		return nil
	}
	for _, t := range r.terms {
		if t.StartRevision >= rec.Revision && t.Key != key && !haveDiverged(t, &rec.Term) && r.records[t.Key].addedVersion <= version {
			ahead = append(ahead, t)
		}
	}
	return ahead
}

// FindConflict returns the current conflict, if there is one.
func (r *Registry) FindConflict() (Conflict, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return FindConflict(r.terms, r.now())
}

// ExportTerm returns the report of one term, or nil if it is unknown.
func (r *Registry) ExportTerm(key Key) *pb.TermReport {
	r.mu.Lock()
	defer r.mu.Unlock()
	if rec := r.records[key]; rec != nil {
		return rec.buildReport(r.now())
	}
	return nil
}

// ExportSince returns the terms that changed after version, and the version to
// pass next.
func (r *Registry) ExportSince(version uint64) (reports []*pb.TermReport, next uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, t := range r.terms {
		if rec := r.records[t.Key]; rec.changedVersion > version {
			reports = append(reports, rec.buildReport(r.now()))
		}
	}
	return reports, r.version
}

func (rec *record) buildReport(now time.Duration) *pb.TermReport {
	return &pb.TermReport{
		ClusterId: rec.ClusterID, TermId: rec.TermID, StartRevision: uint64(rec.StartRevision), Revision: uint64(rec.Revision),
		ElapsedMillis: uint64(rec.elapsed.Milliseconds()), AgeMillis: uint64((now - rec.ReportTime).Milliseconds()),
		LongestTtlMillis: uint32(rec.LongestTTL.Milliseconds()), StartTtlMillis: uint32(rec.StartTTL.Milliseconds()),
		LeaderAddress: rec.LeaderAddress, DivergedTermIds: slices.Clone(rec.DivergedTermIDs),
	}
}
