package chaos

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/fence"
	"github.com/doyen/doyen/integration/history"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/resource"
)

// sampleInterval is shorter than the renewal interval, so every renewal is recorded.
const sampleInterval = 250 * time.Millisecond

// ownership is a lease or a claim.
type ownership interface {
	Resource() string
	Remaining() time.Duration
	Holding() context.Context
}

// recordOwnership calls use, and records each validity deadline that the SDK reports during the
// call. The caller must release o only after recordOwnership returns.
func (p *Process) recordOwnership(o ownership, grant history.Event, use func()) {
	grant.Kind, grant.ID, grant.Resource = history.Granted, p.lastID.Add(1), o.Resource()
	p.recordEvent(grant)
	recordGrantEvent := func(kind history.Kind, until time.Duration) {
		p.recordEvent(history.Event{Kind: kind, ID: grant.ID, Resource: grant.Resource, Until: until})
	}
	var reportedDeadline time.Duration // on the process's local clock
	sampleValidity := func() {
		// The clocks are read before o.Remaining, so a pause can only make the recorded deadline earlier.
		now, localTime := p.Clock.Reference(), p.Clock.Local()
		if remaining := o.Remaining(); remaining > 0 && (localTime+remaining-reportedDeadline).Abs() > time.Millisecond {
			reportedDeadline = localTime + remaining
			recordGrantEvent(history.ValidityReported, now+time.Duration(float64(remaining)/p.Clock.Rate))
		}
	}
	sampleValidity()
	holding, stopSampling := context.WithCancel(o.Holding())
	var sampler sync.WaitGroup
	sampler.Go(func() {
		for leasetime.Sleep(holding, sampleInterval) {
			sampleValidity()
		}
		// A merge may end a claim at any time. A lease that is lost before its deadline gets no Ended
		// event, so the checker applies the reported deadline.
		if grant.Claim != "" || !errors.Is(context.Cause(holding), client.ErrLost) || p.Clock.Local() >= reportedDeadline {
			recordGrantEvent(history.Ended, 0)
		}
	})
	use()
	stopSampling()
	sampler.Wait()
}

func (p *Process) accessStore(op history.Op, token fence.Token, key string, value uint64) history.Event {
	return p.recordCall(history.Event{Op: op, Resource: key, Epoch: token.Epoch, Value: value}, func() history.Event {
		var result Result
		err := p.Store(Access{Token: token, Key: key, Value: value, Abort: op == history.Abort}, &result)
		return history.Event{Outcome: classifyOutcome(err, result.Stale), Value: result.Value}
	})
}

// listKeys returns the application keys of a partition. A key's hash is its index.
func listKeys(partition, partitionCount int) (keys []string) {
	for hash := partition; hash < keyCount; hash += partitionCount {
		keys = append(keys, fmt.Sprint("key-", hash))
	}
	return keys
}

// incrementCounter increments the counter of key. It sleeps between the read and the write
// without checking the lease, so only fencing protects the write. One call in four first runs
// an aborted transaction.
func (p *Process) incrementCounter(ctx context.Context, token fence.Token, key string) {
	if p.sampleOneIn(4) {
		p.accessStore(history.Abort, token, key, 0)
		leasetime.Sleep(ctx, p.pickDuration(600*time.Millisecond))
	}
	if read := p.accessStore(history.Read, token, key, 0); read.Outcome == history.OK {
		leasetime.Sleep(ctx, p.pickDuration(600*time.Millisecond))
		p.accessStore(history.Write, token, key, read.Value+1)
	}
}

// startDelayedWrite increments key with probability 1/3, and delays the write until the lease has
// probably been reassigned. It keeps reading during the delay, to detect a short interval in which
// the guard accepts a stale token.
func (p *Process) startDelayedWrite(token fence.Token, key string) {
	if !p.sampleOneIn(3) {
		return
	}
	if read := p.accessStore(history.Read, token, key, 0); read.Outcome == history.OK {
		p.delayedWrites.Go(func() {
			const readInterval = 400 * time.Millisecond
			delay := p.pickDuration(4 * time.Second)
			for isAccepted := true; isAccepted && delay > readInterval; delay -= readInterval {
				time.Sleep(readInterval)
				isAccepted = p.accessStore(history.Read, token, key, 0).Outcome == history.OK
			}
			time.Sleep(delay)
			p.accessStore(history.Write, token, key, read.Value+1)
		})
	}
}

var errHandler = errors.New("injected handler failure")

const checkpointFormat = "%d.%d"

func describeGrant(part *client.Partition) history.Event {
	grant := history.Event{Epoch: part.Epoch(), Rewound: part.Rewound(), Partitions: part.Partitions()}
	if text := part.Checkpoint(); len(text) > 0 {
		if _, err := fmt.Sscanf(string(text), checkpointFormat, &grant.Checkpoint.Epoch, &grant.Checkpoint.Number); err != nil {
			grant.Checkpoint.Number = math.MaxUint64 // never saved, so the checker reports it
		}
	}
	return grant
}

// saveCheckpoint saves the lease's checkpoint number n.
func (p *Process) saveCheckpoint(part *client.Partition, n uint64) {
	p.recordCall(history.Event{Op: history.Save, Resource: part.Resource(), Epoch: part.Epoch(), Checkpoint: history.Checkpoint{Epoch: part.Epoch(), Number: n}}, func() history.Event {
		return history.Event{Outcome: classifyOutcome(part.Save(fmt.Appendf(nil, checkpointFormat, part.Epoch(), n)), false)}
	})
}

// handlePartition is the fenced group's handler. At random it returns early, fails, or ignores
// a revoke until the hand-off timeout.
func (p *Process) handlePartition(ctx context.Context, part *client.Partition, workID uint64) (err error) {
	grant, keys := describeGrant(part), listKeys(part.ID, part.Partitions())
	grant.WorkID = workID
	if part.ID >= Partitions {
		grant.Parent = resource.FormatPartition(FencedGroup, part.ID%Partitions)
	}
	if p.sampleOneIn(5) {
		ctx = part.Holding()
	}
	p.recordOwnership(part, grant, func() {
		for n := uint64(1); ctx.Err() == nil && !p.sampleOneIn(20); n++ {
			leasetime.Sleep(ctx, p.pickDuration(2*time.Second))
			p.incrementCounter(context.WithoutCancel(ctx), part.Token(), keys[p.pickDuration(time.Duration(len(keys)))])
			p.saveCheckpoint(part, n)
		}
		for _, key := range keys {
			p.startDelayedWrite(part.Token(), key)
		}
	})
	if p.sampleOneIn(10) {
		return errHandler
	}
	return nil
}

func (p *Process) handleClaim(ctx context.Context, c *client.Claim) error {
	p.recordOwnership(c, history.Event{Claim: c.ClaimID()}, func() { <-ctx.Done() })
	return nil
}
