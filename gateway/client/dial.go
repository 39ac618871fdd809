package client

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/connectivity"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/transport"
)

const (
	// hedgedDialTimeout bounds one hedged dial, so that the next one opens new connections.
	hedgedDialTimeout = 5 * time.Second
	// maxImmediateRedials is how many times a failed connection is redialed without delay, because a
	// load balancer still accepts connections for an edge that has just crashed.
	maxImmediateRedials = 7
)

// dialHedged returns a connection to the first gateway through which mode's authority
// responds. It hedges, so that an unresponsive gateway, as in a network partition, adds
// only a stagger. It stops retrying a gateway once isFinal accepts its error. It redials
// a possible load balancer periodically, until an edge responds at its advertised address.
func (g *gatewayPool) dialHedged(ctx context.Context, mode pb.Mode, failedAddr string, holderTTL time.Duration, isFinal func(error) bool) (*gatewayConn, error) {
	addrs, balancers := g.listCandidates(failedAddr), g.listPossibleBalancers()
	var cause error = errs.New(pb.Code_UNAVAILABLE, "no gateway answered at %v; check the addresses, the network and `doyen status`", addrs)
	g.evictConns(func(c *gatewayConn) bool { return c.addr == failedAddr }) // the connection may be the cause
	dial := &gatewayDial{gatewayPool: g, mode: mode, policy: dialPolicy{holderTTL, &g.load}, isFinal: isFinal}
	c, ok := transport.HedgedDialer[*gatewayConn]{
		Connect: dial.pingWithRetry,
		Discard: g.releaseConn,
		Stagger: addJitter(dial.policy.computeStagger()),
		OnError: func(err error) { cause = err },
		Supervise: func(ctx context.Context, start func(context.Context, string, transport.Attempt[*gatewayConn])) {
			for i := 0; len(balancers) > 0 && leasetime.Sleep(ctx, dial.policy.computeRedialDelay(i)) && !dial.hasDirectResponse.Load(); i++ {
				start(ctx, balancers[i%len(balancers)], dial.pingOnce)
			}
		},
	}.Dial(ctx, addrs)
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		g.evictConns(func(*gatewayConn) bool { return true })
	}
	if !ok && dial.isThrottled.Load() {
		return nil, errDialThrottled
	}
	if !ok {
		return nil, cause
	}
	g.addToPool(c)
	return c, nil
}

// gatewayDial is the state that the attempts of one hedged dial share.
type gatewayDial struct {
	*gatewayPool
	mode              pb.Mode
	policy            dialPolicy
	isFinal           func(error) bool
	pendingPingCount  atomic.Int32 // attempts that await their first response
	isThrottled       atomic.Bool  // an attempt ended before the dialThrottle let it start
	hasDirectResponse atomic.Bool  // an edge has responded at its advertised address
}

// connectWithinBudget waits until the dial budget allows a new connection.
func (d *gatewayDial) connectWithinBudget(ctx context.Context, addr string) (*gatewayConn, error) {
	if d.dialBudget.WaitN(ctx, d.policy.computeDialCost()) != nil {
		<-ctx.Done() // WaitN fails early if the wait would pass the deadline
		return nil, context.Cause(ctx)
	}
	return d.connect(addr)
}

// waitForThrottle returns false if ctx ends before c may start its handshake. A holder never waits.
func (d *gatewayDial) waitForThrottle(ctx context.Context, c *gatewayConn) bool {
	wasDelayed := false
	mayDial := d.policy.holderTTL > 0 || d.throttle.waitToDial(ctx, c.isIdle, func() { wasDelayed = true })
	if !mayDial && wasDelayed {
		d.isThrottled.Store(true)
	}
	return mayDial
}

// pingOnce is a transport.Attempt that reports no error.
func (d *gatewayDial) pingOnce(ctx context.Context, addr string, _ func(error)) (*gatewayConn, bool) {
	c, err := d.connectWithinBudget(ctx, addr)
	if err != nil {
		return nil, false
	}
	if !d.waitForThrottle(ctx, c) || d.ping(ctx, c, d.mode) != nil {
		d.releaseConn(c)
		return nil, false
	}
	return c, true
}

// pingWithRetry is a transport.Attempt that retries until d.isFinal accepts an error.
func (d *gatewayDial) pingWithRetry(ctx context.Context, addr string, reportError func(error)) (*gatewayConn, bool) {
	for d.pendingPingCount.Load() > 0 && d.load.isShortOfCPU() && leasetime.Sleep(ctx, minPingRetryDelay) {
		// The earlier attempt is slow because this process is.
	}
	c, err := d.acquireOrConnect(addr, func(addr string) (*gatewayConn, error) { return d.connectWithinBudget(ctx, addr) })
	if err != nil {
		reportError(err)
		return nil, false
	}
	if !d.waitForThrottle(ctx, c) {
		d.releaseConn(c)
		return nil, false
	}
	mayBeBalancer := slices.Contains(d.listPossibleBalancers(), addr)
	d.pendingPingCount.Add(1)
	err = d.ping(ctx, c, d.mode)
	d.pendingPingCount.Add(-1)
	if mayBeBalancer && d.mode == pb.Mode_MODE_UNSPECIFIED {
		c, err = d.redialImmediately(ctx, c, err)
	}
	for attempt := 0; err != nil; attempt, err = attempt+1, d.ping(ctx, c, d.mode) {
		if hasDeadlinePassed(ctx) {
			<-ctx.Done() // so that ctx.Err is non-nil when the caller checks it
		} else if !mayBeBalancer && c.GetState() == connectivity.Ready {
			d.hasDirectResponse.Store(true)
		}
		reportError(err)
		if ctx.Err() != nil || d.isFinal(err) || !leasetime.Sleep(ctx, addJitter(d.policy.computeRetryDelay(attempt))) {
			d.evictFailedConns()
			d.releaseConn(c)
			return nil, false
		}
	}
	return c, true
}

// evictFailedConns stops gRPC from redialing, in the background, addresses that nothing uses.
func (g *gatewayPool) evictFailedConns() {
	g.evictConns(func(c *gatewayConn) bool { return c.GetState() == connectivity.TransientFailure })
}

// redialImmediately replaces c, whose ping returned err, until a ping succeeds. It
// returns the last connection and its error.
func (g *gatewayPool) redialImmediately(ctx context.Context, c *gatewayConn, err error) (*gatewayConn, error) {
	for range maxImmediateRedials {
		if errs.GetCode(err) != pb.Code_UNAVAILABLE || hasDeadlinePassed(ctx) {
			break
		}
		next, connectErr := g.connect(c.addr)
		if connectErr != nil {
			break
		}
		g.releaseConn(c)
		c, err = next, g.ping(ctx, next, pb.Mode_MODE_UNSPECIFIED)
	}
	return c, err
}

// hasDeadlinePassed compares ctx's deadline with the clock, as gRPC does, without waiting for
// ctx's timer. A ping that fails on the deadline must not replace the gateway's last error.
func hasDeadlinePassed(ctx context.Context) bool {
	deadline, hasDeadline := ctx.Deadline()
	return ctx.Err() != nil || hasDeadline && !time.Now().Before(deadline)
}
