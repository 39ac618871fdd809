package session

import "time"

const (
	// minHedgeDelay is the shortest time that calls remain unanswered before other gateways are probed.
	minHedgeDelay     = 500 * time.Millisecond
	maxHedgeDoublings = 2
	// The delay between retries of rejected calls doubles from minRetryInterval to maxRetryInterval.
	minRetryInterval = 100 * time.Millisecond
	maxRetryInterval = 800 * time.Millisecond
)

// latencyEstimate smooths the latency of renewals with the weights of TCP's retransmission timer.
type latencyEstimate struct{ mean, deviation time.Duration }

func (e *latencyEstimate) addSample(latency time.Duration) {
	// One outage must not delay the hedges of the following minute.
	latency = min(latency, 2*e.mean+minHedgeDelay)
	e.deviation += ((latency - e.mean).Abs() - e.deviation) / 4
	e.mean += (latency - e.mean) / 8
}

// SetExtraHedgeDelay sets the addition to the hedge delay for the load of the gateway or this process.
func (m *Machine) SetExtraHedgeDelay(delay time.Duration) { m.extraHedgeDelay = delay }

// computeHedgeDelay follows the observed latency and load. A holder's stays under two fifths of the
// TTL, which leaves more than a third of the TTL for the failover. Another client's doubles with each
// stream that had no answer.
func (m *Machine) computeHedgeDelay() time.Duration {
	delay := max(minHedgeDelay, m.latency.mean+4*m.latency.deviation) + m.extraHedgeDelay
	if !m.IsHolder() {
		return m.addJitter(delay << min(max(0, m.silentStreamCount-1), maxHedgeDoublings))
	}
	return max(minHedgeDelay, m.addJitter(min(delay, m.config.TTL*8/25)))
}

// computeAttachRenewalDelay returns how long the renewal that an Attach carries is the only one. All the
// clients of a loaded gateway attach at once after an election, and a renewal RPC for each would double
// that work. A worker does not wait, because its replay may be long.
func (m *Machine) computeAttachRenewalDelay() time.Duration {
	if len(m.workers) > 0 {
		return 0
	}
	return max(0, min(m.extraHedgeDelay, (m.deadline-m.now.Lease)/2))
}

// addJitter lengthens delay by up to a quarter.
func (m *Machine) addJitter(delay time.Duration) time.Duration {
	return delay + time.Duration(float64(delay)*m.config.Jitter/4)
}

// scheduleNextRetry doubles the interval while each round of retries is rejected again.
func (m *Machine) scheduleNextRetry() {
	if m.now.Lease-m.nextRetry > maxRetryInterval {
		m.retryInterval = 0
	}
	m.retryInterval = min(max(2*m.retryInterval, minRetryInterval), maxRetryInterval)
	m.nextRetry = m.now.Lease + m.addJitter(m.retryInterval)
}
