package authority

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/core/ledger"
	"github.com/doyen/doyen/integration/simnet"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
)

const ttl = 5 * time.Second

// harness is two members that share a log, each behind a gRPC server. It runs in virtual time, where a
// leaked goroutine fails the test.
type harness struct {
	*testing.T
	members [2]*Authority
	clients [2]pb.AuthorityClient
	format  uint32 // the ledger format of the next term
	endTerm func() // cancels the current term and waits for Lead to return

	mu             sync.Mutex
	leader         string
	latency        time.Duration // commit latency of each entry
	failsAppends   bool
	confirmLatency time.Duration
	confirmErr     error
	entries        []*pb.Entry
}

func runWithHarness(t *testing.T, mode pb.Mode, test func(h *harness)) {
	synctest.Test(t, func(t *testing.T) {
		h, network := &harness{T: t, format: ledger.Format, endTerm: func() {}}, simnet.New(1)
		for i := range h.members {
			h.members[i] = New(Config{Mode: mode, Leader: func() string {
				h.mu.Lock()
				defer h.mu.Unlock()
				return h.leader
			}})
			ip := fmt.Sprint("10.0.0.", i+1)
			listener, err := network.Host(ip).Listen(":7400")
			h.requireNoError(err)
			server := grpc.NewServer(grpc.MaxRecvMsgSize(limits.MessageBytes), grpc.WaitForHandlers(true))
			pb.RegisterAuthorityServer(server, h.members[i])
			go func() { _ = server.Serve(listener) }()
			t.Cleanup(server.Stop)
			conn, err := grpc.NewClient("passthrough:///"+ip+":7400", grpc.WithContextDialer(network.Host("10.0.1.1").Dial),
				grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(64<<10),
				grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(limits.MessageBytes)))
			h.requireNoError(err)
			t.Cleanup(func() { _ = conn.Close() })
			h.clients[i] = pb.NewAuthorityClient(conn)
		}
		defer func() { h.endTerm() }()
		test(h)
	})
}

func (h *harness) requireNoError(err error) {
	h.Helper()
	if err != nil {
		h.Fatal(err)
	}
}

func (h *harness) withLock(change func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	change()
}

// fakeLog commits one entry at a time, on every member.
type fakeLog struct {
	harness *harness
	ctx     context.Context
	pending chan appendRequest
}

type appendRequest struct {
	data []byte
	done chan error
}

func (l fakeLog) Append(data []byte) error {
	done := make(chan error, 1)
	l.pending <- appendRequest{data, done}
	select {
	case err := <-done:
		return err
	case <-l.ctx.Done():
		return l.ctx.Err()
	}
}

// ConfirmLeadership takes harness.confirmLatency, and reports the leadership at the time of the call.
func (l fakeLog) ConfirmLeadership() (err error) {
	var latency time.Duration
	l.harness.withLock(func() { latency, err = l.harness.confirmLatency, l.harness.confirmErr })
	leasetime.Sleep(l.ctx, latency)
	return err
}

var errDisk = errors.New("the disk has failed")

func (h *harness) runCommitLoop(l fakeLog) {
	for {
		var next appendRequest
		select {
		case next = <-l.pending:
		case <-l.ctx.Done():
			return
		}
		var latency time.Duration
		var failsAppends bool
		h.withLock(func() { latency, failsAppends = h.latency, h.failsAppends })
		select {
		case <-time.After(latency):
		case <-l.ctx.Done():
			return
		}
		if len(next.data) > limits.MessageBytes {
			h.Errorf("an entry has %d bytes", len(next.data))
		}
		if failsAppends {
			next.done <- errDisk
			continue
		}
		h.withLock(func() { h.entries = append(h.entries, decodeEntry(next.data)) })
		for _, member := range h.members {
			member.Apply(next.data)
		}
		next.done <- nil
	}
}

// electLeader starts a term on member. The channel receives the result of Lead.
func (h *harness) electLeader(member int) <-chan error {
	h.endTerm()
	ctx, cancel := context.WithCancel(h.Context())
	log, termResult := fakeLog{h, ctx, make(chan appendRequest, 1)}, make(chan error, 1)
	var loops sync.WaitGroup
	loops.Go(func() { h.runCommitLoop(log) })
	loops.Go(func() { termResult <- h.members[member].Lead(ctx, log, func() uint32 { return h.format }) })
	h.endTerm = func() { cancel(); loops.Wait() }
	h.withLock(func() { h.leader = fmt.Sprint("member-", member) })
	synctest.Wait()
	return termResult
}

