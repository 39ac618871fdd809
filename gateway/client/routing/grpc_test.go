package routing_test

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/gateway/client/routing"
)

func (h *harness) dialWorker(w *worker) *grpc.ClientConn {
	conn, err := grpc.NewClient("passthrough:///"+w.getOwner().Address, h.listDialOptions()...)
	h.requireNoError(err)
	h.Cleanup(func() { conn.Close() })
	return conn
}

func (w *worker) serveGRPC(options ...grpc.ServerOption) {
	server := grpc.NewServer(options...)
	testpb.RegisterTestServiceServer(server, w)
	healthpb.RegisterHealthServer(server, health.NewServer())
	go server.Serve(w.listen()) //nolint:errcheck // it returns nil after Stop
	w.harness.Cleanup(server.Stop)
}

func TestGRPCRefusalFromNestedCallIsNotRetried(t *testing.T) {
	const retryPolicy = `{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 3, "initialBackoff": "0.1s",
		"maxBackoff": "1s", "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`
	for _, p := range []protocol{grpcUnary, grpcStream} {
		runHarness(t, p, func(h *harness) {
			h.grantPartitions(h.startWorker(1))
			refusing := h.startWorker(2)
			proxiedCall := h.newGRPCCaller(h.dialWorker(refusing))
			routedCall := h.newCaller(routing.Sender{Router: &fixedLocator{owner: refusing.getOwner()}, Timeout: time.Second})
			h.onCall = func(ctx context.Context, _ *worker, payload string) (err error) {
				if fields, _ := metadata.FromIncomingContext(ctx); payload == "proxied" {
					_, err = proxiedCall(metadata.NewOutgoingContext(ctx, fields), "")
				} else {
					_, err = routedCall(routing.WithKey(ctx, "key"), "")
				}
				return err
			}
			call := h.newGRPCCaller(h.newClientConn(routing.Sender{Router: h.newRouter()}, grpc.WithDefaultServiceConfig(retryPolicy)))
			for _, payload := range []string{"proxied", "routed"} {
				if _, err := call(routing.WithKey(h.Context(), "key"), payload); status.Code(err) != codes.Unavailable || errors.Is(err, routing.ErrNotDelivered) {
					h.Errorf("%s: the %s call returned %v, expected the nested Unavailable status", p, payload, err)
				}
			}
			h.requireCallCount(2)
		})
	}
}

func TestInterceptorsCheckOnlyNamedServices(t *testing.T) {
	for _, p := range []protocol{grpcUnary, grpcStream} {
		runHarness(t, p, func(h *harness) {
			w, service := h.newWorker(1), testpb.TestService_ServiceDesc.ServiceName
			w.serveGRPC(grpc.UnaryInterceptor(w.UnaryInterceptor(service)), grpc.StreamInterceptor(w.StreamInterceptor(service)))
			h.grantPartitions(w)
			conn := h.dialWorker(w)
			if _, err := h.newGRPCCaller(conn)(h.Context(), ""); status.Code(err) != codes.InvalidArgument {
				h.Errorf("%s: a call without a key returned %v, expected InvalidArgument", p, err)
			}
			_, err := healthpb.NewHealthClient(conn).Check(h.Context(), &healthpb.HealthCheckRequest{})
			h.requireNoError(err)
			watch, err := healthpb.NewHealthClient(conn).Watch(h.Context(), &healthpb.HealthCheckRequest{})
			h.requireNoError(err)
			_, err = watch.Recv()
			h.requireNoError(err)
		})
	}
}

func TestStreamToServerWithoutInterceptorTimesOut(t *testing.T) {
	runHarness(t, grpcStream, func(h *harness) {
		w := h.newWorker(1)
		w.serveGRPC()
		_, err := h.newCaller(routing.Sender{Router: &fixedLocator{owner: w.getOwner()}})(routing.WithKey(h.Context(), "key"), "")
		if status.Code(err) != codes.DeadlineExceeded || errors.Is(err, routing.ErrNotDelivered) {
			h.Errorf("the call returned %v, expected DeadlineExceeded", err)
		}
	})
}

func TestStreamReceivesNoMessageAfterLossOfOwnership(t *testing.T) {
	runHarness(t, grpcStream, func(h *harness) {
		h.grantPartitions(h.startWorker(1))
		stream, err := testpb.NewTestServiceClient(h.newClientConn(routing.Sender{Router: h.newRouter()})).FullDuplexCall(routing.WithKey(h.Context(), "key"))
		h.requireNoError(err)
		h.requireNoError(h.cluster.Expire("w1"))
		h.requireNoError(stream.Send(&testpb.StreamingOutputCallRequest{}))
		if _, err := stream.Recv(); status.Code(err) != codes.Aborted {
			h.Errorf("Recv returned %v, expected Aborted", err)
		}
		h.requireCallCount(0)
	})
}

func TestResolverStopsDialingFormerOwnerAndSurvivesIdleMode(t *testing.T) {
	runHarness(t, grpcUnary, func(h *harness) {
		w, stopped := h.startWorker(1), h.newWorker(2)
		h.grantPartitions(w)
		locator := &fixedLocator{owner: stopped.getOwner()}
		locator.setOwnerAfter(time.Second, w.getOwner())
		var dialCount atomic.Int64
		call := h.newGRPCCaller(h.newClientConn(routing.Sender{Router: locator}, grpc.WithIdleTimeout(5*time.Minute),
			grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
				dialCount.Add(1)
				return h.network.Host(callerIP).Dial(ctx, address)
			})))
		h.requireReply(call, "key", w)
		time.Sleep(2 * time.Minute)
		h.requireReply(call, "key", w)
		previousCount := dialCount.Load()
		time.Sleep(10 * time.Minute)
		h.requireReply(call, "key", w)
		if count := dialCount.Load() - previousCount; count != 1 {
			h.Errorf("the connection dialed %d more times, expected 1 after idle mode", count)
		}
	})
}
