package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/routing"
)

const (
	requestsPerSecond = 500
	keyCount          = 200
	instanceCount     = 4
)

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// postHit returns the instance that counted the hit, and the new count.
func postHit(ctx context.Context, transport http.RoundTripper, url string) (owner string, count int, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, nil)
	if err != nil {
		return "", 0, err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return "", 0, err
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body) // a truncated body fails to parse
	if _, err := fmt.Sscanf(string(body), "%s %d\n", &owner, &count); err != nil || response.StatusCode != http.StatusOK {
		return "", 0, fmt.Errorf("%s: %q", response.Status, body)
	}
	return owner, count, nil
}

// deployMonitor sends hits at a fixed rate, whatever their latency, and records every grant.
type deployMonitor struct {
	t      testing.TB
	router *client.Router
	stop   func()

	mu        sync.Mutex
	counts    map[string][]int // the responses for each key
	failures  []error
	latencies []time.Duration
	holders   [partitionCount][]string
}

func newDeployMonitor(t testing.TB, sdk *client.Client) *deployMonitor {
	router, err := sdk.TolerantRouter(t.Context(), groupName)
	requireNoError(t, err)
	t.Cleanup(router.Close)
	return &deployMonitor{t: t, router: router, counts: map[string][]int{}}
}

// countPartitions returns the number of partitions that worker holds.
func (m *deployMonitor) countPartitions(worker string) (count int) {
	for owner := range m.router.Owners() {
		if owner.Worker == worker {
			count++
		}
	}
	return count
}

func (m *deployMonitor) startLoad(sdk *client.Client, base *http.Transport) {
	ctx, cancel := context.WithCancel(context.Background())
	transport := routing.Sender{Router: m.router}.NewTransport(base)
	var tasks sync.WaitGroup
	m.stop = func() {
		cancel()
		tasks.Wait()
		base.CloseIdleConnections()
	}
	m.t.Cleanup(m.stop)
	watchStarted := make(chan struct{})
	tasks.Go(func() {
		signalStart := sync.OnceFunc(func() { close(watchStarted) })
		var claims [partitionCount]string
		for event, err := range sdk.WatchTolerant(ctx, groupName) {
			if err != nil && ctx.Err() == nil {
				m.t.Error(err)
			}
			for _, o := range event.Owners {
				if o.Claim != "" && o.Claim != claims[o.Partition] {
					claims[o.Partition], m.holders[o.Partition] = o.Claim, append(m.holders[o.Partition], o.Worker)
				}
			}
			signalStart()
		}
	})
	<-watchStarted
	tasks.Go(func() {
		for i, startTime := 0, time.Now(); ctx.Err() == nil; i++ {
			sendTime := startTime.Add(time.Duration(i) * time.Second / requestsPerSecond)
			time.Sleep(time.Until(sendTime))
			tasks.Go(func() { m.sendHit(transport, fmt.Sprint("key", i%keyCount), sendTime) })
		}
	})
}

func (m *deployMonitor) sendHit(transport http.RoundTripper, key string, sendTime time.Time) {
	_, count, err := postHit(routing.WithKey(context.Background(), key), transport, "http://hits/owner/hits")
	m.mu.Lock()
	defer m.mu.Unlock()
	m.latencies = append(m.latencies, time.Since(sendTime))
	if err != nil {
		m.failures = append(m.failures, err)
	} else {
		m.counts[key] = append(m.counts[key], count)
	}
}

// checkResults stops the load. It requires that no hit failed, that each key's counts are 1 to n,
// so that no hit ran twice or was lost in a move, and that each partition moved once.
func (m *deployMonitor) checkResults() {
	m.stop()
	if len(m.failures) > 0 {
		m.t.Errorf("%d requests failed; the first: %v", len(m.failures), m.failures[0])
	}
	var wrongKeys []string
	for key, counts := range m.counts {
		if slices.Sort(counts); counts[len(counts)-1] != len(counts) || len(slices.Compact(slices.Clone(counts))) != len(counts) {
			wrongKeys = append(wrongKeys, key)
		}
	}
	if len(wrongKeys) > 0 || len(m.counts) != keyCount {
		m.t.Errorf("of %d keys, %d have counts other than 1 to n; expected %d and 0", len(m.counts), len(wrongKeys), keyCount)
	}
	moveCount := 0
	for partition, holders := range m.holders {
		if moveCount += len(holders) - 1; len(holders) != 2 {
			m.t.Errorf("partition %d was held by %v, expected one move", partition, holders)
		}
	}
	slices.Sort(m.latencies)
	requestCount := len(m.latencies)
	m.t.Logf("%d requests, %d failed; %d moves of %d partitions; latency p50 %v, p99 %v, maximum %v",
		requestCount, len(m.failures), moveCount, partitionCount, m.latencies[requestCount/2], m.latencies[requestCount*99/100], m.latencies[requestCount-1])
}
