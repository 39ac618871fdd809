package simnet_test

import (
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/doyen/doyen/integration/simnet"
)

func sendPacket(from net.PacketConn, to string) {
	must(from.WriteTo([]byte("ping"), net.UDPAddrFromAddrPort(netip.MustParseAddrPort(to))))
}

// drainPackets counts the packets received until a read times out after one second.
func drainPackets(c net.PacketConn) (count int) {
	for ; ; count++ {
		_ = c.SetReadDeadline(time.Now().Add(time.Second))
		if _, _, err := c.ReadFrom(make([]byte, 8)); err != nil {
			return count
		}
	}
}

func (w fixture) expectPackets(c net.PacketConn, expected int) {
	w.Helper()
	if actual := drainPackets(c); actual != expected {
		w.Fatalf("%d packets arrived, expected %d", actual, expected)
	}
}

func TestBlockedRouteDelaysStreamsAndDropsPackets(t *testing.T) {
	for name, test := range map[string]struct {
		cut             func(w fixture)
		isBidirectional bool
	}{
		"one way": {func(w fixture) { w.Block(ipA, ipB) }, false},
		"split":   {func(w fixture) { w.Partition([]string{ipB}, []string{ipC, ipA}) }, true},
		"isolate": {func(w fixture) { w.Isolate(ipB) }, true},
		"port":    {func(w fixture) { w.BlockPort(ipA, ipB, 80) }, true},
	} {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, func(w fixture) {
				l := must(w.b.Listen(":80"))
				c, s := must(w.a.Dial(w.Context(), ipB+":80")), must(l.Accept())
				from, to := must(w.a.ListenPacket(":0")), must(w.b.ListenPacket(":80"))
				test.cut(w)
				writeString(c, "out")
				writeString(s, "back")
				sendPacket(from, ipB+":80")
				w.expectReadError(s, os.ErrDeadlineExceeded)
				if test.isBidirectional {
					w.expectReadError(c, os.ErrDeadlineExceeded)
				} else {
					w.expectRead(c, "back")
				}
				w.Heal()
				w.expectRead(s, "out")
				w.expectPackets(to, 0)
				sendPacket(from, ipB+":80")
				w.expectPackets(to, 1)
			})
		})
	}
}

func TestBlockedRouteDoesNotAffectOtherPortsOrHosts(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		w.BlockPort(ipA, ipB, 80)
		w.Isolate(ipC)
		w.Block(ipA, ipB)
		w.Unblock(ipA, ipB)
		for _, pair := range [][2]*simnet.Host{{w.a, w.b}, {w.Host(ipC), w.Host(ipC)}} {
			c, s := w.connect(pair[0], pair[1])
			writeString(c, "hi")
			w.expectRead(s, "hi")
		}
	})
}

func TestLinkDelaysOneWay(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		w.SetLink(ipA, ipB, simnet.Link{Delay: time.Second})
		start := time.Now()
		c, s := w.connect(w.a, w.b)
		writeString(s, "back")
		w.expectRead(c, "back")
		w.expectElapsed(start, time.Second)
		writeString(c, "out")
		w.expectRead(s, "out")
		w.ClearLinks()
		writeString(c, "quick")
		w.expectRead(s, "quick")
		w.expectElapsed(start, 2*time.Second)
	})
}

func TestLossDropsPacketsAndDelaysStreams(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		c, s := w.connect(w.a, w.b)
		from, to := must(w.a.ListenPacket(":0")), must(w.b.ListenPacket(":80"))
		w.SetDefaultLink(simnet.Link{Delay: time.Millisecond, Loss: 0.3})
		for range 1000 {
			sendPacket(from, ipB+":80")
		}
		if actual := drainPackets(to); actual < 650 || actual > 750 {
			w.Fatalf("%d of 1000 packets survived 30%% loss", actual)
		}
		start := time.Now()
		for range 20 {
			writeString(c, "x")
			w.expectRead(s, "x")
		}
		if elapsed := time.Since(start); elapsed < 200*time.Millisecond {
			w.Fatalf("20 writes took %v, too little for any retransmission", elapsed)
		}
	})
}

func TestPacketsCarrySourceAddressAndNeverBlockSender(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		from, to := must(w.a.ListenPacket(":70")), must(w.b.ListenPacket(ipB+":80"))
		for range 5000 {
			sendPacket(from, ipB+":80")
		}
		if _, addr, err := to.ReadFrom(nil); err != nil || addr.(*net.UDPAddr).String() != ipA+":70" {
			w.Fatalf("packet from %v, %v", addr, err)
		}
		w.expectPackets(to, 1023)
	})
}

func TestCrashResetsPeersAndFreesTheAddress(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		c, s := w.connect(w.a, w.b)
		l, socket := must(w.b.Listen(":80")), must(w.b.ListenPacket(":80"))
		w.Isolate(ipB)
		w.b.Crash()
		w.expectReadError(c, os.ErrDeadlineExceeded)
		w.Heal()
		w.expectReadError(c, syscall.ECONNRESET)
		w.expectReadError(s, net.ErrClosed)
		_, err := l.Accept()
		w.expectError(err, net.ErrClosed)
		_, _, err = socket.ReadFrom(nil)
		w.expectError(err, net.ErrClosed)

		must(w.Host(ipB).Listen(":80"))
		l.Close()
		must(w.a.Dial(w.Context(), ipB+":80"))
		_, err = w.b.Dial(w.Context(), ipB+":80")
		w.expectError(err, syscall.ENETDOWN)
		_, err = w.b.Listen(":81")
		w.expectError(err, syscall.ENETDOWN)
	})
}

func TestPauseBlocksInboundAndOutboundTraffic(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		c, s := w.connect(w.a, w.b)
		from, to := must(w.a.ListenPacket(":80")), must(w.b.ListenPacket(":80"))
		writeString(c, "in")
		w.b.Pause()
		writeString(s, "out")
		sendPacket(from, ipB+":80")
		sendPacket(to, ipA+":80")
		w.expectReadError(s, os.ErrDeadlineExceeded)
		w.expectReadError(c, os.ErrDeadlineExceeded)
		w.expectPackets(to, 0)
		w.expectPackets(from, 0)
		start := time.Now()
		time.AfterFunc(time.Second, w.b.Resume)
		w.expectRead(s, "in")
		w.expectRead(c, "out")
		w.expectElapsed(start, time.Second)
		w.expectPackets(to, 1)

		w.b.Pause()
		writeString(s, "never sent")
		w.b.Crash()
		w.expectReadError(c, syscall.ECONNRESET)
	})
}

func TestResetConnsAffectsOnlyGivenHosts(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		c, s := w.connect(w.a, w.b)
		other, otherServer := w.connect(w.a, w.Host(ipC))
		w.Block(ipA, ipB)
		writeString(c, "lost")
		w.ResetConns(ipB, ipA)
		w.Heal()
		w.expectReadError(c, syscall.ECONNRESET)
		w.expectReadError(s, syscall.ECONNRESET)
		writeString(other, "hi")
		w.expectRead(otherServer, "hi")
	})
}

func TestUptimeCountsSuspendAndDriftAcrossACrash(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		time.Sleep(100 * time.Second)
		w.a.Suspend(time.Minute)
		w.a.Drift(1.25)
		w.a.Crash()
		time.Sleep(4 * time.Second)
		if clockOffset := w.Host(ipA).Uptime() - w.b.Uptime(); clockOffset != 61*time.Second {
			w.Fatalf("clock is %v ahead, expected 61s", clockOffset)
		}
	})
}
