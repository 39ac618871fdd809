package service

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/budget"
)

const (
	requestBudgetBytes = 64 << 20
	requestShare       = 3
)

// requestBudgets bound the memory of large gRPC requests while their calls run.
type requestBudgets struct{ requests, polls *budget.Budget }

func newRequestBudgets(registry prometheus.Registerer) requestBudgets {
	return requestBudgets{budget.New("grpc_requests", requestBudgetBytes, registry), budget.New("grpc_polls", requestBudgetBytes, registry)}
}

// AdmitRequest charges a decoded request of size bytes until ctx ends, or returns OVERLOADED. pollKey is
// non-nil if the request renews a polling worker's leases, which then has a second budget.
func (s *Service) AdmitRequest(ctx context.Context, caller auth.Caller, size int, pollKey *budget.Key) error {
	selected, key := s.requestBudgets.requests, budget.NewConnectionKey(ctx, caller.Name)
	isAdmitted := selected.TryAcquire(key, size, requestShare)
	if !isAdmitted && pollKey != nil {
		selected, key = s.requestBudgets.polls, *pollKey
		isAdmitted = selected.TryAcquire(key, size, requestShare)
	}
	if !isAdmitted {
		return selected.RecordRejection()
	}
	context.AfterFunc(ctx, func() { selected.Release(key, size) })
	return nil
}
