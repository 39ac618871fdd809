package transport

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"github.com/doyen/doyen/proto/auth"
)

// ConnectAsProcess is Connect for the Unix socket at addr, on Linux. This process creates the client's
// socket itself, whatever e.Host is, and binds it to the random socketName: see OpenPeerProcess.
func (e Endpoint) ConnectAsProcess(addr string, servers ...auth.Role) (conn *grpc.ClientConn, socketName string, err error) {
	socketName = "@doyen-" + rand.Text()
	e.Host = namedSocketHost{socketName: socketName}
	conn, err = e.Connect(addr, servers...)
	return conn, socketName, err
}

type namedSocketHost struct {
	System
	socketName string
}

func (h namedSocketHost) Dial(ctx context.Context, addr string) (net.Conn, error) {
	return dialSocket(ctx, addr, &net.UnixAddr{Net: "unix", Name: h.socketName})
}

// PeerProcess refers to one process by a pidfd, which needs no PID and is never reused.
type PeerProcess struct{ pidfd *os.File }

// OpenPeerProcess returns the process that made a connection of ListenSocket, whose remote address is peer.
// socketName is the caller's result from ConnectAsProcess. A proxy connects with a socket of its own, which
// lacks that name, so it is never mistaken for the caller. The result must be closed.
func OpenPeerProcess(peer net.Addr, socketName string) (*PeerProcess, error) {
	socket, isSocket := peer.(socketPeer)
	if !isSocket {
		return nil, errors.New("the call did not arrive on the edge's Unix socket; dial the path of its --socket, with no proxy")
	}
	if len(socketName) < len("@x") || socket.conn.RemoteAddr().String() != socketName {
		return nil, errors.New("the peer on the edge's Unix socket is a proxy, and not the caller; dial the path of its --socket directly")
	}
	raw, err := socket.conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	var pidfd int
	if controlErr := raw.Control(func(fd uintptr) { pidfd, err = getPeerPidfd(int(fd)) }); controlErr != nil {
		return nil, controlErr
	}
	if err != nil {
		return nil, fmt.Errorf("the edge cannot get the caller's pidfd: %w; SO_PEERPIDFD needs Linux 6.5 or later", err)
	}
	if err := unix.SetNonblock(pidfd, true); err != nil { // NewFile then adds it to the runtime's poller
		return nil, errors.Join(err, unix.Close(pidfd))
	}
	return &PeerProcess{os.NewFile(uintptr(pidfd), "pidfd")}, nil
}

// WaitForExit returns true once every thread of the process has exited, and false after Close or any error.
func (p *PeerProcess) WaitForExit() bool {
	raw, err := p.pidfd.SyscallConn()
	return err == nil && raw.Read(func(fd uintptr) bool {
		events := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		_, err := unix.Poll(events, 0)
		for errors.Is(err, unix.EINTR) {
			_, err = unix.Poll(events, 0)
		}
		return err == nil && events[0].Revents&unix.POLLIN != 0
	}) == nil
}

// Close releases the pidfd. It is idempotent.
func (p *PeerProcess) Close() { _ = p.pidfd.Close() }
