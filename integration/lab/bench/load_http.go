//go:build linux

package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
)

// waitBeforeRetry sleeps for 500 ms on average, or until ctx ends.
func waitBeforeRetry(ctx context.Context) {
	leasetime.Sleep(ctx, 250*time.Millisecond+rand.N(500*time.Millisecond))
}

// httpCaller is one flooding caller, with its own connection.
type httpCaller struct {
	*load
	httpClient *http.Client
}

// runHTTPCallers runs ClientCount callers from /start to /stop. Each repeats runCall, and waits only
// after an error.
func (l *load) runHTTPCallers(runCall func(httpCaller) error) {
	if !l.waitForFloodStart(l.ctx) {
		return
	}
	runConcurrently(l.spec.ClientCount, func(int) {
		dial := func(ctx context.Context, _, addr string) (net.Conn, error) { return l.Dial(ctx, addr) }
		caller := httpCaller{l, &http.Client{Transport: &http.Transport{DialContext: dial}}}
		defer caller.httpClient.CloseIdleConnections()
		for l.floodCtx.Err() == nil {
			if runCall(caller) != nil {
				waitBeforeRetry(l.floodCtx)
			}
		}
	})
}

// sendRequest returns the body of a response with status 200. The error wraps errRefused if the
// status is 429, 503 or in refusalStatuses.
func (c httpCaller) sendRequest(method, path string, body []byte, refusalStatuses ...int) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(c.floodCtx, method, "http://"+c.spec.Addrs[0]+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := c.httpClient.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	message, _ := io.ReadAll(response.Body) // The status decides the outcome.
	if slices.Contains(append(refusalStatuses, http.StatusTooManyRequests, http.StatusServiceUnavailable), response.StatusCode) {
		return nil, fmt.Errorf("%w with %d: %s", errRefused, response.StatusCode, message)
	}
	return nil, fmt.Errorf("%s: %s", response.Status, message)
}

func runStalledWatchers(l *load) {
	l.runHTTPCallers(func(c httpCaller) error {
		var stream io.ReadCloser
		err := l.countFloodCall(func() (err error) {
			stream, err = c.sendRequest(http.MethodGet, "/v1/groups/watch?group="+l.spec.Groups[0], nil)
			return err
		})
		if err != nil {
			return err
		}
		<-l.floodCtx.Done()
		return stream.Close()
	})
}

var nextCursorPattern = regexp.MustCompile(`"next":\s*([1-9]\d*)`)

// runListers counts each page as a call. It parses only the cursor at the end of a page, to leave the
// CPUs to the servers.
func runListers(l *load) {
	l.runHTTPCallers(func(c httpCaller) error {
		for cursor := "0"; ; {
			var tail tailWriter
			err := l.countFloodCall(func() error {
				page, err := c.sendRequest(http.MethodGet, "/v1/groups/owners?group="+l.spec.Groups[0]+"&from="+cursor, nil)
				if err != nil {
					return err
				}
				defer page.Close()
				_, err = io.Copy(&tail, page)
				return err
			})
			match := nextCursorPattern.FindSubmatch(tail)
			if err != nil || match == nil {
				return err
			}
			cursor = string(match[1])
		}
	})
}

// tailWriter keeps the last 256 bytes written.
type tailWriter []byte

func (w *tailWriter) Write(data []byte) (int, error) {
	getTail := func(b []byte) []byte { return b[max(0, len(b)-256):] }
	*w = getTail(append(*w, getTail(data)...))
	return len(data), nil
}

// runLargeBodies posts SyncGroup requests that are within the size limit, and far above the limit on
// held partitions.
func runLargeBodies(l *load) {
	const prefix, suffix = `{"group":"bodies","spec":{"partitions":1},"worker":{"name":"w"},"held":[`, `{}]}`
	body := []byte(prefix + strings.Repeat("{},", (limits.MessageBytes-len(prefix)-len(suffix))/3) + suffix)
	l.runHTTPCallers(func(c httpCaller) error {
		return l.countFloodCall(func() error {
			response, err := c.sendRequest(http.MethodPost, "/v1/groups/sync", body, http.StatusBadRequest, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity)
			if err != nil {
				return err
			}
			return response.Close()
		})
	})
}
