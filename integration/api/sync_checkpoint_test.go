package api

import (
	"bytes"
	"fmt"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

const checkpointsPerCall = 100

func buildFullCheckpoint(partition uint32) []byte {
	return fmt.Appendf(nil, "%0*d", limits.ValueBytes, partition)
}

// syncCheckpoints makes one call, with the full checkpoints of partitions and no others.
func (p *poller) syncCheckpoints(partitions []uint32) {
	for _, partition := range partitions {
		p.held[partition].Checkpoint = buildFullCheckpoint(partition)
	}
	p.syncOnce()
	for _, held := range p.held {
		held.Checkpoint = nil
	}
}

// saveAllCheckpoints saves the full checkpoints of partitions 0 to len(p.held)-1.
func (p *poller) saveAllCheckpoints() {
	var partitions []uint32
	for partition := range uint32(len(p.held)) {
		if partitions = append(partitions, partition); len(partitions) == checkpointsPerCall || int(partition) == len(p.held)-1 {
			p.syncCheckpoints(partitions)
			partitions = nil
		}
	}
}

func (p *poller) listNeededCheckpoints() (partitions []uint32) {
	for _, entry := range p.response.Assignment {
		if entry.CheckpointNeeded {
			partitions = append(partitions, entry.Partition)
		}
	}
	return partitions
}

// assertHandOffKeepsCheckpoints makes p leave, and checks the grants of its successor.
func (p *poller) assertHandOffKeepsCheckpoints() {
	p.gateway.t.Helper()
	partitionCount := len(p.held)
	p.leave()
	successor := newPoller(p.gateway, "successor", p.request.Mode, uint32(partitionCount))
	successor.syncUntilHeld(partitionCount)
	successor.assertGrantsHaveFullCheckpoints()
}

func (p *poller) assertGrantsHaveFullCheckpoints() {
	p.gateway.t.Helper()
	for partition, grant := range p.grants {
		if !bytes.Equal(grant.Checkpoint, buildFullCheckpoint(partition)) {
			p.gateway.t.Fatalf("partition %d has a wrong checkpoint of %d bytes", partition, len(grant.Checkpoint))
		}
	}
}

func TestPollingWorkerAtCapacityHandsOffFullCheckpoints(t *testing.T) {
	t.Parallel()
	const partitionCount = 2000
	gateway := startCluster(t, 1).connectPlaintext(0)
	for _, mode := range []pb.Mode{pb.Mode_FENCED, pb.Mode_TOLERANT} {
		w := newPoller(gateway, "w", mode, partitionCount)
		w.syncUntilHeld(partitionCount)
		w.saveAllCheckpoints()
		if needed := w.listNeededCheckpoints(); len(needed) > 0 {
			t.Errorf("%v: %d saved checkpoints were requested again", mode, len(needed))
		}
		w.assertHandOffKeepsCheckpoints()
	}
}

func TestNewGossipLeaderRequestsMissingCheckpoints(t *testing.T) {
	t.Parallel()
	const partitionCount = 512
	c := startCluster(t, 1)
	c.addEdge() // no seeds, so it is the gossip leader of a separate cluster
	w := newPoller(c.connectPlaintext(0), "w", pb.Mode_TOLERANT, partitionCount)
	w.syncUntilHeld(partitionCount)
	w.saveAllCheckpoints()

	w.gateway = c.connectPlaintext(1)
	w.syncOnce()
	for remainingCount := partitionCount; remainingCount > 0; remainingCount -= checkpointsPerCall {
		needed := w.listNeededCheckpoints()
		if len(needed) != remainingCount {
			t.Fatalf("%d checkpoints were requested, expected %d", len(needed), remainingCount)
		}
		w.syncCheckpoints(needed[:min(len(needed), checkpointsPerCall)])
	}
	clear(w.held) // an unlisted claim is offered again with its checkpoint; a hand-off would wait for one TTL
	w.syncUntilHeld(partitionCount)
	w.assertGrantsHaveFullCheckpoints()
}

func TestEarlierGossipLeaderRequestsOutdatedCheckpoint(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	c.addEdge() // no seeds, so it is the gossip leader of a separate cluster
	w := newPoller(c.connectPlaintext(0), "w", pb.Mode_TOLERANT, 1)
	w.syncUntilHeld(1)
	w.held[0].Checkpoint = []byte("outdated")
	w.syncOnce()
	w.gateway = c.connectPlaintext(1)
	w.saveAllCheckpoints()

	w.gateway = c.connectPlaintext(0)
	w.syncOnce()
	w.syncCheckpoints(w.listNeededCheckpoints())
	w.assertHandOffKeepsCheckpoints()
}
