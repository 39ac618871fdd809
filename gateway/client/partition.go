package client

import (
	"bytes"
	"context"
	"sync/atomic"
	"time"

	"github.com/doyen/doyen/gateway/fence"
	"github.com/doyen/doyen/proto/batch"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

// partitionOwnership is the common part of Partition and Claim.
type partitionOwnership struct {
	*ownership
	worker      *worker
	preparation *Preparation // nil unless this worker prepared for the grant

	lastHeartbeat atomic.Int64 // a session.Time.Process reading
	loadBits      atomic.Uint64
	isLoadQueued  atomic.Bool // in driver.changedLoads
}

// Checkpoint returns the last checkpoint saved by this holder, or else by an earlier holder. The
// caller must not modify it.
func (p *partitionOwnership) Checkpoint() []byte {
	p.driver.mu.Lock()
	defer p.driver.mu.Unlock()
	return p.state.SavedCheckpoint
}

// Save stores a checkpoint of up to 4 KiB for the next holder, and waits for the
// authority's acknowledgement. It works after a revoke, so it takes no context: it
// fails, with ErrLost, when ownership ends.
func (p *partitionOwnership) Save(checkpoint []byte) error {
	if err := limits.ValidateValue("checkpoint", checkpoint); err != nil {
		return err
	}
	// Waiting here, before the copy and the driver's lock, keeps a burst of saves from delaying renewals.
	// Pending saves end by the session's deadline, which bounds the wait.
	size := int64(len(checkpoint) + batch.ItemMemoryBytes)
	_ = p.driver.saveWindow.Acquire(context.Background(), size) // fails only when the context ends
	defer p.driver.saveWindow.Release(size)
	save := &pb.Save{Resource: p.state.Resource, Epoch: uint64(p.state.Token), Checkpoint: bytes.Clone(checkpoint)}
	_, err := p.executeWrite(context.Background(), &pb.Command{Op: &pb.Command_Save{Save: save}})
	return err
}

// Previous returns the last holder's name, or "" if there was none. clean means that this holder
// finished and released the partition, so the checkpoint is final.
func (p *partitionOwnership) Previous() (holder string, clean bool) {
	return p.state.Grant.Previous, p.state.Grant.Clean
}

// Rewound reports whether later checkpoints than the grant's may have been saved, so that work after it may
// have been done already. In a fenced group it comes from a backup, or was lost with the core's data. In a
// tolerant group it comes from before a crash, a network partition or the expiry of the last holder.
func (p *partitionOwnership) Rewound() bool { return p.state.Grant.Rewound }

// Partitions is the partition count of a hashed group.
func (p *partitionOwnership) Partitions() int { return int(p.state.Grant.Partitions) }

// HandoffTimeout is the group's current limit on the time from a revoke to the
// release. An operator can change it while the partition is held.
func (p *partitionOwnership) HandoffTimeout() time.Duration {
	p.driver.mu.Lock()
	defer p.driver.mu.Unlock()
	return p.worker.state.HandoffTimeout()
}

// Partition is one partition of a fenced group, under a lease.
type Partition struct {
	// ID is the zero-based partition index. A named group reuses indexes, so identify its partitions by Name.
	ID   int
	Name string // "" unless the group is named
	*partitionOwnership
}

// Epoch is the fencing token: it exceeds that of every earlier lease on the partition.
func (p *Partition) Epoch() uint64 { return uint64(p.state.Token) }

// Token returns the lease's fencing token for the guards of package fence.
func (p *Partition) Token() fence.Token {
	return fence.Token{Resource: p.state.Resource, Epoch: uint64(p.state.Token), GroupEpoch: p.state.Grant.GroupEpoch, Named: p.state.Grant.Name != ""}
}

// Claim is one partition of a tolerant group. It has no epoch and no fencing:
// during a network partition, another worker may hold the same partition.
type Claim struct {
	// ID is the zero-based partition index. A named group reuses indexes, so identify its partitions by Name.
	ID   int
	Name string // "" unless the group is named
	*partitionOwnership
}

// ClaimID identifies the claim in merge reports. Ids have no order.
func (c *Claim) ClaimID() string { return resource.FormatClaim(uint64(c.state.Token)) }
