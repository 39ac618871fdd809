//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/transport"
)

// loadCommand runs one set of clients for a stress scenario. Each set has its own process, so a
// flood cannot delay well-behaved clients through a shared Go scheduler or heap.
type loadCommand struct {
	Spec string `arg:"" help:"A loadSpec in JSON."`
}

// loadKind selects the behavior of a load's clients.
type loadKind string

const (
	loadHolders  loadKind = "holders"  // each client holds one lock
	loadProbe    loadKind = "probe"    // one holder, which also times lock calls
	loadWorkers  loadKind = "workers"  // each client is a worker of one of Groups
	loadWatchers loadKind = "watchers" // HTTP watchers of Groups[0] that never read
	loadListers  loadKind = "listers"  // HTTP callers that list the owners of Groups[0]
	loadBodies   loadKind = "bodies"   // HTTP callers that post 1 MiB of empty elements
)

var loadRunners = map[loadKind]func(*load){
	loadHolders: runHolders, loadProbe: runProbe, loadWorkers: runWorkers,
	loadWatchers: runStalledWatchers, loadListers: runListers, loadBodies: runLargeBodies,
}

// loadSpec configures a load process.
type loadSpec struct {
	Kind        loadKind
	ControlAddr string // serves /stats, /start, /stop and /debug/pprof
	ClientCount int
	// Addrs are the gateways, HTTP addresses or etcd endpoints. SDK client i tries Addrs[i] first.
	Addrs []string
	// AllowedAddrs, if non-empty, are the only addresses that clients can dial. It keeps an SDK client
	// on the edge under test, although it discovers the others.
	AllowedAddrs []string
	Certs        string
	UseEtcd      bool

	StartTogether bool // holders all start at /start, instead of gradually at process start
	RetryRefusal  bool // holders retry a failed first lock call

	Groups         []string
	PartitionCount int // of each group
	SaveMode       saveMode
}

// loadStats is the cumulative result of a load process.
type loadStats struct {
	HeldCount         int // leases held now
	LostCount         int // leases lost
	AdmittedCount     int // holders that have had a lock
	OverloadedCount   int // holders whose first lock call failed with ErrOverloaded
	CheckpointedCount int // held partitions with a full-size checkpoint

	RefusalSeconds   []float64      // for each holder whose first lock call failed, that call's duration
	ClientsByGateway map[string]int // holders, by current gateway
	DialTimes        []time.Time
	LockCalls        []lockCall // the probe's

	// These count the calls of the flood.
	StartedCount, DoneCount, RefusedCount, FailedCount int
	LastRefusal, LastFailure                           string
}

// lockCall is one timed call of the probe.
type lockCall struct {
	StartedAt time.Time
	Seconds   float64
	Failed    bool
}

// load is the state of a load process. It is also its clients' transport.Host, to record their dials.
type load struct {
	*trial
	transport.System
	spec         loadSpec
	floodStarted chan struct{}
	floodCtx     context.Context // ends at /stop

	statsMutex sync.Mutex // protects the fields below
	stats      loadStats
	sdkClients []*client.Client
}

