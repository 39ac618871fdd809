package client_test

import (
	"context"
	"errors"
	"iter"
	"math"
	"net"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	"github.com/doyen/doyen/gateway/client"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

func getFirstError[T any](watch iter.Seq2[T, error]) error {
	for _, err := range watch {
		return err
	}
	return nil
}

func getError[T any](_ T, err error) error { return err }

// listCalls returns a call of each Client method that takes a name.
func listCalls(ctx context.Context, c *client.Client, name string) map[string]func() error {
	g := client.Group{Name: name, Partitions: 1}
	return map[string]func() error{
		"Lock":           func() error { return getError(c.Lock(ctx, name)) },
		"TryLock":        func() error { return getError(c.TryLock(ctx, name)) },
		"Check":          func() error { return getError(c.Check(ctx, name, 1)) },
		"Work":           func() error { return c.Work(ctx, g, waitForCancel) },
		"WorkTolerant":   func() error { return c.WorkTolerant(ctx, g, waitForCancel) },
		"Router":         func() error { return getError(c.Router(ctx, name)) },
		"TolerantRouter": func() error { return getError(c.TolerantRouter(ctx, name)) },
		"Watch":          func() error { return getFirstError(c.Watch(ctx, name)) },
		"WatchTolerant":  func() error { return getFirstError(c.WatchTolerant(ctx, name)) },
		"WatchLock":      func() error { return getFirstError(c.WatchLock(ctx, name)) },
	}
}

func TestClientInvalidNameFailsImmediately(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		c, startTime := h.dialClient("a"), time.Now()
		for name, expected := range map[string]error{
			"": client.ErrInvalid, "a#b#c": client.ErrInvalid, "a\nb": client.ErrInvalid, "\xff": client.ErrInvalid,
			strings.Repeat("x", 257): client.ErrLimit,
		} {
			for method, call := range listCalls(t.Context(), c, name) {
				if err := call(); !errors.Is(err, expected) || strings.Contains(err.Error(), "\n") {
					t.Errorf("%s(%q) returned %v, expected %v", method, name, err, expected)
				}
			}
		}
		if elapsed := time.Since(startTime); elapsed > 0 {
			t.Errorf("took %v, expected an immediate failure", elapsed)
		}
		h.acquireLock(c, strings.Repeat("é", 128))
	})
}

func TestNewInvalidConfigFails(t *testing.T) {
	for _, testCase := range []struct {
		cfg      client.Config
		expected error
	}{
		{client.Config{Name: "a#b"}, client.ErrInvalid},
		{client.Config{TTL: time.Millisecond}, client.ErrInvalid},
		{client.Config{TTL: -time.Second}, client.ErrInvalid},
		{client.Config{TTL: 2 * time.Hour}, client.ErrLimit},
		{client.Config{Timeout: -time.Second}, client.ErrInvalid},
		{client.Config{Gateways: []string{"127.0.0.1:port"}}, client.ErrInvalid},
		{client.Config{Certs: t.TempDir()}, client.ErrInvalid},
	} {
		if _, err := client.New(testCase.cfg); !errors.Is(err, testCase.expected) {
			t.Errorf("%+v returned %v, expected %v", testCase.cfg, err, testCase.expected)
		}
	}
}

func TestWorkInvalidGroupFailsWithoutCreatingGroup(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		c := h.dialClient("a")
		for _, testCase := range []struct {
			group    client.Group
			expected error
		}{
			{client.Group{}, client.ErrNotFound},
			{client.Group{Partitions: -1}, client.ErrInvalid},
			{client.Group{Partitions: 100_001}, client.ErrLimit},
			{client.Group{Partitions: 1, Quorum: 2}, client.ErrInvalid},
			{client.Group{Partitions: 1, HandoffTimeout: -time.Second}, client.ErrInvalid},
			{client.Group{Partitions: 1, Require: []string{""}}, client.ErrInvalid},
			{client.Group{Partitions: 1, Worker: client.Worker{Weight: math.NaN()}}, client.ErrInvalid},
			{client.Group{Partitions: 1, Worker: client.Worker{Weight: -1}}, client.ErrInvalid},
			{client.Group{Partitions: 1, Worker: client.Worker{Capacity: -1}}, client.ErrInvalid},
		} {
			testCase.group.Name = "g"
			if err := c.Work(t.Context(), testCase.group, waitForCancel); !errors.Is(err, testCase.expected) {
				t.Errorf("%+v returned %v, expected %v", testCase.group, err, testCase.expected)
			}
		}
		if event := pullEvents(t, c.Watch(t.Context(), "g"))(); len(event.Owners) > 0 {
			t.Fatalf("the group exists: %+v", event)
		}
	})
}

func TestWorkNilHandlerFails(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		c := h.dialClient("a")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		expectError(t, c.Work(ctx, newGroup(1), nil), client.ErrInvalid)
		expectError(t, c.WorkTolerant(ctx, newGroup(1), nil), client.ErrInvalid)
	})
}

