package server

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
)

type unreadyNode struct{}

func (unreadyNode) Healthy() error { return nil }
func (unreadyNode) Ready() error   { return errors.New("a private reason") }
func (unreadyNode) Close() error   { return nil }

// sendGet calls the handler with a request whose local address is local.
func sendGet(m *monitor, local, url string) *httptest.ResponseRecorder {
	ctx := context.WithValue(context.Background(), http.LocalAddrContextKey, &net.TCPAddr{IP: net.ParseIP(local), Port: 9000})
	response := httptest.NewRecorder()
	m.newHandler().ServeHTTP(response, httptest.NewRequestWithContext(ctx, http.MethodGet, url, nil))
	return response
}

func TestMonitorServesProfilesAndErrorsOnLoopbackOnly(t *testing.T) {
	m := &monitor{metrics: prometheus.NewRegistry(), pprof: true}
	m.node.Store(new(Node(unreadyNode{})))
	for _, c := range []struct {
		local, host string
		private     bool
	}{
		{"127.0.0.1", "localhost:9000", true},
		{"::1", "[::1]:9000", true},
		{"192.0.2.1", "192.0.2.1:9000", false},
		{"192.0.2.1", "localhost:9000", false},
		{"127.0.0.1", "rebound.example:9000", false},
	} {
		getPage := func(path string) *httptest.ResponseRecorder { return sendGet(m, c.local, "http://"+c.host+path) }
		if code := getPage("/debug/pprof/heap").Code; (code == http.StatusOK) != c.private {
			t.Errorf("%+v: a profile returned %d", c, code)
		}
		if ready := getPage("/readyz"); ready.Code != http.StatusServiceUnavailable || strings.Contains(ready.Body.String(), "private") != c.private {
			t.Errorf("%+v: /readyz returned %d %q", c, ready.Code, ready.Body)
		}
		if getPage("/healthz").Code != http.StatusOK || getPage("/metrics").Code != http.StatusOK {
			t.Errorf("%+v: a probe or a scrape was refused", c)
		}
	}
}

func TestMonitorStartingNodeIsLiveButNotReady(t *testing.T) {
	m := &monitor{metrics: prometheus.NewRegistry()}
	alive, ready := sendGet(m, "127.0.0.1", "/healthz").Code, sendGet(m, "127.0.0.1", "/readyz").Code
	if alive != http.StatusOK || ready != http.StatusServiceUnavailable {
		t.Errorf("/healthz returned %d and /readyz %d", alive, ready)
	}
}
