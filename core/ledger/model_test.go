package ledger

import (
	"bytes"
	"crypto/sha256"
	"maps"
	"slices"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

type request struct{ session, id uint64 }

type lease struct {
	session, epoch uint64
}

// model is a reference implementation of fenced mode. It predicts every lock grant. For partitions it
// checks only that the ledger's grants are safe.
type model struct {
	testing.TB
	placementModel
	renewalRevisions map[uint64]uint64    // live sessions, and the revision of their last renewal
	queues           map[string][]request // by lock; the first request is the holder
	seenRequests     map[request]bool
	opens            map[uint64]*pb.Open // by session
	leases           map[string]lease
	checkpoints      map[string]*pb.Save
	maxEpoch         uint64
	expected         map[string][]request // this entry's lock grants
}

func newModel(t testing.TB) *model {
	return &model{
		TB: t, placementModel: newPlacementModel(),
		renewalRevisions: map[uint64]uint64{}, queues: map[string][]request{}, seenRequests: map[request]bool{}, opens: map[uint64]*pb.Open{},
		leases: map[string]lease{}, checkpoints: map[string]*pb.Save{}, expected: map[string][]request{},
	}
}

func (m *model) removeRequests(name string, shouldRemove func(request) bool) {
	before := m.queues[name]
	after := slices.DeleteFunc(slices.Clone(before), shouldRemove)
	m.queues[name] = after
	if len(before) > 0 && shouldRemove(before[0]) {
		delete(m.leases, name)
		if len(after) > 0 {
			m.expected[name] = append(m.expected[name], after[0])
		}
	}
}

func (m *model) endSessions(sessions ...uint64) {
	for name := range m.queues {
		m.removeRequests(name, func(r request) bool { return slices.Contains(sessions, r.session) })
	}
	maps.DeleteFunc(m.leases, func(_ string, l lease) bool { return slices.Contains(sessions, l.session) })
	maps.DeleteFunc(m.renewalRevisions, func(id, _ uint64) bool { return slices.Contains(sessions, id) })
}

func (m *model) applyCommand(c *pb.Command, reply *pb.Reply, revision uint64) {
	m.applyNameChange(c, reply.GetChangedPartitions())
	if e := c.GetExpire(); e != nil {
		var pending []uint64
		for i, id := range e.Sessions {
			if m.renewalRevisions[id] == e.Renewals[i] {
				pending = append(pending, id)
			}
		}
		m.endSessions(pending...)
	}
	if report := c.GetReportExit(); report != nil {
		hash := sha256.Sum256(report.Token)
		m.endSessions(slices.DeleteFunc(slices.Collect(maps.Keys(m.opens)), func(id uint64) bool {
			return m.opens[id].Identity != report.Identity || !bytes.Equal(m.opens[id].WitnessHash, hash[:])
		})...)
	}
	if c.GetOpen() != nil {
		m.renewalRevisions[reply.Session], m.opens[reply.Session] = revision, c.GetOpen()
	}
	if m.renewalRevisions[c.Session] == 0 || c.Key != 0 {
		return
	}
	switch op := c.Op.(type) {
	case *pb.Command_Attach:
		if reply.TtlMillis > 0 {
			m.renewalRevisions[c.Session] = revision
		}
	case *pb.Command_Close:
		m.endSessions(c.Session)
	case *pb.Command_Acquire:
		r, name := request{c.Session, op.Acquire.Request}, op.Acquire.Name
		if free := len(m.queues[name]) == 0; !m.seenRequests[r] && (free || op.Acquire.Wait) {
			m.queues[name] = append(m.queues[name], r)
			if free {
				m.expected[name] = append(m.expected[name], r)
			}
		}
		m.seenRequests[r] = true
	case *pb.Command_Cancel:
		r := request{c.Session, op.Cancel.Request}
		m.seenRequests[r] = true
		for name, queue := range m.queues {
			m.removeRequests(name, func(other request) bool { return other == r && other != queue[0] })
		}
	case *pb.Command_Release:
		name := op.Release.Resource
		held := m.leases[name] == lease{c.Session, op.Release.Epoch}
		if held != reply.ResultBit {
			m.Fatalf("%v returned %v", c, reply)
		}
		if queue := m.queues[name]; held {
			delete(m.leases, name)
			m.removeRequests(name, func(r request) bool { return r == queue[0] })
		}
	case *pb.Command_Save:
		name := op.Save.Resource
		held := m.leases[name] == lease{c.Session, op.Save.Epoch}
		if held != (reply.GetError() == nil) {
			m.Fatalf("%v returned %v", c, reply)
		}
		if last := m.checkpoints[name]; held && (last.GetEpoch() != op.Save.Epoch || last.Sequence < op.Save.Sequence) {
			m.checkpoints[name] = op.Save
		}
	}
}

// checkEntry applies entry to the model, checks out against it, and returns the entry's grants.
func (m *model) checkEntry(l *Ledger, entry *pb.Entry, out *Output) (grants []*pb.Reply) {
	for i, id := range entry.RenewSessions {
		code := out.RenewalReplies[i].GetError().GetCode()
		if (m.renewalRevisions[id] == 0) != (code == pb.Code_SESSION_EXPIRED) {
			m.Fatalf("the renewal of %d returned %v", id, code)
		}
		if code == pb.Code_CODE_UNSPECIFIED {
			m.renewalRevisions[id] = uint64(l.revision)
		}
	}
	maxEpoch := m.maxEpoch
	for _, r := range out.Replies {
		if r.Command == NotificationIndex && r.GetGrant() != nil {
			grants, maxEpoch = append(grants, r.Reply), r.GetGrant().Epoch
		} else if r.Command != NotificationIndex && !r.More {
			c := entry.Commands[r.Command]
			m.applyCommand(c, r.Reply, uint64(l.revision))
			if a := c.GetAcquire(); a != nil && r.Epoch > maxEpoch {
				grants = append(grants, &pb.Reply{Session: c.Session, Body: newGrantReply(&pb.Grant{Resource: a.Name, Epoch: r.Epoch, Request: a.Request}).Body})
				maxEpoch = r.Epoch
			}
		}
	}
	for _, r := range grants {
		m.checkGrant(r.Session, r.GetGrant())
	}
	m.compareState(l)
	m.checkPlacement(l, entry, out)
	return grants
}

func (m *model) checkGrant(session uint64, g *pb.Grant) {
	if g.Epoch <= m.maxEpoch {
		m.Fatalf("%v follows epoch %d", g, m.maxEpoch)
	}
	m.maxEpoch = g.Epoch
	if name, _, isPartition := resource.Split(g.Resource); isPartition {
		if name == namedGroup {
			m.checkNamedGrant(g)
		}
		if old, held := m.leases[g.Resource]; held || m.renewalRevisions[session] == 0 {
			m.Fatalf("%v was granted to session %d, while %+v held it or after the session's end", g, session, old)
		}
		if saved := m.checkpoints[g.Resource]; saved != nil && string(saved.Checkpoint) != string(g.Checkpoint) {
			m.Fatalf("%v lacks the checkpoint %v", g, saved)
		}
		m.leases[g.Resource] = lease{session, g.Epoch}
		return
	}
	r, pending := request{session, g.Request}, m.expected[g.Resource]
	if len(pending) == 0 || pending[0] != r {
		m.Fatalf("%v was granted to session %d, expected %+v", g, session, pending)
	}
	m.expected[g.Resource] = pending[1:]
	if slices.Contains(m.queues[g.Resource], r) {
		m.leases[g.Resource] = lease{session, g.Epoch}
	}
}

// compareState checks that l and the model have the same leases, waiter counts and session count.
func (m *model) compareState(l *Ledger) {
	for name, pending := range m.expected {
		if len(pending) > 0 || int(l.countWaiters(name)) != max(0, len(m.queues[name])-1) {
			m.Fatalf("%s was not granted to %+v, or its queue is not %+v", name, pending, m.queues[name])
		}
	}
	held := map[string]lease{}
	for _, k := range l.locks.Values() {
		held[k.name] = lease{uint64(k.session), uint64(k.epoch)}
	}
	for _, g := range l.groups.Values() {
		for p, epoch := range g.Tokens {
			if epoch != 0 {
				held[g.FormatResource(p)] = lease{g.Workers[g.Holders[p]].Session, epoch}
			}
		}
	}
	if !maps.Equal(held, m.leases) || len(l.sessions) != len(m.renewalRevisions) {
		m.Fatalf("the ledger has %d sessions and %v\nthe model has %d and %v", len(l.sessions), held, len(m.renewalRevisions), m.leases)
	}
	maps.DeleteFunc(m.checkpoints, func(resourceName string, _ *pb.Save) bool {
		name, _, _ := resource.Split(resourceName)
		_, exists := l.groups.Get(name)
		return !exists
	})
}
