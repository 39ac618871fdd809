//go:build system

package ops

import (
	"context"
	"net"
	"testing"

	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/transport"
)

func TestSystemEdgeBeforeJoinReportsNotServing(t *testing.T) {
	t.Parallel()
	seedAddr, addr := procs.ReserveAddr(t), procs.ReserveAddr(t)
	procs.Host{}.Start(t, procs.GetBinaryPath(t, edgeUnit), "--listen", addr, "--gossip", procs.ReserveAddr(t), "--join", seedAddr)
	procs.WaitUntil(t, "the edge to listen", func() error {
		socket, err := net.Dial("tcp", addr)
		if err == nil {
			socket.Close()
		}
		return err
	})
	conn, err := transport.Endpoint{}.Connect(addr)
	requireNoError(t, err)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(t.Context(), procs.WaitTimeout)
	defer cancel()
	health := healthpb.NewHealthClient(conn)
	for _, service := range []string{"", "doyen.v1.Gateway"} {
		response, err := health.Check(ctx, &healthpb.HealthCheckRequest{Service: service})
		if response.GetStatus() != healthpb.HealthCheckResponse_NOT_SERVING {
			t.Errorf("service %q is %v before the edge has joined (error: %v)", service, response.GetStatus(), err)
		}
	}
	watch, err := health.Watch(ctx, new(healthpb.HealthCheckRequest))
	requireNoError(t, err)
	procs.Host{}.Start(t, procs.GetBinaryPath(t, edgeUnit), "--listen", procs.ReserveAddr(t), "--gossip", seedAddr)
	for status := healthpb.HealthCheckResponse_UNKNOWN; status != healthpb.HealthCheckResponse_SERVING; {
		response, err := watch.Recv()
		requireNoError(t, err)
		status = response.Status
	}
}
