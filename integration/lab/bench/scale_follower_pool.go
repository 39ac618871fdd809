//go:build linux

package main

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/transport"
)

// maxConcurrentJoins bounds the followers that wait for their first admission.
const maxConcurrentJoins = 80

// followerPool is the state that the light followers share.
type followerPool struct {
	trial      *trial
	edges      []string // the gateways of the doyen and its successors, in order
	endpoint   transport.Endpoint
	unusedPort string
	isTree     chan struct{} // closed when the cluster is larger than treeThreshold

	mu                 sync.Mutex
	stats              []edgeStats // for each of edges
	streamFailureCount int
}

// edgeStats describes the light followers of one real edge.
type edgeStats struct {
	followerCount     int
	relayedCount      int // of all streams so far
	lastAdmissionTime time.Time
}

func newFollowerPool(t *trial, cluster *procs.Cluster) *followerPool {
	p := &followerPool{trial: t, isTree: make(chan struct{}), stats: make([]edgeStats, len(cluster.Edges))}
	for _, e := range cluster.Edges {
		p.edges = append(p.edges, e.Addr)
	}
	var err error
	p.endpoint.Credentials, err = auth.Load(cluster.GetCertsDirectory(auth.Edge), slog.Default())
	t.requireNoError(err)
	_, p.unusedPort, err = net.SplitHostPort(procs.ReserveAddr(t))
	t.requireNoError(err)
	return p
}

// startFollowers starts count followers, which run until the trial ends. It returns when all have been
// admitted, with the number that will move to a relay.
func (p *followerPool) startFollowers(count int) (relayedCount int) {
	startFollower := func(index int, relay *lightFollower) *lightFollower {
		f, joined := newLightFollower(p, index), make(chan struct{})
		p.trial.goroutines.Go(func() { f.run(p.trial.ctx, relay, sync.OnceFunc(func() { close(joined) })) })
		select {
		case <-joined:
		case <-p.trial.ctx.Done():
		}
		if len(p.edges)+index == treeThreshold {
			close(p.isTree)
		}
		return f
	}
	relays := make([]*lightFollower, min(count, relayCount-len(p.edges)))
	p.trial.runParallel(len(relays), maxConcurrentJoins, func(i int) { relays[i] = startFollower(i, nil) })
	p.trial.runParallel(count-len(relays), maxConcurrentJoins, func(i int) { startFollower(len(relays)+i, relays[rand.N(len(relays))]) })
	if len(p.edges)+count <= treeThreshold {
		return 0
	}
	return count - len(relays)
}

func (p *followerPool) waitForTree(ctx context.Context) bool {
	select {
	case <-p.isTree:
		return true
	case <-ctx.Done():
		return false
	}
}

// recordAdmission counts a follower of the edge at edgeIndex, until the result is called.
func (p *followerPool) recordAdmission(edgeIndex int) (recordDisconnection func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stats[edgeIndex].followerCount++
	p.stats[edgeIndex].lastAdmissionTime = time.Now()
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.stats[edgeIndex].followerCount--
	}
}

func (p *followerPool) recordRelayedStream(edgeIndex int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stats[edgeIndex].relayedCount++
}

func (p *followerPool) recordStreamFailure() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.streamFailureCount++
}

func (p *followerPool) getStats(edgeIndex int) (stats edgeStats, streamFailureCount int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats[edgeIndex], p.streamFailureCount
}
