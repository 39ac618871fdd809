package ledger

import (
	"cmp"
	"slices"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// maxTombstones bounds the records of deleted groups. An unknown uid does not imply deletion: a restored
// core or a new gossip leader may never have stored the group. Tombstones distinguish the two cases.

const maxTombstones = 10_000

func (g *group) hasUID(uid uint64) bool {
	return g.Group.Uid == uid || slices.Contains(g.aliasUIDs, uid)
}

func (l *Ledger) addTombstone(name string, uid uint64) {
	// Only fenced uids are monotonic, so only they can be summarized by a high-water mark.
	if len(l.tombstones) == maxTombstones && l.mode == pb.Mode_FENCED {
		l.maxEvictedUID = max(l.maxEvictedUID, l.tombstones[0].Uid)
	}
	if len(l.tombstones) == maxTombstones {
		l.markTombstoneChanged(l.tombstones[0])
	}
	tombstone := &pb.Record_Tombstone{Name: name, Uid: uid}
	l.tombstones = appendBounded(l.tombstones, tombstone, maxTombstones)
	l.markTombstoneChanged(tombstone)
}

// hasTombstone reports whether a group was deleted. A uid of 0 matches any uid.
func (l *Ledger) hasTombstone(name string, uid uint64) bool {
	return uid != 0 && uid <= l.maxEvictedUID ||
		slices.ContainsFunc(l.tombstones, func(t *pb.Record_Tombstone) bool { return t.Name == name && (uid == 0 || t.Uid == uid) })
}

// inheritTombstones copies the tombstones for a tolerant group's name into g.deletedUIDs, which its
// workers report to the next gossip leader.
func (l *Ledger) inheritTombstones(g *group) {
	if l.mode != pb.Mode_TOLERANT {
		return
	}
	for _, t := range l.tombstones {
		if t.Name == g.Group.Name {
			g.deletedUIDs = appendBounded(g.deletedUIDs, t.Uid, limits.MaxGroupUIDs)
		}
	}
}

// checkGroupUID rejects a rejoining worker whose group was deleted. g is the current group of that
// name, or nil.
func (l *Ledger) checkGroupUID(name string, g *group, previous *pb.Membership) (errorReply *pb.Reply) {
	uid := previous.GroupUid
	var isDeleted bool
	if g != nil && (uid == 0 || g.hasUID(uid)) {
		isDeleted = g.Group.Deleting
	} else {
		isDeleted = l.hasTombstone(name, uid)
	}
	if isDeleted {
		return newErrorReply(pb.Code_FINISHED, "the group %q was deleted while this worker was disconnected; start a new worker to join or create a group of that name", name)
	}
	if g != nil && l.mode == pb.Mode_TOLERANT && slices.ContainsFunc(previous.DeletedUids, g.hasUID) {
		// Another gossip leader deleted g, and the worker belongs to its replacement.
		l.editGroup(g).Deleting = true
		return newErrorReply(pb.Code_UNAVAILABLE, "an earlier group named %q is still being deleted; retry", name)
	}
	return nil
}

// restoreGroup copies the uid and frozen flag from previous to a group that a rejoining worker
// recreated.
func (l *Ledger) restoreGroup(g *group, previous *pb.Membership) {
	info := l.editGroup(g)
	info.Uid, info.Frozen = cmp.Or(previous.GroupUid, info.Uid), previous.Frozen
	l.markGroupRewound(g) // the group's checkpoints are lost
}

// mergeGroupUIDs adds the uid and tombstones in previous, which another gossip leader issued, to g.
func (l *Ledger) mergeGroupUIDs(g *group, previous *pb.Membership) {
	if uid := previous.GroupUid; uid != 0 && !g.hasUID(uid) {
		g.aliasUIDs = appendBounded(g.aliasUIDs, uid, limits.MaxGroupUIDs)
	}
	for _, uid := range previous.DeletedUids {
		if !slices.Contains(g.deletedUIDs, uid) && !l.hasTombstone(g.Group.Name, uid) {
			g.deletedUIDs = appendBounded(g.deletedUIDs, uid, limits.MaxGroupUIDs)
			l.addTombstone(g.Group.Name, uid)
		}
	}
}
