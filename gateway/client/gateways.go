package client

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/clusterid"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

const (
	// The gateway list's refresh interval doubles from minRefreshInterval to maxRefreshInterval.
	minRefreshInterval = 500 * time.Millisecond
	maxRefreshInterval = 10 * time.Second
	// idleConnTimeout is how long the pool keeps a connection that nothing uses.
	idleConnTimeout = 10 * time.Second
)

// clientConn is a *grpc.ClientConn or a localConn.
type clientConn interface {
	grpc.ClientConnInterface
	GetState() connectivity.State
	Close() error
}

// localConn is Config.LocalGateway, which has no connection to establish or close.
type localConn struct{ grpc.ClientConnInterface }

func (localConn) GetState() connectivity.State { return connectivity.Ready }
func (localConn) Close() error                 { return nil }

// gatewayConn is a reference-counted connection to one gateway.
type gatewayConn struct {
	clientConn
	addr string

	// Guarded by gatewayPool.mu.
	refCount    int
	lastUseTime time.Time
}

// isIdle reports whether the next call on c starts a handshake.
func (c *gatewayConn) isIdle() bool { return c.GetState() == connectivity.Idle }

// gatewayPool tracks the gateway addresses, the current connection, and a reusable connection to each
// recently dialed address.
type gatewayPool struct {
	endpoint        transport.Endpoint
	configuredAddrs []string
	localGateway    grpc.ClientConnInterface // if non-nil, serves configuredAddrs[0]
	terms           *clusterid.Registry
	dialBudget      *rate.Limiter
	load            loadEstimate
	throttle        dialThrottle

	ctx        context.Context // bounds runRefreshLoop, which starts on first use
	cancel     context.CancelFunc
	startOnce  sync.Once
	goroutines sync.WaitGroup

	mu              sync.Mutex
	pooledConns     map[string]*gatewayConn // by address; each entry holds a reference
	discoveredAddrs []string
	directAddrs     []string     // configured addresses that an edge advertises, so not load balancers
	currentConn     *gatewayConn // the connection that last responded to a refresh
}

func newGatewayPool(endpoint transport.Endpoint, configured []string, localGateway grpc.ClientConnInterface) (*gatewayPool, error) {
	g := &gatewayPool{
		endpoint: endpoint, configuredAddrs: configured, terms: clusterid.NewRegistry(endpoint.GetHost().Uptime),
		dialBudget: rate.NewLimiter(dialBudgetPerSecond, dialBudgetBurst), pooledConns: map[string]*gatewayConn{}, localGateway: localGateway,
	}
	g.throttle = newDialThrottle(endpoint.Credentials != nil, &g.load)
	initialConn, err := g.connect(configured[0])
	if err != nil {
		return nil, err
	}
	g.currentConn = initialConn
	g.addToPool(initialConn)
	g.ctx, g.cancel = context.WithCancel(context.Background())
	return g, nil
}

func (g *gatewayPool) connect(addr string) (*gatewayConn, error) {
	if g.localGateway != nil && addr == g.configuredAddrs[0] {
		return &gatewayConn{clientConn: localConn{g.localGateway}, addr: addr, refCount: 1}, nil
	}
	cc, err := g.endpoint.Connect(addr, auth.Edge)
	if err != nil {
		return nil, errs.New(pb.Code_INVALID, "%v", err)
	}
	return &gatewayConn{clientConn: cc, addr: addr, refCount: 1}, nil
}

// acquirePooledConn returns the pool's connection to addr, or nil if there is none that may work. A
// connection that is still in its handshake is reused, so that a slow gateway's work is not repeated.
func (g *gatewayPool) acquirePooledConn(addr string) *gatewayConn {
	g.mu.Lock()
	defer g.mu.Unlock()
	c := g.pooledConns[addr]
	if c == nil || c.GetState() == connectivity.TransientFailure {
		return nil
	}
	c.refCount++
	return c
}

// acquireOrConnect returns the pool's connection to addr, or else pools and returns the result of connect.
func (g *gatewayPool) acquireOrConnect(addr string, connect func(addr string) (*gatewayConn, error)) (*gatewayConn, error) {
	if c := g.acquirePooledConn(addr); c != nil {
		return c, nil
	}
	c, err := connect(addr)
	if err == nil {
		g.addToPool(c)
	}
	return c, err
}

// addToPool replaces the pool's connection to c's address.
func (g *gatewayPool) addToPool(c *gatewayConn) {
	g.mu.Lock()
	old := g.pooledConns[c.addr]
	g.pooledConns[c.addr], c.lastUseTime = c, time.Now()
	c.refCount++
	g.mu.Unlock()
	if old != nil {
		g.releaseConn(old)
	}
}

// evictConns removes each pooled connection that matches. matches runs with g.mu held.
func (g *gatewayPool) evictConns(matches func(*gatewayConn) bool) {
	var evicted []*gatewayConn
	g.mu.Lock()
	for addr, c := range g.pooledConns {
		if matches(c) {
			evicted = append(evicted, c)
			delete(g.pooledConns, addr)
		}
	}
	g.mu.Unlock()
	for _, c := range evicted {
		g.releaseConn(c)
	}
}

// switchGateway switches to the first gateway that responds, and fails as soon as all have failed.
func (g *gatewayPool) switchGateway(ctx context.Context, timeout time.Duration, failedAddr string) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	next, err := g.dialHedged(ctx, pb.Mode_MODE_UNSPECIFIED, failedAddr, 0, func(error) bool { return true })
	if err != nil {
		return err
	}
	g.mu.Lock()
	old := g.currentConn
	g.currentConn = next
	g.mu.Unlock()
	g.releaseConn(old)
	return nil
}

