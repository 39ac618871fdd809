//go:build linux

package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/grpc"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
)

const (
	lockCallTimeout      = 8 * time.Second // above the SDK's own timeout, below observationPeriod
	gradualStartInterval = 4 * time.Millisecond
	probeInterval        = 20 * time.Millisecond
)

// lockClient is one client of either system, with its own connections and session.
type lockClient struct {
	// acquire returns a lease, and a channel that is closed when the lease ends.
	acquire func(ctx context.Context, name string) (lease, <-chan struct{}, error)
	close   func() error
}

func (l *load) newLockClient(clientIndex int) lockClient {
	if l.spec.UseEtcd {
		return l.newEtcdLockClient()
	}
	c := l.newSDKClient(clientIndex)
	acquireLock := c.TryLock
	if l.spec.RetryRefusal {
		acquireLock = c.Lock // retries a refusal until ctx ends
	}
	return lockClient{close: c.Close, acquire: func(ctx context.Context, name string) (lease, <-chan struct{}, error) {
		held, err := acquireLock(ctx, name)
		if err != nil {
			return nil, nil, err
		}
		return held, held.Holding().Done(), nil
	}}
}

// newEtcdLockClient uses all endpoints and Doyen's default TTL. Like the SDK, it opens a session on
// first use and after an expiry.
func (l *load) newEtcdLockClient() lockClient {
	c := newEtcdClient(l.trial, l.spec.Addrs, grpc.WithContextDialer(l.Dial))
	var mu sync.Mutex
	var current *concurrency.Session
	getSession := func(ctx context.Context) (*concurrency.Session, error) {
		mu.Lock()
		defer mu.Unlock()
		if current != nil && current.Ctx().Err() == nil {
			return current, nil
		}
		// NewSession would grant the lease under the context of the session, which has no deadline.
		granted, err := c.Grant(ctx, int64(limits.DefaultTTL.Seconds()))
		if err == nil {
			current, err = concurrency.NewSession(c, concurrency.WithLease(granted.ID), concurrency.WithTTL(int(granted.TTL)))
		}
		return current, err
	}
	return lockClient{close: c.Close, acquire: func(ctx context.Context, name string) (lease, <-chan struct{}, error) {
		session, err := getSession(ctx)
		if err != nil {
			return nil, nil, err
		}
		mutex := concurrency.NewMutex(session, name)
		return releaseFunc(mutex.Unlock), session.Done(), mutex.Lock(ctx)
	}}
}

// runHolders starts clients on a fixed schedule. If each waited for an earlier one, a saturated
// cluster would slow the arrivals down, and never have to refuse any.
func runHolders(l *load) {
	if l.spec.StartTogether && !l.waitForFloodStart(l.ctx) {
		return
	}
	startTime := time.Now()
	for i := range l.spec.ClientCount {
		if !l.spec.StartTogether {
			l.sleep(time.Until(startTime.Add(time.Duration(i) * gradualStartInterval)))
		}
		l.goroutines.Go(func() { l.startHolder(l.newLockClient(i), l.buildClientName(i)) })
	}
}

// startHolder returns after c's first lock call. In the background it acquires the lock again after
// each loss, as an application would, and closes c when the load ends.
func (l *load) startHolder(c lockClient, lockName string) {
	acquireLock := func() (<-chan struct{}, error) {
		ctx, cancel := context.WithTimeout(l.ctx, lockCallTimeout)
		defer cancel()
		_, ended, err := c.acquire(ctx, lockName)
		return ended, err
	}
	startTime := time.Now()
	ended, err := acquireLock()
	if err != nil {
		l.updateStats(func(s *loadStats) {
			s.RefusalSeconds, s.LastRefusal = append(s.RefusalSeconds, time.Since(startTime).Seconds()), err.Error()
			if errors.Is(err, client.ErrOverloaded) {
				s.OverloadedCount++
			}
		})
	}
	l.goroutines.Go(func() {
		defer c.close() //nolint:errcheck // The servers may have stopped.
		if err != nil && !l.spec.RetryRefusal {
			return
		}
		countAdmission := sync.OnceFunc(func() { l.updateStats(func(s *loadStats) { s.AdmittedCount++ }) })
		for ; l.ctx.Err() == nil; ended, err = acquireLock() {
			if err != nil {
				leasetime.Sleep(l.ctx, time.Second/2+rand.N(time.Second))
				continue
			}
			countAdmission()
			l.updateStats(func(s *loadStats) { s.HeldCount++ })
			select {
			case <-ended:
				l.updateStats(func(s *loadStats) { s.HeldCount, s.LostCount = s.HeldCount-1, s.LostCount+1 })
			case <-l.ctx.Done():
			}
		}
	})
}

// runProbe holds one lock, and acquires and releases another at each probeInterval. It does not wait
// for earlier calls, so a stall affects as many samples as it would affect independent callers.
func runProbe(l *load) {
	c := l.newLockClient(0)
	l.startHolder(c, l.buildClientName(0))
	for ; ; l.sleep(probeInterval) {
		l.goroutines.Go(func() {
			ctx, cancel := context.WithTimeout(l.ctx, lockCallTimeout)
			defer cancel()
			startTime := time.Now()
			held, _, err := c.acquire(ctx, newUniqueName())
			call := lockCall{startTime, time.Since(startTime).Seconds(), err != nil}
			l.updateStats(func(s *loadStats) { s.LockCalls = append(s.LockCalls, call) })
			if err == nil {
				_ = held.Release(ctx) // The holder above reports the loss of the session.
			}
		})
	}
}
