package client

import (
	"math/rand/v2"
	"time"
)

const (
	// The dial budget is a token bucket. A new connection costs one token, or more at a loaded gateway.
	dialBudgetBurst     = 32
	dialBudgetPerSecond = 5
	// minPingRetryDelay is the first delay before a failed gateway is pinged again.
	minPingRetryDelay = 200 * time.Millisecond
	// minReconnectDelay is the first delay after a stream that ended early.
	minReconnectDelay = 20 * time.Millisecond
)

// dialPolicy computes the delays of reconnection. They grow with each attempt, and with the number of
// clients that may be reconnecting at once. A holder's are shorter, because it has a deadline.
type dialPolicy struct {
	holderTTL time.Duration // 0 unless the client holds something
	load      *loadEstimate
}

// getExtraDelay returns the load estimate, limited to three tenths of a holder's TTL.
func (p dialPolicy) getExtraDelay() time.Duration {
	if p.holderTTL > 0 {
		return min(p.load.getExtraDelay(), p.holderTTL*3/10)
	}
	return p.load.getExtraDelay()
}

// computeStagger returns the delay between the attempts of a hedged dial.
func (p dialPolicy) computeStagger() time.Duration {
	if p.holderTTL > 0 {
		return 75*time.Millisecond + p.getExtraDelay()*2/3
	}
	return 200*time.Millisecond + p.getExtraDelay()
}

// computeFailoverDelay spreads the dials of a gateway's clients, whose connections have just broken at once.
func (p dialPolicy) computeFailoverDelay() time.Duration { return rand.N(p.getExtraDelay() + 1) }

// computeRetryDelay returns the delay after the failed ping with the given zero-based index.
func (p dialPolicy) computeRetryDelay(attempt int) time.Duration {
	return p.computeBackoff(minPingRetryDelay+p.getExtraDelay()/4, attempt)
}

// computeReconnectDelay returns the delay after attempt+1 consecutive streams have ended early.
func (p dialPolicy) computeReconnectDelay(attempt int) time.Duration {
	return p.computeBackoff(minReconnectDelay+p.getExtraDelay()/8, attempt)
}

func (p dialPolicy) computeBackoff(initial time.Duration, attempt int) time.Duration {
	limit := time.Second + 2*p.getExtraDelay()
	if p.holderTTL > 0 {
		limit = minPingRetryDelay + p.getExtraDelay()/2
	}
	return min(initial<<min(attempt, 10), limit)
}

// computeRedialDelay returns the delay before another connection to a load balancer, which may reach
// another edge. At an unloaded gateway, a holder has time for about 16 within the default TTL.
func (p dialPolicy) computeRedialDelay(attempt int) time.Duration {
	if p.holderTTL > 0 {
		return minPingRetryDelay + p.getExtraDelay()/4
	}
	return addJitter((time.Second + p.getExtraDelay()) << min(attempt/2, 10))
}

// computeDialCost returns the tokens that a new connection takes from the dial budget.
func (p dialPolicy) computeDialCost() int { return 1 + int(p.getExtraDelay()/(300*time.Millisecond)) }

// addJitter returns a random duration between three and five quarters of delay.
func addJitter(delay time.Duration) time.Duration { return delay*3/4 + rand.N(delay/2+1) }
