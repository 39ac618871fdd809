package leasetime

import (
	"testing"
	"time"

	"github.com/doyen/doyen/proto/limits"
)

func TestHoldDurationEndsBeforeExpiryUnderClockDrift(t *testing.T) {
	for _, ttl := range []time.Duration{limits.MinTTL, limits.DefaultTTL, limits.AbsoluteMaxTTL} {
		if holdSeconds := GetHoldDuration(ttl).Seconds() / 0.98; holdSeconds >= ttl.Seconds()/1.02 {
			t.Errorf("under a TTL of %v a holder may act for %v seconds", ttl, holdSeconds)
		}
	}
}
