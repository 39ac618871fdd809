package simnet_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/integration/simnet"
)

const ipA, ipB, ipC = "10.0.0.1", "10.0.0.2", "10.0.0.3"

// fixture is a network of two hosts in a synctest bubble.
type fixture struct {
	*testing.T
	*simnet.Network
	a, b *simnet.Host
}

func runWithFixture(t *testing.T, test func(w fixture)) {
	synctest.Test(t, func(t *testing.T) {
		n := simnet.New(1)
		test(fixture{t, n, n.Host(ipA), n.Host(ipB)})
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// connect returns both ends of a new connection to a free port of server.
func (w fixture) connect(client, server *simnet.Host) (net.Conn, net.Conn) {
	l := must(server.Listen(server.IP() + ":0"))
	defer l.Close()
	c := must(client.Dial(w.Context(), l.Addr().String()))
	return c, must(l.Accept())
}

func (w fixture) expectError(err, expected error) {
	w.Helper()
	if !errors.Is(err, expected) {
		w.Fatalf("got error %v, expected %v", err, expected)
	}
}

func (w fixture) expectElapsed(start time.Time, expected time.Duration) {
	w.Helper()
	if actual := time.Since(start); actual != expected {
		w.Fatalf("took %v, expected %v", actual, expected)
	}
}

// readString reads once from c, with a deadline of one minute.
func readString(c net.Conn) (string, error) {
	_ = c.SetReadDeadline(time.Now().Add(time.Minute))
	b := make([]byte, 64)
	n, err := c.Read(b)
	return string(b[:n]), err
}

func (w fixture) expectRead(c net.Conn, expected string) {
	w.Helper()
	if actual, err := readString(c); actual != expected || err != nil {
		w.Fatalf("read %q, %v; expected %q", actual, err, expected)
	}
}

func (w fixture) expectReadError(c net.Conn, expected error) {
	w.Helper()
	_, err := readString(c)
	w.expectError(err, expected)
}

func writeString(c net.Conn, s string) { must(io.WriteString(c, s)) }

func TestConnUnderJitterAndLossPreservesByteOrder(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		c, s := w.connect(w.a, w.b)
		w.SetDefaultLink(simnet.Link{Delay: time.Millisecond, Jitter: 20 * time.Millisecond, Loss: 0.2})
		expected := make([]byte, 2<<20)
		must(rand.NewChaCha8([32]byte{}).Read(expected))
		go func() {
			defer c.Close()
			for rest := expected; len(rest) > 0; {
				n := min(len(rest), 1+int(rest[0])*50)
				rest = rest[must(c.Write(rest[:n])):]
			}
		}()
		if actual := must(io.ReadAll(s)); !bytes.Equal(actual, expected) {
			w.Fatalf("received %d bytes that differ from the %d sent", len(actual), len(expected))
		}
		if a, b := w.a.Traffic(), w.b.Traffic(); a != (simnet.Traffic{Sent: 2 << 20}) || b != (simnet.Traffic{Received: 2 << 20}) {
			w.Fatalf("counted %+v and %+v", a, b)
		}
	})
}

func TestConnReportsLocalAndRemoteAddresses(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		l := must(w.b.Listen(":80"))
		c := must(w.a.Dial(w.Context(), ipB+":80"))
		s := must(l.Accept())
		client := s.RemoteAddr().(*net.TCPAddr)
		if client.IP.String() != ipA || client.String() != c.LocalAddr().String() || s.LocalAddr().String() != ipB+":80" {
			w.Fatalf("server sees %v to %v, client is at %v", client, s.LocalAddr(), c.LocalAddr())
		}
	})
}

func TestWriteBlocksUntilThePeerReadsOrCloses(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		c, s := w.connect(w.a, w.b)
		start, payload := time.Now(), make([]byte, 1<<20)
		_ = c.SetWriteDeadline(start.Add(time.Second))
		n, err := c.Write(payload)
		w.expectError(err, os.ErrDeadlineExceeded)
		w.expectElapsed(start, time.Second)
		if n == 0 || n == len(payload) {
			w.Fatalf("wrote %d bytes, expected a part", n)
		}
		_ = c.SetWriteDeadline(time.Time{})
		time.AfterFunc(time.Second, func() { s.Close() })
		_, err = c.Write(payload)
		w.expectError(err, syscall.ECONNRESET)
	})
}

