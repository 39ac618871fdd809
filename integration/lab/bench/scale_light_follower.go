//go:build linux

package main

import (
	"context"
	cryptorand "crypto/rand"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
)

// These are an edge's constants with the LAN profile.
const (
	heartbeatInterval  = 250 * time.Millisecond
	leaderTimeoutTicks = 5
	probeTimeout       = 3 * time.Second
	probeRoundInterval = time.Second
	searchStepInterval = 100 * time.Millisecond
	treeThreshold      = 1000
	relayCount         = 128
)

// lightFollower speaks an edge's side of the Peer service, with an edge's timeouts. It has no gossip and
// no server. A follower that an edge would relay opens its stream on the relay's connection, which is
// what the doyen sees of a relayed stream.
type lightFollower struct {
	pool *followerPool
	lightRoster
	route *publishedRoute // for the followers that this one relays
}

// route is a connection to the doyen, for as long as its owner's stream lasts.
type route struct {
	ctx       context.Context
	conn      *grpc.ClientConn
	edgeIndex int
	relayIDs  []string
}

// publishedRoute holds a relay's latest route.
type publishedRoute struct {
	mu      sync.Mutex
	route   route
	changed chan struct{}
}

func (p *publishedRoute) publish(r route) {
	p.mu.Lock()
	defer p.mu.Unlock()
	close(p.changed)
	p.route, p.changed = r, make(chan struct{})
}

// waitUntilLive stands for a Meet call to the relay, which returns when the relay has a doyen.
func (p *publishedRoute) waitUntilLive(ctx context.Context) (route, bool) {
	for {
		p.mu.Lock()
		r, changed := p.route, p.changed
		p.mu.Unlock()
		if r.ctx != nil && r.ctx.Err() == nil {
			return r, true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return r, false
		}
	}
}

// run follows the doyen and then its successors, until ctx ends. Like an edge, it joins directly, and
// moves to relay in a later probe round unless relay is nil. It calls onJoined once it is admitted.
func (f *lightFollower) run(ctx context.Context, relay *lightFollower, onJoined func()) {
	directCtx, stopDirect := context.WithCancel(ctx)
	defer stopDirect()
	for edgeIndex := 0; directCtx.Err() == nil; {
		r, isFound := f.findLeader(directCtx, edgeIndex)
		if !isFound {
			leasetime.Sleep(directCtx, searchStepInterval)
			continue
		}
		edgeIndex = r.edgeIndex
		f.followLeader(r, func(streamCtx context.Context) {
			onJoined()
			f.route.publish(route{streamCtx, r.conn, r.edgeIndex, []string{f.state.Self.Id}})
			if relay != nil {
				go func() {
					if f.pool.waitForTree(streamCtx) && leasetime.Sleep(streamCtx, rand.N(probeRoundInterval)) {
						stopDirect()
					}
				}()
			}
		})
		r.conn.Close()
	}
	for ctx.Err() == nil {
		if r, isLive := relay.route.waitUntilLive(ctx); isLive {
			f.followLeader(r, func(context.Context) { f.pool.recordRelayedStream(r.edgeIndex) })
			leasetime.Sleep(r.ctx, searchStepInterval) // It returns at once if the relay has lost the doyen.
		}
	}
}

// findLeader probes the edge at edgeIndex and its successor concurrently, on new connections.
func (f *lightFollower) findLeader(ctx context.Context, edgeIndex int) (found route, isFound bool) {
	probeCtx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	lastIndex := min(edgeIndex+1, len(f.pool.edges)-1)
	if f.state.Self.Age == 0 {
		lastIndex = edgeIndex
	}
	var probes sync.WaitGroup
	var first sync.Once
	for i := edgeIndex; i <= lastIndex; i++ {
		probes.Go(func() {
			conn, err := f.pool.endpoint.Connect(f.pool.edges[i], auth.Edge)
			f.pool.trial.requireNoError(err)
			isKept := false
			if f.waitUntilLeader(probeCtx, conn) {
				first.Do(func() { found, isFound, isKept = route{ctx: ctx, conn: conn, edgeIndex: i}, true, true })
				cancel()
			}
			if !isKept {
				conn.Close()
			}
		})
	}
	probes.Wait()
	return found, isFound
}

