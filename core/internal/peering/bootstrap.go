package peering

import (
	"cmp"
	"errors"
	"strings"
	"time"

	"github.com/doyen/doyen/core/internal/consensus"
	"github.com/doyen/doyen/core/internal/membership"
	"github.com/doyen/doyen/proto/leasetime"
)

// discoveryTimeout covers two rounds of a leader's membership probes.
const discoveryTimeout = 2*reconcileInterval + pollInterval

// Start starts Raft immediately if the directory contains a log. An empty core first determines,
// asynchronously, whether to bootstrap a cluster or join one.
func (m *Manager) Start() error {
	if !m.replica.Store.WasEmpty {
		return m.startReplica()
	}
	hasNoPeers := len(m.cfg.Peers) == 0
	if hasNoPeers && (m.cfg.InitialSnapshot != nil || strings.HasSuffix(m.cfg.Listen, ":0")) {
		return m.bootstrapOrJoin()
	}
	// A restore while a peer has a log is a permanent error, so Start returns it.
	if m.cfg.InitialSnapshot != nil {
		if _, err := m.planBootstrap(); errors.Is(err, membership.ErrClusterRunning) {
			return err
		}
	}
	m.workers.Go(func() {
		// This core may be the emptied bootstrap node of a cluster that has since grown. That cluster's
		// leader still probes this address.
		if hasNoPeers {
			consensus.WaitUntil(m.ctx, discoveryTimeout, func() bool { return m.discoveredPeer.Load() != nil })
		}
		for backoff := 10 * time.Millisecond; m.ctx.Err() == nil; backoff = min(2*backoff, 2*pollInterval) {
			err := m.bootstrapOrJoin()
			m.setJoinError(err)
			if err == nil {
				return
			}
			leasetime.Sleep(m.ctx, backoff)
		}
	})
	return nil
}

// listSeedAddresses returns the addresses to probe in addition to the known members.
func (m *Manager) listSeedAddresses() []string {
	if discoveredPeer := m.discoveredPeer.Load(); discoveredPeer != nil && len(m.cfg.Peers) == 0 {
		return []string{discoveredPeer.GetAddress()}
	}
	return m.cfg.Peers
}

// planBootstrap returns the voters to bootstrap with, or nil to join an existing cluster.
func (m *Manager) planBootstrap() ([]membership.Address, error) {
	if len(m.cfg.Peers) == 0 {
		if m.cfg.InitialSnapshot == nil && m.discoveredPeer.Load() != nil {
			return nil, nil
		}
		return []membership.Address{m.self}, nil
	}
	return membership.PlanBootstrap(m.BuildStatus(), m.exchangeStatuses(m.ctx, probeTimeout, m.cfg.Peers))
}

func (m *Manager) bootstrapOrJoin() error {
	voters, err := m.planBootstrap()
	if err != nil {
		return err
	}
	if voters != nil {
		if err := m.replica.Bootstrap(voters, cmp.Or(m.cfg.InitialSnapshot, new(m.replica.FSM.CaptureSnapshot()))); err != nil {
			return err
		}
		m.log.Info("bootstrapped a cluster", "cores", len(voters), "restored", m.cfg.InitialSnapshot != nil)
	}
	return m.startReplica() // without a log, runLeaderDiscovery asks a leader to add this core
}
