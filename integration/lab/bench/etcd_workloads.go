//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

func (e *etcdCluster) buildWorkloads(t *trial) workloadSet {
	// buildRoutedVariants returns a leader-routed and a round-robin variant of runWorkload.
	buildRoutedVariants := func(name string, runWorkload func(*measurement, routingPolicy)) (variants []variant) {
		for _, policy := range []routingPolicy{routeToLeader, routeRoundRobin} {
			variants = append(variants, variant{name + " " + policy.name, func(m *measurement) { runWorkload(m, policy) }})
		}
		return variants
	}
	strategies := []lockStrategy{e.newMutexStrategy(routeToLeader), e.newTransactionStrategy(routeToLeader), e.newMutexStrategy(routeRoundRobin), e.newTransactionStrategy(routeRoundRobin)}
	// An uncontended Mutex makes a superset of a transaction's operations, so some workloads omit it.
	transactionStrategies := []lockStrategy{e.newTransactionStrategy(routeToLeader), e.newTransactionStrategy(routeRoundRobin)}
	singleCallerStrategies := []lockStrategy{e.newTransactionStrategy(routeToLeader), e.newTransactionStrategy(routeToFollower)}
	// A follower forwards a linearizable read to the leader, which adds a round trip.
	singleGet := []variant{{"linearizable get at the leader", func(m *measurement) { measureLatency(m, e.newKeyReader(m.trial, routeToLeader, 0)) }}}
	return workloadSet{
		"idle":         newIdleVariant("with no requests", e),
		"lock-1":       buildVariants(measureSingleCaller, append(singleCallerStrategies, e.newMutexStrategy(routeToLeader))...),
		"lock-1-slow":  buildVariants(measureSingleCallerOnSlowDisk, singleCallerStrategies...),
		"lock-8":       buildVariants(newThroughputWorkload(8, connectionCount), transactionStrategies...),
		"clients-256":  buildVariants(newThroughputWorkload(256, 256), transactionStrategies...),
		"check-1":      singleGet,
		"check-1-slow": singleGet,
		"kill":         {{"etcdctl lock at the leader", e.measureHolderKill}},
		"lock-256":     buildVariants(newThroughputWorkload(256, connectionCount), strategies...),
		"lock-1024":    buildVariants(newThroughputWorkload(1024, connectionCount), strategies...),
		"contended":    buildVariants(measureContention, strategies...),
		"check":        buildRoutedVariants("linearizable get", e.measureGet),
		"http":         buildVariants(newThroughputWorkload(httpCallerCount, connectionCount), e.newHTTPStrategy(routeToLeader, true), e.newHTTPStrategy(routeToLeader, false), e.newHTTPStrategy(routeRoundRobin, false)),
		"cli": {{"etcdctl lock x true at the leader", func(m *measurement) {
			measureCommand(m, filepath.Join(e.toolsDirectory, "etcdctl"), "--endpoints", e.addrs[e.waitForLeader(m.trial)], "lock", "x", "true")
		}}},
		"locate": {{"serializable get", func(m *measurement) {
			readKey := e.newKeyReader(m.trial, routeToLeader, 0, clientv3.WithSerializable())
			measureLatency(m, readKey)
		}}},
		"watchers":  buildRoutedVariants("watch", e.measureWatchers),
		"takeover":  buildVariants(measureTakeover, e.newMutexStrategy(routeToLeader)),
		"sessions":  {{"KeepAlive over 4 connections at the leader", e.measureKeepAlive}},
		"elections": newElectionCounter(t, e),
		"pause":     buildVariants(newLeaderKillWorkload(e), e.newTransactionStrategy(routeToFollower)),
	}
}

// newKeyReader writes a unique key and returns a function that reads and verifies it.
func (e *etcdCluster) newKeyReader(t *trial, policy routingPolicy, connectionIndex int, options ...clientv3.OpOption) func() {
	c, key := e.dial(t, policy, sessionOptions{index: connectionIndex}), newUniqueName()
	putResponse, err := c.Put(t.ctx, key, "")
	t.requireNoError(err)
	return func() {
		response, err := c.Get(t.ctx, key, options...)
		t.requireNoError(err)
		if len(response.Kvs) != 1 || response.Kvs[0].CreateRevision != putResponse.Header.Revision {
			t.Fatalf("read %v, expected one key with create revision %d", response.Kvs, putResponse.Header.Revision)
		}
	}
}

func (e *etcdCluster) measureGet(m *measurement, policy routingPolicy) {
	measureReads(m, func(i int) func() { return e.newKeyReader(m.trial, policy, i) })
}

func (e *etcdCluster) measureHolderKill(m *measurement) {
	leader := e.waitForLeader(m.trial)
	measureHolderKill(m, lockCLI{
		buildArgs: func(lockName string) []string {
			return []string{filepath.Join(e.toolsDirectory, "etcdctl"), "--endpoints", e.addrs[leader], "lock", "--ttl", fmt.Sprint(crashTTL.Seconds()), lockName, "--"}
		},
		countWaiters: func(prefix string) int {
			response, err := e.adminClients[leader].Get(m.ctx, prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
			m.requireNoError(err)
			lockNames := make(map[string]bool) // The holder and each waiter have a key LOCK/LEASE.
			for _, entry := range response.Kvs {
				lockNames[path.Dir(string(entry.Key))] = true
			}
			return len(response.Kvs) - len(lockNames)
		},
	})
}

func (e *etcdCluster) measureWatchers(m *measurement, policy routingPolicy) {
	measureFanOut(m, e.newTransactionStrategy(routeToLeader).openLocker(m.trial, sessionOptions{}), func(index int) watchFunc {
		c := e.dial(m.trial, policy, sessionOptions{index: index})
		return func(name string, notify func(bool)) {
			for update := range c.Watch(m.ctx, name, clientv3.WithCreatedNotify()) {
				m.requireNoError(update.Err())
				if update.Created {
					notify(false)
				}
				for _, event := range update.Events {
					notify(event.Type == clientv3.EventTypePut)
				}
			}
		}
	})
}

func (e *etcdCluster) measureKeepAlive(m *measurement) {
	var clients []*clientv3.Client
	for range connectionCount {
		clients = append(clients, e.dial(m.trial, routeToLeader, sessionOptions{}))
	}
	leases := make([]clientv3.LeaseID, m.scaleCount(idleSessionCount))
	m.runParallel(len(leases), 256, func(i int) {
		granted, err := clients[i%connectionCount].Grant(m.ctx, int64(crashTTL.Seconds()))
		m.requireNoError(err)
		leases[i] = granted.ID
		renewals, err := clients[i%connectionCount].KeepAlive(m.ctx, granted.ID)
		m.requireNoError(err)
		m.goroutines.Go(func() {
			for range renewals {
			}
			m.recordFailure(errors.New("a session expired"))
		})
	})
	m.sleep(time.Second)
	m.runRounds(func() float64 { return sumCPU(measureUsageRates(m.trial, getRenewalWindow(m), e.members...)) })
	// Revoke the leases, or they would expire during the next workload.
	m.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		runConcurrently(256, func(firstIndex int) {
			for i := firstIndex; i < len(leases); i += 256 {
				_, _ = clients[0].Revoke(ctx, leases[i]) // The lease may already have expired.
			}
		})
	})
}