// Run is called by kong. It returns at SIGTERM, after closing the clients.
func (c *loadCommand) Run(ctx context.Context) error {
	l := &load{floodStarted: make(chan struct{})}
	if err := json.Unmarshal([]byte(c.Spec), &l.spec); err != nil {
		return err
	}
	runClients := loadRunners[l.spec.Kind]
	if runClients == nil {
		return fmt.Errorf("unknown load kind %q", l.spec.Kind)
	}
	// Thousands of clients, of either system, share this process's heap. At the default GOGC its
	// collections would stall all of them at once, which separate processes would not see.
	debug.SetGCPercent(400)
	err := runTrial(ctx, nil, stressTimeout, func(t *trial) {
		l.trial = t
		l.startControlServer()
		runClients(l)
		<-t.ctx.Done()
	})
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func (l *load) startControlServer() {
	var stopFlood context.CancelFunc
	l.floodCtx, stopFlood = context.WithCancel(l.ctx)
	startFlood := sync.OnceFunc(func() { close(l.floodStarted) })
	mux := http.NewServeMux()
	mux.HandleFunc("POST /start", func(http.ResponseWriter, *http.Request) { startFlood() })
	mux.HandleFunc("POST /stop", func(http.ResponseWriter, *http.Request) { stopFlood() })
	mux.HandleFunc("GET /stats", func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(l.copyStats()) // The caller detects a truncated response.
	})
	mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("GET /debug/pprof/", pprof.Index)
	listener, err := net.Listen("tcp", l.spec.ControlAddr)
	l.requireNoError(err)
	server := &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute}
	context.AfterFunc(l.ctx, func() { server.Close() })
	l.goroutines.Go(func() { l.recordFailure(server.Serve(listener)) })
}

func (l *load) updateStats(update func(*loadStats)) {
	l.statsMutex.Lock()
	defer l.statsMutex.Unlock()
	update(&l.stats)
}

// copyStats returns a snapshot. It shares the slices, which are append-only.
func (l *load) copyStats() loadStats {
	l.statsMutex.Lock()
	stats, clients := l.stats, l.sdkClients
	l.statsMutex.Unlock()
	stats.ClientsByGateway = make(map[string]int)
	for _, c := range clients {
		stats.ClientsByGateway[c.Gateway()]++
	}
	return stats
}

// waitForFloodStart reports whether /start was called before ctx ended.
func (l *load) waitForFloodStart(ctx context.Context) bool {
	select {
	case <-l.floodStarted:
		return true
	case <-ctx.Done():
		return false
	}
}

// errRefused wraps a server's explicit refusal of an HTTP call.
var errRefused = errors.New("refused")

// countFloodCall runs call and counts its outcome. It ignores a call that /stop interrupted.
func (l *load) countFloodCall(call func() error) error {
	l.updateStats(func(s *loadStats) { s.StartedCount++ })
	err := call()
	l.updateStats(func(s *loadStats) {
		switch {
		case err == nil:
			s.DoneCount++
		case errors.Is(err, errRefused) || errors.Is(err, client.ErrOverloaded):
			s.RefusedCount, s.LastRefusal = s.RefusedCount+1, err.Error()
		case l.floodCtx.Err() == nil:
			s.FailedCount, s.LastFailure = s.FailedCount+1, err.Error()
		}
	})
	return err
}

// Dial implements transport.Host.
func (l *load) Dial(ctx context.Context, addr string) (net.Conn, error) {
	if len(l.spec.AllowedAddrs) > 0 && !slices.Contains(l.spec.AllowedAddrs, addr) {
		return nil, fmt.Errorf("address %s is not in the load's AllowedAddrs", addr)
	}
	l.updateStats(func(s *loadStats) { s.DialTimes = append(s.DialTimes, time.Now()) })
	return l.System.Dial(ctx, addr)
}

// newSDKClient returns a client with default settings and its own connections. The caller closes it.
func (l *load) newSDKClient(clientIndex int) *client.Client {
	firstIndex := clientIndex % len(l.spec.Addrs)
	c, err := client.New(client.Config{
		Gateways: slices.Concat(l.spec.Addrs[firstIndex:], l.spec.Addrs[:firstIndex]),
		Name:     l.buildClientName(clientIndex), Certs: l.spec.Certs, Host: l, Logger: slog.New(slog.DiscardHandler),
	})
	l.requireNoError(err)
	l.statsMutex.Lock()
	defer l.statsMutex.Unlock()
	l.sdkClients = append(l.sdkClients, c)
	return c
}

// buildClientName returns a name that is unique among all load processes.
func (l *load) buildClientName(clientIndex int) string {
	return fmt.Sprintf("%s-%s-%d", l.spec.Kind, l.spec.ControlAddr, clientIndex)
}
