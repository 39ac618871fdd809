package membership

import (
	"context"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/edge/internal/election"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

// operatorTimeoutTicks bounds a call to another edge, and then the wait for its result to reach the
// local view.
const operatorTimeoutTicks = 8

// SetTags deletes the keys in remove from this edge's tags, and adds or replaces those in set. It
// returns the edge without waiting for the others to receive the change. An error changes nothing.
func (n *Node) SetTags(set map[string]string, remove []string) (Member, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	attributes, err := patchTags(n.self.Attributes, set, remove)
	if err != nil {
		return Member{}, err
	}
	if attributes != n.self.Attributes {
		attributes.Version++
		n.self.Attributes = attributes
		n.propagateState()
	}
	view, _ := n.View()
	return view.Self, nil
}

func patchTags(attributes election.Attributes, set map[string]string, remove []string) (election.Attributes, error) {
	tags := make(map[string]string)
	maps.Copy(tags, attributes.Tags())
	for _, key := range remove {
		if err := limits.ValidateTagKey(key); err != nil {
			return attributes, err
		}
		if _, isSet := set[key]; isSet {
			return attributes, errs.New(pb.Code_INVALID, "the tag %q is both set and removed; do one or the other", key)
		}
		delete(tags, key)
	}
	maps.Copy(tags, set)
	if err := limits.ValidateTags(tags); err != nil {
		return attributes, err
	}
	return attributes.WithTags(tags), nil
}

// SetMemberTags calls SetTags on the live edge that request names, or on this one if it names none.
func (n *Node) SetMemberTags(ctx context.Context, request *pb.SetMemberTagsRequest) (updated *pb.Member, err error) {
	view, _ := n.View()
	target := view.Self
	if request.Member != "" {
		if target, err = findLiveMember(view.Members, request.Member); err != nil {
			return nil, err
		}
	}
	if target.ID == n.id {
		self, err := n.SetTags(request.Set, request.Remove)
		return self.Proto(), err
	}
	if _, err := patchTags(election.Attributes{}, request.Set, request.Remove); err != nil {
		return nil, err
	}
	err = n.callPeer(ctx, target, func(ctx context.Context, peer pb.PeerClient) (err error) {
		updated, err = peer.SetTags(ctx, &pb.SetMemberTagsRequest{Member: string(target.ID), Set: request.Set, Remove: request.Remove})
		return err
	})
	if err != nil {
		return nil, err
	}
	n.waitUntilUnlisted(ctx, func(m Member) bool {
		return m.ID == target.ID && m.Attributes.Version != 0 && m.Attributes.Version < updated.AttributesVersion
	})
	return updated, nil
}

func isNamed(m election.Member, nameOrID string) bool {
	return m.Name == nameOrID || string(m.ID) == nameOrID
}

func newUnknownMemberError(nameOrID string) error {
	return errs.New(pb.Code_NOT_FOUND, "no edge has the name or id %q; check the member list", nameOrID)
}

func findLiveMember(members []Member, nameOrID string) (found Member, err error) {
	if err := limits.ValidateName("edge name", nameOrID); err != nil {
		return found, err
	}
	err = newUnknownMemberError(nameOrID)
	for _, m := range members {
		switch {
		case !isNamed(m.Member, nameOrID):
		case m.Status == election.Failed || m.Status == election.Left:
			err = errs.New(pb.Code_CONFLICT, "the edge %q has the status %s; only a running edge can change its tags", nameOrID, m.Status)
		case found.ID != "":
			return Member{}, errs.New(pb.Code_INVALID, "the edges %s and %s both have the name %q; give an id", found.ID, m.ID, nameOrID)
		default:
			found = m
		}
	}
	if found.ID != "" {
		return found, nil
	}
	return found, err
}

// ForgetMember makes the leader remove the failed and left members with the given name or id. A member
// that is still running rejoins with its age when it reaches the leader.
func (n *Node) ForgetMember(ctx context.Context, nameOrID string) error {
	if err := n.forwardForget(ctx, &pb.ForgetRequest{Member: nameOrID}); err != nil {
		return err
	}
	n.waitUntilUnlisted(ctx, func(m Member) bool { return isNamed(m.Member, nameOrID) && !m.Status.IsLive() })
	return nil
}

// forwardForget executes request if this edge is the leader, and otherwise sends it to the next hop.
func (n *Node) forwardForget(ctx context.Context, request *pb.ForgetRequest) error {
	if err := limits.ValidateName("edge name", request.Member); err != nil {
		return err
	}
	n.mu.Lock()
	if l := n.leadership; l != nil {
		defer n.mu.Unlock()
		return l.forgetMembers(request.Member)
	}
	view, _ := n.View()
	n.mu.Unlock()
	if view.NextHop.ID == "" || request.RelayCount > maxRelays {
		return errs.New(pb.Code_UNAVAILABLE, "the edge %q is looking for the doyen; repeat the call", view.Self.Name)
	}
	return n.callPeer(ctx, view.NextHop, func(ctx context.Context, peer pb.PeerClient) error {
		_, err := peer.Forget(ctx, &pb.ForgetRequest{Member: request.Member, RelayCount: request.RelayCount + 1})
		return err
	})
}

// forgetMembers requires that the caller holds mu.
func (l *leaderState) forgetMembers(nameOrID string) error {
	l.applyPendingAdmissions() // A member that has just reconnected is not failed.
	var ids []election.ID
	err := newUnknownMemberError(nameOrID)
	for _, m := range l.roster.Members() {
		switch {
		case !isNamed(m, nameOrID):
		case m.Status.IsLive():
			err = errs.New(pb.Code_CONFLICT, "the edge %q has the status %s; stop it, and forget it once it is listed as failed", nameOrID, m.Status)
		default:
			ids = append(ids, m.ID)
			delete(l.missedHeartbeats, m.ID)
		}
	}
	if len(ids) == 0 {
		return err
	}
	l.roster = l.roster.Remove(ids...)
	l.dirty.notify()
	return nil
}

// callPeer runs call on a new connection to target.
func (n *Node) callPeer(ctx context.Context, target Member, call func(context.Context, pb.PeerClient) error) error {
	conn, err := n.cfg.Endpoint.Connect(target.Gateway, auth.Edge)
	if err != nil {
		return err
	}
	defer conn.Close()
	timeout := operatorTimeoutTicks * n.heartbeatInterval
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err = call(ctx, pb.NewPeerClient(conn))
	switch code := status.Code(err); {
	case code == codes.Unimplemented:
		return errs.New(pb.Code_CONFLICT, "the edge %q predates this call; upgrade it first", target.Name)
	case code == codes.DeadlineExceeded:
		return errs.New(pb.Code_OUTCOME_UNKNOWN, "the edge %q at %s did not answer within %v; repeat the call", target.Name, target.Gateway, timeout)
	case code == codes.Unavailable:
		return errs.New(pb.Code_UNAVAILABLE, "calling the edge %q at %s: %v", target.Name, target.Gateway, errs.FromRPC(err))
	}
	return errs.FromRPC(err)
}

// waitUntilUnlisted waits, at most operatorTimeoutTicks, until the local view has no member that matches
// isOutdated, so that a caller's next listing shows its change.
func (n *Node) waitUntilUnlisted(ctx context.Context, isOutdated func(Member) bool) {
	timeout := time.After(operatorTimeoutTicks * n.heartbeatInterval)
	for {
		view, changed := n.View()
		if !slices.ContainsFunc(view.Members, isOutdated) {
			return
		}
		select {
		case <-changed:
		case <-timeout:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (p *peerServer) SetTags(ctx context.Context, request *pb.SetMemberTagsRequest) (*pb.Member, error) {
	if !auth.FromContext(ctx).HasRole(auth.Edge) {
		return nil, errNotEdge
	}
	if request.Member != string(p.node.id) {
		return nil, errs.New(pb.Code_NOT_FOUND, "the edge %.80q no longer runs at %s; check the member list", request.Member, p.node.cfg.Gateway)
	}
	self, err := p.node.SetTags(request.Set, request.Remove)
	return self.Proto(), err
}

func (p *peerServer) Forget(ctx context.Context, request *pb.ForgetRequest) (*pb.ForgetResponse, error) {
	if !auth.FromContext(ctx).HasRole(auth.Edge) {
		return nil, errNotEdge
	}
	return new(pb.ForgetResponse), p.node.forwardForget(ctx, request)
}
