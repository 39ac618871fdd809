package membership

import (
	"context"
	"fmt"
	"iter"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/doyen/doyen/edge/internal/election"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// Kind is the type of an Event.
type Kind pb.ClusterEvent_Kind

// The values of Kind. pb.ClusterEvent_Kind documents each.
const (
	Joined         = Kind(pb.ClusterEvent_KIND_JOINED)
	Left           = Kind(pb.ClusterEvent_KIND_LEFT)
	Failed         = Kind(pb.ClusterEvent_KIND_FAILED)
	Returned       = Kind(pb.ClusterEvent_KIND_RETURNED)
	LeaderChanged  = Kind(pb.ClusterEvent_KIND_DOYEN_CHANGED)
	SplitSuspected = Kind(pb.ClusterEvent_KIND_SPLIT_SUSPECTED)
	Merged         = Kind(pb.ClusterEvent_KIND_MERGED)
	Gap            = Kind(pb.ClusterEvent_KIND_GAP)
	Updated        = Kind(pb.ClusterEvent_KIND_UPDATED)
	Forgotten      = Kind(pb.ClusterEvent_KIND_FORGOTTEN)
)

// String returns the kind in lower case, such as "doyen changed".
func (k Kind) String() string {
	name := strings.TrimPrefix(pb.ClusterEvent_Kind(k).String(), "KIND_")
	return strings.ToLower(strings.ReplaceAll(name, "_", " "))
}

// Event is a change of membership, as observed by this edge.
type Event struct {
	Kind   Kind
	Member Member // zero for SplitSuspected and Gap
	Detail string
	Time   time.Time // for display only
}

// Proto converts e to its API message.
func (e Event) Proto() *pb.ClusterEvent {
	out := &pb.ClusterEvent{Kind: pb.ClusterEvent_Kind(e.Kind), Detail: e.Detail, Time: timestamppb.New(e.Time)}
	if e.Member.ID != "" {
		out.Member = e.Member.Proto()
	}
	return out
}

const (
	maxEvents = 512

	// Failures less than splitWindowTicks apart may be caused by one network partition.
	splitWindowTicks = 40
)

// eventLog retains the last maxEvents events. Each reader keeps its own offset, so a slow reader does
// not block the writer.
type eventLog struct {
	mu         sync.Mutex
	entries    []Event
	totalCount int
	appended   chan struct{}

	// Node.mu guards the fields below.
	failureCount     int // in the current splitWindowTicks window
	failedAt         time.Time
	isSplitSuspected bool
}

func newEventLog() *eventLog { return &eventLog{appended: make(chan struct{})} }

func (l *eventLog) appendEvent(e Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(l.entries, e)
	if len(l.entries) > maxEvents {
		l.entries = l.entries[1:]
	}
	l.totalCount++
	close(l.appended)
	l.appended = make(chan struct{})
}

// readFrom returns the retained events from offset seen, the total count, and a channel that closes at
// the next append.
func (l *eventLog) readFrom(offset int) ([]Event, int, <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.entries[max(0, len(l.entries)-(l.totalCount-offset)):]), l.totalCount, l.appended
}

// RecentEvents returns the last maxEvents events, oldest first.
func (n *Node) RecentEvents() []Event {
	events, _, _ := n.events.readFrom(0)
	return events
}

// Events yields the events after this call, until ctx ends or the node closes.
// A reader that lags by more than maxEvents receives a Gap event in place of the events that it missed.
func (n *Node) Events(ctx context.Context) iter.Seq[Event] {
	_, start, _ := n.events.readFrom(0)
	return func(yield func(Event) bool) {
		for offset := start; ; {
			events, total, appended := n.events.readFrom(offset)
			if missed := total - offset - len(events); missed > 0 {
				gap := Event{Kind: Gap, Detail: fmt.Sprintf("missed %d events", missed), Time: time.Now()}
				events = slices.Insert(events, 0, gap)
			}
			for _, e := range events {
				if !yield(e) {
					return
				}
			}
			offset = total
			select {
			case <-appended:
			case <-ctx.Done():
				return
			case <-n.ctx.Done():
				return
			}
		}
	}
}

