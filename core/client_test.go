package core

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/core/internal/peering"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

const sessionKey = 7

// testClient simulates a gateway with one session. It fails the test if an epoch does not increase.
type testClient struct {
	c             *cluster
	stream        pb.Authority_SubmitClient
	closeConn     context.CancelFunc
	lastCallID    uint64
	session       uint64
	ttl           time.Duration
	epoch         uint64      // the highest epoch granted
	notifications []*pb.Reply // all replies except each call's final reply
}

func (c *cluster) newClient() *testClient {
	c.t.Helper()
	client := &testClient{c: c}
	client.openSession()
	return client
}

func (client *testClient) openSession() {
	client.session = 0
	client.session = client.submitWithRetry(&pb.Command{Op: &pb.Command_Open{Open: &pb.Open{Name: "tester", Ttl: durationpb.New(cmp.Or(client.ttl, limits.DefaultTTL))}}}).GetSession()
}

// submitOnce sends command to the current leader, with a timeout of 500 ms.
func (client *testClient) submitOnce(command *pb.Command) (reply *pb.Reply, err error) {
	if client.stream == nil {
		leader := client.c.findLeader()
		if leader == nil {
			return nil, peering.ErrNoLeader
		}
		conn := client.c.dialCore(leader, auth.Edge)
		client.closeConn = func() { _ = conn.Close() }

		defer time.AfterFunc(500*time.Millisecond, client.closeConn).Stop()
		client.stream, err = pb.NewAuthorityClient(conn).Submit(client.c.t.Context())
		if err != nil {
			return nil, peering.ErrNoLeader
		}
	}
	defer time.AfterFunc(500*time.Millisecond, client.closeConn).Stop()
	client.lastCallID++
	command.Call, command.Session, command.Key = client.lastCallID, client.session, sessionKey
	err = client.stream.Send(&pb.Commands{Commands: []*pb.Command{command}})
	for err == nil {
		var frame *pb.Replies
		frame, err = client.stream.Recv()
		for _, r := range frame.GetReplies() {
			if r.GetCall() == client.lastCallID && !r.GetMore() {
				reply = r
			} else {
				client.notifications = append(client.notifications, r)
			}
		}
		if reply != nil {
			return reply, errs.FromReply(reply)
		}
	}
	client.closeConn()
	client.stream = nil
	return nil, errs.New(pb.Code_UNAVAILABLE, "%v", err)
}

// submitWithRetry retries command after transient errors, and requires it to succeed.
func (client *testClient) submitWithRetry(command *pb.Command) (reply *pb.Reply) {
	client.c.t.Helper()
	var err error
	client.c.waitUntil(limits.DefaultTTL, func() error {
		reply, err = client.submitOnce(command)
		if errs.IsTransient(err) {
			return err
		}
		return nil
	})
	client.c.requireNoError(err)
	return reply
}

func (client *testClient) newAcquireCommand(name string, value []byte) *pb.Command {
	return &pb.Command{Op: &pb.Command_Acquire{Acquire: &pb.Acquire{Name: name, Request: client.lastCallID + 1, Value: value}}}
}

func (client *testClient) acquireLock(name string) uint64 {
	return client.recordGrant(client.submitWithRetry(client.newAcquireCommand(name, nil)))
}

func (client *testClient) recordGrant(reply *pb.Reply) uint64 {
	client.c.t.Helper()
	if reply.GetEpoch() <= client.epoch {
		client.c.t.Fatalf("got epoch %d, expected more than %d", reply.GetEpoch(), client.epoch)
	}
	client.epoch = reply.GetEpoch()
	return client.epoch
}

func (client *testClient) renewSession() {
	client.submitWithRetry(&pb.Command{Op: &pb.Command_Renew{Renew: &pb.Renew{}}})
}

// acquireAndRelease acquires and releases a lock with a value of size bytes, and returns the elapsed time.
// The renewal that follows is rate-limited, so it is not measured.
func (client *testClient) acquireAndRelease(size int) time.Duration {
	client.c.t.Helper()
	start := time.Now()
	name := fmt.Sprint("cycle", client.lastCallID)
	epoch := client.recordGrant(client.submitWithRetry(client.newAcquireCommand(name, make([]byte, size))))
	client.submitWithRetry(&pb.Command{Op: &pb.Command_Release{Release: &pb.Release{Resource: name, Epoch: epoch}}})
	elapsed := time.Since(start)
	client.renewSession()
	return elapsed
}

// runWorkload repeats acquireAndRelease for duration d, and returns its maximum latency.
func (client *testClient) runWorkload(d time.Duration) (longest time.Duration) {
	client.c.t.Helper()
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(500 * time.Millisecond) {
		longest = max(longest, client.acquireAndRelease(0))
	}
	return longest
}

func (client *testClient) isHeld(name string, epoch uint64) bool {
	return client.submitWithRetry(&pb.Command{Op: &pb.Command_Check{Check: &pb.CheckRequest{Resource: name, Epoch: epoch}}}).GetResultBit()
}

// holdLease acquires a lock, and returns a function that asserts that the lease is still held and that new
// grants succeed.
func (client *testClient) holdLease() (check func()) {
	epoch := client.acquireLock("kept")
	return func() {
		client.c.t.Helper()
		client.acquireAndRelease(0)
		if !client.isHeld("kept", epoch) {
			client.c.t.Fatal("the lease was lost")
		}
	}
}

func (client *testClient) listLocks() []*pb.Lock {
	return client.submitWithRetry(&pb.Command{Op: &pb.Command_ListLocks{ListLocks: &pb.ListLocksRequest{}}}).GetLocks().GetLocks()
}
