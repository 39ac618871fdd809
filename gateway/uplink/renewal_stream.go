package uplink

import (
	"context"
	"sync"
	"time"

	"github.com/doyen/doyen/proto/batch"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/watch"
)

const (
	// renewalBatchInterval is the minimum interval between frames that only renewals trigger.
	renewalBatchInterval = 50 * time.Millisecond
	// renewalStreamTimeout closes a renewal stream that has received no frame, in time to resend its
	// renewals within the default TTL.
	renewalStreamTimeout = watch.HeartbeatInterval + suspectTimeout
	// The delay before reconnecting doubles from minRenewalRedialDelay to maxRenewalRedialDelay.
	minRenewalRedialDelay = 100 * time.Millisecond
	maxRenewalRedialDelay = 5 * time.Second
)

// enqueueRenewal uses the renewal stream or, while that is not connected, the front of the command
// queue. It requires s.mu.
func (s *upstreamStream) enqueueRenewal(c *pb.Command) {
	queue := s.renewals
	if queue == nil {
		queue = s.commands
		batch.SendSignal(s.renewalRequests)
	}
	queue.PutThrottled(renewalBatchInterval, c)
}

// maintainRenewalStream keeps a second connection to leader, which carries only renewals. They
// therefore share no socket buffer or flow-control window with other commands, replays or watches.
// It connects at the first renewal, and returns when ctx ends or upstream must end.
func (u *Uplink) maintainRenewalStream(ctx context.Context, upstream *upstreamStream, leader *memberConn) error {
	for delay := minRenewalRedialDelay; ; delay = min(2*delay, maxRenewalRedialDelay) {
		select {
		case <-upstream.renewalRequests:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		startTime := time.Now()
		if err := u.runRenewalStream(ctx, upstream, leader); err != nil {
			return err
		}
		if time.Since(startTime) > maxRenewalRedialDelay {
			delay = minRenewalRedialDelay
		}
		leasetime.Sleep(ctx, delay)
	}
}

// runRenewalStream returns nil when the connection fails, and an error if upstream must end too.
func (u *Uplink) runRenewalStream(ctx context.Context, upstream *upstreamStream, leader *memberConn) error {
	c, err := u.connectMember(leader.addr)
	if err != nil {
		return err
	}
	defer c.close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	timeout := time.AfterFunc(renewalStreamTimeout, cancel)
	defer timeout.Stop()
	isConnected := c.sendHandshake(ctx, func(string) { cancel() }) == nil
	// The address may resolve to another member, or the member may have begun another term.
	if !isConnected || c.incarnation != leader.incarnation || c.term.GetTermId() != leader.term.GetTermId() {
		return nil
	}
	queue := newCommandQueue()
	upstream.mu.Lock()
	upstream.renewals = queue
	upstream.mu.Unlock()
	defer upstream.requeueRenewals()
	var sender sync.WaitGroup
	defer sender.Wait()
	defer cancel()
	sender.Go(func() { c.sendCommands(ctx, queue) })
	for {
		timeout.Reset(renewalStreamTimeout)
		frame, err := c.stream.Recv()
		if err != nil {
			return nil //nolint:nilerr // the command stream carries the renewals until the next connection
		}
		// These frames do not show that the command stream is alive.
		if err := upstream.dispatchFrame(frame, new(time.Time)); err != nil {
			return err
		}
	}
}

// requeueRenewals moves every pending renewal to the command stream. A duplicate reply is ignored.
func (s *upstreamStream) requeueRenewals() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.renewals = nil
	for _, call := range s.pending {
		if call.command.GetRenew() != nil {
			s.enqueueRenewal(call.command)
		}
	}
}
