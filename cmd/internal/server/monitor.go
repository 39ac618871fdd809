package server

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/doyen/doyen/proto/transport"
)

// monitor serves the --metrics listener. It uses plain HTTP, because probes and most scrapers have no
// client certificate, so remote callers get only metrics and a status code. Profiles and error details
// expose memory and addresses, and are served on loopback only.
type monitor struct {
	metrics prometheus.Gatherer
	pprof   bool
	node    atomic.Pointer[Node] // nil while starting and stopping
}

// startServer serves HTTP on listener in the background. stop closes the server and waits for it to exit.
func (m *monitor) startServer(listener net.Listener, log *slog.Logger) (stop func()) {
	server := &http.Server{
		Handler: m.newHandler(), ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
		ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 16 << 10,
	}
	var serveGroup sync.WaitGroup
	serveGroup.Go(func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Error("the metrics listener has stopped", "cause", err)
		}
	})
	return func() {
		_ = server.Close() // The process is about to exit.
		serveGroup.Wait()
	}
}

func (m *monitor) newHandler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(m.metrics, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.Handle("GET /healthz", m.newProbeHandler(Node.Healthy, nil))
	mux.Handle("GET /readyz", m.newProbeHandler(Node.Ready, errors.New("starting or stopping")))
	if m.pprof {
		mux.Handle("GET /debug/pprof/", requireLoopback(pprof.Index))
		mux.Handle("GET /debug/pprof/profile", requireLoopback(pprof.Profile))
		mux.Handle("GET /debug/pprof/trace", requireLoopback(pprof.Trace))
	}
	return mux
}

// newProbeHandler responds with the result of check, or with errWithoutNode while m.node is nil.
func (m *monitor) newProbeHandler(check func(Node) error, errWithoutNode error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		err := errWithoutNode
		if node := m.node.Load(); node != nil {
			err = check(*node)
		}
		switch {
		case err == nil:
			fmt.Fprintln(w, "ok")
		case isLoopbackRequest(r):
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		default:
			http.Error(w, "failing; ask on loopback for the reason", http.StatusServiceUnavailable)
		}
	}
}

func requireLoopback(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if !isLoopbackRequest(r) {
			http.Error(w, "profiles are served on loopback only; ask from this machine, or forward the port", http.StatusForbidden)
			return
		}
		next(w, r)
	}
}

// isLoopbackRequest checks the local address, because a sidecar proxy gives remote callers a loopback
// source address, and the Host header, to prevent DNS rebinding.
func isLoopbackRequest(r *http.Request) bool {
	localAddr, ok := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	return ok && transport.IsLoopback(localAddr.String()) && transport.IsLoopback(r.Host)
}
