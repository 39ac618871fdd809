package membership

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"

	"github.com/doyen/doyen/edge/internal/election"
	"github.com/doyen/doyen/proto/clusterid"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// leaderStream is an edge's stream to its leader, direct or through a relay.
type leaderStream struct {
	node         *Node
	nextHop      election.Member
	conn         *grpc.ClientConn
	stream       pb.Peer_FollowClient
	ctx          context.Context
	cancel       context.CancelFunc
	reportSignal signal
	assembler    rosterAssembler // accessed only by the receiving goroutine
	// helloAttributes are this edge's attributes when it opened the stream.
	helloAttributes election.Attributes

	// Node.mu guards the fields below.
	missedHeartbeats int // ticks since the last heartbeat
	skippedTicks     int // extends the timeouts; see pacing.go
	contactCount     int // the leader's; 0 if the leader predates attributes
	timestamp        int64
	// sharesTerms is false for a leader of an earlier release.
	sharesTerms bool
	// sharedTerms are the latest core terms that the leader has reported.
	sharedTerms []clusterid.Key
	// heartbeatTerms are the reports in the latest heartbeat.
	heartbeatTerms []*pb.TermReport
}

// becomeFollower takes ownership of conn, opens a leaderStream on it, and waits for the first
// heartbeat. The edge keeps its previous role until that heartbeat arrives.
func (n *Node) becomeFollower(conn *grpc.ClientConn, nextHop election.Member) error {
	l := &leaderStream{node: n, nextHop: nextHop, conn: conn, reportSignal: newSignal()}
	l.ctx, l.cancel = context.WithCancel(n.ctx)
	timeout := time.AfterFunc(leaderTimeoutTicks*n.heartbeatInterval, l.cancel)
	err := l.open(func(delay time.Duration) { timeout.Reset(delay + leaderTimeoutTicks*n.heartbeatInterval) })
	if timeout.Stop(); err != nil && l.ctx.Err() != nil {
		err = errors.New("timed out waiting for the leader's first heartbeat")
	}
	if err != nil {
		l.cancel()
		conn.Close()
		return err
	}
	n.tasks.Go(l.runReceiveLoop)
	n.tasks.Go(l.runSendLoop)
	n.tasks.Go(l.monitorHeartbeats)
	return nil
}

func (l *leaderStream) open(extendTimeout func(time.Duration)) (err error) {
	n := l.node
	if l.stream, err = pb.NewPeerClient(l.conn).Follow(l.ctx); err != nil {
		return err
	}
	state := n.getElectionState()
	hello := &pb.FollowRequest_Hello{ElectionState: encodeElectionState(n.cfg.Cluster, state), SupportsPacing: true}
	n.mu.Lock()
	l.assembler.roster, hello.IsSteppingDown = n.roster, n.leadership != nil
	n.mu.Unlock()
	version := l.assembler.roster.Version()
	hello.Digest, hello.AttributesDigest, l.helloAttributes = version.Digest, version.AttributesDigest, state.Self.Attributes
	// If Send fails, the next Recv returns the cause.
	_ = l.stream.Send(&pb.FollowRequest{Body: &pb.FollowRequest_Hello_{Hello: hello}})
	if hello.IsSteppingDown {
		for _, page := range encodeRosterPages(election.Roster{}, l.assembler.roster) {
			_ = l.stream.Send(&pb.FollowRequest{Body: &pb.FollowRequest_Page{Page: page}})
		}
	}
	return l.receiveHeartbeat(true, extendTimeout)
}

// receiveHeartbeat reads and applies one heartbeat and the roster pages that precede it. It calls
// extendTimeout for every other message, so that a long roster on a slow link does not time out.
func (l *leaderStream) receiveHeartbeat(first bool, extendTimeout func(time.Duration)) error {
	for {
		response, err := l.stream.Recv()
		if err != nil {
			return err
		}
		if heartbeat := response.GetBeat(); heartbeat != nil {
			return l.applyHeartbeat(heartbeat, first)
		}
		if queued := response.GetQueued(); queued != nil {
			extendTimeout(min(queued.Delay.AsDuration(), maxAdmissionDelay))
			continue
		}
		extendTimeout(0)
		if err := l.assembler.addPage(response.GetPage()); err != nil {
			return err
		}
	}
}

func (l *leaderStream) resetMissedHeartbeats(time.Duration) {
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	l.missedHeartbeats = 0
}

