package consensus

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/doyen/doyen/core/internal/membership"
	"github.com/doyen/doyen/proto/batch"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/transport"
)

const (
	// ElectionTimeout is Raft's heartbeat, election and lease timeout. It is long so that CPU load causes
	// no election; StartElection provides fast failover.
	ElectionTimeout = 1200 * time.Millisecond
	// leaderContactTimeout is how long a connected leader may send nothing. It is below ElectionTimeout,
	// so that the agreed candidate starts its election first.
	leaderContactTimeout = 900 * time.Millisecond
	// FirstFormat is the ledger format that every release supports.
	FirstFormat  = 1
	logCacheSize = 128
)

// Config configures a Replica.
type Config struct {
	Store         StoreOptions       // Open sets Format, Load, SnapshotBytes and OnWrite
	Self          membership.Address // Open sets the ID
	Listener      net.Listener
	Endpoint      transport.Endpoint
	SnapshotBytes int64
	Logger        *slog.Logger
	Metrics       prometheus.Registerer
	// Lead runs once per Leadership, after all earlier entries are applied. It must return when the
	// Leadership ends.
	Lead func(*Leadership)
}

// Replica is one Raft server. Its getters return zero values before Start.
type Replica struct {
	Self      membership.Address
	Store     *Store
	Transport *Transport
	FSM       *FSM
	// LeaderChanged is signalled when Raft's leader or state changes.
	LeaderChanged signal

	cfg            Config
	metrics        *metrics
	lastSequence   atomic.Uint64
	healthChanged  signal
	contactChanged signal // wakes WaitForContactChange
	isStopping     atomic.Bool
	wasMember      atomic.Bool // FillStatus has found Self in the configuration

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
}

// Open locks the data directory and loads its snapshot into fsm. Connections are rejected until Start.
func Open(fsm *FSM, cfg Config) (*Replica, error) {
	r := &Replica{Self: cfg.Self, FSM: fsm, cfg: cfg, metrics: newMetrics(cfg.Metrics), LeaderChanged: newSignal(), contactChanged: newSignal(), healthChanged: newSignal()}
	cfg.Store.Format, cfg.Store.Load, cfg.Store.OnWrite = fsm.supportedFormat, fsm.loadSnapshot, r.metrics.observeWrite
	cfg.Store.SnapshotBytes = cfg.SnapshotBytes
	store, err := openStore(cfg.Store)
	if err != nil {
		return nil, err
	}
	if store.hadTornRecord {
		cfg.Logger.Warn("discarded the journal's incomplete last record, which is expected after power loss", "data", cfg.Store.Path)
	}
	r.Store, fsm.store, store.Log.isLeader = store, store, r.isLeader
	r.Self.ID = membership.NewID(store.Identity.Name, store.Identity.Serial)
	r.Transport = newTransport(transportOptions{
		Self: r.Self, Cluster: cfg.Store.Cluster, Listener: cfg.Listener, Dial: cfg.Endpoint.GetHost().Dial,
		Credentials: cfg.Endpoint.Credentials, Log: store.Log, AppliedIndex: fsm.AppliedIndex, OnDisconnect: r.contactChanged.notify,
	})
	r.ctx, r.cancel = context.WithCancel(context.Background())
	r.workers.Go(r.monitorDisk)
	return r, nil
}

// Bootstrap atomically writes the initial state and voters as one snapshot, which Raft replicates to
// the other voters. It must precede Start.
func (r *Replica) Bootstrap(voters []membership.Address, initial *Snapshot) error {
	var configuration raft.Configuration
	for _, voter := range voters {
		configuration.Servers = append(configuration.Servers, raft.Server{ID: raft.ServerID(voter.ID), Address: raft.ServerAddress(voter.String())})
	}
	var state bytes.Buffer
	if err := initial.Encode(&state); err != nil {
		return err
	}
	if err := r.FSM.loadSnapshot(bytes.NewReader(state.Bytes())); err != nil {
		return err
	}
	sink, err := r.Store.Snapshots.Create(raft.SnapshotVersionMax, 1, 1, configuration, 1, r.Transport)
	if err == nil {
		_, err = state.WriteTo(sink)
		if err == nil {
			err = sink.Close()
		}
		_ = sink.Cancel() // a no-op after Close
	}
	if err != nil {
		return fmt.Errorf("cannot write to data directory %s: %w; check its free space", r.cfg.Store.Path, err)
	}
	return nil
}

