package simnet_test

import (
	"context"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/integration/simnet"
)

func TestGRPCRecoversAfterPartitionAndCrash(t *testing.T) {
	runWithFixture(t, func(w fixture) {
		w.SetDefaultLink(simnet.Link{Delay: time.Millisecond, Jitter: time.Millisecond})
		w.SetName("server", ipB)
		startServer := func() {
			server, l := grpc.NewServer(), must(w.Host(ipB).Listen(":80"))
			healthpb.RegisterHealthServer(server, health.NewServer())
			go func() { _ = server.Serve(l) }()
			w.Cleanup(server.Stop)
		}
		conn := must(grpc.NewClient("passthrough:///server:80",
			grpc.WithContextDialer(w.a.Dial), grpc.WithTransportCredentials(insecure.NewCredentials())))
		defer conn.Close()
		expectCheckCode := func(expected codes.Code, options ...grpc.CallOption) {
			w.Helper()
			ctx, cancel := context.WithTimeout(w.Context(), 10*time.Second)
			defer cancel()
			if _, err := healthpb.NewHealthClient(conn).Check(ctx, nil, options...); status.Code(err) != expected {
				w.Fatalf("got %v, expected %v", err, expected)
			}
		}
		startServer()
		expectCheckCode(codes.OK)
		w.Isolate(ipB)
		expectCheckCode(codes.DeadlineExceeded)
		w.Heal()
		expectCheckCode(codes.OK)
		w.b.Crash()
		expectCheckCode(codes.Unavailable)
		startServer()
		expectCheckCode(codes.OK, grpc.WaitForReady(true))
	})
}

func BenchmarkWriteAndRead(b *testing.B) {
	n := simnet.New(1)
	l := must(n.Host(ipB).Listen(":80"))
	c, s := must(n.Host(ipA).Dial(b.Context(), ipB+":80")), must(l.Accept())
	message := make([]byte, 128)
	b.ReportAllocs()
	for b.Loop() {
		must(c.Write(message))
		must(s.Read(message))
	}
}
