package ledger

import (
	"cmp"
	"math"
	"slices"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// A page of a replay ends at the first of these limits.
const (
	replayPageBytes  = limits.MessageBytes
	replayPageGrants = 4096
)

// heldLease refers to a lock or, if lock is nil, to a partition.
type heldLease struct {
	epoch     uint64
	lock      *lock
	group     *group
	partition int
}

func (h heldLease) buildGrant() *pb.Grant {
	if h.lock != nil {
		return h.lock.buildGrant()
	}
	return h.group.buildGrant(h.partition)
}

// buildRevokeReply returns nil unless the lease is revoked.
func (h heldLease) buildRevokeReply() *pb.Reply {
	switch {
	case h.lock != nil && h.lock.revoking:
		return h.lock.buildRevokeReply()
	case h.lock == nil && h.group.Revoking[h.partition]:
		return h.group.buildRevokeReply(h.partition)
	}
	return nil
}

// visitLeases calls visit for each lease of s, in unspecified order.
func (s *session) visitLeases(visit func(heldLease)) {
	for _, k := range s.locks {
		if k.epoch != 0 {
			visit(heldLease{epoch: uint64(k.epoch), lock: k})
		}
	}
	for _, ref := range s.workers {
		for p := range ref.group.held[ref.slot] {
			visit(heldLease{epoch: ref.group.Tokens[p], group: ref.group, partition: int(p)})
		}
	}
}

// listLeasesAbove returns the maxCount leases with the lowest epochs above highest, in epoch order.
// If selected is not empty, it skips the epochs that are not in it. It takes linear time, because it sorts
// at most 2*maxCount leases at once.
func (s *session) listLeasesAbove(highest uint64, maxCount int, selected map[uint64]bool) (leases []heldLease) {
	maxEpoch := uint64(math.MaxUint64)
	keepLowest := func() {
		slices.SortFunc(leases, func(a, b heldLease) int { return cmp.Compare(a.epoch, b.epoch) })
		if len(leases) > maxCount {
			leases, maxEpoch = leases[:maxCount], leases[maxCount-1].epoch
		}
	}
	s.visitLeases(func(lease heldLease) {
		if lease.epoch > highest && lease.epoch <= maxEpoch && (len(selected) == 0 || selected[lease.epoch]) {
			leases = append(leases, lease)
		}
		if len(leases)/2 >= maxCount {
			keepLowest()
		}
	})
	keepLowest()
	return leases
}

// attachSession replays the state of s: its memberships, the grants that it lacks in epoch order, and
// then the revocations and overlaps that it may have missed. Claims are unordered, so a tolerant replay
// has all of them, or those that a paged Attach lists.
func (l *Ledger) attachSession(s *session, a *pb.Attach) *pb.Reply {
	if a.Quiet {
		return newOKReply()
	}
	highest, maxCount, remainingBytes := a.Highest, math.MaxInt-1, math.MaxInt
	var selected map[uint64]bool
	if l.mode == pb.Mode_TOLERANT {
		highest = 0
		if a.Paged {
			selected = buildTokenSet(a.Checkpoints)
		}
	} else if a.Paged {
		maxCount, remainingBytes = replayPageGrants, replayPageBytes
	}
	var replay, revokes []*pb.Reply
	for _, ref := range sortByRequest(s.workers) {
		replay = append(replay, ref.group.buildMembershipReply(ref.slot))
	}
	isTruncated := false
	for i, lease := range s.listLeasesAbove(highest, maxCount+1, selected) {
		if i == maxCount || remainingBytes <= 0 {
			isTruncated = true
			break
		}
		grant := lease.buildGrant()
		replay, highest, remainingBytes = append(replay, newGrantReply(grant)), lease.epoch, remainingBytes-grant.SizeVT()
	}
	s.visitLeases(func(lease heldLease) {
		if lease.epoch <= highest {
			if revoke := lease.buildRevokeReply(); revoke != nil {
				revokes = append(revokes, revoke)
			}
		}
	})
	slices.SortFunc(revokes, func(a, b *pb.Reply) int { return cmp.Compare(a.GetRevoke().Epoch, b.GetRevoke().Epoch) })
	l.applyCheckpointFilter(replay, a.Checkpoints)
	for _, r := range slices.Concat(replay, revokes, l.replayOverlaps(s, a.Overlap)) {
		r.More = true
		l.output.Replies = append(l.output.Replies, Reply{l.commandIndex, r})
	}
	reply := newOKReply()
	if s.isRenewable() {
		reply = l.renewSession(s)
	}
	reply.Truncated = isTruncated
	return reply
}

func newGrantReply(g *pb.Grant) *pb.Reply { return &pb.Reply{Body: &pb.Reply_Grant{Grant: g}} }
