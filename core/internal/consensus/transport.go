package consensus

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/doyen/doyen/core/internal/membership"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/leasetime"
)

const (
	callTimeout   = 3 * time.Second
	retryInterval = 100 * time.Millisecond
	poolSize      = 3 // one connection each for raft's heartbeats, entries and ConfirmLeadership

	// minHeartbeatForwardInterval keeps ConfirmLeadership's heartbeats from waking raft's main loop at each round.
	minHeartbeatForwardInterval = 20 * time.Millisecond

	// maxBatchEntries is the maximum number of entries in one request. Each may have 1 MiB.
	maxBatchEntries = 32
	// batchDelay is how long entries accumulate for a follower that the last commit did not need. It also
	// bounds the added commit latency if that follower becomes necessary.
	batchDelay = 10 * time.Millisecond
)

// durableLog is the part of Log that the transport uses.
type durableLog interface {
	Fault() error
	getDurableIndex(limit uint64) uint64
	waitForFlush() error
}

// transportOptions configures a Transport.
type transportOptions struct {
	Self     membership.Address
	Cluster  string
	Listener net.Listener
	Dial     func(ctx context.Context, addr string) (net.Conn, error)
	// Credentials are nil for plaintext. Otherwise peers need the core role.
	Credentials *auth.Credentials
	Log         durableLog
	// AppliedIndex returns the last index that the state machine has applied.
	AppliedIndex func() uint64
	// OnDisconnect is called when a peer's last incoming connection closes. It must not block.
	OnDisconnect func()
}

// Transport wraps raft.NetworkTransport to maintain the transport invariants in the package comment.
type Transport struct {
	*raft.NetworkTransport
	options transportOptions
	stream  *streamLayer
	raft    atomic.Pointer[raft.Raft]

	requests                  chan raft.RPC // to raft's main loop
	localRequests, heartbeats chan raft.RPC // for dispatchRequests; heartbeats buffers one acknowledged heartbeat
	leaderCommitIndex         atomic.Uint64
	lastHeartbeatTime         atomic.Pointer[time.Time]
	addressOverrides          sync.Map // membership.ID to its last reported membership.Address
	notifiers                 sync.Map // raft.ServerID to its *commitNotifier

	// CallFailed is signalled when a call to a follower fails, even if a redial succeeds.
	CallFailed signal

	ctx    context.Context
	cancel context.CancelFunc
}

// newTransport starts a transport. It rejects every connection until its raft field is set.
func newTransport(options transportOptions) *Transport {
	t := &Transport{options: options, requests: make(chan raft.RPC), localRequests: make(chan raft.RPC), heartbeats: make(chan raft.RPC, 1)}
	t.CallFailed = newSignal()
	t.ctx, t.cancel = context.WithCancel(context.Background())
	t.stream = newStreamLayer(t.ctx, options, t.checkReady)
	t.NetworkTransport = raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
		Stream:                t.stream,
		ServerAddressProvider: t,
		Logger:                hclog.NewNullLogger(),
		Timeout:               callTimeout,
		MaxPool:               poolSize,
		MaxRPCsInFlight:       1, // raft's pipeline deadlocks after a network partition
	})
	t.TimeoutScale = 4 << 20 // the reply to a snapshot gets one callTimeout for each 4 MiB; see progressConn
	t.NetworkTransport.SetHeartbeatHandler(t.handleHeartbeat)
	t.stream.workers.Go(t.dispatchRequests)
	return t
}

func (t *Transport) checkReady() error {
	if t.raft.Load() == nil {
		return errors.New("the core has not joined a cluster")
	}
	return t.options.Log.Fault()
}

// Consumer returns the channel from which raft receives requests.
func (t *Transport) Consumer() <-chan raft.RPC { return t.requests }

// SetHeartbeatHandler ignores raft's handler, which changes the term and state concurrently with the main
// loop: a former leader could then append under the new leader's term.
func (t *Transport) SetHeartbeatHandler(func(raft.RPC)) {}