// waitUntilLeader calls Meet at each search step, until the callee is the doyen or a call fails.
func (f *lightFollower) waitUntilLeader(ctx context.Context, conn *grpc.ClientConn) bool {
	for {
		stream, err := pb.NewPeerClient(conn).Meet(ctx, &pb.MeetRequest{ElectionState: f.state})
		var response *pb.MeetResponse
		for err == nil && response.GetElectionState().GetDoyen() == nil {
			response, err = stream.Recv()
		}
		if err == nil && response.ElectionState.Doyen.Id == response.ElectionState.Self.GetId() {
			return true
		}
		if err != nil || !leasetime.Sleep(ctx, searchStepInterval) {
			return false
		}
	}
}

var errHeartbeatTimeout = errors.New("the heartbeat timed out")

// followLeader acknowledges heartbeats until the stream fails or times out. It calls onAdmitted at the
// first one, with a context that ends with the stream.
func (f *lightFollower) followLeader(r route, onAdmitted func(context.Context)) {
	ctx, cancel := context.WithCancelCause(r.ctx)
	defer cancel(nil)
	timeout := time.AfterFunc(leaderTimeoutTicks*heartbeatInterval, func() { cancel(errHeartbeatTimeout) })
	defer timeout.Stop()
	f.initialPages = nil
	stream, err := pb.NewPeerClient(r.conn).Follow(ctx)
	if err == nil {
		hello := &pb.FollowRequest_Hello{ElectionState: f.state, Digest: f.digest, AttributesDigest: f.attributesDigest, Relays: r.relayIDs, SupportsPacing: true}
		err = stream.Send(&pb.FollowRequest{Body: &pb.FollowRequest_Hello_{Hello: hello}})
	}
	for isAdmitted, skippedTicks := false, uint32(0); err == nil; {
		var response *pb.FollowResponse
		response, err = stream.Recv()
		heartbeat := response.GetBeat()
		if heartbeat != nil {
			skippedTicks = heartbeat.SkippedTicks
		} else if page := response.GetPage(); page != nil {
			f.recordPage(page)
		}
		timeout.Reset(time.Duration(leaderTimeoutTicks+skippedTicks)*heartbeatInterval + response.GetQueued().GetDelay().AsDuration())
		if heartbeat == nil {
			continue
		}
		report := &pb.FollowRequest_Report{Stamp: heartbeat.Stamp, Digest: f.digest, AttributesDigest: f.attributesDigest, ReachesCore: true}
		err = stream.Send(&pb.FollowRequest{Body: &pb.FollowRequest_Report_{Report: report}})
		if !isAdmitted {
			isAdmitted = true
			f.pool.trial.requireNoError(f.recordOwnEntry())
			defer f.pool.recordAdmission(r.edgeIndex)()
			onAdmitted(ctx)
		}
	}
	if r.ctx.Err() == nil { // Otherwise the follower is moving to its relay, or the relay's stream has ended.
		f.pool.recordStreamFailure()
	}
}

func newLightFollower(pool *followerPool, index int) *lightFollower {
	// Nothing listens at this address, whose port is reserved.
	addr := fmt.Sprintf("127.1.%d.%d:%s", index/250, 1+index%250, pool.unusedPort)
	self := &pb.Member{
		Id: strings.ToLower(cryptorand.Text()[:16]), Name: fmt.Sprint("light-", index), Status: pb.MemberStatus_MEMBER_STATUS_JOINING,
		Zone: fmt.Sprint("zone-", index%3), Gateway: addr, Gossip: addr,
		Roles: []string{"worker"}, Tags: map[string]string{"version": "1.0"}, AttributesVersion: 1,
	}
	state := &pb.ElectionState{Cluster: auth.DefaultCluster, Self: self, Lineage: self.Id}
	return &lightFollower{pool: pool, lightRoster: lightRoster{state: state}, route: &publishedRoute{changed: make(chan struct{})}}
}
