// Package leasetime holds the timing rules that holders and authorities share: the
// suspend-aware clock, the safety margin and the renewal interval. It is not stable API.
package leasetime

import (
	"context"
	"time"

	"golang.org/x/sys/unix"
)

// GetHoldDuration returns how long after sending an acknowledged renewal a holder may act.
// The margin covers clocks whose rates differ by up to 2%.
func GetHoldDuration(ttl time.Duration) time.Duration { return ttl - ttl/20 }

// GetRenewalInterval returns the time between a session's renewals.
func GetRenewalInterval(ttl time.Duration) time.Duration { return ttl / 5 }

// Uptime reads the kernel's monotonic clock that includes suspended time.
func Uptime() time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(suspendAwareClock, &now); err != nil {
		panic("leasetime: cannot read the lease clock: " + err.Error())
	}
	return time.Duration(now.Nano())
}

// Sleep waits for duration, and returns false if ctx ends first.
func Sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-ctx.Done():
		return false
	}
}