// Start starts Raft. With an empty store, the replica waits for a leader to add it.
func (r *Replica) Start() error {
	config := raft.DefaultConfig()
	config.LocalID = raft.ServerID(r.Self.ID)
	config.HeartbeatTimeout, config.ElectionTimeout, config.LeaderLeaseTimeout = ElectionTimeout, ElectionTimeout, ElectionTimeout
	config.CommitTimeout = idleReplicationInterval
	config.MaxAppendEntries = maxBatchEntries
	config.BatchApplyCh = true
	config.SnapshotThreshold = math.MaxUint64 // runCompaction schedules snapshots
	config.TrailingLogs = 0                   // see TakeSnapshot
	config.NoSnapshotRestoreOnStart = true    // Open has loaded the snapshot
	config.ShutdownOnRemove = false
	config.NoLegacyTelemetry = true
	logger := hclog.NewInterceptLogger(&hclog.LoggerOptions{Output: io.Discard, Level: hclog.Off})
	logger.RegisterSink(&logAdapter{r.ctx, r.cfg.Logger})
	config.Logger = logger

	r.FSM.appliedIndex.Store(r.Store.Snapshots.getLatestMeta().Index)
	cache, err := raft.NewLogCache(logCacheSize, r.Store.Log)
	if err != nil {
		return err
	}
	server, err := raft.NewRaft(config, r.FSM, cache, r.Store.Log, r.Store.Snapshots, r.Transport)
	if err != nil {
		return fmt.Errorf("cannot start Raft on data directory %s: %w", r.cfg.Store.Path, err)
	}
	server.RegisterObserver(raft.NewObserver(nil, false, r.handleObservation))
	r.Transport.raft.Store(server)
	r.workers.Go(r.watchLeadership)
	r.workers.Go(r.runCompaction)
	r.workers.Go(func() {
		<-r.ctx.Done()
		_ = server.Shutdown().Error() // always nil
	})
	return nil
}

// TransferLeadership marks the replica as stopping, and transfers leadership to a healthy voter in view.
func (r *Replica) TransferLeadership(ctx context.Context, view membership.View) {
	r.isStopping.Store(true)
	r.healthChanged.notify()
	target, found := view.SelectTransferTarget(r.Self.ID)
	if !found || !WaitUntil(ctx, ElectionTimeout, func() bool { return r.FSM.leadership.Load() == nil }) {
		return
	}
	if err := waitForFuture(ctx, r.getRaft().LeadershipTransferToServer(raft.ServerID(target.ID), raft.ServerAddress(target.String()))); err != nil {
		r.cfg.Logger.Warn("cannot transfer leadership; the other cores will elect a leader", "to", target.ID.Name(), "error", err)
		return
	}
	WaitUntil(ctx, ElectionTimeout, func() bool { return r.LeaderAddress() != "" }) // target may need this core's vote
}

// Stop closes every connection and fails every later write. It does not block on the disk.
func (r *Replica) Stop() {
	r.isStopping.Store(true)
	_ = r.Transport.Close() // Log.Stop requires a closed transport
	r.Store.Log.Stop()
	r.cancel()
}

// Close waits for the replica's goroutines, after Stop, and unlocks the data directory. If
// shouldRetireJournal returns true once the writes in progress have ended, it moves the journal's entries to Bolt.
func (r *Replica) Close(shouldRetireJournal func() bool) error {
	r.workers.Wait()
	r.Transport.stream.workers.Wait()
	return r.Store.Log.closeFiles(shouldRetireJournal)
}

// signal is a coalescing notification for one receiver. notify never blocks.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) notify() { batch.SendSignal(s) }

// Wait blocks until s is notified or timeout passes. It returns false if ctx has ended.
func (s signal) Wait(ctx context.Context, timeout time.Duration) bool {
	select {
	case <-s:
	case <-time.After(timeout):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// WaitUntil polls condition, and reports whether it became true within timeout.
func WaitUntil(ctx context.Context, timeout time.Duration, condition func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for !condition() {
		if !leasetime.Sleep(ctx, 5*time.Millisecond) {
			return false
		}
	}
	return true
}

// waitForFuture returns future's error, or the cause of ctx ending. Raft's futures have no deadline.
func waitForFuture(ctx context.Context, future raft.Future) error {
	result := make(chan error, 1)
	go func() { result <- future.Error() }()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
