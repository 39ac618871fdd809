package client

import (
	"math"

	"github.com/doyen/doyen/proto/limits"
)

// ReportLoad sets the partition's present load, in any unit that the whole group shares, such as requests
// per second. The planner balances the sums. The value stands until the next call, and the latest is sent
// once a second, so ReportLoad never waits for the network and may be called at any rate. It returns
// ErrInvalid for a negative or non-finite load, and has no effect once ownership has ended.
func (p *partitionOwnership) ReportLoad(load float64) error {
	if err := limits.ValidateLoad(load); err != nil {
		return err
	}
	p.loadBits.Store(math.Float64bits(load))
	// Taking driver.mu at most once per tick keeps frequent calls from delaying renewals.
	if !p.isLoadQueued.Load() && !p.isLoadQueued.Swap(true) {
		p.driver.mu.Lock()
		defer p.driver.mu.Unlock()
		p.driver.changedLoads = append(p.driver.changedLoads, p)
	}
	return nil
}

// submitLoads passes the loads reported since the last tick to the machine. It requires mu.
func (d *driver) submitLoads() {
	for _, p := range d.changedLoads {
		p.isLoadQueued.Store(false)
		d.machine.SetLoad(p.state, math.Float64frombits(p.loadBits.Load()))
	}
	d.changedLoads = nil
}
