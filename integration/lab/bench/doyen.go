//go:build linux

package main

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	edgenode "github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// doyenCluster is three cores and one edge, whose gateway serves all calls.
type doyenCluster struct {
	*procs.Cluster
	gateway    *procs.Server
	httpClient *http.Client
}

func startDoyen(t *trial, coreHost procs.Host, useTLS bool) *doyenCluster {
	pprofFlags := []string{"--pprof"}
	selectHost := func(serverName string) procs.Host {
		if strings.HasPrefix(serverName, "c") {
			return coreHost
		}
		return procs.Host{}
	}
	cluster := procs.Start(t, procs.Options{Cores: 3, Edges: 1, TLS: useTLS, CoreFlags: pprofFlags, EdgeFlags: pprofFlags, SelectHost: selectHost})
	return &doyenCluster{cluster, cluster.Edges[0], newHTTPClient(t)}
}

func (d *doyenCluster) buildWorkloads(t *trial) workloadSet {
	sdk := lockStrategy{"SDK", func(t *trial, options sessionOptions) locker {
		c := d.dial(t, options)
		return func(ctx context.Context, name string) (lease, error) { return c.Lock(ctx, name) }
	}}
	singleCheck := d.enableProfiling([]variant{{"SDK", func(m *measurement) { measureLatency(m, d.newChecker(m.trial)) }}})
	return workloadSet{
		"idle":         newIdleVariant("with one gateway connected", d),
		"embedded":     buildVariants(measureSingleCaller, lockStrategy{"Node.Client", d.openEmbeddedLocker}),
		"lock-1-slow":  d.enableProfiling(buildVariants(measureSingleCallerOnSlowDisk, sdk)),
		"lock-8":       d.enableProfiling(buildVariants(newThroughputWorkload(8, connectionCount), sdk)),
		"clients-256":  d.enableProfiling(buildVariants(newThroughputWorkload(256, 256), sdk)),
		"check-1":      singleCheck,
		"check-1-slow": singleCheck,
		"kill":         {{"doyen lock", d.measureHolderKill}},
		"lock-1":       d.enableProfiling(buildVariants(measureSingleCaller, sdk)),
		"lock-256":     d.enableProfiling(buildVariants(newThroughputWorkload(256, connectionCount), sdk)),
		"tls":          d.enableProfiling(buildVariants(newThroughputWorkload(256, connectionCount), sdk)),
		"lock-1024":    d.enableProfiling(buildVariants(newThroughputWorkload(1024, connectionCount), sdk)),
		"unary":        d.enableProfiling(buildVariants(newThroughputWorkload(256, connectionCount), newUnaryStrategy("AcquireLock and ReleaseLock", d.newGRPCClient))),
		"http":         d.enableProfiling(buildVariants(newThroughputWorkload(httpCallerCount, connectionCount), newUnaryStrategy("/v1/locks/acquire and release", d.newJSONClient))),
		"contended":    d.enableProfiling(buildVariants(measureContention, sdk)),
		"check":        d.enableProfiling([]variant{{"SDK", func(m *measurement) { measureReads(m, func(int) func() { return d.newChecker(m.trial) }) }}}),
		"watchers":     d.enableProfiling([]variant{{"WatchLock", func(m *measurement) { d.measureWatchers(m, sdk) }}}),
		"sessions":     d.enableProfiling([]variant{{"RenewSession, evenly spread in time", d.measureKeepAlive}}),
		"cli": {{"doyen lock x -- true", func(m *measurement) {
			measureCommand(m, procs.GetBinaryPath(m.trial, "doyen"), "lock", "--gateway", d.gateway.Addr, "x", "--", "true")
		}}},
		"locate":        {{"Router", d.measureLocate}},
		"locate-allocs": {{"Router", d.measureLocateAllocations}},
		"handoff":       {{"a second worker joins and leaves 64 partitions", d.measureHandoff}},
		"failover":      {{"SDK", d.measureFailover}},
		"takeover":      buildVariants(measureTakeover, sdk),
		"elections":     newElectionCounter(t, d),
		"pause":         buildVariants(newLeaderKillWorkload(d), sdk),
	}
}

// dial returns a client with a dedicated connection and session.
func (d *doyenCluster) dial(t *trial, options sessionOptions) *client.Client {
	config := client.Config{Gateways: []string{d.gateway.Addr}, TTL: options.ttl, Certs: d.GetCertsDirectory(auth.Admin)}
	if options.host != nil {
		config.Host, config.Logger = options.host, slog.New(slog.DiscardHandler)
	}
	c, err := client.Dial(t.ctx, config)
	t.requireNoError(err)
	t.goroutines.Go(func() {
		<-t.ctx.Done()
		if options.host != nil {
			options.host.allowDials() // Otherwise Close blocks until its timeout.
		}
		c.Close()
	})
	return c
}

// openEmbeddedLocker starts an edge in this process, and locks through its client.
func (d *doyenCluster) openEmbeddedLocker(t *trial, _ sessionOptions) locker {
	node, err := edgenode.Start(t.ctx, edgenode.Config{Core: []string{procs.JoinAddrs(d.Cores...)}, Logger: slog.New(slog.DiscardHandler)})
	t.requireNoError(err)
	t.Cleanup(func() { node.Close() })
	return func(ctx context.Context, name string) (lease, error) { return node.Client().Lock(ctx, name) }
}

