package fence

import (
	"errors"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// Middleware runs next as a write under the guard, with the request's token in
// its context. It answers 400 to a missing or malformed token, 412 to a stale
// one and 503 when the guard is full or its Store fails. Wrap only the routes
// that write.
//
// If a request blocks a higher epoch for one second, its connection is aborted, which fails its
// reads and writes. The higher epoch still waits for next to return. Any ResponseWriter that wraps
// the server's ResponseWriter must implement Unwrap.
func (g *Guard) Middleware(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		token, err := decodeHeader(request.Header)
		if err != nil {
			writeError(w, err)
			return
		}
		r, err := g.beginWrite(request.Context(), token)
		if err != nil {
			writeError(w, err)
			return
		}
		defer g.endWrite(r)
		if isAborted := g.serveWithDrainTimeout(r, next, w, request.WithContext(NewContext(request.Context(), token))); isAborted {
			panic(http.ErrAbortHandler) // A connection with expired deadlines must not be reused.
		}
	})
}

// serveWithDrainTimeout runs next, and reports whether the drain timeout aborted the connection.
func (g *Guard) serveWithDrainTimeout(r *resource, next http.Handler, w http.ResponseWriter, request *http.Request) (isAborted bool) {
	done := make(chan struct{})
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if g.waitForDrainTimeout(r, done) {
			controller, now := http.NewResponseController(w), time.Now()
			isAborted = errors.Join(controller.SetReadDeadline(now), controller.SetWriteDeadline(now)) == nil
		}
	})
	defer watcher.Wait()
	defer close(done)
	next.ServeHTTP(w, request)
	return // The watcher goroutine sets isAborted before the deferred Wait returns.
}

func writeError(w http.ResponseWriter, err error) {
	code := http.StatusServiceUnavailable
	if stale, ok := errors.AsType[*StaleError](err); ok {
		code = http.StatusPreconditionFailed
		w.Header().Set(HighestHeader, strconv.FormatUint(stale.Highest, 10))
	} else if errors.Is(err, ErrInvalidToken) {
		code = http.StatusBadRequest
	}
	http.Error(w, err.Error(), code)
}

// Transport is an http.RoundTripper that sends the token in each request's context. A request
// without a token is sent unchanged.
type Transport struct {
	Base http.RoundTripper // nil means http.DefaultTransport
}

// RoundTrip implements http.RoundTripper.
func (t Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	if token, ok := FromContext(request.Context()); ok {
		request = request.Clone(request.Context())
		resource, epoch, groupEpoch := token.encodeHeaders()
		request.Header.Set(ResourceHeader, resource)
		request.Header.Set(EpochHeader, epoch)
		if groupEpoch == "" {
			request.Header.Del(GroupEpochHeader) // A proxy may have copied GroupEpochHeader from the incoming request.
		} else {
			request.Header.Set(GroupEpochHeader, groupEpoch)
		}
		request.Header.Del(NamedHeader)
		if token.Named {
			request.Header.Set(NamedHeader, "true")
		}
	}
	if t.Base == nil {
		return http.DefaultTransport.RoundTrip(request)
	}
	return t.Base.RoundTrip(request)
}

// ResponseError returns a [*StaleError] if response is a guard's rejection of a stale token, and
// nil for every other response. It does not read or close the body.
func ResponseError(response *http.Response) error {
	highest, err := strconv.ParseUint(response.Header.Get(HighestHeader), 10, 64)
	if response.StatusCode != http.StatusPreconditionFailed || err != nil {
		return nil
	}
	stale := &StaleError{Highest: highest}
	if sent := response.Request; sent != nil {
		stale.Token, _ = decodeHeader(sent.Header) // The guard has validated these headers.
	}
	return stale
}
