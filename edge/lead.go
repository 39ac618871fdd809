package edge

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/doyen/doyen/edge/internal/leader"
	"github.com/doyen/doyen/edge/internal/membership"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

const (
	// leadGraceHeader is sent by `doyen lead` on WatchLead. Its value is --grace. A caller that sends
	// it keeps the stream open until its command has exited.
	leadGraceHeader = "doyen-lead-grace"

	// maxLeadGrace keeps Close within the 30s that service managers commonly allow.
	maxLeadGrace = 20 * time.Second

	// leadKillTimeout is the time allowed, after the grace period, for SIGKILL to take effect.
	leadKillTimeout = time.Second
)

var errStopping = errs.New(pb.Code_UNAVAILABLE, "the edge is stopping")

// LeadOption configures Lead.
type LeadOption func(*leadConfig)

type leadConfig struct {
	quorum  int
	role    string
	hasRole bool
}

func (c leadConfig) getLeadership(v membership.View) uint64 {
	if c.hasRole {
		return v.GetRoleLeadership(c.role, c.quorum)
	}
	return getJoinedLeadership(v, c.quorum)
}

// WithRole runs the work while this edge is the oldest up member with role, instead of while it is the
// doyen. role must be one of Config.Roles. Config.NoLead does not apply, and a change of doyen does not
// interrupt the work.
func WithRole(role string) LeadOption {
	return func(c *leadConfig) { c.role, c.hasRole = role, true }
}

// requireRole returns an error unless this edge has role. Without it, a caller would wait forever.
func requireRole(v membership.View, role string) error {
	if v.Self.Attributes.HasRole(role) {
		return nil
	}
	if err := limits.ValidateRole(role); err != nil {
		return err
	}
	return errs.New(pb.Code_INVALID, "the edge %q does not have the role %q, so it would never lead; its roles are %q", v.Self.Name, role, v.Self.Attributes.Roles())
}

// WithQuorum runs the work only while the doyen has recent heartbeat replies from n edges, itself
// included. It shortens split brain during a network partition, but does not prevent it.
func WithQuorum(n int) LeadOption { return func(c *leadConfig) { c.quorum = n } }

// getJoinedLeadership is leader.GetLeadership, but returns 0 until the edge has joined. An edge that
// has reached no seed may be isolated from a running cluster, and would duplicate its leader's work.
func getJoinedLeadership(v membership.View, quorum int) uint64 {
	if !v.Joined {
		return 0
	}
	return leader.GetLeadership(v, quorum)
}

// Lead calls work whenever this edge is the doyen, or with WithRole the oldest member of a role. work's
// context is canceled when the edge loses leadership. Leadership is not fenced: during a network
// partition each side has a leader, so use Lead for work that is safe to duplicate, and a lock otherwise.
//
// Lead returns nil when ctx ends, ErrClosed when the node closes, and work's result if work returns
// while the edge is still the leader.
func (n *Node) Lead(ctx context.Context, work func(context.Context) error, options ...LeadOption) error {
	var cfg leadConfig
	for _, option := range options {
		option(&cfg)
	}
	if v, _ := n.members.View(); cfg.hasRole {
		if err := requireRole(v, cfg.role); err != nil {
			return err
		}
	}
	if !n.leadCallsMu.TryRLock() {
		return ErrClosed
	}
	defer n.leadCallsMu.RUnlock()
	ctx, cancel := linkContext(ctx, n.leadCtx)
	defer cancel(nil)
	var result error
	leader.RunWhileActive(ctx, n.members.View, cfg.getLeadership, func(leadershipCtx context.Context) {
		if err := work(leadershipCtx); leadershipCtx.Err() == nil {
			result = err
			cancel(nil)
		}
	})
	if errors.Is(context.Cause(ctx), ErrClosed) {
		return ErrClosed
	}
	return result
}

// interceptWatchLead reports the end of leadership to each WatchLead stream when
// Close begins, and makes Close wait for the streams that sent leadGraceHeader.
func (n *Node) interceptWatchLead(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	if info.FullMethod != pb.Gateway_WatchLead_FullMethodName {
		return handle(server, stream)
	}
	ctx, cancel := linkContext(stream.Context(), n.leadCtx)
	defer cancel(nil)
	watch := &leadStream{ServerStream: stream, ctx: ctx}
	if grace := parseLeadGrace(ctx); grace > 0 && n.leadCallsMu.TryRLock() {
		// The handler cannot release leadCallsMu, because it blocks in Send if the caller stops reading.
		n.tasks.Go(func() {
			defer n.leadCallsMu.RUnlock()
			<-ctx.Done()
			if watch.elected.Load() {
				select {
				case <-stream.Context().Done():
				case <-time.After(grace + leadKillTimeout):
				}
			}
		})
	}
	err := handle(server, watch)
	if n.leadCtx.Err() == nil {
		return err
	}
	if watch.elected.Load() && stream.SendMsg(&pb.WatchLeadResponse{Role: watch.role}) == nil {
		<-stream.Context().Done() // The caller closes the stream, or the server stops.
	}
	return errStopping
}

// parseLeadGrace returns leadGraceHeader capped at maxLeadGrace, or 0 if it is absent or malformed.
func parseLeadGrace(ctx context.Context) time.Duration {
	values := metadata.ValueFromIncomingContext(ctx, leadGraceHeader)
	if len(values) == 0 {
		return 0
	}
	grace, _ := time.ParseDuration(values[0]) // grace is 0 on error.
	return min(grace, maxLeadGrace)
}

// leadStream is a WatchLead stream whose context ends when Close begins.
type leadStream struct {
	grpc.ServerStream
	ctx     context.Context
	elected atomic.Bool // a nonzero leadership id may have been sent to the caller
	role    string      // set with elected
}

func (s *leadStream) Context() context.Context { return s.ctx }

// SendMsg sets elected before it checks ctx, so that a caller that Close does not
// wait for never receives a nonzero leadership id.
func (s *leadStream) SendMsg(message any) error {
	if response, _ := message.(*pb.WatchLeadResponse); response.GetReign() != 0 {
		s.role = response.Role
		s.elected.Store(true)
	}
	if s.ctx.Err() != nil {
		return errStopping
	}
	return s.ServerStream.SendMsg(message)
}
