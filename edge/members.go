package edge

import (
	"context"
	"errors"
	"iter"
	"time"

	"github.com/doyen/doyen/edge/internal/election"
	"github.com/doyen/doyen/edge/internal/leader"
	"github.com/doyen/doyen/edge/internal/membership"
)

// Status is an edge's lifecycle state.
type Status string

// A Failed edge keeps its Age if it reconnects. An edge that has Left or restarted joins as a new
// member.
const (
	Joining Status = "joining"
	Up      Status = "up"
	Leaving Status = "leaving"
	Left    Status = "left"
	Failed  Status = "failed"
)

// Member is one edge in this edge's view of the cluster.
type Member struct {
	ID      string // unique for each process start
	Name    string
	Zone    string
	Gateway string
	Age     uint64 // lower is older; 0 until the edge is admitted
	Status  Status
	Doyen   bool
	Follows string // the name of this member's doyen; empty if unknown

	// attributes holds the roles and tags in a form that keeps Member comparable.
	attributes election.Attributes
}

// Roles returns the member's roles, sorted.
func (m Member) Roles() []string { return m.attributes.Roles() }

// HasRole reports whether the member has role.
func (m Member) HasRole(role string) bool { return m.attributes.HasRole(role) }

// Tags returns a copy of the member's tags.
func (m Member) Tags() map[string]string { return m.attributes.Tags() }

func convertMember(m membership.Member) Member {
	if m.ID == "" {
		return Member{}
	}
	return Member{string(m.ID), m.Name, m.Zone, m.Gateway, uint64(m.Age), Status(m.Status.String()), m.IsLeader, m.LeaderName, m.Attributes}
}

// Members lists the edges, oldest first.
func (n *Node) Members() []Member {
	v, _ := n.members.View()
	members := make([]Member, len(v.Members))
	for i, m := range v.Members {
		members[i] = convertMember(m)
	}
	return members
}

// Self returns this edge's Member.
func (n *Node) Self() Member {
	v, _ := n.members.View()
	return convertMember(v.Self)
}

// Doyen returns the gossip leader, or false if this edge has none.
func (n *Node) Doyen() (Member, bool) {
	v, _ := n.members.View()
	return convertMember(v.Leader), v.Leader.ID != ""
}

// SetTags deletes the keys in remove from this edge's tags, and adds or replaces those in set. Every
// edge then gets a MemberUpdated event; changes in quick succession may be reported as one. If the result
// would exceed a limit, SetTags returns an error and changes nothing.
func (n *Node) SetTags(set map[string]string, remove ...string) error {
	if n.ctx.Err() != nil {
		return ErrClosed
	}
	_, err := n.members.SetTags(set, remove)
	return err
}

// Forget removes the failed members with the given name or id from every edge's list, which otherwise
// takes 15 minutes. It fails if the member is up. A forgotten member that reconnects rejoins.
func (n *Node) Forget(ctx context.Context, member string) error {
	if n.ctx.Err() != nil {
		return ErrClosed
	}
	return n.members.ForgetMember(ctx, member)
}

// WaitConverged waits until this edge has joined, and every live member follows
// one doyen and has its member list.
func (n *Node) WaitConverged(ctx context.Context) error {
	ctx, cancel := linkContext(ctx, n.ctx)
	defer cancel(nil)
	if !leader.WaitForView(ctx, n.members.View, func(v membership.View) bool { return v.Joined && v.Converged }) {
		return context.Cause(ctx)
	}
	return nil
}

// linkContext returns a child of parent that is also canceled, with ErrClosed, when lifetime ends.
func linkContext(parent, lifetime context.Context) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	if lifetime.Err() != nil {
		cancel(ErrClosed) // AfterFunc would cancel ctx asynchronously.
	}
	stop := context.AfterFunc(lifetime, func() { cancel(ErrClosed) })
	return ctx, func(cause error) { stop(); cancel(cause) }
}

// Ready returns nil if the edge can serve requests, and otherwise the cause. An edge that can serve
// tolerant groups is ready even if the core is unreachable, unless it has detected two core clusters
// running concurrently.
func (n *Node) Ready() error {
	switch v, _ := n.members.View(); {
	case n.ctx.Err() != nil:
		return ErrClosed
	case !v.Joined:
		return errors.New("the edge has reached none of its seeds: " + v.JoinError)
	case v.Leader.ID == "":
		return errors.New("the edge is looking for the doyen")
	}
	if conflict, found := n.terms.FindConflict(); found && n.core != nil {
		return conflict.ToError()
	}
	return nil
}

// EventKind is the type of an Event.
type EventKind string

// The kinds of event.
const (
	MemberJoined    EventKind = "joined"
	MemberLeft      EventKind = "left"
	MemberFailed    EventKind = "failed"
	MemberReturned  EventKind = "returned"
	MemberUpdated   EventKind = "updated"   // its tags changed, or its roles and tags became known
	MemberForgotten EventKind = "forgotten" // a failed member was removed from the list
	DoyenChanged    EventKind = "doyen changed"
	SplitSuspected  EventKind = "split suspected" // at least two members, and a quarter of the cluster, failed in a short interval
	Merged          EventKind = "merged"          // a network partition healed; Member is the remaining doyen
	Gap             EventKind = "gap"             // the reader missed events; call Members again
)

// Event is a change of membership, as observed by this edge.
type Event struct {
	Kind   EventKind
	Member Member // zero for SplitSuspected and Gap
	Detail string
	Time   time.Time
}

// Events yields the events after this call, until ctx ends or the node closes. A slow reader does not
// block the edge: it receives a Gap event.
func (n *Node) Events(ctx context.Context) iter.Seq[Event] {
	events := n.members.Events(ctx)
	return func(yield func(Event) bool) {
		for e := range events {
			if !yield(Event{EventKind(e.Kind.String()), convertMember(e.Member), e.Detail, e.Time}) {
				return
			}
		}
	}
}
