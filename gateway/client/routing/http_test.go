package routing_test

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/gateway/client/routing"
)

// streamBody is a body that net/http cannot rewind.
type streamBody struct {
	io.Reader
	closeCount atomic.Int32
}

func (b *streamBody) Close() error {
	b.closeCount.Add(1)
	return nil
}

// startHashServers starts an owner that answers with the hash of a request's body, and returns a
// sender that reaches a refusing worker for the first 300 ms.
func (h *harness) startHashServers() routing.Sender {
	owner := h.newWorker(1)
	owner.serveHTTP(owner.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.callCount.Add(1)
		body, _ := io.ReadAll(r.Body) // a failure changes the hash
		fmt.Fprintf(w, "%s %x", r.Host, sha256.Sum256(body))
	})))
	h.grantPartitions(owner)
	locator := &fixedLocator{owner: h.startWorker(2).getOwner()}
	locator.setOwnerAfter(300*time.Millisecond, owner.getOwner())
	return routing.Sender{Router: locator}
}

func (h *harness) postBody(transport http.RoundTripper, body io.Reader, length int) (string, error) {
	request, err := http.NewRequestWithContext(routing.WithKey(h.Context(), "key"), http.MethodPost, "http://orders/", body)
	h.requireNoError(err)
	request.ContentLength = int64(length)
	reply, err := readResponse(transport.RoundTrip(request))
	if len(request.Header) != 0 || request.URL.Host != "orders" {
		h.Errorf("RoundTrip modified its request: %v %v", request.URL, request.Header)
	}
	synctest.Wait()
	return reply, err
}

func TestBodyArrivesIntactAfterRefusals(t *testing.T) {
	for _, p := range []protocol{http1Post, http2Get} {
		for _, size := range []int{1, 100 << 10, 1 << 20} {
			for _, kind := range []string{"GetBody", "known length", "unknown length"} {
				t.Run(fmt.Sprint(p[:6], " ", size, " ", kind), func(t *testing.T) {
					runHarness(t, p, func(h *harness) {
						content := make([]byte, size)
						_, _ = rand.NewChaCha8([32]byte{}).Read(content) // never fails
						stream := &streamBody{Reader: bytes.NewReader(content)}
						body, length := io.Reader(stream), size
						switch kind {
						case "GetBody":
							body = stream.Reader
						case "unknown length":
							length = 0
						}
						reply, err := h.postBody(h.startHashServers().NewTransport(h.newBaseTransport()), body, length)
						if expected := fmt.Sprintf("orders %x", sha256.Sum256(content)); err != nil || reply != expected {
							h.Errorf("the request returned %q and %v, expected %q", reply, err, expected)
						}
						if count := stream.closeCount.Load(); kind != "GetBody" && count != 1 {
							h.Errorf("the body was closed %d times, expected 1", count)
						}
						h.requireCallCount(1)
					})
				})
			}
		}
	}
}

// Without 100-continue, a refused attempt is still blocked in the body's Read when the next starts.
func TestSlowBodyArrivesIntactAfterRefusals(t *testing.T) {
	for _, p := range []protocol{http1Post, http2Get} {
		runHarness(t, p, func(h *harness) {
			base := h.newBaseTransport()
			base.ExpectContinueTimeout = 0
			reader, writer := io.Pipe()
			go func() {
				defer writer.Close()
				for range 10 {
					time.Sleep(70 * time.Millisecond)
					fmt.Fprint(writer, "chunk")
				}
			}()
			reply, err := h.postBody(h.startHashServers().NewTransport(base), reader, 0)
			if expected := fmt.Sprintf("orders %x", sha256.Sum256(bytes.Repeat([]byte("chunk"), 10))); err != nil || reply != expected {
				h.Errorf("%s: the request returned %q and %v, expected %q", p, reply, err, expected)
			}
		})
	}
}

