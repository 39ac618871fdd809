package authority

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/doyen/doyen/core/ledger"
	"github.com/doyen/doyen/proto/batch"
	"github.com/doyen/doyen/proto/budget"
	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/watch"
)

// leaderHintInterval is how often a follower checks the leader's address for a waiting stream. Every edge
// keeps a stream to every core, so the interval rises to idleLeaderHintInterval once a stream is older than
// idleLeaderHintInterval, which exceeds the duration of any failover.
const (
	leaderHintInterval     = 100 * time.Millisecond
	idleLeaderHintInterval = 3 * time.Second
)

// renewalBatchInterval limits entries that contain only renewals to ten per second, for any session count.
const renewalBatchInterval = 100 * time.Millisecond

const (
	commandBudgetBytes = 128 << 20
	// queueCapacityBytes is far above commandBudgetBytes, because the queue also holds timers, and
	// counts a scan as a fraction of a frame.
	queueCapacityBytes = 64 << 30
	// outboxCapacityBytes holds the grants of the largest group. Their checkpoints are not copied.
	outboxCapacityBytes = 512 << 20
)

var (
	errOverloaded = errs.New(pb.Code_OVERLOADED, "the authority's command queue is full; retry with backoff")
	errOverflow   = errs.New(pb.Code_UNAVAILABLE, "the stream has %d MiB of unread replies; reconnect", outboxCapacityBytes>>20)
)

// Submit serves a gateway's stream of commands.
func (a *Authority) Submit(stream pb.Authority_SubmitServer) error {
	t, err := a.waitForTerm(stream)
	if err != nil {
		return err
	}
	reporter := &t.reporter
	a.refreshLongestTTL(t)
	firstFrame := &pb.Replies{Incarnation: a.ClusterID()}
	if a.cfg.Mode == pb.Mode_FENCED {
		firstFrame.Term = reporter.buildFullReport()
	}
	if err := stream.Send(firstFrame); err != nil {
		return err
	}
	ctx, cancel := t.deriveContext(stream.Context())
	defer cancel(nil)
	outbox := batch.NewOutbox(batch.NewFixedQuota(outboxCapacityBytes), func() { cancel(errOverflow) })
	defer a.removeOutbox(t, outbox)
	// gRPC ends this goroutine's Recv when the handler returns.
	go func() { cancel(a.receiveCommands(t, outbox, stream)) }()

	heartbeat := time.NewTicker(watch.HeartbeatInterval)
	defer heartbeat.Stop()
	for {
		frame := new(pb.Replies)
		select {
		case <-outbox.Ready():
			frame.Replies = outbox.TakeFrame()
			if len(frame.Replies) == 0 {
				continue
			}
		case <-heartbeat.C:
			a.refreshLongestTTL(t)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if firstFrame.Term != nil {
			frame.Term = reporter.buildReport()
		}
		if err := stream.Send(frame); err != nil {
			return err
		}
	}
}

// deriveContext returns a child of parent that is also cancelled when t ends.
func (t *term) deriveContext(parent context.Context) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	stop := context.AfterFunc(t.ctx, func() { cancel(errNotLeader) })
	return ctx, func(cause error) { stop(); cancel(cause) }
}

// waitForTerm blocks until this member leads, so that a gateway learns of a new leader without polling.
// Meanwhile it sends the current leader's address on stream.
func (a *Authority) waitForTerm(stream pb.Authority_SubmitServer) (*term, error) {
	hintTicker := time.NewTicker(leaderHintInterval)
	defer hintTicker.Stop()
	openTime := time.Now()
	for reportedLeader := ""; ; {
		t, termStarted := a.getServingTerm()
		if t != nil {
			return t, nil
		}
		if leader := a.cfg.Leader(); leader != reportedLeader && leader != "" {
			if err := stream.Send(&pb.Replies{Leader: leader}); err != nil {
				return nil, err
			}
			reportedLeader = leader
		}
		select {
		case <-termStarted:
		case <-hintTicker.C:
			if time.Since(openTime) > idleLeaderHintInterval {
				hintTicker.Reset(idleLeaderHintInterval)
			}
		case <-stream.Context().Done():
			return nil, stream.Context().Err()
		}
	}
}

// receiveCommands never blocks on the log, so that a renewal never waits in a socket buffer. It rejects
// a command that exceeds its session's share of the command budget.
func (a *Authority) receiveCommands(t *term, outbox *batch.Outbox, stream pb.Authority_SubmitServer) error {
	tenant := a.lastStreamID.Add(1)
	var writes, reads []call
	for {
		frame, err := stream.Recv()
		if err != nil {
			return err
		}
		writes, reads = writes[:0], reads[:0]
		for _, c := range frame.Commands {
			queued := call{outbox: outbox, id: c.Call, command: c}
			c.Call = 0 // call ids are local to the stream, and are not logged
			if err := cmp.Or(command.Validate(c, a.cfg.Mode), command.ValidateFormat(c, a.format.Load())); err != nil {
				outbox.SendReply(c, errs.FromError(err).Reply(queued.id))
				continue
			}
			priority := command.GetPriority(c)
			reservation, isAdmitted := a.commandBudget.TryAcquireCommand(budget.Key{Tenant: tenant, Flow: c.Key}, c, priority)
			queued.reservation = reservation
			switch {
			case !isAdmitted:
				a.metrics.rejections.Inc()
				outbox.SendReply(c, a.commandBudget.RecordRejection().Reply(queued.id))
			case !command.Lookup(c).NeedsCommit():
				reads = append(reads, queued)
			case priority != command.Renewal:
				writes = append(writes, queued)
			case !t.queue.PutThrottled(renewalBatchInterval, queued):
				a.releaseCalls(slices.Concat(writes, reads, []call{queued}))
				return errOverloaded
			}
		}
		if err := cmp.Or(a.enqueueCalls(t.queue, writes), a.enqueueCalls(t.reads, reads)); err != nil {
			return err
		}
	}
}

// enqueueCalls moves calls to queue, or releases them if it is full or closed.
func (a *Authority) enqueueCalls(queue *batch.Queue[call], calls []call) error {
	defer clear(calls)
	if !queue.PutFair(calls, func(i int) batch.Flow { return calls[i].reservation.Key.GetQueueFlow() }) {
		a.releaseCalls(calls)
		return errOverloaded
	}
	return nil
}

func (a *Authority) releaseCalls(calls []call) {
	releaser := budget.Releaser{Budget: a.commandBudget}
	for _, c := range calls {
		releaser.Add(c.reservation)
	}
	releaser.Flush()
}

func (a *Authority) removeOutbox(t *term, outbox *batch.Outbox) {
	a.mu.Lock()
	defer a.mu.Unlock()
	t.router.RemoveOutbox(outbox)
}

// sendReplies sends an entry's replies and notices.
func (t *term) sendReplies(l *ledger.Ledger, p *proposal, output *ledger.Output) {
	t.reporter.recordEntry(l, output)
	for i, reply := range output.RenewalReplies {
		t.stageReply(p.renewals[i], reply)
	}
	for _, reply := range output.Replies {
		if reply.Command == ledger.NotificationIndex {
			t.router.StageNotification(reply.Reply)
		} else {
			t.stageReply(p.commands[reply.Command], reply.Reply)
		}
	}
	for _, c := range p.barriers {
		t.stageReply(c, l.Read(c.command))
	}
	t.router.Flush()
}

// stageReply requires Authority.mu.
func (t *term) stageReply(c call, reply *pb.Reply) {
	reply.Call = c.id
	t.router.StageReply(c.outbox, c.command, reply)
}
