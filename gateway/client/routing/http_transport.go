package routing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"time"
)

const (
	// connectCheckInterval is how often an attempt that is still connecting checks for a new owner.
	connectCheckInterval = 100 * time.Millisecond
	// maxRefusalBytes is how much of a refusal is read, so that its connection can be reused.
	maxRefusalBytes = 1 << 10
)

var (
	errConnectAbandoned = errors.New("no connection was established")
	errConnectionLost   = errors.New("routing: the connection failed after the request was sent, so it may have run and is not retried")
)

// Transport is an http.RoundTripper that sends each request to the owner of its context's key. It
// replaces the URL's host with the owner's address, and keeps the scheme and the Host header.
type Transport struct {
	sender Sender
	base   *http.Transport
}

// NewTransport returns a Transport that sends through base. A nil base uses no proxy, and keeps up
// to 256 idle connections to each owner.
//
// base is a concrete type because only its trace hooks prove that a request was never sent. Put
// other round trippers, such as tracing, around the result.
func (s Sender) NewTransport(base *http.Transport) *Transport {
	if base == nil {
		base = &http.Transport{
			DialContext: (&net.Dialer{Timeout: defaultTimeout}).DialContext, TLSHandshakeTimeout: 10 * time.Second, ForceAttemptHTTP2: true,
			MaxIdleConnsPerHost: 256, IdleConnTimeout: 90 * time.Second, ExpectContinueTimeout: time.Second,
		}
	}
	return &Transport{s, base}
}

// CloseIdleConnections closes the idle connections to every owner.
func (t *Transport) CloseIdleConnections() { t.base.CloseIdleConnections() }

// RoundTrip implements http.RoundTripper. An error that matches ErrNotDelivered means that the
// request did not run. After any other error it may have.
func (t *Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	body := newBodySource(request)
	defer body.release()
	key, isSet := getOutgoingKey(request.Context())
	if !isSet {
		return nil, errNoOutgoingKey
	}
	var response *http.Response
	startTime := time.Now()
	err := t.sender.deliverCall(request.Context(), key, func(a attempt) (isRetryable bool, err error) {
		reader, err := body.openReader()
		if err != nil {
			return false, &deliveryError{key, time.Since(startTime), fmt.Errorf("its body cannot be sent again: %w", err)}
		}
		response, isRetryable, err = t.sendAttempt(request, a, reader, body.openReader) //nolint:bodyclose // the caller closes it
		return isRetryable, err
	})
	return response, err
}

func (t *Transport) sendAttempt(original *http.Request, a attempt, body io.ReadCloser, getBody func() (io.ReadCloser, error)) (_ *http.Response, isRetryable bool, _ error) {
	// net/http retries internally. isConnecting describes its last try; the earlier ones did not run,
	// because buildRequest disables the one kind of retry that follows a try that may have run.
	var isConnecting, hasWrittenHTTP1 atomic.Bool
	ctx, cancel := context.WithCancelCause(httptrace.WithClientTrace(original.Context(), &httptrace.ClientTrace{
		GetConn: func(string) { isConnecting.Store(true) },
		GotConn: func(httptrace.GotConnInfo) { isConnecting.Store(false) },
		WroteHeaderField: func(name string, _ []string) {
			if name == "Host" { // HTTP/2 writes ":authority"
				hasWrittenHTTP1.Store(true)
			}
		},
	}))
	request := buildRequest(ctx, original, a, body, getBody, hasWrittenHTTP1.Load)

	// A dial to a machine that has failed lasts much longer than the failover.
	sent := make(chan struct{})
	monitor := time.AfterFunc(connectCheckInterval, func() {
		for {
			if isConnecting.Load() && (time.Now().After(a.deadline) || t.sender.Router.Locate(a.key).Address != a.address) {
				cancel(errConnectAbandoned)
			}
			select {
			case <-sent:
				return
			case <-time.After(connectCheckInterval):
			}
		}
	})
	response, err := t.base.RoundTrip(request)
	monitor.Stop()
	close(sent)

	if err != nil {
		cancel(nil)
		return nil, isConnecting.Load(), err
	}
	if response.StatusCode == http.StatusMisdirectedRequest && response.Header.Get(refusalField) == a.callID {
		_, _ = io.CopyN(io.Discard, response.Body, maxRefusalBytes) // a failure only closes the connection
		cancel(nil)
		response.Body.Close()
		return nil, true, errRefused
	}
	response.Request = original
	if upgraded, isUpgraded := response.Body.(io.ReadWriteCloser); isUpgraded {
		response.Body = upgradedBody{responseBody{upgraded, cancel}, upgraded}
	} else {
		response.Body = responseBody{response.Body, cancel}
	}
	return response, false, nil
}

// buildRequest returns a copy of original for one attempt.
func buildRequest(ctx context.Context, original *http.Request, a attempt, body io.ReadCloser, getBody func() (io.ReadCloser, error), hasWrittenHTTP1 func() bool) *http.Request {
	request := original.Clone(ctx)
	request.Host, request.URL.Host = cmp.Or(original.Host, original.URL.Host), a.address
	request.Body, request.GetBody = body, getBody
	request.Trailer = original.Trailer // the caller sets its values while the body is read
	if request.Header == nil {
		request.Header = http.Header{}
	}
	request.Header.Set(keyField, encodeKey(a.key))
	request.Header.Set(callField, a.callID)
	if body != http.NoBody && (original.ContentLength <= 0 || original.ContentLength > maxReplayBytes) {
		request.Header.Set("Expect", "100-continue") // so that a refusal precedes the body
	}
	if isReplayedByHTTP1(request) {
		// net/http calls GetBody before a retry, but only for a request that has a body.
		if body == http.NoBody {
			request.Body, getBody = newEmptyBody(), func() (io.ReadCloser, error) { return newEmptyBody(), nil }
		}
		request.GetBody = func() (io.ReadCloser, error) {
			if hasWrittenHTTP1() {
				return nil, errConnectionLost
			}
			return getBody()
		}
	}
	return request
}

// isReplayedByHTTP1 reports whether net/http sends request again when a reused HTTP/1 connection
// fails before the response, although the server may have run it.
func isReplayedByHTTP1(request *http.Request) bool {
	switch request.Method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	return request.Header["Idempotency-Key"] != nil || request.Header["X-Idempotency-Key"] != nil
}

func newEmptyBody() io.ReadCloser { return io.NopCloser(strings.NewReader("")) }

// responseBody cancels its attempt's context when it is closed.
type responseBody struct {
	io.ReadCloser
	cancel context.CancelCauseFunc
}

func (b responseBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}

// upgradedBody is the body of a 101 Switching Protocols response.
type upgradedBody struct {
	responseBody
	io.Writer
}
