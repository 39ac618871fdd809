package client

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/doyen/doyen/gateway/client/internal/session"
	"github.com/doyen/doyen/proto/batch"
	"github.com/doyen/doyen/proto/clusterid"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
)

const (
	// surveyTimeout is how long a survey waits for the other gateways. It waits half as long
	// for the current one before it dials them.
	surveyTimeout = 500 * time.Millisecond
	// A client repeats the survey at surveyInterval, and at blockedSurveyInterval
	// while its result blocks grants.
	surveyInterval        = 5 * time.Minute
	blockedSurveyInterval = time.Second
)

// surveyClusters records the core cluster of each configured gateway. Edges in separate gossip
// pools cannot compare their cluster ids, so the client must. It skips the gateways that the current
// one lists as live members of its pool, which saves a connection to each.
func (g *gatewayPool) surveyClusters(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer g.evictFailedConns()
	var pings sync.WaitGroup
	current := g.acquireConn()
	firstPingCtx, completeFirstPing := context.WithCancel(ctx)
	defer completeFirstPing()
	members := make(chan []string, 1)
	pings.Go(func() {
		members <- g.surveyGateway(ctx, current)
		completeFirstPing()
	})
	g.load.sleep(firstPingCtx, surveyTimeout/2, 2)
	g.throttle.waitToDial(firstPingCtx, func() bool { return true }, func() {})
	skippedAddrs := []string{current.addr}
	if len(members) > 0 {
		skippedAddrs = append(skippedAddrs, <-members...)
	}
	defer time.AfterFunc(surveyTimeout+g.load.getExtraDelay(), cancel).Stop()
	defer pings.Wait()
	for _, addr := range g.configuredAddrs {
		if slices.Contains(skippedAddrs, addr) || ctx.Err() != nil {
			continue
		}
		if c, err := g.acquireOrConnect(addr, g.connect); err == nil {
			pings.Go(func() { g.surveyGateway(ctx, c) })
		}
	}
}

// surveyGateway records the core cluster of c's gateway, and releases c. It returns members of that
// gateway's gossip pool, or nil if it recorded no cluster.
func (g *gatewayPool) surveyGateway(ctx context.Context, c *gatewayConn) []string {
	defer g.releaseConn(c)
	response, err := pb.NewGatewayClient(c).Ping(ctx, new(pb.PingRequest))
	if err != nil || response.Term == nil {
		return nil
	}
	g.terms.MergeReports(response.Term)
	g.recordPing(response)
	return response.Gateways
}

// checkClusterChange returns an error if a watch would resume in another cluster during a cluster
// id conflict. After a cluster replacement the watch resumes from the new cluster's snapshot.
func (g *gatewayPool) checkClusterChange(ctx context.Context, previous, next string) error {
	if previous == "" || previous == next {
		return nil
	}
	g.surveyClusters(ctx)
	if conflict, found := g.terms.FindConflict(); found {
		return conflict.ToError()
	}
	return nil
}

// monitorClusters repeats the survey until the client closes.
func (d *driver) monitorClusters() {
	ctx, pool := d.client.ctx, d.client.gateways
	for {
		select {
		case <-time.After(addJitter(surveyInterval)):
			if len(pool.configuredAddrs) > 1 {
				pool.surveyClusters(ctx)
			}
		case <-d.blockedGrants:
		case <-ctx.Done():
			return
		}
		for pool.terms.CheckLatest().Action != clusterid.Allow && leasetime.Sleep(ctx, blockedSurveyInterval) {
			pool.surveyClusters(ctx)
		}
	}
}

// checkCommand returns an error if the cluster identity check blocks the command c.
func (d *driver) checkCommand(c *pb.Command) error {
	if d.mode == pb.Mode_FENCED && clusterid.RequestsGrant(c) {
		if cause := d.client.gateways.terms.CheckLatest().Cause; cause != nil {
			batch.SendSignal(d.blockedGrants)
			return cause
		}
	}
	return nil
}

// checkFrame applies the cluster identity check to a frame's term. It ends the
// stream if the replies must not be used. It requires d.mu.
func (d *driver) checkFrame(now session.Time, s *stream, rpc *connectRPC, frame *pb.Replies) {
	if rpc.term == nil && frame.Term.GetClusterId() != "" {
		rpc.term = frame.Term
	}
	if rpc.term == nil || frame.Term == nil {
		return
	}
	terms := d.client.gateways.terms
	verdict := terms.ObserveReport(rpc.term, frame.Term)
	if !rpc.hasCommitted && slices.ContainsFunc(frame.Replies, func(reply *pb.Reply) bool { return reply.GetError() == nil }) {
		rpc.hasCommitted = true
		terms.RecordCommit(clusterid.GetKey(rpc.term), rpc.termsVersion)
		verdict = terms.ObserveReport(rpc.term, nil)
	}
	if verdict.Action != clusterid.Allow {
		batch.SendSignal(d.blockedGrants)
	}
	switch {
	case verdict.Action == clusterid.Disconnect:
		s.hasResponded = false // so the next stream goes to another gateway
		s.cancel(verdict.Cause)
	case verdict.Action == clusterid.VoidSessions:
		d.machine.VoidSession(now, verdict.Cause)
	}
}