// handleHeartbeat acknowledges a heartbeat of the current term without waiting for the disk, and forwards it
// to the main loop without blocking.
func (t *Transport) handleHeartbeat(rpc raft.RPC) {
	heartbeat, ok := rpc.Command.(*raft.AppendEntriesRequest)
	if !ok || heartbeat.Term != t.raft.Load().CurrentTerm() {
		t.enqueueRPC(t.localRequests, rpc)
		return
	}
	now := time.Now()
	if last := t.lastHeartbeatTime.Load(); last == nil || now.Sub(*last) >= minHeartbeatForwardInterval {
		t.lastHeartbeatTime.Store(&now)
		select {
		case t.heartbeats <- newOneWayRPC(heartbeat):
		default:
		}
	}
	rpc.Respond(&raft.AppendEntriesResponse{RPCHeader: t.buildHeader(), Term: heartbeat.Term, Success: true}, nil)
}

// sendHeartbeat reports whether server was in term when it answered. Raft raises its term before it votes.
func (t *Transport) sendHeartbeat(server raft.Server, term uint64) bool {
	request := raft.AppendEntriesRequest{RPCHeader: t.buildHeader(), Term: term}
	var response raft.AppendEntriesResponse
	err := t.sendAppendEntries(server, &request, &response)
	return err == nil && response.Success && response.Term == term
}

func newOneWayRPC(command raft.WithRPCHeader) raft.RPC {
	return raft.RPC{Command: command, RespChan: make(chan raft.RPCResponse, 1)}
}

func (t *Transport) buildHeader() raft.RPCHeader {
	return raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: []byte(t.options.Self.ID), Addr: []byte(t.options.Self.String())}
}

func (t *Transport) enqueueRPC(queue chan<- raft.RPC, rpc raft.RPC) {
	select {
	case queue <- rpc:
	case <-t.ctx.Done():
	}
}

func (t *Transport) dispatchRequests() {
	for {
		var rpc raft.RPC
		select {
		case rpc = <-t.NetworkTransport.Consumer():
		case rpc = <-t.localRequests:
		case rpc = <-t.heartbeats:
		case <-t.ctx.Done():
			return
		}
		// A former leader must not report unsynced entries to the new leader.
		if t.options.Log.waitForFlush() != nil {
			return
		}
		if request, ok := rpc.Command.(*raft.AppendEntriesRequest); ok {
			t.leaderCommitIndex.Store(max(t.leaderCommitIndex.Load(), request.LeaderCommitIndex))
			trimAppliedEntries(request, t.options.AppliedIndex())
		}
		if request, ok := rpc.Command.(*raft.InstallSnapshotRequest); ok {
			rpc.Reader = snapshotReader{rpc.Reader, func() { t.stream.closeIncoming(membership.ID(request.ID)) }}
		}
		t.enqueueRPC(t.requests, rpc)
	}
}

// trimAppliedEntries removes entries up to appliedIndex from request. They are committed, so they match the
// leader's. Raft would look them up in the log, and reject the request and every retry if a snapshot had
// replaced them.
func trimAppliedEntries(request *raft.AppendEntriesRequest, appliedIndex uint64) {
	// Local entries after the request's last entry may come from a former leader.
	request.LeaderCommitIndex = min(request.LeaderCommitIndex, request.PrevLogEntry+uint64(len(request.Entries)))
	if request.PrevLogEntry <= appliedIndex {
		request.Entries = request.Entries[min(appliedIndex-request.PrevLogEntry, uint64(len(request.Entries))):]
		request.PrevLogEntry, request.PrevLogTerm = 0, 0
	}
}

// getLastContact returns the time of the last message from a leader, even if raft was blocked on the disk.
func (t *Transport) getLastContact() time.Time {
	last := t.raft.Load().LastContact()
	if heartbeat := t.lastHeartbeatTime.Load(); heartbeat != nil && heartbeat.After(last) {
		return *heartbeat
	}
	return last
}

// StartElection makes a follower start an election immediately, by injecting a TimeoutNow request.
func (t *Transport) StartElection() {
	t.enqueueRPC(t.localRequests, newOneWayRPC(&raft.TimeoutNowRequest{RPCHeader: t.buildHeader()}))
}

