package authority

import (
	"cmp"
	"slices"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

// A member that restarts or loads a snapshot treats every session as renewed at that time. Without the
// renewal ages that its peers have measured, repeated restarts would keep a dead session alive.

const (
	// clockTolerancePercent is how much two members' clock rates may differ.
	clockTolerancePercent = 2
	// ageResolution and maxAgeCount keep RenewalAges below the message size
	// limit. Their product exceeds limits.AbsoluteMaxTTL.
	ageResolution = 100 * time.Millisecond
	maxAgeCount   = 40_000
)

// computeMinAge returns a lower bound, on any member's clock, of the time since
// the renewal committed. Each interval is reduced by clockTolerancePercent once, by the member that
// measured it, so the error does not grow with the number of restarts.
func (d deadline) computeMinAge(now time.Time) time.Duration {
	measured := now.Sub(d.observedAt)
	return d.inheritedAge + measured - measured/100*clockTolerancePercent
}

// GetRenewalAges returns lower bounds on the ages of the live sessions' renewals.
func (a *Authority) GetRenewalAges() *pb.RenewalAges {
	revisionByAge := map[time.Duration]resource.Revision{}
	a.mu.Lock()
	response, now := &pb.RenewalAges{ClusterId: a.ledger.Incarnation()}, time.Now()
	for _, d := range a.deadlines {
		age := d.computeMinAge(now).Truncate(ageResolution)
		revisionByAge[age] = max(revisionByAge[age], d.renewal)
	}
	a.mu.Unlock()
	for age, revision := range revisionByAge {
		response.Ages = append(response.Ages, &pb.RenewalAge{Revision: uint64(revision), AgeMillis: age.Milliseconds()})
	}
	slices.SortFunc(response.Ages, func(x, y *pb.RenewalAge) int { return cmp.Compare(x.AgeMillis, y.AgeMillis) })
	response.Ages = response.Ages[:min(len(response.Ages), maxAgeCount)]
	return response
}

// MergeRenewalAges moves each session's deadline earlier if peer shows that its
// renewal is older than this member has measured. It modifies peer.
func (a *Authority) MergeRenewalAges(peer *pb.RenewalAges) {
	ages := peer.GetAges()
	slices.SortFunc(ages, func(x, y *pb.RenewalAge) int { return cmp.Compare(x.Revision, y.Revision) })
	// Entries commit in order, so a revision is at least as old as any later one.
	for i := len(ages) - 2; i >= 0; i-- {
		ages[i].AgeMillis = max(ages[i].AgeMillis, ages[i+1].AgeMillis)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if peer.GetClusterId() != a.ledger.Incarnation() {
		return
	}
	now := time.Now()
	for session, d := range a.deadlines {
		i, _ := slices.BinarySearchFunc(ages, uint64(d.renewal), func(x *pb.RenewalAge, revision uint64) int { return cmp.Compare(x.Revision, revision) })
		if i == len(ages) {
			continue
		}
		age := time.Duration(min(ages[i].AgeMillis, d.ttl.Milliseconds())) * time.Millisecond
		if age <= d.computeMinAge(now) {
			continue
		}
		d.observedAt, d.inheritedAge = now, age
		if dueTime := now.Add(d.ttl - age); dueTime.Before(d.dueTime) {
			d.dueTime = dueTime
		}
		a.deadlines[session] = d
	}
	if a.term != nil {
		a.term.timerQueue.advanceToDeadlines(a.deadlines, now)
	}
}

// advanceToDeadlines reschedules each session's event to its deadline, if the deadline is earlier.
func (q *timerQueue) advanceToDeadlines(deadlines map[resource.SessionID]deadline, now time.Time) {
	for _, event := range q.events.Items() {
		if d, found := deadlines[event.session]; found && event.timer == nil && event.dueTime.After(d.dueTime) && event.dueTime.After(now) {
			q.events.Delete(event)
			q.addEvent(timerEvent{dueTime: d.dueTime, session: event.session})
		}
	}
}