// readMetric sums the series of the metric name whose labels include all of labelValues.
func (d *doyenCluster) readMetric(t *trial, server *procs.Server, name string, labelValues ...string) (sum float64) {
	body, err := fetchBody(t.ctx, d.httpClient, http.MethodGet, "http://"+server.Metrics+"/metrics", nil)
	t.requireNoError(err)
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(body))
	t.requireNoError(err)
	for _, series := range families[name].GetMetric() {
		matchCount := 0
		for _, label := range series.Label {
			if slices.Contains(labelValues, label.GetValue()) {
				matchCount++
			}
		}
		if matchCount == len(labelValues) {
			sum += series.GetCounter().GetValue() + series.GetGauge().GetValue()
		}
	}
	return sum
}

func (d *doyenCluster) waitUntilReady(t *trial, server *procs.Server) {
	t.waitUntil(server.Name+" to be ready", func() error {
		_, err := fetchBody(t.ctx, d.httpClient, http.MethodGet, "http://"+server.Metrics+"/readyz", nil)
		return err
	})
}

func (d *doyenCluster) waitForLeader(t *trial) int {
	return pollForLeader(t, "a core leader", func(i int) bool {
		d.waitUntilReady(t, d.Cores[i])
		return d.readMetric(t, d.Cores[i], "doyen_core_is_leader") == 1
	})
}

func (d *doyenCluster) getProcess(i int) *procs.Process { return d.Cores[i].Process }

func (d *doyenCluster) readTerm(t *trial) float64 {
	term := d.readMetric(t, d.Cores[d.waitForLeader(t)], "doyen_core_term")
	if term == 0 {
		t.Fatal("the core leader's doyen_core_term metric is missing or 0")
	}
	return term
}

// enableProfiling wraps variants to write CPU profiles of their rounds if --profile is set.
func (d *doyenCluster) enableProfiling(variants []variant) (wrapped []variant) {
	for _, v := range variants {
		wrapped = append(wrapped, variant{v.name, func(m *measurement) {
			if m.command.Profile != "" {
				m.startObserver = d.startProfiling
			}
			v.run(m)
		}})
	}
	return wrapped
}

func (d *doyenCluster) startProfiling(m *measurement, duration time.Duration) (stop func()) {
	m.requireNoError(os.MkdirAll(m.command.Profile, 0o755))
	saveProfile := func(name string, profile []byte) {
		m.requireNoError(os.WriteFile(filepath.Join(m.command.Profile, m.workload+"-"+name+".prof"), profile, 0o644))
	}
	var downloads sync.WaitGroup
	for name, server := range map[string]*procs.Server{"core": d.Cores[d.waitForLeader(m.trial)], "gateway": d.gateway} {
		downloads.Go(func() {
			profile, err := fetchBody(m.ctx, d.httpClient, http.MethodGet, buildCPUProfileURL(server.Metrics, duration), nil)
			m.requireNoError(err)
			saveProfile(name, profile)
		})
	}
	var loadProfile bytes.Buffer
	m.requireNoError(pprof.StartCPUProfile(&loadProfile))
	return func() {
		pprof.StopCPUProfile()
		downloads.Wait()
		saveProfile("load", loadProfile.Bytes())
	}
}

func buildCPUProfileURL(addr string, duration time.Duration) string {
	return fmt.Sprintf("http://%s/debug/pprof/profile?seconds=%.0f", addr, math.Ceil(duration.Seconds()))
}

// newChecker acquires a lock on a new client, and returns a function that checks the lease.
func (d *doyenCluster) newChecker(t *trial) func() {
	c := d.dial(t, sessionOptions{})
	heldLease, err := c.Lock(t.ctx, newUniqueName())
	t.requireNoError(err)
	return func() {
		isCurrent, err := c.Check(t.ctx, heldLease.Resource(), heldLease.Epoch())
		t.requireNoError(err)
		if !isCurrent {
			t.Fatalf("Check returned false for held lease %s", heldLease.Resource())
		}
	}
}

func (d *doyenCluster) measureHolderKill(m *measurement) {
	gateway, binaryPath := d.newGRPCClient(m.trial), procs.GetBinaryPath(m.trial, "doyen")
	measureHolderKill(m, lockCLI{
		buildArgs: func(lockName string) []string {
			return []string{binaryPath, "lock", "--gateway", d.gateway.Addr, "--ttl", crashTTL.String(), lockName, "--"}
		},
		countWaiters: func(prefix string) (waiterCount int) {
			response, err := gateway.ListLocks(m.ctx, &pb.ListLocksRequest{Prefix: prefix})
			m.requireNoError(err)
			for _, lock := range response.Locks {
				waiterCount += int(lock.Waiters)
			}
			return waiterCount
		},
	})
}

func (d *doyenCluster) measureWatchers(m *measurement, sdk lockStrategy) {
	measureFanOut(m, sdk.openLocker(m.trial, sessionOptions{}), func(int) watchFunc {
		c := d.dial(m.trial, sessionOptions{})
		return func(name string, notify func(bool)) {
			for event, err := range c.WatchLock(m.ctx, name) {
				m.requireNoError(err)
				if event.Stale {
					m.Fatalf("the watch of lock %s is stale", name)
				}
				notify(event.Holder != "")
			}
		}
	})
}
