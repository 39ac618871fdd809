package leader

import "time"

const (
	// followerReconnectDelay is how long a new leader waits for followers to reconnect before it evaluates quorums.
	followerReconnectDelay = 2500 * time.Millisecond
	// minReportDelay is the least time that workers get to report their claims to a new leader.
	minReportDelay = time.Second
	// quorumMargin lets the ledger learn the edge count before a group with a quorum is planned.
	quorumMargin = 100 * time.Millisecond
)

// failoverTimes describes how a leader took over the tolerant groups. It is zero for a founder, and for fenced groups.
type failoverTimes struct {
	lastContact time.Time // when the previous leader was last known to serve this side
	takeover    time.Time
	hasCopy     bool // this leader knows which groups had claims
}

func (f failoverTimes) getReconnectEnd() time.Time { return f.takeover.Add(followerReconnectDelay) }

// getPlanTime returns when every claim that is still held on this side has been reported. A claim that
// the previous leader renewed lasts for ttl after lastContact. A worker that reports at reportedAt, after
// the failover, comes from another side of a split, whose other workers get ttl to follow.
func (f failoverTimes) getPlanTime(reportedAt time.Time, ttl time.Duration, hasQuorum bool) time.Time {
	planTime := getLater(f.lastContact.Add(ttl), f.takeover.Add(minReportDelay))
	if reportedAt.IsZero() && f.hasCopy {
		planTime = f.takeover // the group had no claim, and no worker has reported one
	}
	if reportedAt.After(getLater(planTime, f.getReconnectEnd())) {
		return reportedAt.Add(ttl)
	}
	if hasQuorum {
		return getLater(planTime, f.getReconnectEnd().Add(quorumMargin))
	}
	return planTime
}

func getLater(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
