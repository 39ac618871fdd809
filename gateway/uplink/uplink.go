// Package uplink maintains an edge's streams to an authority: the core leader or the gossip
// leader. It discovers the authority, multiplexes local callers' commands onto them in
// batches, and routes the replies. For the core it also monitors every other member, and enforces
// package clusterid. It dials only through a transport.Endpoint. It is not stable API.
package uplink

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"

	"github.com/doyen/doyen/proto/budget"
	"github.com/doyen/doyen/proto/clusterid"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

// discoveryTimeout is how long callers wait for leader discovery before they get an error. It exceeds a
// typical election.
const discoveryTimeout = 2 * time.Second

var errClosed = errs.New(pb.Code_UNAVAILABLE, "the gateway is stopping; use another")

// Config configures an Uplink.
type Config struct {
	Mode pb.Mode
	// Route returns the authority's candidate addresses. The channel, which may be nil, closes when
	// they may have changed.
	Route    func() ([]string, <-chan struct{})
	Endpoint transport.Endpoint
	Logger   *slog.Logger
	Metrics  prometheus.Registerer // may be nil
	// OnReachability is called with the result of each leader discovery. It must not block, and may be
	// nil.
	OnReachability func(bool)
	// Terms holds the core leader terms known to this edge. Nil disables the cluster identity check,
	// as for the gossip leader.
	Terms *clusterid.Registry
	// IsTermShared reports whether Terms includes the other edges' reports, and the term of key has
	// been sent to them. It is required with Terms.
	IsTermShared func(key clusterid.Key) bool
	// PublishTerms sends Terms to the other edges without delay. It is required
	// with Terms, and must not block.
	PublishTerms func()
}

// Uplink is a reconnecting stream to one authority. It connects on first use.
type Uplink struct {
	cfg        Config
	ctx        context.Context
	cancel     context.CancelCauseFunc
	startOnce  sync.Once
	goroutines sync.WaitGroup

	commandBudget, replyBudget *budget.Budget
	restrictions               chan struct{} // receives while the stream's identity check blocks grants

	mu           sync.Mutex
	upstream     *upstreamStream // connected, or queueing commands until it connects
	discoveryErr error           // the last discovery's error; nil after a success

	// Only the run goroutine, and the discovery that it waits for, access these fields.
	leaderHints   []string  // leader addresses reported by members, which a stale Route may lack
	clusterID     string    // the cluster id of the last stream
	shareDeadline time.Time // until this time, grants wait for Config.IsTermShared
}

// New returns an uplink that has not yet connected.
func New(cfg Config) *Uplink {
	mode := strings.ToLower(cfg.Mode.String())
	u := &Uplink{
		cfg:           cfg,
		restrictions:  make(chan struct{}, 1),
		commandBudget: budget.New(mode+"_commands", commandBudgetBytes, cfg.Metrics),
		replyBudget:   budget.New(mode+"_replies", replyBudgetBytes, cfg.Metrics),
	}
	u.ctx, u.cancel = context.WithCancelCause(context.Background())
	u.upstream = u.newStream()
	return u
}

// Start connects in the background, before first use.
func (u *Uplink) Start() {
	u.startOnce.Do(func() {
		u.goroutines.Go(u.run)
		if u.cfg.Terms != nil {
			u.startMonitors()
		}
	})
}

// Close ends every substream, and waits for the uplink's goroutines.
func (u *Uplink) Close() {
	u.cancel(errClosed)
	u.startOnce.Do(func() {})
	u.goroutines.Wait()
}

// CheckReachable returns why the authority is unreachable, or nil.
func (u *Uplink) CheckReachable() error {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.discoveryErr
}

func (u *Uplink) getStream() *upstreamStream {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.upstream
}

func (u *Uplink) acquireStream() (*upstreamStream, error) {
	u.Start()
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.ctx.Err() != nil {
		return nil, errClosed
	}
	return u.upstream, u.discoveryErr
}

// WaitForConn waits for a connection to the authority. The returned context ends when ctx ends or the
// connection is lost. The caller must call cancel.
func (u *Uplink) WaitForConn(ctx context.Context) (_ *grpc.ClientConn, _ context.Context, cancel func(), _ error) {
	upstream, err := u.acquireStream()
	if err != nil {
		return nil, nil, nil, err
	}
	ctx, cancelWithCause := context.WithCancelCause(ctx)
	stop := context.AfterFunc(upstream.ctx, func() { cancelWithCause(context.Cause(upstream.ctx)) })
	cancel = func() { stop(); cancelWithCause(nil) }
	select {
	case <-upstream.connected:
		return upstream.conn, ctx, cancel, nil
	case <-ctx.Done():
		defer cancel()
		return nil, nil, nil, context.Cause(ctx)
	}
}

func (u *Uplink) run() {
	var next *memberConn
	for upstream := u.upstream; u.ctx.Err() == nil; {
		var err error
		if next == nil {
			ctx, cancel := context.WithTimeout(u.ctx, discoveryTimeout)
			next, err = u.discoverLeader(ctx, "")
			cancel()
		}
		u.setDiscoveryError(err)
		if err == nil {
			if u.verifyCluster(next) != nil {
				next.close()
				next = nil
				continue // the queued commands wait for the next discovery
			}
			next, err = u.runStream(upstream, next)
		}
		old := upstream
		upstream = u.newStream()
		u.mu.Lock()
		u.upstream = upstream
		u.mu.Unlock()
		old.close(err)
	}
	next.close()
}

func (u *Uplink) setDiscoveryError(err error) {
	u.mu.Lock()
	previousErr := u.discoveryErr
	u.discoveryErr = err
	u.mu.Unlock()
	if u.ctx.Err() != nil {
		return
	}
	if previousErr == nil && err != nil {
		u.cfg.Logger.Warn("lost connection to "+u.getAuthorityName(), "cause", err)
	} else if previousErr != nil && err == nil {
		u.cfg.Logger.Info("reconnected to " + u.getAuthorityName())
	}
	if u.cfg.OnReachability != nil {
		u.cfg.OnReachability(err == nil)
	}
}

func (u *Uplink) getAuthorityName() string {
	if u.cfg.Mode == pb.Mode_TOLERANT {
		return "the doyen"
	}
	return "the core leader"
}
