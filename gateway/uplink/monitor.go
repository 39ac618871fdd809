package uplink

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/doyen/doyen/proto/clusterid"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
)

const (
	// clusterQueryTimeout is the longest that an unresponsive core or gossip leader delays an edge's first
	// command to a cluster. A failover within a cluster never waits.
	clusterQueryTimeout = 750 * time.Millisecond
	// shareTimeout is how long an edge with no gossip leader rejects its first grants.
	shareTimeout      = 3 * time.Second
	sharePollInterval = 10 * time.Millisecond

	monitorRetryInterval = 500 * time.Millisecond
)

// verifyCluster queries every core address and the gossip leader for other clusters, before the
// first use of c's cluster. It returns an error if c must not be used.
func (u *Uplink) verifyCluster(c *memberConn) error {
	if u.cfg.Terms == nil || c.incarnation == u.clusterID {
		return nil
	}
	if u.clusterID != "" {
		u.cfg.Logger.Warn("the core leader has another cluster id", "old", u.clusterID, "new", c.incarnation)
	}
	u.clusterID, u.shareDeadline = c.incarnation, time.Now().Add(shareTimeout)
	ctx, cancel := context.WithTimeout(u.ctx, clusterQueryTimeout)
	defer cancel()
	var queries sync.WaitGroup
	route, _ := u.cfg.Route()
	for _, addr := range route {
		if addr != c.addr {
			queries.Go(func() {
				if leader := u.queryCoreTerm(ctx, addr); leader != "" && leader != c.addr && !slices.Contains(route, leader) {
					u.queryCoreTerm(ctx, leader)
				}
			})
		}
	}
	queries.Wait()
	u.cfg.PublishTerms()
	for !u.cfg.IsTermShared(clusterid.Key{ClusterID: c.incarnation, TermID: c.term.GetTermId()}) {
		if !leasetime.Sleep(ctx, sharePollInterval) {
			return u.checkLeader(c)
		}
	}
	u.shareDeadline = time.Time{}
	return u.checkLeader(c)
}

// queryCoreTerm records the term of the core at addr if it is leader, and otherwise returns its leader
// hint, if any.
func (u *Uplink) queryCoreTerm(ctx context.Context, addr string) (leader string) {
	c, err := u.connectMember(addr)
	if err != nil {
		return ""
	}
	defer c.close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	onHint := func(hint string) {
		leader = hint
		cancel()
	}
	if c.sendHandshake(ctx, onHint) == nil {
		u.newIdentityCheck(c) // records the term
	}
	return leader
}

// startMonitors keeps a stream to every core, so that a second leader is detected as soon as it is
// elected. A follower sends nothing on its stream.
func (u *Uplink) startMonitors() {
	route, _ := u.cfg.Route()
	for _, addr := range route {
		u.goroutines.Go(func() { u.monitorCore(u.ctx, addr, route) })
	}
	u.goroutines.Go(u.logIdentityChanges)
}

// monitorCore records the terms of the core at addr until ctx ends. Unless route
// is nil, it also monitors a leader outside route that the core returns as a leader hint.
func (u *Uplink) monitorCore(ctx context.Context, addr string, route []string) {
	var leaderMonitor sync.WaitGroup
	defer leaderMonitor.Wait()
	stopLeaderMonitor := func() {}
	monitorLeader := func(leader string) {
		stopLeaderMonitor()
		if route != nil && !slices.Contains(route, leader) {
			leaderCtx, cancel := context.WithCancel(ctx)
			stopLeaderMonitor = cancel
			leaderMonitor.Go(func() { u.monitorCore(leaderCtx, leader, nil) })
		}
	}
	c, err := u.connectMember(addr)
	if err != nil {
		return // discovery reports the malformed address
	}
	defer c.close()
	for leasetime.Sleep(ctx, monitorRetryInterval) {
		if upstream := u.getStream(); upstream.isConnectedTo(addr) {
			select {
			case <-upstream.ctx.Done():
			case <-ctx.Done():
			}
		} else if c.sendHandshake(ctx, monitorLeader) == nil {
			u.readTermReports(c)
			c.cancelStream()
		}
	}
}

// readTermReports returns when c's stream fails, or the upstream stream connects to the same core.
func (u *Uplink) readTermReports(c *memberConn) {
	k := u.newIdentityCheck(c)
	for call := uint64(1); !u.getStream().isConnectedTo(c.addr); call++ {
		if k.startProbe(call) && c.stream.Send(&pb.Commands{Commands: []*pb.Command{newProbe(call)}}) != nil {
			return
		}
		frame, err := c.stream.Recv()
		if err != nil {
			return
		}
		_ = k.observeFrame(frame) // this stream delivers no replies to callers
	}
}

func (s *upstreamStream) isConnectedTo(addr string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.addr == addr
}

// logIdentityChanges logs when the cluster identity check starts and stops blocking grants.
func (u *Uplink) logIdentityChanges() {
	for logged := ""; leasetime.Sleep(u.ctx, time.Second); {
		hasSeveralTerms, termsChanged := u.cfg.Terms.WatchTerms()
		err := u.CheckIdentity()
		if err != nil && err.Error() != logged {
			logged = err.Error()
			u.cfg.Logger.Error("grants are blocked", "cause", err)
		} else if err == nil && logged != "" && u.CheckReachable() == nil {
			logged = ""
			u.cfg.Logger.Info("grants are no longer blocked")
		}
		if logged == "" && !hasSeveralTerms {
			select {
			case <-termsChanged:
			case <-u.restrictions:
			case <-u.ctx.Done():
			}
		}
	}
}
