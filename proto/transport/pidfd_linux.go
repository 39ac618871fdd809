package transport

import "golang.org/x/sys/unix"

// getPeerPidfd returns a close-on-exec pidfd for the process that connected to socket.
func getPeerPidfd(socket int) (int, error) {
	return unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_PEERPIDFD)
}