// recordEvents emits the events for the changes that applying roster will make. The caller must hold
// mu.
func (n *Node) recordEvents(roster election.Roster, s summary, leader election.Member) {
	emit := func(kind Kind, m election.Member, detail string) {
		n.events.appendEvent(Event{kind, Member{Member: m, IsLeader: m.ID == leader.ID}, detail, time.Now()})
		level := slog.LevelDebug // At Info, every edge would log every join and leave.
		if n.leadership != nil || kind == LeaderChanged || kind == SplitSuspected || kind == Merged {
			level = slog.LevelInfo
		}
		n.log.Log(n.ctx, level, "membership changed", "event", kind.String(), "edge", m.Name, "detail", detail)
	}
	if n.self.Age == 0 {
		self, _ := roster.Find(n.id)
		emit(Joined, self, "")
	} else if roster.Version() != n.roster.Version() {
		failureCount := 0
		var removed []election.Member
		for _, transition := range roster.ListTransitions(n.roster) {
			if kind, m := classifyTransition(transition); kind != 0 {
				emit(kind, m, "")
				if kind == Failed {
					failureCount++
				}
			}
			if transition.HasNewAttributes {
				emit(Updated, transition.Member, "")
			}
			if transition.From == election.Failed && transition.Member.Status == 0 {
				removed = append(removed, transition.Member.WithStatus(election.Failed))
			}
		}
		for _, m := range excludeReplaced(removed, roster) {
			emit(Forgotten, m, "")
		}
		if detail := n.detectSplit(roster, failureCount); detail != "" {
			emit(SplitSuspected, election.Member{}, detail)
		}
	}

	previous := n.lastLeader
	switch {
	case previous.ID == "":
		emit(LeaderChanged, leader, "")
	case previous.ID != leader.ID:
		n.leaderChangeCount++
		emit(LeaderChanged, leader, "after "+previous.Name)
		if m, _ := roster.Find(previous.ID); m.Status == election.Up || roster.Lineage() != n.roster.Lineage() {
			emit(Merged, leader, previous.Name+" yielded to "+leader.Name)
		}
	case n.summary.leaderID != "" && s.mergeCount > n.summary.mergeCount:
		emit(Merged, leader, s.lastMergedName+" yielded to "+leader.Name)
	}
}

// excludeReplaced returns the removed members that have no restarted instance in roster.
func excludeReplaced(removed []election.Member, roster election.Roster) []election.Member {
	if len(removed) == 0 {
		return nil
	}
	isReplaced := make(map[election.ID]bool)
	for _, id := range roster.Put(removed...).ListReplacedIDs() {
		isReplaced[id] = true
	}
	return slices.DeleteFunc(removed, func(m election.Member) bool { return isReplaced[m.ID] })
}

// classifyTransition returns the event kind for a transition, or zero if it has none.
func classifyTransition(transition election.Transition) (Kind, election.Member) {
	m := transition.Member
	switch {
	case m.Status.IsLive() && transition.From == 0:
		return Joined, m
	case m.Status.IsLive() && transition.From == election.Failed:
		return Returned, m
	case m.Status == election.Left && transition.From != 0 && transition.From != election.Left, m.Status == 0 && transition.From == election.Leaving:
		return Left, m.WithStatus(election.Left)
	case !m.Status.IsLive() && transition.From.IsLive():
		return Failed, m.WithStatus(election.Failed)
	}
	return 0, m
}

// detectSplit returns an event detail the first time that recent failures include at least two edges
// and a quarter of the cluster, and otherwise "". One side cannot distinguish that from a network
// partition.
func (n *Node) detectSplit(roster election.Roster, failureCount int) string {
	if failureCount == 0 {
		return ""
	}
	l := n.events
	if time.Since(l.failedAt) > splitWindowTicks*n.heartbeatInterval {
		l.failureCount, l.isSplitSuspected = 0, false
	}
	l.failureCount += failureCount
	l.failedAt = time.Now()
	memberCount := l.failureCount
	for _, m := range roster.Members() {
		if m.Status.IsLive() {
			memberCount++
		}
	}
	if l.isSplitSuspected || l.failureCount < 2 || 4*l.failureCount < memberCount {
		return ""
	}
	l.isSplitSuspected = true
	return fmt.Sprintf("%d of %d edges failed together", l.failureCount, memberCount)
}
