package client

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/gateway/client/internal/session"
	"github.com/doyen/doyen/proto/batch"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/resource"
)

// minStableStreamAge is how long a stream must last for the next one to start without backoff.
const minStableStreamAge = 100 * time.Millisecond

var errHedgeWon = errors.New("another gateway answered first")

// commandQueueBytes holds two checkpoints for each partition of the largest group. The queue refers to
// the commands of pending calls, and copies nothing.
const commandQueueBytes = 1 << 30

// stream is a pair of Connect RPCs to one gateway, which end together. The machine receives replies
// only from the current stream, so they arrive with no gap.
type stream struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	// commands carries everything except renewals, in order. renewals has a flow-control window of
	// its own, so a gateway's backpressure never delays it. Its RPC starts at the first renewal.
	commands, renewals connectRPC
	renewalRequests    chan struct{}
	hedgeRequests      chan struct{}
	isConnLost         atomic.Bool

	// Guarded by driver.mu.
	hasResponded bool
	cancelHedge  context.CancelFunc // a no-op while no hedge is running
}

// connectRPC is the state of one Connect RPC. driver.mu guards every field except queue.
type connectRPC struct {
	queue        *batch.Queue[*pb.Command]
	term         *pb.TermReport // the first report; nil from an edge of an earlier release
	termsVersion uint64         // the version of gatewayPool.terms before the first command
	hasCommitted bool           // a command has succeeded
}

// runStreams maintains one stream at a time until the client closes.
func (d *driver) runStreams() {
	ctx, pool := d.client.ctx, d.client.gateways
	recordThrottling := func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.machine.RecordDialError(errDialThrottled)
	}
	if !pool.throttle.waitToDial(ctx, pool.getCurrentConn().isIdle, recordThrottling) {
		return
	}
	if d.mode == pb.Mode_FENCED && len(pool.configuredAddrs) > 1 {
		pool.surveyClusters(ctx)
	}
	current := pool.acquireConn()
	defer func() { pool.releaseConn(current) }()
	for earlyEndCount := 0; ctx.Err() == nil; {
		startTime := time.Now()
		next, hasResponded, isConnLost := d.runStream(current)
		if time.Since(startTime) >= minStableStreamAge {
			earlyEndCount = 0
		} else {
			// A single failure to connect is followed by a hedged dial without delay.
			if hasResponded || earlyEndCount > 0 {
				leasetime.Sleep(ctx, addJitter(d.getDialPolicy().computeReconnectDelay(earlyEndCount)))
			}
			earlyEndCount++
		}
		// A connection that responded is reused: the likely cause is a leader change at the authority.
		isReusable := hasResponded && !isConnLost
		if hasResponded && isConnLost && next == nil {
			leasetime.Sleep(ctx, d.getDialPolicy().computeFailoverDelay())
		}
		hasHedgeWon := next != nil
		for next == nil && !isReusable && ctx.Err() == nil {
			d.mu.Lock()
			needsStream := d.machine.NeedsStream()
			d.mu.Unlock()
			if needsStream {
				next = d.findGateway(ctx, current.addr)
			}
			if next == nil {
				leasetime.Sleep(ctx, addJitter(minPingRetryDelay))
			}
		}
		if next != nil {
			if !hasHedgeWon { // a slow connection may still complete its unary calls
				pool.replaceFailedConn(current, next)
			}
			pool.releaseConn(current)
			current = next
		}
	}
}

func (d *driver) getDialPolicy() dialPolicy {
	d.mu.Lock()
	defer d.mu.Unlock()
	policy := dialPolicy{load: &d.client.gateways.load}
	if d.machine.IsHolder() {
		policy.holderTTL = d.client.cfg.TTL
	}
	return policy
}

// findGateway returns a connection through which the authority answers, or nil. It
// reports to the machine if every gateway rejects the client permanently.
func (d *driver) findGateway(ctx context.Context, failedAddr string) *gatewayConn {
	ctx, cancel := context.WithTimeout(ctx, hedgedDialTimeout)
	defer cancel()
	winner, err := d.client.gateways.dialHedged(ctx, d.mode, failedAddr, d.getDialPolicy().holderTTL, func(err error) bool {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.machine.RecordDialError(err)
		return !errs.IsTransient(err)
	})
	if err != nil && ctx.Err() == nil {
		d.mu.Lock()
		defer d.flushAndUnlock()
		d.machine.FailDial(d.readClocks(), err)
	}
	return winner
}

