package core

import (
	"fmt"
	"testing"
	"time"
)

func TestDeadSessionExpiresWhileCoresRestart(t *testing.T) {
	const gracePeriod = 2 * time.Second
	for _, ttl := range []time.Duration{8 * time.Second, time.Minute} {
		for firstIndex := range 3 {
			t.Run(fmt.Sprint(ttl, " from core ", firstIndex), func(t *testing.T) {
				runSimulation(t, 3, func(t *testing.T, c *cluster) {
					for _, core := range c.cores {
						core.cfg.MaxTTL = time.Minute
					}
					c.startCores(c.cores...)
					holder, observer, renewalTime := &testClient{c: c, ttl: ttl}, &testClient{c: c}, time.Now()
					holder.openSession()
					holder.acquireLock("x")
					maxElapsed := ttl + 2*gracePeriod
					for restartCount := 0; len(observer.listLocks()) > 0; time.Sleep(250 * time.Millisecond) {
						elapsed := time.Since(renewalTime)
						if elapsed > maxElapsed {
							t.Fatalf("a lease with TTL %v is still held after %v", ttl, elapsed)
						}
						if elapsed > time.Duration(restartCount)*4*time.Second+time.Second && elapsed < ttl+gracePeriod {
							// Restart the leader and one more core in rotation, so that no core keeps its
							// own measurement.
							for _, core := range []*testCore{c.waitForLeader(), c.cores[(firstIndex+restartCount)%3]} {
								core.killNode()
								c.startCores(core)
								time.Sleep(400 * time.Millisecond)
							}
							restartCount++
							// The last election may take a second, and its leader expires nothing during its grace period.
							c.waitForLeader()
							maxElapsed = max(maxElapsed, time.Since(renewalTime)+gracePeriod+250*time.Millisecond)
						}
					}
					if elapsed := time.Since(renewalTime); elapsed < ttl {
						t.Errorf("a lease with TTL %v expired after %v", ttl, elapsed)
					}
				})
			})
		}
	}
}