func TestConcurrentWritesDoNotInterleave(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		c, s := w.connect(w.a, w.b)
		const size = 1 << 20
		for i := range byte(4) {
			go func() { must(c.Write(bytes.Repeat([]byte{i}, size))) }()
		}
		actual := make([]byte, size)
		for range 4 {
			must(io.ReadFull(s, actual))
			if bytes.Count(actual, actual[:1]) != size {
				w.Fatal("the bytes of two writes are interleaved")
			}
		}
	})
}

func TestDeadlineOrCloseInterruptsABlockedRead(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		c, _ := w.connect(w.a, w.b)
		start := time.Now()
		time.AfterFunc(time.Second, func() { _ = c.SetDeadline(time.Now()) })
		w.expectReadError(c, os.ErrDeadlineExceeded)
		time.AfterFunc(time.Second, func() { c.Close() })
		w.expectReadError(c, net.ErrClosed)
		w.expectElapsed(start, 2*time.Second)
	})
}

func TestCloseSendsEOFAndFailsLaterWrites(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		c, s := w.connect(w.a, w.b)
		writeString(c, "bye")
		c.Close()
		w.expectRead(s, "bye")
		w.expectReadError(s, io.EOF)
		writeString(s, "draws a reset")
		_, err := s.Write([]byte("x"))
		w.expectError(err, syscall.EPIPE)
	})
}

func TestBindAndDialReturnKernelErrorCodes(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		l := must(w.b.Listen("127.0.0.1:80"))
		_, err := w.b.Listen("0.0.0.0:80")
		w.expectError(err, syscall.EADDRINUSE)
		_, err = w.b.Listen(ipA + ":81")
		w.expectError(err, syscall.EADDRNOTAVAIL)
		for _, addr := range []string{ipB + ":80", ipB + ":81", ipC + ":80", "127.0.0.1:80"} {
			_, err = w.a.Dial(w.Context(), addr)
			w.expectError(err, syscall.ECONNREFUSED)
		}
		unaccepted := must(w.b.Dial(w.Context(), "localhost:80"))
		l.Close()
		w.expectReadError(unaccepted, syscall.ECONNRESET)
		_, err = l.Accept()
		w.expectError(err, net.ErrClosed)
		must(w.b.Listen(":80"))
		must(w.b.ListenPacket(":80"))
		_, err = w.b.ListenPacket(":80")
		w.expectError(err, syscall.EADDRINUSE)
	})
}

func TestDialTriesEachAddressOfANameWhileDNSWorks(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		must(w.b.Listen(":80"))
		var dnsErr *net.DNSError
		if _, err := w.a.Dial(w.Context(), "seed:80"); !errors.As(err, &dnsErr) || !dnsErr.IsNotFound {
			w.Fatalf("unknown name: %v", err)
		}
		w.SetName("seed", ipC, ipB)
		if actual := must(w.a.Dial(w.Context(), "Seed:80")).RemoteAddr().String(); actual != ipB+":80" {
			w.Fatalf("reached %s", actual)
		}
		w.a.FailDNS(true)
		if _, err := w.a.Lookup(w.Context(), "seed"); !errors.As(err, &dnsErr) || !dnsErr.IsTemporary {
			w.Fatalf("broken DNS: %v", err)
		}
		must(w.a.Dial(w.Context(), ipB+":80"))
		must(w.b.Lookup(w.Context(), "seed"))
	})
}

func TestDialOnBlockedRouteWaitsForHealOrTimesOut(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		must(w.b.Listen(":80"))
		w.Block(ipB, ipA)
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		_, err := w.a.Dial(ctx, ipB+":80")
		w.expectError(err, context.DeadlineExceeded)
		_, err = w.a.Dial(w.Context(), ipB+":80")
		w.expectError(err, syscall.ETIMEDOUT)
		start := time.Now()
		time.AfterFunc(time.Minute, w.Heal)
		must(w.a.Dial(w.Context(), ipB+":80"))
		w.expectElapsed(start, time.Minute)
	})
}
