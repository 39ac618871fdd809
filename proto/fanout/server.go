// Package fanout bounds the memory and CPU that a server spends on watchers. It admits them against
// a budget, shares one encoding of each revision between them, paces bulk transfers, and drops a
// watcher that stops reading. It opens no connection, and is not stable API.
package fanout

import (
	"context"
	"runtime"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/semaphore"

	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

const (
	// StallTimeout is how long one send may block before the watcher is dropped.
	StallTimeout = 10 * time.Second
	// WatcherBytes is the memory charged for each watcher: its goroutines and its stream.
	WatcherBytes = 16 << 10
	// snapshotBudgetBytes bounds the revisions that watchers are receiving, and their encodings.
	snapshotBudgetBytes = 96 << 20
)

var errStalled = errs.New(pb.Code_OVERLOADED, "the client read nothing for the stall timeout of %v, and was dropped; reconnect, and read without blocking", StallTimeout)

// Server holds the limits that one server's watchers share. It is safe for concurrent use.
type Server struct {
	watcherBudget, snapshotBudget *budget.Budget
	stalledWatchers               prometheus.Counter
	pacer                         *pacer
	encoders                      *semaphore.Weighted // a holder never blocks

	mu        sync.Mutex
	revisions map[revisionKey]*sharedRevision
}

// NewServer returns a server whose watchers may use watcherBudgetBytes. name prefixes the names of its
// budgets, and is the "server" label of its metric. registry may be nil.
func NewServer(name string, watcherBudgetBytes int, registry prometheus.Registerer) *Server {
	cpuCount := runtime.GOMAXPROCS(0)
	return &Server{
		watcherBudget:  budget.New(name+"_watchers", watcherBudgetBytes, registry),
		snapshotBudget: budget.New(name+"_snapshots", snapshotBudgetBytes, registry),
		stalledWatchers: promauto.With(registry).NewCounter(prometheus.CounterOpts{
			Name: "doyen_stalled_watchers_total", Help: "Watchers dropped because they stopped reading.", ConstLabels: prometheus.Labels{"server": name},
		}),
		pacer:     newPacer(cpuCount * bulkBytesPerCPUSecond),
		encoders:  semaphore.NewWeighted(int64(max(1, cpuCount/2))),
		revisions: map[revisionKey]*sharedRevision{},
	}
}

// Watcher is the sending end of one admitted stream. It is not safe for concurrent use.
type Watcher struct {
	server     *Server
	key        budget.Key
	send       func(any) error
	stallTimer *time.Timer // runs during a send
}

// Serve admits a watcher for key, and calls run as ServeAdmitted does.
func (s *Server) Serve(ctx context.Context, key budget.Key, send func(any) error, run func(context.Context, *Watcher) error) error {
	if !s.watcherBudget.TryAcquire(key, WatcherBytes, 1) {
		return s.watcherBudget.RecordRejection()
	}
	return s.ServeAdmitted(ctx, key, send, func(ctx context.Context, w *Watcher) error {
		defer s.watcherBudget.Release(key, WatcherBytes)
		return run(ctx, w)
	})
}

// ServeAdmitted returns the result of run, or OVERLOADED if one send blocks for StallTimeout. send
// receives a protobuf message or a transport.SharedMessage. gRPC cannot interrupt a send, so run has
// its own goroutine, and send must fail once the stream's handler has returned.
func (s *Server) ServeAdmitted(ctx context.Context, key budget.Key, send func(any) error, run func(context.Context, *Watcher) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	w := &Watcher{server: s, key: key, send: send, stallTimer: time.NewTimer(StallTimeout)}
	w.stallTimer.Stop()
	result := make(chan error, 1)
	go func() { result <- run(ctx, w) }()
	select {
	case err := <-result:
		return err
	case <-w.stallTimer.C:
		s.stalledWatchers.Inc()
		return errStalled
	}
}

// Send sends one message.
func (w *Watcher) Send(message any) error {
	w.stallTimer.Reset(StallTimeout)
	defer w.stallTimer.Stop()
	return w.send(message)
}
