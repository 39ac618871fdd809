package procs

import (
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"testing"
)

const loopback = "127.0.0.1"

// ReserveAddr returns a loopback address whose port is free for TCP and UDP. The port stays
// reserved until the test ends, across process restarts.
func ReserveAddr(t testing.TB) string {
	t.Helper()
	return net.JoinHostPort(loopback, reservePort(t))
}

// reservePort returns an odd port below the kernel's ephemeral range. It listens on the preceding
// even port, which every process that uses this package treats as a reservation.
func reservePort(t testing.TB) string {
	t.Helper()
	for range 1000 {
		evenPort := 12000 + 2*rand.IntN(10000)
		reservation, err := net.Listen("tcp", net.JoinHostPort(loopback, strconv.Itoa(evenPort)))
		if err != nil {
			continue
		}
		t.Cleanup(func() { reservation.Close() })
		if port := strconv.Itoa(evenPort + 1); isPortFree(net.JoinHostPort(loopback, port)) {
			return port
		}
	}
	t.Fatal("found no free port from 12000 to 32000")
	return ""
}

func isPortFree(addr string) bool {
	forkMutex.Lock()
	defer forkMutex.Unlock()
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return false
	}
	defer listener.Close()
	socket, err := net.ListenPacket("udp", addr)
	return err == nil && socket.Close() == nil
}

// forkMutex prevents a child process from inheriting the sockets of isPortFree, which would
// keep the port bound.
var forkMutex sync.RWMutex

// ReserveSubnet returns a loopback prefix such as "127.93.4.", reserved until the test ends,
// for servers with fixed ports. Only Linux routes all of 127.0.0.0/8.
func ReserveSubnet(t testing.TB) string {
	t.Helper()
	for range 1000 {
		prefix := "127." + strconv.Itoa(1+rand.IntN(254)) + "." + strconv.Itoa(rand.IntN(256)) + "."
		if reservation, err := net.Listen("tcp", prefix+"254:7399"); err == nil {
			t.Cleanup(func() { reservation.Close() })
			return prefix
		}
	}
	t.Fatal("found no free range of loopback addresses")
	return ""
}
