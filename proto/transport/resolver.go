package transport

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/doyen/doyen/proto/leasetime"
)

const (
	// lookupTimeout bounds a query, which may outlive the caller that started it.
	lookupTimeout = 30 * time.Second
	// staleFallbackDelay is how long a query may take before callers use the
	// previous result.
	staleFallbackDelay = 200 * time.Millisecond
	// dialStagger is the delay between attempts on a name's addresses (RFC 8305).
	dialStagger    = 250 * time.Millisecond
	maxCachedNames = 4096
)

var systemResolver = newResolver(func(ctx context.Context, name string) ([]netip.Addr, error) {
	return net.DefaultResolver.LookupNetIP(ctx, "ip", name)
})

// resolver queries DNS on every lookup, and falls back on a name's last result
// if the query fails or is slow. A reply that the name does not exist is not a
// failure: it deletes the result, because the address may have been reassigned.
type resolver struct {
	query func(ctx context.Context, name string) ([]netip.Addr, error)

	mu       sync.Mutex
	cache    map[string][]netip.Addr
	inFlight map[string]*lookupCall
}

// lookupCall is a query that concurrent lookups of a name share.
type lookupCall struct {
	startTime time.Time
	done      chan struct{} // closed once addrs and err are set
	addrs     []netip.Addr
	err       error
}

func newResolver(query func(context.Context, string) ([]netip.Addr, error)) *resolver {
	return &resolver{query: query, cache: map[string][]netip.Addr{}, inFlight: map[string]*lookupCall{}}
}

func (r *resolver) lookupName(ctx context.Context, name string) ([]netip.Addr, error) {
	r.mu.Lock()
	cached, call := r.cache[name], r.inFlight[name]
	if call == nil {
		call = &lookupCall{startTime: time.Now(), done: make(chan struct{})}
		r.inFlight[name] = call
		go r.runQuery(name, call)
	}
	r.mu.Unlock()
	var fallback <-chan time.Time
	if cached != nil {
		fallback = time.After(staleFallbackDelay - time.Since(call.startTime))
	}
	select {
	case <-call.done:
		return slices.Clone(call.addrs), call.err
	case <-fallback:
		return slices.Clone(cached), nil
	case <-ctx.Done():
		return nil, &net.DNSError{UnwrapErr: ctx.Err(), Err: ctx.Err().Error(), Name: name, IsTimeout: errors.Is(ctx.Err(), context.DeadlineExceeded)}
	}
}

func (r *resolver) runQuery(name string, call *lookupCall) {
	defer close(call.done)
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	call.addrs, call.err = r.query(ctx, name)

	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.inFlight, name)
	cached := r.cache[name]
	switch dnsErr, _ := errors.AsType[*net.DNSError](call.err); {
	case call.err == nil:
		if cached == nil && len(r.cache) >= maxCachedNames {
			for evicted := range r.cache {
				delete(r.cache, evicted)
				break
			}
		}
		r.cache[name] = call.addrs
	case dnsErr != nil && dnsErr.IsNotFound:
		delete(r.cache, name)
	case cached != nil:
		call.addrs, call.err = cached, nil
	}
}

// getHostName returns the DNS name in addr, or "" if it has none.
func getHostName(addr string) string {
	host, _, _ := net.SplitHostPort(addr)
	if _, err := netip.ParseAddr(host); err == nil || IsSocket(addr) {
		return ""
	}
	return host
}

func dialTCP(ctx context.Context, addr string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", addr)
}

// dialAddress starts an attempt on each of the host's addresses in order, when an earlier attempt fails or
// after dialStagger, and returns the first connection.
func (r *resolver) dialAddress(ctx context.Context, addr string, dial func(context.Context, string) (net.Conn, error)) (net.Conn, error) {
	name := getHostName(addr)
	if name == "" {
		return dial(ctx, addr)
	}
	ips, err := r.lookupName(ctx, name)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: "tcp", Err: err}
	}
	_, port, _ := net.SplitHostPort(addr)
	if len(ips) == 0 {
		return nil, &net.AddrError{Err: "no IP address", Addr: name}
	}
	var targets []string
	for _, ip := range ips {
		targets = append(targets, net.JoinHostPort(ip.Unmap().String(), port))
	}
	var firstError sync.Once // OnError would omit the error of an attempt that ctx cancels
	conn, ok := HedgedDialer[net.Conn]{
		Stagger: dialStagger,
		Discard: func(conn net.Conn) { _ = conn.Close() },
		Connect: func(ctx context.Context, target string, reportError func(error)) (net.Conn, bool) {
			conn, dialErr := dial(ctx, target)
			if dialErr != nil {
				firstError.Do(func() { err = dialErr })
				reportError(dialErr)
			}
			return conn, dialErr == nil
		},
	}.Dial(ctx, targets)
	if !ok {
		return nil, cmp.Or(err, ctx.Err())
	}
	return conn, nil
}

// prefetchInterval is how often PrefetchNames resolves each name.
const prefetchInterval = 30 * time.Second

// PrefetchNames resolves the host names in getAddrs until ctx ends, so that a
// standby server that has never been dialled is reachable during a DNS outage.
// It resolves a new name within a second.
func (e Endpoint) PrefetchNames(ctx context.Context, getAddrs func() []string) {
	var lookups sync.WaitGroup
	defer lookups.Wait()
	var lookupTimes map[string]time.Time
	const maxPollInterval = 8 * time.Second
	for pollInterval := time.Second; ; {
		previousTimes := lookupTimes
		lookupTimes = map[string]time.Time{}
		for _, addr := range getAddrs() {
			name := getHostName(addr)
			if _, isDuplicate := lookupTimes[name]; name == "" || isDuplicate {
				continue
			}
			lookupTimes[name] = previousTimes[name]
			if time.Since(lookupTimes[name]) >= prefetchInterval {
				lookupTimes[name] = time.Now()
				lookups.Go(func() { _, _ = e.GetHost().Lookup(ctx, name) }) // a dial reports the error
			}
		}
		if !leasetime.Sleep(ctx, pollInterval) {
			return
		}
		pollInterval = min(2*pollInterval, maxPollInterval)
	}
}
