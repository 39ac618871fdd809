package uplink

import (
	"slices"
	"time"

	"github.com/doyen/doyen/proto/batch"
	"github.com/doyen/doyen/proto/clusterid"
	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

var (
	errNotShared = errs.New(pb.Code_UNAVAILABLE, "the gateway is checking the core's cluster id with the other edges; retry")
	errResync    = errs.New(pb.Code_UNAVAILABLE, "sessions and watches must be replayed after a cluster identity check")
)

// identityCheck applies package clusterid to one stream from a core leader. In an upstreamStream,
// that stream's mu guards it. A nil identityCheck allows everything.
type identityCheck struct {
	cfg           *Config
	first, latest *pb.TermReport
	verdict       clusterid.Verdict
	shareDeadline time.Time // zero once Config.IsTermShared is true

	// A reply to probeCall or a later call proves a commit after probeVersion.
	probeCall, probeVersion uint64
	// hasWithheldGrant means that the replies have a gap, so the stream must end before it delivers
	// another grant.
	hasWithheldGrant bool
}

func (u *Uplink) newIdentityCheck(c *memberConn) *identityCheck {
	first := c.term
	if first == nil {
		first = &pb.TermReport{ClusterId: c.incarnation}
	}
	first.LeaderAddress = c.addr
	return &identityCheck{cfg: &u.cfg, first: first, latest: first, verdict: u.cfg.Terms.ObserveReport(first, first)}
}

// checkLeader returns an error if the cluster identity check rejects the leader at c.
func (u *Uplink) checkLeader(c *memberConn) error {
	if u.cfg.Terms != nil {
		if verdict := u.newIdentityCheck(c).verdict; verdict.Action == clusterid.Disconnect {
			return verdict.Cause
		}
	}
	return nil
}

func (k *identityCheck) getKey() clusterid.Key { return clusterid.GetKey(k.first) }

// observeFrame updates the verdict, and returns an error if the stream must end without delivering
// frame.
func (k *identityCheck) observeFrame(frame *pb.Replies) error {
	if frame.Term != nil {
		if frame.Term.Revision >= k.latest.Revision { // the renewal stream may be ahead or behind
			k.latest = frame.Term
		}
	} else { // a core of an earlier release reports its TTLs only in replies
		k.latest = &pb.TermReport{LongestTtlMillis: k.latest.LongestTtlMillis}
		for _, reply := range frame.Replies {
			k.latest.LongestTtlMillis = max(k.latest.LongestTtlMillis, reply.TtlMillis)
		}
	}
	if k.probeCall != 0 && slices.ContainsFunc(frame.Replies, k.provesCommit) {
		k.cfg.Terms.RecordCommit(k.getKey(), k.probeVersion)
		k.probeCall = 0
	}
	return k.updateVerdict(k.latest)
}

// provesCommit reports whether reply proves that a majority followed the leader at or after probeCall, as a
// commit or a read does. It excludes the rejections that a leader returns without asking its followers.
func (k *identityCheck) provesCommit(reply *pb.Reply) bool {
	return reply.Call >= k.probeCall && (reply.GetError() == nil || reply.GetError().Code == pb.Code_SESSION_EXPIRED)
}

// updateVerdict records latest, which may be nil. It returns an error if the stream must end.
func (k *identityCheck) updateVerdict(latest *pb.TermReport) error {
	previous := k.verdict
	k.verdict = k.cfg.Terms.ObserveReport(k.first, latest)
	switch {
	case k.verdict.Action == clusterid.Disconnect:
		return k.verdict.Cause
	case k.verdict.RollbackTermID != previous.RollbackTermID, k.hasWithheldGrant && k.getGrantError() == nil:
		return errResync
	}
	return nil
}

func (k *identityCheck) updateShareDeadline() {
	if !k.shareDeadline.IsZero() && (time.Now().After(k.shareDeadline) || k.cfg.IsTermShared(k.getKey())) {
		k.shareDeadline = time.Time{}
	}
}

// getGrantError returns the error that blocks grants, or nil.
func (k *identityCheck) getGrantError() *errs.Error {
	if k.verdict.Cause == nil && !k.shareDeadline.IsZero() {
		return errNotShared
	}
	return k.verdict.Cause
}

func (k *identityCheck) buildVoidError() *errs.Error {
	return errs.New(pb.Code_SESSION_EXPIRED, "the session is void, with all that it held: %v", k.verdict.Cause)
}

// checkCommand returns the error that blocks the command c, or nil.
func (k *identityCheck) checkCommand(c *pb.Command) *errs.Error {
	switch {
	case k == nil:
	case k.verdict.Action >= clusterid.VoidSessions && c.Session != 0:
		return k.buildVoidError()
	case clusterid.RequestsGrant(c):
		return k.getGrantError()
	}
	return nil
}

// filterReply returns the reply to deliver for c, or nil to drop it. It also filters the grant
// notifications that the core sends to waiters and workers.
func (k *identityCheck) filterReply(c *pb.Command, reply *pb.Reply) *pb.Reply {
	if k == nil {
		return reply
	}
	rejection := k.getGrantError()
	switch isVoid := k.verdict.Action >= clusterid.VoidSessions; {
	case rejection == nil:
	case reply.GetGrant() != nil:
		k.hasWithheldGrant = true
		return nil
	case reply.Epoch != 0:
		return rejection.Reply(0)
	case isVoid && reply.TtlMillis != 0:
		return k.buildVoidError().Reply(0)
	case isVoid && c.GetCheck() != nil && reply.GetError() == nil:
		return command.NewReply(command.IsCurrent(false))
	}
	return reply
}

// newProbe returns a command that commits an entry and changes nothing.
func newProbe(call uint64) *pb.Command {
	return &pb.Command{Call: call, Op: &pb.Command_Probe{Probe: new(pb.Probe)}}
}

// startProbe reports whether the caller must send newProbe(call), to determine whether a leader
// with lower revisions than another known term has been deposed or rolled back.
func (k *identityCheck) startProbe(call uint64) bool {
	if k.probeCall != 0 || !k.cfg.Terms.IsBehind(k.getKey()) {
		return false
	}
	k.probeCall, k.probeVersion = call, k.cfg.Terms.GetVersion()
	return true
}

// sendProbe enqueues a Probe command as urgent. It requires s.mu.
func (s *upstreamStream) sendProbe() {
	probe := newProbe(s.lastCallID + 1)
	s.lastCallID++
	s.startReplyTimeout()
	s.pending[probe.Call] = pendingCall{command: probe}
	s.commands.PutUrgent(probe)
}

// recheckQueuedCommands applies a new check to the commands that were submitted before the stream
// connected. It requires s.mu.
func (s *upstreamStream) recheckQueuedCommands() {
	if s.check.startProbe(1) { // no queued command has been sent yet
		s.sendProbe()
	}
	if s.check.getGrantError() == nil {
		return
	}
	var allowed []*pb.Command
	for s.commands.Len() > 0 {
		for _, c := range s.commands.TakeFrame() {
			if rejection := s.check.checkCommand(c); rejection != nil {
				call := s.pending[c.Call]
				call.substream.SendReply(c, rejection.Reply(call.callID))
				s.removePendingCall(c.Call, call)
			} else {
				allowed = append(allowed, c)
			}
		}
	}
	s.releaser.Flush()
	s.commands.PutFair(allowed, func(i int) batch.Flow { return s.pending[allowed[i].Call].reservation.Key.GetQueueFlow() })
}

// refreshVerdict applies what other streams and edges have reported, and returns an error if the
// stream must end. isRestricted is true if grants are blocked, which time alone can end.
func (s *upstreamStream) refreshVerdict() (isRestricted bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	k := s.check
	if k == nil {
		return false, nil
	}
	k.updateShareDeadline()
	if k.startProbe(s.lastCallID + 1) {
		s.sendProbe()
	}
	err = k.updateVerdict(nil)
	return k.getGrantError() != nil, err
}

// getIdentityState returns the current stream's term and verdict, or zero values.
func (u *Uplink) getIdentityState() (clusterid.Key, clusterid.Verdict) {
	upstream := u.getStream()
	upstream.mu.Lock()
	defer upstream.mu.Unlock()
	if upstream.check == nil {
		return clusterid.Key{}, clusterid.Verdict{}
	}
	return upstream.check.getKey(), upstream.check.verdict
}

// ExportTerm returns the term of the core leader in use, or nil.
func (u *Uplink) ExportTerm() *pb.TermReport {
	if key, _ := u.getIdentityState(); key.ClusterID != "" {
		return u.cfg.Terms.ExportTerm(key)
	}
	return nil
}

// CheckIdentity returns why the cluster identity check blocks grants, or nil.
func (u *Uplink) CheckIdentity() error {
	if u.cfg.Terms == nil {
		return nil
	}
	if conflict, found := u.cfg.Terms.FindConflict(); found {
		return conflict.ToError()
	}
	if _, verdict := u.getIdentityState(); verdict.Cause != nil {
		return verdict.Cause
	}
	return nil
}

// NextTermReport returns the report to send with a frame of the substream's replies, or nil. Only
// the first report has every field set.
func (p *Substream) NextTermReport() *pb.TermReport {
	p.upstream.mu.Lock()
	defer p.upstream.mu.Unlock()
	k := p.upstream.check
	if k == nil {
		return nil
	}
	if p.hasReportedTerm {
		return k.latest
	}
	report := k.cfg.Terms.ExportTerm(k.getKey())
	p.hasReportedTerm = report != nil
	return report
}
