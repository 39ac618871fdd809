package uplink

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/doyen/doyen/proto/batch"
	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/watch"
)

const (
	// A stream is suspect once a reply or a heartbeat is suspectTimeout late. It stays open during
	// discovery of another leader, because a slow authority still renews leases, and is closed after
	// deadTimeout without a frame.
	suspectTimeout      = 500 * time.Millisecond
	deadTimeout         = 4 * time.Second
	healthCheckInterval = 250 * time.Millisecond
)

// upstreamStream is one stream to the authority. Its replies have no gaps: when it ends, all its substreams
// end too.
type upstreamStream struct {
	ctx             context.Context
	cancel          context.CancelCauseFunc
	commands        *batch.Queue[*pb.Command]
	budget          *budget.Budget // the pending commands
	connected       chan struct{}  // closed once conn is set
	conn            *grpc.ClientConn
	addr            string        // set with conn
	renewalRequests chan struct{} // receives when a renewal is enqueued in commands

	mu       sync.Mutex
	isClosed bool
	releaser budget.Releaser // flushed before mu is released
	// renewals is the queue of the renewal stream, or nil while that is not connected.
	renewals      *batch.Queue[*pb.Command]
	lastCallID    uint64
	pending       map[uint64]pendingCall
	router        batch.Router
	lastFrameTime time.Time
	lastReplyTime time.Time // the time of the last reply, or of the first call after an idle period
	// idleTimer is monitorStream's timer while that waits for the next heartbeat's deadline, and otherwise nil.
	idleTimer *time.Timer
	check     *identityCheck // nil until connected, and always nil if Config.Terms is nil
}

// pendingCall maps an upstream call id to the caller's substream and original call id.
type pendingCall struct {
	substream   *Substream // nil for a probe
	callID      uint64
	command     *pb.Command
	reservation budget.Reservation
}

func (u *Uplink) newStream() *upstreamStream {
	upstream := &upstreamStream{
		commands: newCommandQueue(), budget: u.commandBudget, pending: map[uint64]pendingCall{},
		releaser:  budget.Releaser{Budget: u.commandBudget},
		connected: make(chan struct{}), renewalRequests: make(chan struct{}, 1),
	}
	upstream.ctx, upstream.cancel = context.WithCancelCause(u.ctx)
	return upstream
}

// newCommandQueue returns a queue that never rejects a command that the budget has admitted.
func newCommandQueue() *batch.Queue[*pb.Command] {
	return batch.NewCommandQueue(2 * commandBudgetBytes)
}

// close ends s and its substreams with cause, and releases the memory of its pending commands.
func (s *upstreamStream) close(cause error) {
	s.cancel(cause)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.isClosed = true
	for id, call := range s.pending {
		s.removePendingCall(id, call)
	}
	s.releaser.Flush()
}

// removePendingCall requires s.mu, and a later flush of s.releaser.
func (s *upstreamStream) removePendingCall(id uint64, call pendingCall) {
	delete(s.pending, id)
	if p := call.substream; p != nil {
		s.releaser.Add(call.reservation)
		p.pendingCount--
		batch.SendSignal(p.completions)
	}
}

// sendCommands sends the frames of queue on c until ctx ends or a send fails. Recv returns the cause
// of a failure.
func (c *memberConn) sendCommands(ctx context.Context, queue *batch.Queue[*pb.Command]) {
	_ = queue.RunSendLoop(ctx, func(frame []*pb.Command) error { return c.stream.Send(&pb.Commands{Commands: frame}) })
}

// runStream runs upstream on c until it fails, or another member is found to be leader.
func (u *Uplink) runStream(upstream *upstreamStream, c *memberConn) (newLeader *memberConn, err error) {
	upstream.mu.Lock()
	upstream.conn, upstream.addr, upstream.lastFrameTime, upstream.lastReplyTime = c.conn, c.addr, time.Now(), time.Now()
	if u.cfg.Terms != nil {
		upstream.check = u.newIdentityCheck(c)
		upstream.check.shareDeadline = u.shareDeadline
		upstream.check.updateShareDeadline()
		upstream.recheckQueuedCommands()
	}
	upstream.mu.Unlock()
	close(upstream.connected)

	ctx, cancel := context.WithCancelCause(upstream.ctx)
	var loops sync.WaitGroup
	loops.Go(func() { cancel(upstream.receiveFrames(c.stream)) })
	loops.Go(func() { c.sendCommands(ctx, upstream.commands) })
	loops.Go(func() { cancel(u.maintainRenewalStream(ctx, upstream, c)) })
	newLeader, err = u.monitorStream(ctx, upstream, c.addr)
	cancel(nil)
	c.close()
	loops.Wait()
	if u.cfg.Terms != nil {
		u.cfg.PublishTerms() // this edge may be the only one that has the term's last revision and TTL
	}
	return newLeader, errs.New(pb.Code_UNAVAILABLE, "the gateway lost %s (%v); retry", u.getAuthorityName(), errs.FromRPC(err))
}

