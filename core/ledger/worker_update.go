package ledger

import (
	"cmp"
	"iter"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

// updateWorker applies a worker's own report. An update with a stale Sequence is acknowledged and ignored.
func (l *Ledger) updateWorker(s *session, req *pb.UpdateWorker) *pb.Reply {
	ref, joined := s.workers[req.Request]
	if !joined || req.Sequence <= ref.group.Workers[ref.slot].UpdateSequence {
		return newOKReply()
	}
	w := l.editWorker(ref.group, ref.slot)
	w.UpdateSequence, w.Stuck = req.Sequence, req.Stuck
	if req.Weight != nil {
		l.setWeight(ref.group, ref.slot, *req.Weight)
	}
	return newOKReply()
}

// setWeight also notifies the worker, so that it can declare weight when it joins again.
func (l *Ledger) setWeight(g *group, slot int32, weight float64) {
	l.editWorker(g, slot).Spec.Weight = &weight
	g.slotsToNotify[slot] = true
}

// iterateRunningWorkers yields the workers with the given name that have a session.
func (g *group) iterateRunningWorkers(name string) iter.Seq[*pb.Worker] {
	return func(yield func(*pb.Worker) bool) {
		for w := range g.iterateWorkers() {
			if !isAway(w) && w.Spec.GetName() == name && !yield(w) {
				return
			}
		}
	}
}

func (g *group) newUnknownWorkerReply(name string) *pb.Reply {
	return newErrorReplyWithCause(pb.Code_NOT_FOUND, pb.Cause_CAUSE_WORKER_NOT_FOUND, "the group %q has no worker %q; list its workers to check the name", g.Group.Name, name)
}

func (l *Ledger) setWorkerWeight(req *pb.SetWorkerWeightRequest) *pb.Reply {
	return cmp.Or(l.applyToGroup(req, req.Group, req.Group, func(g *group) *pb.Reply {
		found := false
		for w := range g.iterateRunningWorkers(req.Worker) {
			l.setWeight(g, w.Slot, req.Weight)
			found = true
		}
		if !found {
			return g.newUnknownWorkerReply(req.Worker)
		}
		return newOKReply()
	}), newOKReply())
}

// evictWorker evicts the sessions of the workers named req.Worker, in req.Group or else in every group.
func (l *Ledger) evictWorker(req *pb.EvictWorkerRequest) *pb.Reply {
	sessions := map[uint64]*session{}
	for name, g := range l.groups.Scan {
		if req.Group == "" || req.Group == name {
			for w := range g.iterateRunningWorkers(req.Worker) {
				sessions[w.Session] = l.sessions[resource.SessionID(w.Session)]
			}
		}
	}
	evictAll := func(g *group) *pb.Reply {
		switch {
		case len(sessions) > 0:
			for _, s := range sortByRequest(sessions) {
				l.evictSession(s)
			}
			return newOKReply()
		case g != nil:
			return g.newUnknownWorkerReply(req.Worker)
		}
		return newErrorReplyWithCause(pb.Code_NOT_FOUND, pb.Cause_CAUSE_WORKER_NOT_FOUND, "no %s group has a worker %q; list a group's workers to check the name", formatMode(l.mode), req.Worker)
	}
	var reply *pb.Reply
	if req.Group == "" {
		reply = l.applyOnce(req, "", func() *pb.Reply { return evictAll(nil) })
	} else {
		reply = l.applyToGroup(req, req.Group, req.Group, evictAll)
	}
	if reply.GetError() != nil {
		return reply
	}
	response := new(pb.EvictWorkerResponse)
	for _, s := range sessions {
		if s.evicted { // a duplicate request does not evict a later session
			response.Sessions++
		}
	}
	return &pb.Reply{Body: &pb.Reply_Evicted{Evicted: response}}
}

// evictSession stops the renewals of s, and revokes its partitions in every group. It ends no lease: each
// ends when its holder releases it, or with the session, one TTL after the last renewal.
func (l *Ledger) evictSession(s *session) {
	if s.evicted {
		return
	}
	s.evicted = true
	for _, ref := range sortByRequest(s.workers) {
		l.editWorker(ref.group, ref.slot).Evicted = true
		ref.group.slotsToNotify[ref.slot] = true
	}
}