func TestValueAndCheckpointOver4KiBFail(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		c, granted := h.dialClient("a"), h.startReportingWorker("b", newGroup(1))
		expectError(t, getError(c.Lock(t.Context(), "x", client.WithValue(make([]byte, 4097)))), client.ErrLimit)
		h.acquireLock(c, "x", client.WithValue(make([]byte, 4096)))
		requireNoError(t, h.Grant("g", "b"))
		p := <-granted
		requireNoError(t, p.Save(make([]byte, 4096)))
		expectError(t, p.Save(make([]byte, 4097)), client.ErrLimit)
		if len(p.Checkpoint()) != 4096 {
			t.Fatalf("the checkpoint has %d bytes, expected 4096", len(p.Checkpoint()))
		}
	})
}

func TestWorkConflictingSpecErrorNamesField(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		h.startReportingWorker("a", newGroup(4))
		err := <-h.startWorker("b", newGroup(8), waitForCancel)
		expectError(t, err, client.ErrConflict)
		if !strings.Contains(err.Error(), "partition") {
			t.Fatal(err)
		}
		granted := h.startReportingWorker("c", newGroup(0))
		requireNoError(t, h.Grant("g", "c", 3))
		if n := (<-granted).Partitions(); n != 4 {
			t.Fatalf("a worker with no spec has %d partitions, expected 4", n)
		}
	})
}

func TestWorkAfterGroupDeletionReturnsErrGroupDeleted(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		workResult := h.startWorker("a", newGroup(2), waitForCancel)
		requireNoError(t, h.Grant("g", "a"))
		requireNoError(t, getError(pb.NewGatewayClient(h.dialClient("admin").Conn()).DeleteGroup(t.Context(), &pb.DeleteGroupRequest{Group: "g"})))
		expectError(t, <-workResult, client.ErrGroupDeleted)
	})
}

func TestClientPartitionedFromCoreReturnsSpecificErrors(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		c := h.dialClient("a")
		first, second := h.acquireLock(c, "first"), h.acquireLock(c, "second")
		requireNoError(t, h.Split("a"))
		expectError(t, first.Release(t.Context()), client.ErrOutcomeUnknown)
		expectError(t, second.Release(t.Context()), client.ErrLost)
		for _, method := range []string{"TryLock", "Check", "Work", "Router", "Watch", "WatchLock"} {
			startTime := time.Now()
			if err := listCalls(t.Context(), c, "x")[method](); !errors.Is(err, client.ErrUnavailable) || time.Since(startTime) > 6*time.Second {
				t.Errorf("%s returned %v after %v, expected ErrUnavailable within 6s", method, err, time.Since(startTime))
			}
		}
	})
}

// rejectingGateway is a reachable gateway that answers every session request with err.
type rejectingGateway struct {
	pb.UnimplementedGatewayServer
	transport.Host
	listener *bufconn.Listener
	err      error
}

func (g rejectingGateway) Dial(ctx context.Context, _ string) (net.Conn, error) {
	return g.listener.DialContext(ctx)
}

func (g rejectingGateway) Connect(pb.Gateway_ConnectServer) error { return g.err }

func (g rejectingGateway) Ping(_ context.Context, req *pb.PingRequest) (*pb.PingResponse, error) {
	if req.Mode == pb.Mode_MODE_UNSPECIFIED {
		return new(pb.PingResponse), nil
	}
	return nil, g.err
}

func TestTryLockGatewayErrorPreservesCodeAndMessage(t *testing.T) {
	sentinels := map[pb.Code]error{
		pb.Code_DENIED: client.ErrDenied, pb.Code_NO_CORE: client.ErrNoCore,
		pb.Code_OVERLOADED: client.ErrOverloaded, pb.Code_UNAVAILABLE: client.ErrUnavailable,
	}
	for code := range sentinels {
		runInVirtualTime(t, func(t *testing.T, h harness) {
			cfg, server := h.Config("a"), grpc.NewServer()
			g := rejectingGateway{Host: cfg.Host, listener: bufconn.Listen(1 << 16), err: errs.New(code, "the cause")}
			pb.RegisterGatewayServer(server, g)
			startCall(func() error { return server.Serve(g.listener) })
			defer server.Stop()
			cfg.Host = g
			c, err := client.Dial(t.Context(), cfg)
			requireNoError(t, err)
			defer c.Close()

			_, err = c.TryLock(t.Context(), "x")
			for otherCode, sentinel := range sentinels {
				if errors.Is(err, sentinel) != (otherCode == code) || !strings.Contains(err.Error(), "the cause") {
					t.Errorf("code %v returned %v; errors.Is for %v is %v", code, err, otherCode, errors.Is(err, sentinel))
				}
			}
		})
	}
}

func TestDialWithoutListenerFailsImmediately(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		cfg, startTime := h.Config("a"), time.Now()
		h.Close()
		expectError(t, getError(client.Dial(t.Context(), cfg)), client.ErrUnavailable)
		if time.Since(startTime) > time.Second {
			t.Fatalf("took %v, expected an immediate failure", time.Since(startTime))
		}
	})
}