// replaceFailedConn makes next the current connection if failed is, so that the refresh loop does not
// repeat the search.
func (g *gatewayPool) replaceFailedConn(failed, next *gatewayConn) {
	g.mu.Lock()
	isCurrent := g.currentConn == failed
	if isCurrent {
		g.currentConn = next
		next.refCount++
	}
	g.mu.Unlock()
	if isCurrent {
		g.releaseConn(failed)
	}
}

// acquireConn returns the current connection, with its reference count incremented.
func (g *gatewayPool) acquireConn() *gatewayConn {
	g.startOnce.Do(func() {
		g.goroutines.Go(g.runRefreshLoop)
		g.goroutines.Go(func() { g.endpoint.PrefetchNames(g.ctx, g.listFailoverAddresses) })
	})
	g.mu.Lock()
	defer g.mu.Unlock()
	g.currentConn.refCount++
	return g.currentConn
}

// listFailoverAddresses returns the first maxCount gateway addresses, whose names must already be
// resolved if the current gateway fails during a DNS outage.
func (g *gatewayPool) listFailoverAddresses() []string {
	const maxCount = 8
	g.mu.Lock()
	defer g.mu.Unlock()
	addrs := slices.Concat(g.configuredAddrs, g.discoveredAddrs)
	return addrs[:min(len(addrs), maxCount)]
}

func (g *gatewayPool) getCurrentConn() *gatewayConn {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.currentConn
}

func (g *gatewayPool) releaseConn(c *gatewayConn) {
	g.mu.Lock()
	c.refCount--
	c.lastUseTime = time.Now()
	isLastReference := c.refCount == 0
	g.mu.Unlock()
	if isLastReference {
		_ = c.Close() // Close fails only if c is already closed
	}
}

func (g *gatewayPool) close() {
	g.cancel()
	g.startOnce.Do(func() {})
	g.goroutines.Wait()
	g.releaseConn(g.getCurrentConn())
	g.evictConns(func(*gatewayConn) bool { return true })
}

// listCandidates lists the configured gateways, then the discovered ones, then failedAddr.
func (g *gatewayPool) listCandidates(failedAddr string) (addrs []string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, addr := range slices.Concat(g.configuredAddrs, g.discoveredAddrs) {
		if addr != failedAddr && !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	if failedAddr != "" {
		addrs = append(addrs, failedAddr)
	}
	return addrs
}

func (g *gatewayPool) ping(ctx context.Context, c *gatewayConn, mode pb.Mode) error {
	response, err := pb.NewGatewayClient(c).Ping(ctx, &pb.PingRequest{Mode: mode})
	if err != nil {
		e := *errs.FromError(err)
		if e.Code == pb.Code_OUTCOME_UNKNOWN {
			e.Code = pb.Code_UNAVAILABLE
		}
		e.Message = "gateway " + c.addr + ": " + e.Message
		if e.Code == pb.Code_UNAVAILABLE && mode == pb.Mode_MODE_UNSPECIFIED {
			e.Message = "cannot reach " + e.Message + "; check that an edge is running there (`doyen dev` starts one)"
			if transport.IsSocket(c.addr) {
				e.Message += ", and that this user is in the socket's group"
			}
		}
		return &e
	}
	if response.Term != nil && mode != pb.Mode_TOLERANT {
		if verdict := g.terms.ObserveReport(response.Term, response.Term); verdict.Action == clusterid.Disconnect && mode == pb.Mode_FENCED {
			return verdict.Cause
		}
	}
	g.recordPing(response)
	return nil
}

// recordPing records the gateways and the load that response reports.
func (g *gatewayPool) recordPing(response *pb.PingResponse) {
	g.load.recordGatewayHint(response.ExtraHedgeMillis)
	g.mu.Lock()
	defer g.mu.Unlock()
	if discovered, err := transport.ParseAddresses(response.Gateways); err == nil && len(discovered) > 0 {
		g.discoveredAddrs = discovered
	}
	for _, addr := range g.configuredAddrs {
		if (addr == response.Address || slices.Contains(response.Gateways, addr)) && !slices.Contains(g.directAddrs, addr) {
			g.directAddrs = append(g.directAddrs, addr)
		}
	}
}

// listPossibleBalancers lists the configured TCP addresses that no edge is known to advertise.
func (g *gatewayPool) listPossibleBalancers() []string {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(g.configuredAddrs), func(addr string) bool { return transport.IsSocket(addr) || slices.Contains(g.directAddrs, addr) })
}

// runRefreshLoop updates the gateway list periodically, so that a client keeps working after all its
// configured edges are removed. It does so less often under load.
func (g *gatewayPool) runRefreshLoop() {
	for interval := minRefreshInterval; g.load.sleep(g.ctx, addJitter(interval), 10); interval = min(2*interval, maxRefreshInterval) {
		g.evictConns(func(c *gatewayConn) bool { return c.refCount == 1 && time.Since(c.lastUseTime) >= idleConnTimeout })
		current := g.getCurrentConn()
		ctx, cancel := context.WithTimeout(g.ctx, hedgedDialTimeout)
		if g.ping(ctx, current, pb.Mode_MODE_UNSPECIFIED) != nil {
			_ = g.switchGateway(g.ctx, hedgedDialTimeout, current.addr) // the next iteration retries
		}
		cancel()
	}
}
