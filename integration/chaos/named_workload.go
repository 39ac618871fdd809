package chaos

import (
	"context"
	"slices"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/history"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/resource"
)

// NamedGroup is a fenced group whose partitions the processes add and remove. Its workers report
// loads, prepare for moves and have a progress deadline.
const NamedGroup = "tenants"

// partitionNames includes names that are also valid indexes.
var partitionNames = []string{"acme", "globex", "0", "42"}

// The messages of the Logged events that coverage counts.
const (
	preparedMessage = "prepared"
	stalledMessage  = "stalled"
)

func (p *Process) workNamed(ctx context.Context) {
	group := client.Group{
		Name: NamedGroup, Named: true, Worker: client.Worker{Name: p.Worker, Address: p.Name},
		// An eviction must end a lease before the hand-off timeout does.
		HandoffTimeout: 2 * p.HandoffTimeout, ProgressDeadline: p.HandoffTimeout,
		Prepare: p.prepareMove, PrepareTimeout: time.Second,
	}
	if err := p.Client.Work(ctx, group, p.handleNamedPartition); err != nil {
		p.recordEvent(history.Event{Kind: history.Logged, Message: "stopped working in " + NamedGroup + ": " + err.Error()})
	}
}

// prepareMove at random succeeds, fails or exceeds its timeout.
func (p *Process) prepareMove(ctx context.Context, move *client.Preparation) error {
	if !leasetime.Sleep(ctx, p.pickDuration(1200*time.Millisecond)) {
		return ctx.Err()
	}
	if p.sampleOneIn(5) {
		return errHandler
	}
	p.recordEvent(history.Event{Kind: history.Logged, Resource: move.Resource, Message: preparedMessage})
	return nil
}

// heartbeatingPartition sends a heartbeat with each validity sample. The progress deadline is at
// least the TTL, so it never shortens a deadline that was recorded.
type heartbeatingPartition struct{ *client.Partition }

func (h heartbeatingPartition) Remaining() time.Duration {
	h.Heartbeat()
	return h.Partition.Remaining()
}

// handleNamedPartition saves checkpoints and reports a changing load. At random it is slow to obey
// a revoke, ignores it, or stalls and outlives its lease.
func (p *Process) handleNamedPartition(ctx context.Context, part *client.Partition) error {
	key, isStalling := "tenant-"+part.Name, false
	if p.sampleOneIn(8) {
		ctx = part.Holding()
	}
	p.recordOwnership(heartbeatingPartition{part}, describeGrant(part), func() {
		for n := uint64(1); ctx.Err() == nil && !isStalling; n++ {
			load := 1.0
			if p.sampleOneIn(4) {
				load = 20
			}
			_ = part.ReportLoad(load) // load is valid
			p.saveCheckpoint(part, n)
			leasetime.Sleep(ctx, p.pickDuration(6*time.Second))
			p.incrementCounter(context.WithoutCancel(ctx), part.Token(), key)
			isStalling = p.sampleOneIn(25)
		}
		p.startDelayedWrite(part.Token(), key)
	})
	if isStalling {
		<-part.Holding().Done()
		p.recordEvent(history.Event{Kind: history.Logged, Resource: part.Resource(), Message: stalledMessage})
		time.Sleep(p.pickDuration(3 * time.Second))
	}
	return nil
}

// changeNames adds a name, which usually exists already. At random it removes the name first, or
// only removes it.
func (p *Process) changeNames(ctx context.Context) {
	name := partitionNames[p.pickDuration(time.Duration(len(partitionNames)))]
	target := resource.FormatNamedPartition(NamedGroup, name)
	isRemoving := p.sampleOneIn(4) && !p.KeepsNames.Load()
	if isRemoving {
		p.recordCall(history.Event{Op: history.Remove, Resource: target}, func() history.Event {
			if _, err := p.Client.RemovePartitions(ctx, NamedGroup, name); err != nil {
				return history.Event{Outcome: history.Unknown}
			}
			// One counter issues every epoch, so this lock's epoch orders grants against the removal.
			lease, err := p.Client.TryLock(ctx, "marker-"+p.Name)
			if err != nil {
				return history.Event{Outcome: history.Unknown}
			}
			_ = lease.Release(ctx) // the SDK keeps trying
			return history.Event{Outcome: history.OK, Epoch: lease.Epoch()}
		})
	}
	if !isRemoving || !p.sampleOneIn(3) {
		p.recordCall(history.Event{Op: history.Add, Resource: target}, func() history.Event {
			_, err := p.Client.AddPartitions(ctx, NamedGroup, name)
			return history.Event{Outcome: classifyOutcome(err, false)}
		})
	}
	leasetime.Sleep(ctx, p.pickDuration(3*time.Second))
}

// watchNamedGroup records a name that was removed, or is absent from a reset, as unowned.
func (p *Process) watchNamedGroup(ctx context.Context) {
	for e, err := range p.Client.Watch(ctx, NamedGroup) {
		if err != nil {
			return
		}
		recordOwner := func(name string, epoch uint64) {
			p.recordEvent(history.Event{Kind: history.Observed, Resource: resource.FormatNamedPartition(NamedGroup, name), Epoch: epoch, Reset: e.Reset})
		}
		for _, name := range partitionNames {
			if e.Reset || slices.Contains(e.Removed, name) {
				recordOwner(name, 0)
			}
		}
		for _, o := range e.Owners {
			recordOwner(o.Name, o.Epoch)
		}
	}
}