// monitorStream returns when upstream fails or times out, or when discovery finds a new leader. In
// the last case it returns the connection to that leader.
func (u *Uplink) monitorStream(ctx context.Context, upstream *upstreamStream, addr string) (*memberConn, error) {
	timer := time.NewTimer(healthCheckInterval)
	defer timer.Stop()
	for termsChanged := (<-chan struct{})(nil); ; {
		route, changed := u.cfg.Route()
		if changed != nil && !slices.Contains(route, addr) {
			return nil, errs.New(pb.Code_UNAVAILABLE, "its address changed")
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-changed:
			continue
		case <-termsChanged:
		case <-timer.C:
		}
		hasSeveralTerms := false
		if u.cfg.Terms != nil {
			hasSeveralTerms, termsChanged = u.cfg.Terms.WatchTerms()
		}
		isRestricted, err := upstream.refreshVerdict()
		if isRestricted {
			batch.SendSignal(u.restrictions)
		}
		if err != nil {
			return nil, err
		}
		isSuspect, isDead := upstream.checkHealth(timer, hasSeveralTerms || isRestricted)
		if isDead {
			return nil, errs.New(pb.Code_UNAVAILABLE, "no frame received for %v", deadTimeout)
		}
		if isSuspect && changed == nil {
			discoveryCtx, cancel := context.WithTimeout(ctx, suspectTimeout)
			newLeader, _ := u.discoverLeader(discoveryCtx, addr)
			cancel()
			if newLeader != nil {
				return newLeader, errs.New(pb.Code_UNAVAILABLE, "another member is leader")
			}
		}
	}
}

// checkHealth also sets timer for the next check. That is after healthCheckInterval if mustPoll is set or a
// call is pending, and otherwise when the next heartbeat is late.
func (s *upstreamStream) checkHealth(timer *time.Timer, mustPoll bool) (isSuspect, isDead bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	idleTime, delay := time.Since(s.lastFrameTime), healthCheckInterval
	timeUntilSuspect := watch.HeartbeatInterval + suspectTimeout - idleTime
	s.idleTimer = nil
	if !mustPoll && len(s.pending) == 0 && timeUntilSuspect > delay {
		s.idleTimer, delay = timer, timeUntilSuspect
	}
	timer.Reset(delay)
	return timeUntilSuspect <= 0 || len(s.pending) > 0 && time.Since(s.lastReplyTime) >= suspectTimeout, idleTime > deadTimeout
}

// startReplyTimeout must precede an addition to s.pending. It requires s.mu.
func (s *upstreamStream) startReplyTimeout() {
	if len(s.pending) == 0 {
		s.lastReplyTime = time.Now()
	}
	if s.idleTimer != nil {
		s.idleTimer.Reset(healthCheckInterval)
		s.idleTimer = nil
	}
}

func (s *upstreamStream) receiveFrames(stream pb.Authority_SubmitClient) error {
	for {
		frame, err := stream.Recv()
		if err != nil {
			return err
		}
		if err := s.dispatchFrame(frame, &s.lastFrameTime); err != nil {
			return err
		}
	}
}

// dispatchFrame routes each reply to its caller's substream, and each notification to its session's
// subscribers. It stores the current time in receiveTime.
func (s *upstreamStream) dispatchFrame(frame *pb.Replies, receiveTime *time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	replies := frame.Replies
	if s.check != nil {
		if err := s.check.observeFrame(frame); err != nil {
			return err
		}
	}
	*receiveTime = time.Now()
	if len(replies) > 0 {
		s.lastReplyTime = *receiveTime
	}
	for _, reply := range replies {
		if reply.Call == 0 {
			if s.check.filterReply(nil, reply) != nil {
				s.router.StageNotification(reply)
			}
			continue
		}
		p := s.pending[reply.Call]
		if !reply.More {
			s.removePendingCall(reply.Call, p)
		}
		if filtered := s.check.filterReply(p.command, reply); filtered != nil && p.substream != nil {
			filtered.Call = p.callID
			s.router.StageReply(p.substream.Outbox, p.command, filtered)
		}
	}
	s.releaser.Flush()
	s.router.Flush()
	return nil
}
