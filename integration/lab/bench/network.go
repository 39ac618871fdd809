//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"

	"github.com/doyen/doyen/proto/transport"
)

// faultyHost is a transport.Host that can be disconnected. The server observes a client crash,
// while the client keeps running so that its lease state can be checked.
type faultyHost struct {
	transport.System

	mu           sync.Mutex
	disconnected bool
	conns        []net.Conn
}

// Dial implements transport.Host.
func (c *faultyHost) Dial(ctx context.Context, addr string) (net.Conn, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.disconnected {
		return nil, errors.New("the host is disconnected by fault injection")
	}
	conn, err := c.System.Dial(ctx, addr)
	if err == nil {
		c.conns = append(c.conns, conn)
	}
	return conn, err
}

func (c *faultyHost) disconnect() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.disconnected = true
	for _, conn := range c.conns {
		conn.Close()
	}
}

func (c *faultyHost) allowDials() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.disconnected = false
}

// newHTTPClient returns a client with one idle connection per caller and no proxy.
func newHTTPClient(t *trial) *http.Client {
	httpClient := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: httpCallerCount}}
	t.Cleanup(httpClient.CloseIdleConnections)
	return httpClient
}

// fetchBody sends an optional JSON body and returns the response body. It requires status 200.
func fetchBody(ctx context.Context, httpClient *http.Client, method, url string, body []byte) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	response, err := httpClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	responseBody, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s %s: %s: %.200s", method, url, response.Status, responseBody)
	}
	return responseBody, err
}
