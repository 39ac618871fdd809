package transport

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

// useLoopbackDNS points net.DefaultResolver at a server that answers every A
// query with 127.0.0.1, with the response code in rcode.
func useLoopbackDNS(t *testing.T) (rcode *atomic.Int32) {
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	rcode, original := new(atomic.Int32), net.DefaultResolver
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "udp", socket.LocalAddr().String())
	}}
	t.Cleanup(func() {
		net.DefaultResolver = original
		_ = socket.Close()
	})
	go func() {
		for {
			message := make([]byte, 1500)
			_, from, err := socket.ReadFrom(message)
			if err != nil {
				return
			}
			nameEnd := 12
			for message[nameEnd] != 0 {
				nameEnd += 1 + int(message[nameEnd])
			}
			code := rcode.Load()
			message = message[:nameEnd+5]
			message[2], message[3], message[11] = 0x85, 0x80|byte(code), 0 // authoritative, with no additional records
			if code == 0 && message[nameEnd+2] == 1 {
				message[7] = 1
				message = slices.Concat(message, []byte{0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1})
			}
			_, _ = socket.WriteTo(message, from)
		}
	}()
	return rcode
}

func TestSystemDialUsesLastAddressWhileDNSFails(t *testing.T) {
	const serverFailure, nameError, refused = 2, 3, 5
	rcode := useLoopbackDNS(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	for _, code := range []int32{0, serverFailure, refused, 0} {
		rcode.Store(code)
		conn, err := System{}.Dial(t.Context(), "core.doyen.test.:"+port)
		if err != nil {
			t.Fatalf("Dial with response code %d: %v", code, err)
		}
		_ = conn.Close()
		if _, err := (System{}).Lookup(t.Context(), "core.doyen.test."); err != nil {
			t.Fatalf("Lookup with response code %d: %v", code, err)
		}
	}
	rcode.Store(nameError)
	if _, err := (System{}).Dial(t.Context(), "absent.doyen.test.:"+port); err == nil {
		t.Error("Dial succeeded for a name that does not exist")
	}
}

func TestResolverFallsBackOnlyWhenQueryFailsOrHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var queryCount atomic.Int32
		var answer atomic.Value
		r := newResolver(func(ctx context.Context, _ string) ([]netip.Addr, error) {
			queryCount.Add(1)
			switch answer.Load() {
			case "hang":
				<-ctx.Done()
				return nil, ctx.Err()
			case "not found":
				return nil, &net.DNSError{IsNotFound: true}
			}
			return []netip.Addr{netip.MustParseAddr(answer.Load().(string))}, nil
		})
		for _, step := range []struct {
			answer, expected string
			expectedDelay    time.Duration
			pause            time.Duration
		}{
			{"127.0.0.1", "127.0.0.1", 0, 0},
			{"hang", "127.0.0.1", staleFallbackDelay, 0},
			{"hang", "127.0.0.1", 0, lookupTimeout}, // shares the previous query
			{"127.0.0.2", "127.0.0.2", 0, 0},
			{"not found", "", 0, 0},
			{"hang", "", time.Second, lookupTimeout},
		} {
			answer.Store(step.answer)
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			startTime, actual := time.Now(), ""
			if addrs, err := r.lookupName(ctx, "core"); err == nil {
				actual = addrs[0].String()
			}
			cancel()
			if actual != step.expected || time.Since(startTime) != step.expectedDelay {
				t.Errorf("step %+v: got %q after %v", step, actual, time.Since(startTime))
			}
			time.Sleep(step.pause)
		}
		if queryCount.Load() != 5 {
			t.Errorf("%d queries, expected 5", queryCount.Load())
		}
	})
}

func TestDialSkipsUnresponsiveAndRefusingAddresses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newResolver(func(context.Context, string) ([]netip.Addr, error) {
			return []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("::1"), netip.MustParseAddr("127.0.0.3")}, nil
		})
		startTime := time.Now()
		_, err := r.dialAddress(t.Context(), "core:7400", func(ctx context.Context, addr string) (net.Conn, error) {
			switch addr {
			case "127.0.0.1:7400":
				<-ctx.Done()
				return nil, ctx.Err()
			case "[::1]:7400":
				return nil, syscall.ECONNREFUSED
			}
			conn, _ := net.Pipe()
			return conn, nil
		})
		if err != nil || time.Since(startTime) != dialStagger {
			t.Errorf("got error %v after %v, expected a connection after %v", err, time.Since(startTime), dialStagger)
		}
	})
}

type lookupCountingHost struct {
	System
	lookupCount *atomic.Int32
}

func (h lookupCountingHost) Lookup(context.Context, string) ([]netip.Addr, error) {
	h.lookupCount.Add(1)
	return nil, nil
}

func TestPrefetchResolvesEachNameOncePerInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host := lookupCountingHost{lookupCount: new(atomic.Int32)}
		ctx, cancel := context.WithTimeout(t.Context(), prefetchInterval*3/2)
		defer cancel()
		Endpoint{Host: host}.PrefetchNames(ctx, func() []string { return []string{"a:7400", "a:7401", "b:7400", "127.0.0.1:7400"} })
		if host.lookupCount.Load() != 4 {
			t.Errorf("%d lookups, expected 4", host.lookupCount.Load())
		}
	})
}
