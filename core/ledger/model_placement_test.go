package ledger

import (
	"maps"
	"slices"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

// placementModel is the part of the model that covers names, preparations and eviction.
type placementModel struct {
	names        map[string]bool      // the resources of namedGroup that are added and not removed
	mustBeEmpty  map[string]bool      // the resources that have had no grant since they were added
	preparations map[request][]uint64 // the ids in each worker's latest Membership
	evicted      map[uint64]bool      // the sessions that were told of their eviction
	coverage     map[string]int
}

func newPlacementModel() placementModel {
	return placementModel{
		names: map[string]bool{}, mustBeEmpty: map[string]bool{}, preparations: map[request][]uint64{},
		evicted: map[uint64]bool{}, coverage: map[string]int{},
	}
}

// applyNameChange skips a command that changed nothing, which may be a duplicate.
func (m *model) applyNameChange(c *pb.Command, response *pb.ChangePartitionsResponse) {
	if response.GetAdded()+response.GetRemoved() == 0 {
		return
	}
	expectedCount := len(m.names) + int(response.Added) - int(response.Removed)
	for _, name := range c.GetAddPartitions().GetNames() {
		if resourceName := resource.FormatNamedPartition(namedGroup, name); !m.names[resourceName] {
			m.names[resourceName], m.mustBeEmpty[resourceName] = true, true
			if _, isHeld := m.leases[resourceName]; isHeld {
				m.coverage["add during a removal"]++
			}
		}
	}
	for _, name := range c.GetRemovePartitions().GetNames() {
		delete(m.names, resource.FormatNamedPartition(namedGroup, name))
	}
	if len(m.names) != expectedCount {
		m.Fatalf("%v returned %v, and left the names %v", c, response, m.names)
	}
}

func (m *model) checkNamedGrant(g *pb.Grant) {
	if !m.names[g.Resource] || g.Resource != resource.FormatNamedPartition(namedGroup, g.Name) {
		m.Fatalf("%v is not among the names %v", g, m.names)
	}
	if m.mustBeEmpty[g.Resource] {
		delete(m.mustBeEmpty, g.Resource)
		delete(m.checkpoints, g.Resource)
		if g.Previous != "" || g.Failures != 0 {
			m.Fatalf("%v has the history of a removed partition", g)
		}
	}
	if string(g.Checkpoint) != string(m.checkpoints[g.Resource].GetCheckpoint()) {
		m.Fatalf("%v has a checkpoint that none of its holders saved", g)
	}
	m.coverage["named grant"]++
}

func listPreparationIDs(preparations []*pb.Preparation) (ids []uint64) {
	for _, preparation := range preparations {
		ids = append(ids, preparation.Id)
	}
	return ids
}

func (m *model) checkPlacement(l *Ledger, entry *pb.Entry, out *Output) {
	for _, renewal := range out.Renewed {
		if m.evicted[uint64(renewal.Session)] {
			m.Fatalf("the evicted session %d was renewed", renewal.Session)
		}
	}
	for _, r := range out.Replies {
		if r.Command != NotificationIndex {
			continue
		}
		if membership := r.GetMembership(); membership != nil {
			m.preparations[request{r.Session, membership.Request}] = listPreparationIDs(membership.Preparations)
			m.evicted[r.Session] = m.evicted[r.Session] || membership.Evicted
		}
		if revoke := r.GetRevoke(); revoke != nil {
			m.coverage[revoke.Reason.String()]++
			m.checkRevokeWaited(l, entry, revoke)
		}
	}
	actualNames := map[string]bool{}
	for _, g := range l.groups.Scan {
		for p := range g.partitions {
			if g.IsNamed() && g.IsPlaceable(p) {
				actualNames[g.FormatResource(p)] = true
			}
		}
		for w := range g.iterateWorkers() {
			if known := m.preparations[request{w.Session, w.Request}]; !slices.Equal(known, listPreparationIDs(g.listPreparations(w.Slot))) {
				m.Fatalf("%v was told of the preparations %v, and has %v", w, known, g.listPreparations(w.Slot))
			}
		}
	}
	if _, exists := l.groups.Get(namedGroup); !exists {
		clear(m.names)
	}
	if !maps.Equal(actualNames, m.names) {
		m.Fatalf("the ledger has the names %v, and the model %v", actualNames, m.names)
	}
}

// checkRevokeWaited checks that a planned move to a worker with a prepare timeout began with a Ready or a timer.
func (m *model) checkRevokeWaited(l *Ledger, entry *pb.Entry, revoke *pb.Revoke) {
	if !slices.Contains([]pb.Reason{pb.Reason_REBALANCED, pb.Reason_DRAINED, pb.Reason_MOVED, pb.Reason_WORKER_LEFT}, revoke.Reason) {
		return
	}
	for _, g := range l.groups.Scan {
		p := slices.Index(g.Tokens, revoke.Epoch)
		if p < 0 || !g.requiresPreparation(g.Targets[p]) {
			continue
		}
		id := g.partitions[p].preparationID // 0 if a later command of the entry changed the target
		if !slices.ContainsFunc(entry.Commands, func(c *pb.Command) bool {
			endedID := c.GetReady().GetId()
			if c.GetTimer().GetKind() == pb.Timer_PREPARE {
				endedID = c.GetTimer().Token
			}
			return endedID != 0 && (id == 0 || id == endedID)
		}) {
			m.Fatalf("%s was revoked before its target was ready", g.FormatResource(p))
		}
		m.coverage["prepared move"]++
	}
}

// checkPlacementInvariants recomputes g's name index, preparation counts and wait queues.
func (r *harness) checkPlacementInvariants(g *group) {
	r.Helper()
	var vacant []int
	var waiting []uint64
	preparations, preparationCount, preparingCount, placeableCount := slotIndex{}, 0, 0, 0
	for p, state := range g.partitions {
		if g.IsPlaceable(p) {
			placeableCount++
		} else if g.Targets[p] != assignment.NoWorker || g.Standbys[p] != assignment.NoWorker || g.Pin(p) != "" || g.Cost(p) != 0 || g.IsRemoving(p) != g.Revoking[p] {
			r.Fatalf("the removed partition %v is still placed", g.BuildOwner(p))
		}
		if g.IsVacant(p) {
			vacant = append(vacant, p)
		} else if g.IsNamed() {
			for _, table := range []*assignment.Table{&g.Table, r.watchedTables[g.Group.Name]} {
				if index, found := table.FindName(g.Name(p)); !found || index != p {
					r.Fatalf("the lookup of %s gives %d, %v, expected %d", g.FormatResource(p), index, found, p)
				}
			}
		}
		if queue := g.selectQueue(p); queue != noQueue {
			waiting = append(waiting, queue.buildKey(p))
		}
		if state.preparationID != 0 {
			preparations.movePartition(p, assignment.NoWorker, g.Targets[p])
			preparationCount++
		}
		if g.isPreparing(p) {
			preparingCount++
		}
	}
	for w := range g.iterateWorkers() {
		if cached := g.listStandbyPartitions(w.Slot); !slices.Equal(cached, g.standbys.listPartitions(w.Slot)) {
			r.Fatalf("the cached standby list %v of %v is stale", cached, w)
		}
	}
	slices.Sort(waiting)
	if !slices.Equal(vacant, g.vacantIndexes.Keys()) || !slices.Equal(waiting, g.waiting.Keys()) || placeableCount != g.CountPartitions() ||
		preparationCount != g.preparationCount || preparingCount != g.preparingCount || !maps.EqualFunc(preparations, g.preparations, maps.Equal) {
		r.Fatalf("the names, queues or preparations of group %q differ from a recount", g.Group.Name)
	}
}
