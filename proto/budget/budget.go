// Package budget divides a server's memory fairly between its callers. A caller's limit is a fraction
// of the unused capacity, so it falls as the budget fills: a caller that uses much is rejected while
// there is still capacity for one that uses little, for any number of callers. It is not stable API.
package budget

import (
	"sync"

	"github.com/cespare/xxhash/v2"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

// Key identifies a caller. Capacity is divided between tenants, and then between each tenant's flows.
type Key struct {
	// Tenant is an identity at a gateway, and a gateway's stream at an authority.
	Tenant uint64
	// Flow is a session, a stream or a connection.
	Flow uint64
}

// NewKey returns the key of one flow of the identity with the given name.
func NewKey(identity string, flow uint64) Key { return Key{xxhash.Sum64String(identity), flow} }

// Share is the divisor of the headroom that limits one flow. With a Share of n, the only flow of
// a budget can use 1/(n+1.25) of the capacity.
type Share int

// tenantPenaltyDivisor sets how much of a tenant's usage is deducted from its own headroom. One
// tenant can therefore use at most four fifths of the capacity that the others leave.
const tenantPenaltyDivisor = 4

// Budget is safe for concurrent use. It never blocks.
type Budget struct {
	capacity   int
	rejection  *errs.Error
	rejections prometheus.Counter

	mu          sync.Mutex
	usedBytes   int
	tenantBytes map[uint64]int
	flowBytes   map[Key]int
}

// New returns a budget of capacity bytes. name identifies it in errors, and is the "budget" label of
// its metrics. registry may be nil.
func New(name string, capacity int, registry prometheus.Registerer) *Budget {
	b := &Budget{
		capacity: capacity, tenantBytes: map[uint64]int{}, flowBytes: map[Key]int{},
		rejection: errs.New(pb.Code_OVERLOADED, "the caller exceeds its share of the server's %s budget of %d MiB; retry with backoff", name, capacity>>20),
	}
	factory, labels := promauto.With(registry), prometheus.Labels{"budget": name}
	factory.NewGauge(prometheus.GaugeOpts{Name: "doyen_budget_capacity_bytes", Help: "The size of a memory budget.", ConstLabels: labels}).Set(float64(capacity))
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "doyen_budget_used_bytes", Help: "The part of a memory budget that is in use.", ConstLabels: labels},
		func() float64 { return float64(b.GetUsedBytes()) })
	b.rejections = factory.NewCounter(prometheus.CounterOpts{Name: "doyen_budget_refusals_total", Help: "Calls refused and readers dropped by a budget.", ConstLabels: labels})
	return b
}

// TryAcquire reserves size bytes for key, and reports whether they were within its share.
func (b *Budget) TryAcquire(key Key, size int, share Share) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	tenantBytes, flowBytes := b.tenantBytes[key.Tenant], b.flowBytes[key]
	headroom := b.capacity - b.usedBytes - tenantBytes/tenantPenaltyDivisor
	if (flowBytes+size)*int(share) > headroom {
		return false
	}
	b.usedBytes += size
	b.tenantBytes[key.Tenant], b.flowBytes[key] = tenantBytes+size, flowBytes+size
	return true
}

// Charge reserves size bytes for key even beyond its share, for memory that is already allocated.
func (b *Budget) Charge(key Key, size int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.usedBytes += size
	b.tenantBytes[key.Tenant] += size
	b.flowBytes[key] += size
}

// Release returns size bytes that key acquired.
func (b *Budget) Release(key Key, size int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.usedBytes -= size
	subtractUsage(b.tenantBytes, key.Tenant, size)
	subtractUsage(b.flowBytes, key, size)
}

func subtractUsage[K comparable](usage map[K]int, key K, size int) {
	if remaining := usage[key] - size; remaining == 0 {
		delete(usage, key)
	} else {
		usage[key] = remaining
	}
}

// RecordRejection counts one rejection, and returns the OVERLOADED error that names the budget.
func (b *Budget) RecordRejection() *errs.Error {
	b.rejections.Inc()
	return b.rejection
}

// GetUsedBytes returns the bytes acquired and not yet released.
func (b *Budget) GetUsedBytes() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.usedBytes
}
