package transport

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
)

// socketScheme begins the address of a Unix socket.
const socketScheme = "unix://"

// socketMode lets the socket's owner and group connect.
const socketMode = 0o660

// maxSocketPathBytes excludes the terminating NUL.
const maxSocketPathBytes = len(syscall.RawSockaddrUnix{}.Path) - 1

// IsSocket reports whether addr has the form unix://PATH.
func IsSocket(addr string) bool { return strings.HasPrefix(addr, socketScheme) }

// parseSocketPath returns path in canonical form.
func parseSocketPath(path string) (string, error) {
	if path == "" || strings.ContainsRune(path, 0) {
		return "", fmt.Errorf("the socket path %q is empty or has a NUL; write it like /run/doyen/edge.sock", path)
	}
	if path = filepath.Clean(path); path[0] == '@' { // An abstract socket would have no permissions.
		path = "./" + path
	}
	if len(path) > maxSocketPathBytes {
		return "", fmt.Errorf("the socket path %q has %d bytes, and the limit is %d; choose a shorter one", path, len(path), maxSocketPathBytes)
	}
	return path, nil
}

// parseGatewayAddress is parseDialAddress, but also accepts unix://PATH.
func parseGatewayAddress(text string) (string, error) {
	path, isSocket := strings.CutPrefix(strings.TrimSpace(text), socketScheme)
	if isSocket {
		path, err := parseSocketPath(path)
		return socketScheme + path, err
	}
	if strings.HasPrefix(path, "/") || strings.HasSuffix(path, ".sock") {
		return "", fmt.Errorf("address %q is not HOST:PORT; write a socket like %s/run/doyen/edge.sock", path, socketScheme)
	}
	return parseDialAddress(text)
}

// dialSocket connects to the Unix socket at addr. local is the name to bind first, or nil.
func dialSocket(ctx context.Context, addr string, local net.Addr) (net.Conn, error) {
	return (&net.Dialer{LocalAddr: local}).DialContext(ctx, "unix", strings.TrimPrefix(addr, socketScheme))
}

// ListenSocket opens a Unix socket without TLS, as Endpoint.Listen does for TCP. It replaces a socket
// that nothing listens on, and no other file. Closing the listener removes the socket.
func ListenSocket(ctx context.Context, path string) (net.Listener, error) {
	path, err := parseSocketPath(strings.TrimPrefix(path, socketScheme))
	if err != nil {
		return nil, err
	}
	if err := removeStaleSocket(ctx, path); err != nil {
		return nil, err
	}
	config := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) error {
		// Linux creates the file with this mode less the umask, so nobody else can connect before Chmod.
		return socket.Control(func(fd uintptr) { _ = syscall.Fchmod(int(fd), socketMode) })
	}}
	listener, err := config.Listen(ctx, "unix", path)
	if err != nil {
		return nil, fmt.Errorf("%w; choose a path in an existing directory that this user can write", err)
	}
	if err := os.Chmod(path, socketMode); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return &socketListener{UnixListener: listener.(*net.UnixListener)}, nil
}

func removeStaleSocket(ctx context.Context, path string) error {
	info, err := os.Lstat(path)
	if err != nil {
		return nil //nolint:nilerr // Listen reports any cause other than a missing file.
	}
	if info.Mode().Type() != fs.ModeSocket {
		return fmt.Errorf("%s exists and is not a socket; remove it, or choose another path", path)
	}
	conn, err := dialSocket(ctx, path, nil)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return os.Remove(path)
	}
	if err != nil {
		return fmt.Errorf("cannot tell whether another process listens on the socket: %w; remove it, or choose another path", err)
	}
	_ = conn.Close() // Nothing was sent.
	return fmt.Errorf("another process listens on %s; stop it, or choose another path", path)
}

// socketListener gives each connection a socketPeer as its remote address.
type socketListener struct {
	*net.UnixListener
	connectionCount atomic.Uint64
}

func (l *socketListener) Accept() (net.Conn, error) {
	conn, err := l.AcceptUnix()
	if err != nil {
		return nil, err
	}
	return socketConn{conn, socketPeer{conn, l.connectionCount.Add(1)}}, nil
}

type socketConn struct {
	net.Conn
	peer socketPeer
}

func (c socketConn) RemoteAddr() net.Addr { return c.peer }

// socketPeer is a net.Addr that is unique to one connection, as a TCP peer's is, because budgets are
// divided by address. It carries the connection through TLS and gRPC to OpenPeerProcess.
type socketPeer struct {
	conn  *net.UnixConn
	index uint64
}

func (socketPeer) Network() string { return "unix" }

func (p socketPeer) String() string { return fmt.Sprintf("unix#%d", p.index) }
