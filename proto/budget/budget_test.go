package budget

import (
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/doyen/doyen/proto/errs"
)

const (
	testCapacity = 64 << 20
	testShare    = 8
)

// fillFlows acquires 4 KiB for each flow in turn, until every flow is rejected.
func fillFlows(b *Budget, identity string, flowCount int) (usage []int) {
	usage = make([]int, flowCount)
	for hasAcquired := true; hasAcquired; {
		hasAcquired = false
		for flow := range flowCount {
			if b.TryAcquire(NewKey(identity, uint64(flow)), 4096, testShare) {
				usage[flow], hasAcquired = usage[flow]+4096, true
			}
		}
	}
	return usage
}

func TestSmallCallerIsAdmittedBesideGreedyFlows(t *testing.T) {
	for _, flowCount := range []int{1, 10, 1000, 100_000} {
		b := New("test", testCapacity, nil)
		fillFlows(b, "greedy", flowCount)
		if b.GetUsedBytes() > testCapacity*4/5 {
			t.Errorf("%d flows of one identity use %d bytes", flowCount, b.GetUsedBytes())
		}
		if !b.TryAcquire(NewKey("greedy", 1<<40), 300, testShare) {
			t.Errorf("a small flow is rejected beside %d greedy flows of its identity", flowCount)
		}
		if !b.TryAcquire(NewKey("other", 0), 1<<20, testShare) {
			t.Errorf("another identity is rejected beside %d greedy flows", flowCount)
		}
	}
}

func TestReleaseRestoresCapacityAndDeletesKeys(t *testing.T) {
	b := New("test", testCapacity, nil)
	for flow, size := range fillFlows(b, "greedy", 10) {
		b.Release(NewKey("greedy", uint64(flow)), size)
	}
	if b.GetUsedBytes() != 0 || len(b.flowBytes)+len(b.tenantBytes) != 0 {
		t.Errorf("%d bytes, %d flows and %d tenants remain", b.GetUsedBytes(), len(b.flowBytes), len(b.tenantBytes))
	}
}

func TestRejectionIsTransientCountedAndNamesBudget(t *testing.T) {
	registry := prometheus.NewRegistry()
	rejection := New("commands", testCapacity, registry).RecordRejection()
	if !errs.IsTransient(rejection) || !strings.Contains(rejection.Error(), "commands budget of 64 MiB") {
		t.Errorf("the rejection is %q", rejection)
	}
	families, err := registry.Gather()
	if err != nil || families[1].GetName() != "doyen_budget_refusals_total" || families[1].Metric[0].Counter.GetValue() != 1 {
		t.Errorf("the metrics are %v, with error %v", families, err)
	}
}

func TestReleaserReturnsEachReservationToItsKey(t *testing.T) {
	b := New("test", 1<<20, nil)
	releaser := Releaser{Budget: b}
	reservations := []Reservation{{Key{}, 1}, {Key{1, 1}, 2}, {Key{1, 1}, 4}, {}, {Key{1, 2}, 8}, {Key{1, 1}, 16}}
	for _, r := range reservations {
		b.Charge(r.Key, r.Size)
	}
	for _, r := range reservations {
		releaser.Add(r)
	}
	releaser.Flush()
	releaser.Flush()
	if b.GetUsedBytes() != 0 || len(b.flowBytes) != 0 || len(b.tenantBytes) != 0 {
		t.Errorf("%d bytes remain, with flows %v and tenants %v", b.GetUsedBytes(), b.flowBytes, b.tenantBytes)
	}
}
