// Package loadtracker smooths the loads that workers report, and decides when they are worth committing as costs.
// It has no clock or I/O: its caller calls Tick once per TickInterval. Its state is not replicated, and
// a new leader starts from the committed costs. It is not stable API.
package loadtracker

import (
	"slices"
	"time"

	"github.com/doyen/doyen/core/placement"
	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// TickInterval is the time between calls to Tracker.Tick.
const TickInterval = time.Second

const (
	// ticksPerPeriod is the length of a period, whose samples are averaged into one value for the filter. So the
	// rate of reports does not change the time constants.
	ticksPerPeriod = 5
	// minTicksBetweenCommits also delays a tracker's first commit.
	minTicksBetweenCommits = 2 * ticksPerPeriod
	// settlingTicks is how long after a change the estimates keep improving.
	settlingTicks = 2 * meanWindow * ticksPerPeriod
)

// row is the state of one partition index.
type row struct {
	filter
	name string // the partition's name, which detects the reuse of an index
	// latestSample was reported under token. A report is a gauge, so it holds until the lease ends.
	token        uint64
	latestSample float64
	sampleSum    float64 // of the present period
	sampleCount  uint32
}

// Tracker holds the loads of one group, in a fixed number of bytes per partition. It is not safe for concurrent use.
// Every table that it is given must be the group's latest.
type Tracker struct {
	groupUID uint64
	rows     []row

	tickCount, commitTick int
	settledTick           int // when the latest settling phase ends
	// commitGeneration is the group's generation before the latest commit.
	commitGeneration uint64
	isRecovering     bool // at the latest tick
}

// New returns a tracker for the group of t, with the committed costs as its estimates.
func New(t *assignment.Table) *Tracker {
	tracker := &Tracker{groupUID: t.Group.Uid}
	tracker.addRows(t)
	return tracker
}

func (tr *Tracker) addRows(t *assignment.Table) {
	tr.rows = slices.Grow(tr.rows, len(t.Holders)-len(tr.rows))
	for p := len(tr.rows); p < len(t.Holders); p++ {
		tr.rows = append(tr.rows, newRow(t, p))
	}
}

func newRow(t *assignment.Table, p int) row {
	if t.Cost(p) == 0 {
		return row{name: t.Name(p)}
	}
	return row{name: t.Name(p), filter: newSeededFilter(getCommittedLoad(t, p))}
}

func getCommittedLoad(t *assignment.Table, p int) float64 {
	return float64(t.Cost(p)) * t.Group.CostUnit
}

// ApplyUpdates must be called with each change of the group, and its resulting table. A partition that was
// removed loses its estimate, and so do all of a group that was resized or replaced.
func (tr *Tracker) ApplyUpdates(t *assignment.Table, updates []*pb.Update) {
	if t.Group.Uid != tr.groupUID || len(t.Holders) < len(tr.rows) || !t.IsNamed() && len(t.Holders) != len(tr.rows) {
		*tr = *New(t)
		return
	}
	tr.addRows(t)
	for _, update := range updates {
		for _, p := range update.Partitions {
			if tr.rows[p].name != t.Name(int(p)) {
				tr.rows[p] = newRow(t, int(p))
			}
		}
	}
}

// IsFromHolder reports whether row i of the valid report names a lease or claim that session holds in t.
func IsFromHolder(t *assignment.Table, session uint64, report *pb.ReportLoad, i int) bool {
	p := report.Partitions[i]
	return uint64(p) < uint64(len(t.Holders)) && t.Holders[p] != assignment.NoWorker &&
		t.Tokens[p] == report.Tokens[i] && t.Workers[t.Holders[p]].Session == session
}

// RecordReport adds the samples of a valid report from session, except those for which IsFromHolder is false.
func (tr *Tracker) RecordReport(t *assignment.Table, session uint64, report *pb.ReportLoad) {
	for i, p := range report.Partitions {
		if IsFromHolder(t, session, report, i) {
			r := &tr.rows[p]
			r.token, r.latestSample = report.Tokens[i], report.Loads[i]
			r.sampleSum, r.sampleCount = r.sampleSum+r.latestSample, r.sampleCount+1
		}
	}
}

// Tick advances time by TickInterval, and reports whether the caller should call NewReview.
func (tr *Tracker) Tick(t *assignment.Table) (isReviewDue bool) {
	tr.tickCount++
	isPeriodEnd := tr.tickCount%ticksPerPeriod == 0
	if isPeriodEnd {
		tr.endPeriod(t)
	}
	tr.isRecovering = placement.IsRecovering(t.Group)
	if tr.isRecovering { // commit at once, since a plan by count would undo the balance
		return tr.hasUncommittedPartition(t)
	}
	// Waiting for the plan that follows a commit keeps the log from growing while there is no planner.
	return isPeriodEnd && tr.tickCount-tr.commitTick >= minTicksBetweenCommits && t.Group.Planned > tr.commitGeneration
}

func (tr *Tracker) hasUncommittedPartition(t *assignment.Table) bool {
	for p := range tr.rows {
		if _, isMeasured := tr.rows[p].getLoad(); isMeasured && t.Cost(p) == 0 && t.IsPlaceable(p) {
			return true
		}
	}
	return false
}

func (tr *Tracker) endPeriod(t *assignment.Table) {
	for p := range tr.rows {
		switch r := &tr.rows[p]; {
		case r.sampleCount > 0:
			r.addValue(r.sampleSum / float64(r.sampleCount))
			r.sampleSum, r.sampleCount = 0, 0
		case r.token != 0 && r.token == t.Tokens[p]:
			r.addValue(r.latestSample)
		}
	}
}

func (tr *Tracker) isSettling() bool { return tr.tickCount < tr.settledTick }

// RecordCommit notes that the caller has proposed command. It starts a settling phase, in which a smaller imbalance is
// corrected, but never extends one. A change of gossip leader starts none, since the loads have not changed.
func (tr *Tracker) RecordCommit(command *pb.SetCosts) {
	if !tr.isSettling() && !tr.isRecovering {
		tr.settledTick = tr.tickCount + settlingTicks
	}
	tr.commitTick, tr.commitGeneration = tr.tickCount, command.Generation
}

func (r *row) getLoad() (load float64, isMeasured bool) {
	if !r.hasEstimate() && r.sampleCount > 0 {
		return r.sampleSum / float64(r.sampleCount), true
	}
	return r.mean, r.hasEstimate()
}

// GetLoad returns the smoothed load of partition p, or 0 if it is unmeasured. A nil tracker returns the committed load.
func (tr *Tracker) GetLoad(t *assignment.Table, p int) float64 {
	if tr == nil {
		return getCommittedLoad(t, p)
	}
	load, _ := tr.rows[p].getLoad()
	return load
}
