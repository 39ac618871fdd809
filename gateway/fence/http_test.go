package fence

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// sendPut sends a request with a token, and returns the guard's refusal if it is stale.
func sendPut(ctx context.Context, server *httptest.Server, token Token, body io.Reader) error {
	request, err := http.NewRequestWithContext(NewContext(ctx, token), http.MethodPut, server.URL, body)
	if err != nil {
		return err
	}
	response, err := (&http.Client{Transport: Transport{server.Client().Transport}, Timeout: time.Minute}).Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err := io.Copy(io.Discard, response.Body); err != nil {
		return err
	}
	return ResponseError(response)
}

func TestHTTPPropagatesAndChecksToken(t *testing.T) {
	receivedTokens := make(chan Token, 2)
	server := httptest.NewServer(new(Guard).Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		token, _ := FromContext(r.Context())
		receivedTokens <- token
		w.WriteHeader(http.StatusPreconditionFailed) // Without HighestHeader, a 412 is not a stale token error.
	})))
	defer server.Close()
	requireNoError(t, sendPut(t.Context(), server, Token{Resource: nameNeedingEscapes, Epoch: MaxEpoch}, nil))
	expectStale(t, sendPut(t.Context(), server, Token{Resource: nameNeedingEscapes, Epoch: 1}, nil), Token{Resource: nameNeedingEscapes, Epoch: 1}, MaxEpoch)
	if len(receivedTokens) != 1 || <-receivedTokens != (Token{Resource: nameNeedingEscapes, Epoch: MaxEpoch}) {
		t.Fatal("the handler did not see exactly the current token")
	}
}

func TestHTTPRejectionReportsCause(t *testing.T) {
	g := Guard{MaxResources: 1}
	requireNoError(t, g.Do(t.Context(), Token{Resource: "orders#7", Epoch: 5}, noopWrite))
	handler := g.Middleware(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the handler ran") }))
	for _, c := range []struct {
		resource, epochs string
		code             int
		cause            string
	}{
		{"a", "", 400, "once each"},
		{"a", "1 2", 400, "once each"},
		{"a", "-1", 400, "not a decimal number"},
		{"a", "0", 400, "epoch 0"},
		{"100%", "1", 400, "percent-encode"},
		{"orders%237", "4", 412, "epoch 5 has taken over"},
		{"orders#7", "4", 412, "epoch 5 has taken over"},
		{"other", "1", 503, "the limit is 1"},
	} {
		request, response := httptest.NewRequest(http.MethodPut, "/", nil), httptest.NewRecorder()
		request.Header = http.Header{ResourceHeader: {c.resource}, EpochHeader: strings.Fields(c.epochs)}
		handler.ServeHTTP(response, request)
		if response.Code != c.code || !strings.Contains(response.Body.String(), c.cause) {
			t.Errorf("%+v: got %d %s", c, response.Code, response.Body)
		}
	}
}

func TestHTTPPartialBodyDoesNotBlockHigherEpoch(t *testing.T) {
	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var activeCount atomic.Int32
			entered := make(chan struct{}, 2)
			server := httptest.NewUnstartedServer(new(Guard).Middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				defer activeCount.Add(-1)
				if activeCount.Add(1) > 1 {
					t.Error("two epochs wrote at once")
				}
				entered <- struct{}{}
				_, _ = io.Copy(io.Discard, r.Body)
			})))
			server.EnableHTTP2 = http2
			server.StartTLS()
			defer server.Close()

			body, bodyWriter := io.Pipe()
			defer bodyWriter.Close()
			old := make(chan error, 1)
			go func() { old <- sendPut(t.Context(), server, Token{Resource: "a", Epoch: 1}, body) }()
			_, err := bodyWriter.Write([]byte("half"))
			requireNoError(t, err)
			<-entered

			requireNoError(t, sendPut(t.Context(), server, Token{Resource: "a", Epoch: 2}, nil))
			bodyWriter.Close()
			if err := <-old; err == nil || len(entered) != 1 {
				t.Fatalf("the old request got %v, and the successor ran %d times", err, len(entered))
			}
		})
	}
}

func BenchmarkHTTPWrite(b *testing.B) {
	handler := http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})
	plain, guarded := httptest.NewServer(handler), httptest.NewServer(new(Guard).Middleware(handler))
	defer plain.Close()
	defer guarded.Close()
	newWriter := func(ctx context.Context, url string, transport http.RoundTripper) func() error {
		request, err := http.NewRequestWithContext(ctx, http.MethodPut, url, nil)
		requireNoError(b, err)
		return func() error {
			response, err := transport.RoundTrip(request)
			if err != nil {
				return err
			}
			if response.StatusCode != http.StatusOK {
				b.Error(response.Status)
			}
			return response.Body.Close()
		}
	}
	benchmarkGuardOverhead(b, newWriter(b.Context(), plain.URL, plain.Client().Transport),
		newWriter(NewContext(b.Context(), Token{Resource: "orders#7", Epoch: 2, GroupEpoch: 1}), guarded.URL, Transport{guarded.Client().Transport}))
}
