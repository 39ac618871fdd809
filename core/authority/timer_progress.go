package authority

import (
	"maps"
	"slices"
	"time"

	"github.com/doyen/doyen/core/ledger"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// maxEntryGap is the most that one interval between entries adds to servedTime, which limits
// the effect of a paused leader or of a step in its wall clock.
const maxEntryGap = 5 * time.Second

// timerProgress records how long each ledger timer has run under earlier leaders,
// so that frequent elections cannot postpone a timer indefinitely. It uses the
// timestamps in the log, which a restarted member replays. Time between terms does
// not count, because no worker can act then.
type timerProgress struct {
	servedTime    time.Duration // time under a leader since the ledger was loaded
	lastEntryTime int64
	startTimes    map[timerKey]time.Duration // servedTime at each timer's start
	pruneAtCount  int
}

type timerKey struct {
	kind  pb.Timer_Kind
	name  string
	slot  int32
	token uint64
}

func newTimerKey(t *pb.Timer) timerKey { return timerKey{t.Kind, t.Name, t.Slot, t.Token} }

func newTimerProgress(l *ledger.Ledger) *timerProgress {
	p := &timerProgress{startTimes: map[timerKey]time.Duration{}}
	p.recordStarts(l.ListTimers())
	return p
}

func (p *timerProgress) recordStarts(timers []*pb.Timer) {
	for _, timer := range timers {
		// Mutual exclusion after a restore must not depend on a wall clock.
		if timer.Kind != pb.Timer_GRANT_BLACKOUT {
			p.startTimes[newTimerKey(timer)] = p.servedTime
		}
	}
}

// recordEntry advances servedTime and records the start of timers. l must have applied entry.
func (p *timerProgress) recordEntry(l *ledger.Ledger, entry *pb.Entry, timers []*pb.Timer) {
	beginsTerm := slices.ContainsFunc(entry.Commands, func(c *pb.Command) bool { return c.GetBegin() != nil })
	if !beginsTerm && p.lastEntryTime != 0 {
		p.servedTime += min(max(0, time.Duration(entry.Time-p.lastEntryTime)), maxEntryGap)
	}
	p.lastEntryTime = entry.Time
	p.recordStarts(timers)
	if len(p.startTimes) > p.pruneAtCount {
		maps.DeleteFunc(p.startTimes, func(key timerKey, _ time.Duration) bool {
			return !l.IsTimerActive(&pb.Timer{Kind: key.kind, Name: key.name, Slot: key.slot, Token: key.token})
		})
		p.pruneAtCount = 2*len(p.startTimes) + 1024
	}
}

// computeRemaining returns how long a new leader waits before it fires timer.
func (p *timerProgress) computeRemaining(timer *pb.Timer) time.Duration {
	duration := timer.After.AsDuration()
	startTime, found := p.startTimes[newTimerKey(timer)]
	if !found {
		return duration
	}
	return max(duration-(p.servedTime-startTime), min(duration, expiryGracePeriod))
}
