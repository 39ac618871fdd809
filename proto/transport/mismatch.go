package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"syscall"

	"google.golang.org/grpc/credentials"
)

// diagnosticCredentials reports the cause when only one end of a connection uses TLS. Without it, omitting
// --certs produces only an EOF error.
type diagnosticCredentials struct {
	credentials.TransportCredentials
}

func (e diagnosticCredentials) Clone() credentials.TransportCredentials {
	return diagnosticCredentials{e.TransportCredentials.Clone()}
}

func (e diagnosticCredentials) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := e.TransportCredentials.ClientHandshake(ctx, authority, raw)
	if _, notTLS := errors.AsType[tls.RecordHeaderError](err); notTLS {
		return nil, nil, errors.New("the server does not speak TLS; check the address, and give --certs to both ends or to neither")
	}
	if _, isTLS := info.(credentials.TLSInfo); err != nil || isTLS {
		return conn, info, err
	}
	return &plaintextConn{Conn: conn}, info, nil
}

// plaintextConn annotates a disconnect before the server's first byte, which is how a TLS server
// rejects a plaintext client.
type plaintextConn struct {
	net.Conn
	hasReceived atomic.Bool
}

func (c *plaintextConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 && !c.hasReceived.Load() {
		c.hasReceived.Store(true)
	}
	return n, c.annotateError(err)
}

func (c *plaintextConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	return n, c.annotateError(err)
}

func (c *plaintextConn) annotateError(err error) error {
	if err == nil || c.hasReceived.Load() {
		return err
	}
	if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
		return fmt.Errorf("the server closed the connection without responding (%w); if it uses TLS, pass --certs", err)
	}
	return err
}
