// Package httpapi serves the gateway as HTTP/JSON. It owns one listener, and
// calls the gateway's method table in process with the caller's identity, so authorization
// is the same as for gRPC. It is not stable API.
package httpapi

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/doyen/doyen/gateway"
	"github.com/doyen/doyen/gateway/internal/dashboard"
	"github.com/doyen/doyen/proto/auth"
)

// readTimeout bounds reading a request, and writeTimeout bounds writing each response message.
// The time between the two is unbounded, to allow long polls and watches.
const (
	readHeaderTimeout = 10 * time.Second
	readTimeout       = 20 * time.Second
	writeTimeout      = 10 * time.Second
	idleTimeout       = 2 * time.Minute
	maxHeaderBytes    = 64 << 10
)

// Config holds a Server's dependencies.
type Config struct {
	Gateway     *gateway.Gateway
	Credentials *auth.Credentials // nil means plaintext
	// Addrs are the edge's advertised addresses. Without TLS, a request's Host
	// must be one of their hosts, localhost or an IP address.
	Addrs   []string
	Logger  *slog.Logger
	Metrics prometheus.Registerer // may be nil
}

// Server is a running HTTP listener.
type Server struct {
	http       *http.Server
	cancel     context.CancelFunc
	goroutines sync.WaitGroup // the accept loop, connections and streams
}

// Serve takes ownership of a TCP listener, and returns a server that must be closed.
func Serve(listener net.Listener, cfg Config) *Server {
	ctx, cancel := context.WithCancel(context.Background())
	s := &Server{cancel: cancel}
	conn := newLocalConn(&s.goroutines)
	cfg.Gateway.RegisterAPI(conn)

	s.http = &http.Server{
		Handler:     restrictOrigin(newRootHandler(conn, cfg.Metrics), cfg.Addrs),
		BaseContext: func(net.Listener) context.Context { return ctx },
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return peer.NewContext(attachConnectionState(ctx), &peer.Peer{Addr: c.RemoteAddr(), LocalAddr: c.LocalAddr()})
		},
		ReadHeaderTimeout: readHeaderTimeout, ReadTimeout: readTimeout, WriteTimeout: writeTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		ErrorLog: slog.NewLogLogger(cfg.Logger.Handler(), slog.LevelWarn),
		// HTTP/1.1 runs each handler in its connection's goroutine.
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				s.goroutines.Add(1)
			} else if state == http.StateClosed || state == http.StateHijacked {
				s.goroutines.Done()
			}
		},
	}
	listener = cfg.Credentials.NewListener(listener)
	s.goroutines.Go(func() {
		if err := s.http.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			cfg.Logger.Error("the HTTP API has stopped listening", "cause", err)
		}
	})
	return s
}

// NewHandler returns a handler that serves the API over conn, and the dashboard at the root.
// It does not check a request's origin, so the caller must wrap it in a handler that does.
func NewHandler(conn grpc.ClientConnInterface) http.Handler { return newRootHandler(conn, nil) }

func newRootHandler(conn grpc.ClientConnInterface, registry prometheus.Registerer) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/v1/", newAPIHandler(conn, registry))
	mux.HandleFunc("/openapi.json", serveOpenAPI)
	mux.HandleFunc("/", writeNotFound)
	dashboard.RegisterRoutes(mux)
	return mux
}

// Close cancels every call and waits for the handlers. It is idempotent.
func (s *Server) Close() {
	_ = s.http.Close() // the only error is from closing the listener
	s.cancel()
	s.goroutines.Wait()
}