func TestConsumedLargeBodyFailsWithoutTruncatedRetry(t *testing.T) {
	runHarness(t, http2Get, func(h *harness) {
		base := h.newBaseTransport()
		base.ExpectContinueTimeout = 0
		refusing := h.newWorker(1)
		refusing.serveHTTP(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			h.callCount.Add(1)
			_, _ = io.Copy(io.Discard, r.Body) // as a buffering proxy does
			refusing.Middleware(refusing).ServeHTTP(w, r)
		}))
		transport := routing.Sender{Router: &fixedLocator{owner: refusing.getOwner()}}.NewTransport(base)
		_, err := h.postBody(transport, &streamBody{Reader: bytes.NewReader(make([]byte, 300<<10))}, 0)
		if !errors.Is(err, routing.ErrNotDelivered) || !strings.Contains(err.Error(), "GetBody") {
			h.Errorf("the request returned %v, expected ErrNotDelivered with advice to set GetBody", err)
		}
		h.requireCallCount(1)
	})
}

func TestHTTPRefusalFromNestedRequestIsNotRetried(t *testing.T) {
	runHarness(t, http1Post, func(h *harness) {
		outer := h.newWorker(1)
		proxy := &httputil.ReverseProxy{Transport: h.newBaseTransport(), Rewrite: func(r *httputil.ProxyRequest) {
			h.callCount.Add(1)
			r.SetURL(&url.URL{Scheme: "http", Host: "10.0.0.2:80"})
		}}
		outer.serveHTTP(outer.Middleware(proxy))
		h.grantPartitions(outer)
		h.startWorker(2)
		_, err := h.newCaller(routing.Sender{Router: h.newRouter()})(routing.WithKey(h.Context(), "key"), "")
		if err == nil || !strings.HasPrefix(err.Error(), "status 421") {
			h.Errorf("the request returned %v, expected the nested 421 response", err)
		}
		h.requireCallCount(1)
	})
}

func TestUpgradedConnectionIsWritable(t *testing.T) {
	runHarness(t, http1Get, func(h *harness) {
		owner := h.newWorker(1)
		owner.serveHTTP(owner.Middleware(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			conn, _, err := http.NewResponseController(w).Hijack()
			if err != nil {
				h.Error(err)
				return
			}
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
			_, _ = io.CopyN(conn, conn, 4) // the client checks the result
		})))
		h.grantPartitions(owner)
		request, err := http.NewRequestWithContext(routing.WithKey(h.Context(), "key"), http.MethodGet, "http://orders/", nil)
		h.requireNoError(err)
		request.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"echo"}}
		response, err := routing.Sender{Router: h.newRouter()}.NewTransport(h.newBaseTransport()).RoundTrip(request)
		h.requireNoError(err)
		defer response.Body.Close()
		fmt.Fprint(response.Body.(io.Writer), "ping")
		if echo, err := io.ReadAll(response.Body); err != nil || string(echo) != "ping" {
			h.Errorf("the connection returned %q and %v, expected %q", echo, err, "ping")
		}
	})
}

func FuzzMiddlewareRejectsInvalidKeyAndRefusesOthers(f *testing.F) {
	for _, header := range []string{"", "key", "%", "%zz", "%2F"} {
		f.Add(header, uint8(1))
	}
	f.Add("key", uint8(0))
	f.Add("key", uint8(2))
	handler := new(routing.Receiver[int]).Middleware(nil)
	f.Fuzz(func(t *testing.T, header string, headerCount uint8) {
		request, response := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
		for range headerCount {
			request.Header.Add("Doyen-Key", header)
		}
		handler.ServeHTTP(response, request)
		expected := http.StatusMisdirectedRequest
		if _, err := url.PathUnescape(header); err != nil || headerCount != 1 {
			expected = http.StatusBadRequest
		}
		if response.Code != expected {
			t.Errorf("the status is %d, expected %d", response.Code, expected)
		}
	})
}