// AppendEntries retries until the follower responds or replication to it ends. After a returned error, raft
// would back off for up to 10 s.
func (t *Transport) AppendEntries(id raft.ServerID, target raft.ServerAddress, args *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	isHeartbeat := args.PrevLogEntry == 0 && args.LeaderCommitIndex == 0 && len(args.Entries) == 0
	request := *args
	request.LeaderCommitIndex = t.options.Log.getDurableIndex(args.LeaderCommitIndex)
	for {
		err := t.sendAppendEntries(raft.Server{ID: id, Address: target}, &request, resp)
		if err == nil && resp.Success && !isHeartbeat {
			t.recordAcceptance(raft.Server{ID: id, Address: target}, &request)
		}
		if err == nil && resp.Success && t.shouldDelayFollower(args.Entries) {
			leasetime.Sleep(t.ctx, batchDelay)
		}
		if err == nil || isHeartbeat || !t.isReplicatingTo(args.Term, id) || !leasetime.Sleep(t.ctx, retryInterval) {
			return err
		}
	}
}

// shouldDelayFollower reports whether an up-to-date follower stored entries only after they committed.
// Delaying it batches its syncs, and leaves the leader's CPU and bandwidth to the followers in the quorum.
func (t *Transport) shouldDelayFollower(entries []*raft.Log) bool {
	n := len(entries)
	return n > 0 && n < maxBatchEntries && t.raft.Load() != nil && entries[n-1].Index <= t.raft.Load().CommitIndex()
}

func (t *Transport) isReplicatingTo(term uint64, id raft.ServerID) bool {
	r := t.raft.Load()
	return r != nil && r.State() == raft.Leader && r.CurrentTerm() == term &&
		slices.ContainsFunc(r.GetConfiguration().Configuration().Servers, func(s raft.Server) bool { return s.ID == id })
}

// RequestVote implements raft.Transport.
func (t *Transport) RequestVote(id raft.ServerID, target raft.ServerAddress, args *raft.RequestVoteRequest, resp *raft.RequestVoteResponse) error {
	return callWithRedial(func() error { return t.NetworkTransport.RequestVote(id, target, args, resp) })
}

// RequestPreVote implements raft.WithPreVote.
func (t *Transport) RequestPreVote(id raft.ServerID, target raft.ServerAddress, args *raft.RequestPreVoteRequest, resp *raft.RequestPreVoteResponse) error {
	return callWithRedial(func() error { return t.NetworkTransport.RequestPreVote(id, target, args, resp) })
}

// callWithRedial retries call up to poolSize times, because pooled connections may have broken while idle.
// Each broken connection would otherwise fail an election.
func callWithRedial(call func() error) (err error) {
	for range poolSize + 1 {
		err = call()
		if _, isDialError := errors.AsType[dialError](err); err == nil || isDialError {
			break
		}
	}
	return err
}

// SetPeerAddress records the address that a peer reported. It overrides Raft's configuration, so cores can
// reconnect after all of their addresses change.
func (t *Transport) SetPeerAddress(a membership.Address) { t.addressOverrides.Store(a.ID, a) }

// GetPeerAddress returns the address that SetPeerAddress recorded for id.
func (t *Transport) GetPeerAddress(id membership.ID) (membership.Address, bool) {
	value, _ := t.addressOverrides.Load(id)
	a, ok := value.(membership.Address)
	return a, ok
}

// ServerAddr implements raft.ServerAddressProvider.
func (t *Transport) ServerAddr(id raft.ServerID) (raft.ServerAddress, error) {
	if a, ok := t.GetPeerAddress(membership.ID(id)); ok {
		return raft.ServerAddress(a.String()), nil
	}
	return "", errors.ErrUnsupported // raft falls back on its configuration
}

// Close closes every connection and the listener. It is idempotent.
func (t *Transport) Close() error {
	t.cancel()
	err := t.NetworkTransport.Close()
	t.CloseStreams()
	return err
}
