package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"math"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/resource"
	"github.com/doyen/doyen/proto/retry"
	"github.com/doyen/doyen/proto/transport"
)

const (
	// maxRedials is the maximum number of times that one call is retried through a load balancer.
	maxRedials = 7
	// pingTimeout bounds a best-effort Ping call.
	pingTimeout = time.Second
)

// apiClient connects lazily, applies --timeout to each call, and retries a transient failure on the
// other configured servers. It is not safe for concurrent use.
type apiClient struct {
	pb.GatewayClient

	g       *globals
	cores   []string    // if not empty, calls go to these addresses instead of the gateways
	current *serverConn // the server that responded last, or nil
}

// serverConn is a connection to one server.
type serverConn struct {
	grpc.ClientConnInterface
	io.Closer
	addr string
}

func newAPIClient(g *globals) *apiClient {
	r := &apiClient{g: g}
	r.GatewayClient = pb.NewGatewayClient(r)
	return r
}

func (r *apiClient) disconnect() {
	if r.current != nil {
		_ = r.current.Close() // The connection has no session, so a Close error loses no state.
		r.current = nil
	}
}

// callWithFailover runs call until it succeeds or fails with a non-transient error. If every server
// fails, it returns the first error. client.Dial hedges connection attempts, but call is never
// hedged.
func (r *apiClient) callWithFailover(ctx context.Context, call func(grpc.ClientConnInterface) error) error {
	connect := r.dialCore
	untried, err := transport.ParseAddresses(r.cores)
	if err == nil && len(untried) == 0 {
		connect = r.dialGateway
		untried, err = transport.ParseGatewayAddresses(r.g.Gateway)
	}
	if err != nil {
		return usageErrorf("%v", err)
	}
	var firstErr error
	redialDeadline := time.Now().Add(2 * r.g.Timeout)
	for redialCount := 0; ; {
		if r.current == nil {
			r.current, err = connect(ctx, untried)
			if err != nil {
				return cmp.Or(firstErr, err)
			}
		}
		err = convertRPCError(call(r.current))
		if !errs.IsTransient(err) || ctx.Err() != nil {
			return err
		}
		firstErr = cmp.Or(firstErr, err)
		if redialCount < maxRedials && time.Now().Before(redialDeadline) && len(r.cores) == 0 && r.isBehindLoadBalancer(ctx) {
			redialCount++
		} else {
			untried = slices.DeleteFunc(untried, func(addr string) bool { return addr == r.current.addr })
		}
		r.disconnect()
		if len(untried) == 0 {
			return firstErr
		}
	}
}

// convertRPCError is errs.FromRPC, with the next step for a method that the server lacks.
func convertRPCError(err error) error {
	if status.Code(err) == codes.Unimplemented {
		return fmt.Errorf("%w; the server is older than this command, so upgrade the servers", errs.FromRPC(err))
	}
	return errs.FromRPC(err)
}

// isBehindLoadBalancer reports whether another connection to r.current.addr may reach another edge:
// the connected edge has peers, and advertises a different address.
func (r *apiClient) isBehindLoadBalancer(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, min(r.g.Timeout, pingTimeout))
	defer cancel()
	response, err := pb.NewGatewayClient(r.current).Ping(ctx, new(pb.PingRequest))
	return err == nil && !transport.IsSocket(r.current.addr) && len(response.Gateways) > 0 && response.Address != r.current.addr
}

// newRequestID returns an idempotency key. callWithFailover may send a mutation to several gateways,
// and the key prevents a delayed duplicate from reverting a later mutation.
func newRequestID() string { return rand.Text() }

// dialGateway connects to the first gateway in addrs that responds.
func (r *apiClient) dialGateway(ctx context.Context, addrs []string) (*serverConn, error) {
	overrides := *r.g
	overrides.Gateway = addrs
	c, err := overrides.dial(ctx, client.Config{})
	if err != nil {
		return nil, err
	}
	return &serverConn{failoverConn{c}, c, c.Gateway()}, nil
}

func (r *apiClient) dialCore(_ context.Context, addrs []string) (*serverConn, error) {
	conn, err := r.g.connectDirectly(addrs[0], auth.Core)
	if err != nil {
		return nil, err
	}
	return &serverConn{conn, conn, addrs[0]}, nil
}

// Invoke makes a unary call. While the servers are overloaded, it retries for up to --timeout.
func (r *apiClient) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	return retry.CallWithBackoff(ctx, r.g.Timeout, func() error {
		return r.callWithFailover(ctx, func(conn grpc.ClientConnInterface) error {
			ctx, cancel := context.WithTimeoutCause(ctx, r.g.Timeout, r.newTimeoutError())
			defer cancel()
			return preferContextCause(ctx, conn.Invoke(ctx, method, request, reply, options...))
		})
	})
}

// NewStream opens a stream, to which --timeout does not apply.
func (r *apiClient) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (stream grpc.ClientStream, err error) {
	err = r.callWithFailover(ctx, func(conn grpc.ClientConnInterface) (err error) {
		stream, err = conn.NewStream(ctx, desc, method, options...)
		return err
	})
	return stream, err
}

// newTimeoutError returns the error for a call that exceeded --timeout.
func (r *apiClient) newTimeoutError() error {
	return errs.New(pb.Code_OUTCOME_UNKNOWN, "no answer came from %s within %v, so the outcome is unknown; check `doyen status`, then repeat the command", r.current.addr, r.g.Timeout)
}

// preferContextCause returns ctx's cause instead of a non-nil err, if ctx is done.
func preferContextCause(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// resolveMode returns requested, or the mode of group if requested is unspecified.
func (r *apiClient) resolveMode(ctx context.Context, group string, requested pb.Mode) (pb.Mode, error) {
	if requested != pb.Mode_MODE_UNSPECIFIED {
		return requested, nil
	}
	emptyPage, err := r.ListWorkers(ctx, &pb.ListWorkersRequest{Group: group, From: math.MaxUint32})
	return emptyPage.GetMode(), err
}

// resolveResourceMode is resolveMode for a lock or a partition.
func (r *apiClient) resolveResourceMode(ctx context.Context, res string, requested pb.Mode) (pb.Mode, error) {
	if group, _, isPartition := resource.Split(res); isPartition {
		return r.resolveMode(ctx, group, requested)
	}
	return pb.Mode_FENCED, nil
}

// failoverConn sends each call to the SDK's current gateway.
type failoverConn struct{ sdk *client.Client }

func (a failoverConn) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	return a.sdk.Conn().Invoke(ctx, method, request, reply, options...)
}

func (a failoverConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	return a.sdk.Conn().NewStream(ctx, desc, method, options...)
}