func newCommand(session uint64, op proto.Message) *pb.Command {
	c := &pb.Command{Session: session}
	fields := c.ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		if f := fields.Get(i); f.Message() == op.ProtoReflect().Descriptor() {
			c.ProtoReflect().Set(f, protoreflect.ValueOfMessage(op.ProtoReflect()))
		}
	}
	return c
}

// testGateway is one Submit stream. Only the test's goroutine uses it.
type testGateway struct {
	*harness
	stream        pb.Authority_SubmitClient
	lastCallID    uint64
	replies       map[uint64]*pb.Reply // the final reply, by call id
	notifications []*pb.Reply
}

func (h *harness) connectGateway(member int) *testGateway {
	h.Helper()
	ctx, cancel := context.WithTimeout(h.Context(), time.Hour)
	h.Cleanup(cancel)
	stream, err := h.clients[member].Submit(ctx)
	h.requireNoError(err)
	if first, err := stream.Recv(); err != nil || first.Incarnation == "" {
		h.Fatalf("the first frame is %v, %v", first, err)
	}
	return &testGateway{harness: h, stream: stream, replies: map[uint64]*pb.Reply{}}
}

func (gateway *testGateway) sendCommands(commands ...*pb.Command) {
	gateway.Helper()
	for _, c := range commands {
		gateway.lastCallID++
		c.Call = gateway.lastCallID
	}
	gateway.requireNoError(gateway.stream.Send(&pb.Commands{Commands: commands}))
}

func (gateway *testGateway) readFrame() {
	gateway.Helper()
	frame, err := gateway.stream.Recv()
	gateway.requireNoError(err)
	for _, reply := range frame.Replies {
		if reply.Call == 0 {
			gateway.notifications = append(gateway.notifications, reply)
		} else if !reply.More {
			gateway.replies[reply.Call] = reply
		}
	}
}

func (gateway *testGateway) waitForReply(c *pb.Command) *pb.Reply {
	gateway.Helper()
	for gateway.replies[c.Call] == nil {
		gateway.readFrame()
	}
	return gateway.replies[c.Call]
}

func (gateway *testGateway) receiveNotification() *pb.Reply {
	gateway.Helper()
	for len(gateway.notifications) == 0 {
		gateway.readFrame()
	}
	first := gateway.notifications[0]
	gateway.notifications = gateway.notifications[1:]
	return first
}

func (gateway *testGateway) submitCommand(session uint64, op proto.Message) *pb.Reply {
	gateway.Helper()
	c := newCommand(session, op)
	gateway.sendCommands(c)
	return gateway.waitForReply(c)
}

func (gateway *testGateway) mustSubmit(session uint64, op proto.Message) *pb.Reply {
	gateway.Helper()
	reply := gateway.submitCommand(session, op)
	if reply.GetError() != nil {
		gateway.Fatalf("%T: %v", op, reply.GetError())
	}
	return reply
}

func newOpenRequest(ttl time.Duration) *pb.Open {
	return &pb.Open{Name: "holder", Ttl: durationpb.New(ttl)}
}

// openSession opens a session and attaches it to this gateway.
func (gateway *testGateway) openSession(ttl time.Duration) uint64 {
	gateway.Helper()
	session := gateway.mustSubmit(0, newOpenRequest(ttl)).Session
	gateway.attachSession(session)
	return session
}

func (gateway *testGateway) attachSession(session uint64) {
	gateway.mustSubmit(session, &pb.Attach{Quiet: true})
}

func (gateway *testGateway) requireExpiry(session uint64, at time.Time) {
	gateway.Helper()
	notice := gateway.receiveNotification()
	if notice.Session != session || notice.GetError().GetCode() != pb.Code_SESSION_EXPIRED || !time.Now().Equal(at) {
		gateway.Fatalf("got %v, %v after session %d should expire", notice, time.Since(at), session)
	}
}

func (h *harness) getUsage(member int) ledger.Usage {
	a := h.members[member]
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.ledger.Usage()
}
