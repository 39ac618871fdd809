package ledger

import (
	"maps"
	"slices"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

// maxInheritedBytes bounds the standby list of a named group's Membership, which must fit in one message.
const maxInheritedBytes = 128 << 10

// encodedIndexBytes is the largest encoded size of a partition index in a list.
const encodedIndexBytes = 3

func (g *group) markAllForNotification() {
	for w := range g.iterateWorkers() {
		g.slotsToNotify[w.Slot] = true
	}
}

// notifyWorkers sends a Membership to each worker in g.slotsToNotify.
func (l *Ledger) notifyWorkers(g *group) {
	for _, slot := range slices.Sorted(maps.Keys(g.slotsToNotify)) {
		if w := g.Worker(slot); w != nil && !isAway(w) {
			l.notifySession(resource.SessionID(w.Session), g.buildMembershipReply(slot))
		}
	}
	clear(g.slotsToNotify)
}

func (g *group) buildMembershipReply(slot int32) *pb.Reply {
	w := g.Workers[slot]
	m := &pb.Membership{
		Request: w.Request, Spec: g.spec(), Version: g.Group.Version, Frozen: g.Group.Frozen,
		Draining: w.Draining, Deleted: g.deleted, Inherits: g.listStandbyPartitions(slot),
		Group: g.Group.Name, GroupUid: g.Group.Uid, DeletedUids: g.deletedUIDs,
		UpdateSequence: w.UpdateSequence, Evicted: w.Evicted, Weight: w.Spec.GetWeight(),
	}
	if !g.deleted {
		m.Preparations = g.listPreparations(slot)
	}
	if g.IsNamed() {
		m.InheritedNames = g.listLeadingNames(m.Inherits)
		m.Inherits = m.Inherits[:len(m.InheritedNames)]
	}
	return &pb.Reply{Body: &pb.Reply_Membership{Membership: m}}
}

// listStandbyPartitions caches its result, because each prepared hand-off sends its target another Membership.
func (g *group) listStandbyPartitions(slot int32) []uint32 {
	if g.standbyLists[slot] == nil {
		g.standbyLists[slot] = g.standbys.listPartitions(slot)
	}
	return g.standbyLists[slot]
}

// listLeadingNames returns the names of as many leading partitions as fit in maxInheritedBytes.
func (g *group) listLeadingNames(partitions []uint32) (names []string) {
	size := 0
	for _, p := range partitions {
		name := g.Name(int(p))
		size += len(name) + limits.EncodedNameOverhead + encodedIndexBytes
		if size > maxInheritedBytes {
			break
		}
		names = append(names, name)
	}
	return names
}