// runStream runs one stream on gateway until it ends. next is the connection that a hedged dial
// selected, or nil.
func (d *driver) runStream(gateway *gatewayConn) (next *gatewayConn, hasResponded, isConnLost bool) {
	s := &stream{
		commands: d.newConnectRPC(), renewals: d.newConnectRPC(),
		renewalRequests: make(chan struct{}, 1), hedgeRequests: make(chan struct{}, 1), cancelHedge: func() {},
	}
	s.ctx, s.cancel = context.WithCancelCause(d.client.ctx)
	d.mu.Lock()
	d.stream = s
	d.machine.OpenStream(d.readClocks(), session.Credentials{ID: resource.SessionID(generateNonzeroID()), Secret: generateNonzeroID()})
	d.flushAndUnlock()

	var loops sync.WaitGroup
	loops.Go(func() { next = d.runHedges(s, gateway.addr) })
	loops.Go(func() {
		select {
		case <-s.renewalRequests:
			d.runConnectRPC(s, &s.renewals, gateway)
		case <-s.ctx.Done():
		}
	})
	d.runConnectRPC(s, &s.commands, gateway)
	loops.Wait()

	d.mu.Lock()
	defer d.mu.Unlock()
	cause := context.Cause(s.ctx)
	d.machine.CloseStream(cause)
	d.stream = nil
	return next, s.hasResponded || errors.Is(cause, session.ErrRestart), s.isConnLost.Load()
}

func (d *driver) newConnectRPC() connectRPC {
	return connectRPC{queue: batch.NewCommandQueue(commandQueueBytes), termsVersion: d.client.gateways.terms.GetVersion()}
}

// runConnectRPC runs one RPC of s until it fails, and then ends s.
func (d *driver) runConnectRPC(s *stream, state *connectRPC, gateway *gatewayConn) {
	var sender sync.WaitGroup
	rpc, err := pb.NewGatewayClient(gateway).Connect(s.ctx)
	if err == nil {
		sender.Go(func() {
			// If Send fails, Recv returns the cause.
			_ = state.queue.RunSendLoop(s.ctx, func(frame []*pb.Command) error { return rpc.Send(&pb.Commands{Commands: frame, Mode: d.mode}) })
		})
		err = d.receiveFrames(s, state, rpc)
	}
	if s.ctx.Err() == nil && len(status.Convert(err).Details()) == 0 { // a gateway's own errors have details
		s.isConnLost.Store(true)
	}
	s.cancel(errs.FromRPC(err))
	sender.Wait()
}

func generateNonzeroID() uint64 {
	var buffer [8]byte
	_, _ = rand.Read(buffer[:]) // never returns an error
	return binary.LittleEndian.Uint64(buffer[:]) | 1
}

func (d *driver) receiveFrames(s *stream, state *connectRPC, rpc pb.Gateway_ConnectClient) error {
	for {
		frame, err := rpc.Recv()
		if err != nil {
			return err
		}
		d.mu.Lock()
		if s.ctx.Err() != nil { // the other RPC has ended s
			d.mu.Unlock()
			return context.Cause(s.ctx)
		}
		now := d.readClocks()
		s.hasResponded = true
		d.client.gateways.load.recordGatewayHint(frame.ExtraHedgeMillis)
		d.machine.BeginFrame(now, frame.Replies)
		d.checkFrame(now, s, state, frame)
		d.flushActions()
		for _, reply := range frame.Replies {
			if s.ctx.Err() != nil {
				break
			}
			d.machine.HandleReply(now, reply)
			d.flushActions()
		}
		d.mu.Unlock()
	}
}

// runHedges probes the gateways other than addr on each hedge request, and keeps
// s open meanwhile. If the authority itself is slow, the reply on s arrives first
// and cancels the hedge.
func (d *driver) runHedges(s *stream, addr string) *gatewayConn {
	for {
		select {
		case <-s.hedgeRequests:
		case <-s.ctx.Done():
			return nil
		}
		load := &d.client.gateways.load
		if load.isShortOfCPU() {
			continue // the next tick requests the hedge again
		}
		ctx, cancel := context.WithCancel(s.ctx)
		d.mu.Lock()
		d.machine.SetExtraHedgeDelay(load.getExtraDelay())
		s.cancelHedge = cancel
		shouldHedge := d.machine.ShouldHedge(d.readClocks())
		d.mu.Unlock()
		var winner *gatewayConn
		if shouldHedge {
			winner = d.findGateway(ctx, addr)
		}
		cancel()
		if winner != nil {
			s.cancel(errHedgeWon)
			return winner
		}
	}
}