func (l *leaderStream) applyHeartbeat(heartbeat *pb.FollowResponse_Beat, first bool) error {
	n := l.node
	var s summary
	if heartbeat.Summary != nil || first {
		var err error
		if s, err = l.validateSummary(heartbeat.Summary); err != nil {
			return err
		}
	}
	n.cfg.Terms.MergeReports(heartbeat.Terms...)
	n.mu.Lock()
	defer n.mu.Unlock()
	l.recordSharedTerms(heartbeat)
	if n.stopped || (!first && n.upstream != l) {
		return errNoLeader
	}
	if first {
		n.resetRole()
		n.upstream = l
		if heartbeat.ContactCount == 0 && len(n.cfg.Roles)+len(n.cfg.Tags) > 0 {
			n.log.Warn("the doyen predates roles and tags; until it is upgraded, other edges do not list them and no edge leads a role")
		}
	}
	hasNewContactCount := l.contactCount != int(heartbeat.ContactCount)
	l.contactCount, l.skippedTicks = int(heartbeat.ContactCount), int(min(heartbeat.SkippedTicks, maxSkippedTicks))
	if heartbeat.Summary != nil {
		n.lineageStart = n.host.Uptime() - heartbeat.Summary.Elapsed.AsDuration()
		n.applyRoster(l.assembler.roster, s)
	} else if hasNewContactCount {
		n.publishView()
	}
	l.missedHeartbeats, l.timestamp = 0, heartbeat.Stamp
	l.reportSignal.notify()
	return nil
}

// validateSummary decodes the summary, and verifies that the sender is the leader according to its own
// roster.
func (l *leaderStream) validateSummary(encoded *pb.FollowResponse_Summary) (summary, error) {
	if encoded == nil {
		return summary{}, errors.New("the leader's first heartbeat has no summary")
	}
	s, err := decodeSummary(encoded)
	if err != nil {
		return s, err
	}
	roster := l.assembler.roster
	self, listed := roster.Find(l.node.id)
	sender, _ := roster.Find(s.leaderID)
	oldest, _ := roster.FindLeader()
	isLeader := sender.Status == election.Leaving || (sender.Status == election.Up && sender == oldest)
	if !isLeader || !listed || self.Status == election.Failed || self == sender {
		return s, errors.New("invalid roster: the sender must be its leader, and this edge a follower")
	}
	return s, nil
}

func (l *leaderStream) runReceiveLoop() {
	var err error
	for err == nil {
		err = l.receiveHeartbeat(false, l.resetMissedHeartbeats)
	}
	n := l.node
	n.mu.Lock()
	if n.upstream == l {
		n.log.Debug("leader stream closed", "doyen", n.lastLeader.Name, "via", l.nextHop.Name, "error", err)
		n.resetRole()
		n.publishView()
	}
	n.mu.Unlock()
	n.stateChanged.notify()
	l.conn.Close()
}

func (l *leaderStream) runSendLoop() {
	n := l.node
	var termsVersion uint64
	for sentAttributes := l.helloAttributes; ; {
		select {
		case <-l.reportSignal:
		case <-l.ctx.Done():
			return
		}
		n.mu.Lock()
		version := n.roster.Version()
		report := &pb.FollowRequest_Report{
			Stamp: l.timestamp, Digest: version.Digest, AttributesDigest: version.AttributesDigest, ReachesCore: n.reachesCore, Leaving: n.leaving,
		}
		if sentAttributes != n.self.Attributes {
			report.Self, sentAttributes = encodeMember(n.self), n.self.Attributes
		}
		report.UrgentTerms, n.hasUrgentTerms = n.hasUrgentTerms, false
		heartbeatTerms := l.heartbeatTerms
		n.mu.Unlock()
		report.Terms, termsVersion = n.cfg.Terms.ExportSince(termsVersion)
		report.Terms = removeEchoedTerms(report.Terms, heartbeatTerms)
		if l.stream.Send(&pb.FollowRequest{Body: &pb.FollowRequest_Report_{Report: report}}) != nil {
			return
		}
	}
}

// monitorHeartbeats cancels the stream after leaderTimeoutTicks plus skippedTicks without a heartbeat.
func (l *leaderStream) monitorHeartbeats() {
	ticker := time.NewTicker(l.node.heartbeatInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-l.ctx.Done():
			return
		}
		l.node.mu.Lock()
		l.missedHeartbeats++
		if l.missedHeartbeats >= leaderTimeoutTicks+l.skippedTicks {
			l.cancel()
		}
		l.node.mu.Unlock()
	}
}
