// Package healthcheck serves the readiness of a core or an edge through gRPC's health service. It is not
// stable API.
package healthcheck

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/doyen/doyen/proto/leasetime"
)

const healthPollInterval = 200 * time.Millisecond

// healthServer calls checkReady on demand, so no goroutine runs between calls.
type healthServer struct {
	*health.Server
	checkReady   func() error // may be nil
	serviceNames []string
	mu           sync.Mutex // prevents an older status from overwriting a newer one
}

// Register registers the health service. The server and serviceNames are SERVING unless checkReady
// returns an error.
func Register(server grpc.ServiceRegistrar, checkReady func() error, serviceNames ...string) {
	healthpb.RegisterHealthServer(server, &healthServer{Server: health.NewServer(), checkReady: checkReady, serviceNames: serviceNames})
}

func (h *healthServer) updateStatus() {
	h.mu.Lock()
	defer h.mu.Unlock()
	status := healthpb.HealthCheckResponse_SERVING
	if h.checkReady != nil && h.checkReady() != nil {
		status = healthpb.HealthCheckResponse_NOT_SERVING
	}
	h.SetServingStatus("", status)
	for _, name := range h.serviceNames {
		h.SetServingStatus(name, status)
	}
}

func (h *healthServer) Check(ctx context.Context, request *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	h.updateStatus()
	return h.Server.Check(ctx, request)
}

func (h *healthServer) List(ctx context.Context, request *healthpb.HealthListRequest) (*healthpb.HealthListResponse, error) {
	h.updateStatus()
	return h.Server.List(ctx, request)
}

func (h *healthServer) Watch(request *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
	h.updateStatus()
	var poller sync.WaitGroup
	defer poller.Wait()
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	poller.Go(func() {
		for leasetime.Sleep(ctx, healthPollInterval) {
			h.updateStatus()
		}
	})
	return h.Server.Watch(request, stream)
}
