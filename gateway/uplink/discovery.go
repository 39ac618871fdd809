package uplink

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"

	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/transport"
)

const (
	probeRetryInterval = 50 * time.Millisecond
	maxLeaderHints     = 5
)

// memberConn is a connection to one member, and its Submit stream.
type memberConn struct {
	addr         string
	incarnation  string
	term         *pb.TermReport // from the first frame; nil from the gossip leader or a core of an earlier release
	conn         *grpc.ClientConn
	stream       pb.Authority_SubmitClient
	cancelStream context.CancelFunc
}

func (u *Uplink) connectMember(addr string) (*memberConn, error) {
	role := auth.Core
	if u.cfg.Mode == pb.Mode_TOLERANT {
		role = auth.Edge
	}
	conn, err := u.cfg.Endpoint.Connect(addr, role)
	return &memberConn{addr: addr, conn: conn}, err
}

func (c *memberConn) close() {
	if c != nil {
		_ = c.conn.Close() // closing conn also ends the stream
	}
}

// discoverLeader opens a stream to every candidate except excludedAddr concurrently, and returns
// the first that responds as leader. A follower keeps its stream open and sends a frame if it wins
// an election, so no polling is needed, and an unresponsive member adds no delay.
func (u *Uplink) discoverLeader(ctx context.Context, excludedAddr string) (*memberConn, error) {
	cause := errors.New("no member responded as leader")
	c, ok := transport.HedgedDialer[*memberConn]{
		Discard: (*memberConn).close,
		OnError: func(err error) { cause = err },
		Supervise: func(ctx context.Context, start func(context.Context, string, transport.Attempt[*memberConn])) {
			u.trackCandidates(ctx, excludedAddr, start)
		},
	}.Dial(ctx, nil)
	if !ok {
		return nil, errs.New(pb.Code_UNAVAILABLE, "the gateway cannot reach %s (%v); check the cluster's status", u.getAuthorityName(), cause).WithCause(pb.Cause_CAUSE_AUTHORITY_UNREACHABLE)
	}
	return c, nil
}

// trackCandidates keeps one attempt running for each address in Config.Route and
// each leader hint, except excludedAddr, until ctx ends.
func (u *Uplink) trackCandidates(ctx context.Context, excludedAddr string, start func(context.Context, string, transport.Attempt[*memberConn])) {
	hints := make(chan string)
	attempt := func(ctx context.Context, addr string, reportError func(error)) (*memberConn, bool) {
		return u.probeCandidate(ctx, addr, reportError, func(leader string) {
			select {
			case hints <- leader:
			case <-ctx.Done():
			}
		})
	}
	cancels := map[string]context.CancelFunc{}
	for {
		route, changed := u.cfg.Route()
		route = slices.Concat(route, u.leaderHints)
		for addr, cancel := range cancels {
			if !slices.Contains(route, addr) {
				cancel()
				delete(cancels, addr)
			}
		}
		for _, addr := range route {
			if addr != excludedAddr && cancels[addr] == nil {
				attemptCtx, cancel := context.WithCancel(ctx)
				cancels[addr] = cancel
				start(attemptCtx, addr, attempt)
			}
		}
		select {
		case leader := <-hints:
			if !slices.Contains(route, leader) {
				u.leaderHints = append(u.leaderHints[max(0, len(u.leaderHints)+1-maxLeaderHints):], leader)
			}
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// probeCandidate retries addr until it is leader or ctx ends. It opens a new
// connection, because a broken connection may be the reason for the search.
func (u *Uplink) probeCandidate(ctx context.Context, addr string, reportError func(error), onHint func(leader string)) (*memberConn, bool) {
	c, err := u.connectMember(addr)
	if err != nil {
		reportError(err)
		return nil, false
	}
	// The selected stream must outlive the search, so it uses u.ctx and not ctx.
	cancelClose := context.AfterFunc(ctx, c.close)
	for {
		retryInterval := probeRetryInterval
		err := c.sendHandshake(u.ctx, onHint)
		if err == nil {
			err, retryInterval = u.checkLeader(c), monitorRetryInterval
		}
		if err == nil {
			if cancelClose() {
				return c, true
			}
			break
		}
		c.cancelStream()
		reportError(fmt.Errorf("%s: %w", addr, errs.FromRPC(err)))
		if !leasetime.Sleep(ctx, retryInterval) {
			break
		}
	}
	c.close() // AfterFunc's call may not have finished
	return nil, false
}

// sendHandshake opens the stream and waits until the member is leader. It passes leader hints to onHint.
func (c *memberConn) sendHandshake(ctx context.Context, onHint func(leader string)) (err error) {
	ctx, c.cancelStream = context.WithCancel(ctx)
	defer func() {
		if err != nil {
			c.cancelStream()
		}
	}()
	c.incarnation = ""
	c.stream, err = pb.NewAuthorityClient(c.conn).Submit(ctx)
	if err != nil {
		return err
	}
	context.AfterFunc(c.stream.Context(), c.cancelStream) // releases ctx when the connection closes
	for {
		frame, err := c.stream.Recv()
		if err != nil {
			return err
		}
		c.incarnation = frame.Incarnation
		if c.incarnation != "" {
			c.term = frame.Term
			return nil
		}
		if frame.Leader != "" {
			onHint(frame.Leader)
		}
	}
}
