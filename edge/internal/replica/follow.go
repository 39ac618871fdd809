package replica

import (
	"context"
	"sync"
	"time"

	"github.com/doyen/doyen/edge/internal/membership"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/retry"
)

// retentionTime is how long an edge that is not selected remains a replica, so that the leader has
// copied its upload to the selected ones.
const retentionTime = 30 * time.Second

// Follow replicates from the leader until ctx ends. The caller ends ctx when the route to the leader changes.
func (r *Replica) Follow(ctx context.Context) {
	r.updateState(func() { r.leadership = nil })
	defer r.updateState(func() { r.isUploaded = false })
	var backoff retry.Backoff
	for r.waitUntil(ctx, func(v membership.View) bool { return !r.store.isEmpty() || isSelected(v) }) {
		startTime := time.Now()
		v, _ := r.cfg.View()
		err := r.runStream(ctx, v.NextHop.Gateway)
		r.cfg.Logger.Debug("the replication stream has ended", "address", v.NextHop.Gateway, "cause", err)
		if time.Since(startTime) > retentionTime {
			backoff = retry.Backoff{}
		}
		if !leasetime.Sleep(ctx, backoff.NextDelay()) {
			return
		}
	}
}

// runStream uploads the store, and then applies the leader's pages. It returns nil after the final
// page, or after it has emptied the store of an edge that is not selected.
func (r *Replica) runStream(ctx context.Context, nextHop string) error {
	conn, err := r.cfg.Endpoint.Connect(nextHop, auth.Edge)
	if err != nil {
		return err
	}
	defer conn.Close()
	var retirement sync.WaitGroup
	isRetired := false
	defer func() {
		retirement.Wait()
		if isRetired {
			r.updateState(func() { r.store = newStore() })
		}
	}()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := pb.NewAuthorityClient(conn).Replicate(ctx)
	if err != nil {
		return err
	}
	if err := r.uploadStore(stream); err != nil {
		return err
	}
	retirement.Go(func() {
		isRetired = r.waitForRetirement(ctx)
		cancel()
	})
	return r.applyPages(stream)
}

// waitForRetirement returns true once the edge has not been selected for retentionTime.
func (r *Replica) waitForRetirement(ctx context.Context) bool {
	for r.waitUntil(ctx, func(v membership.View) bool { return r.isUploaded && !isSelected(v) }) && leasetime.Sleep(ctx, retentionTime) {
		if v, _ := r.cfg.View(); !isSelected(v) {
			return true
		}
	}
	return false
}

func (r *Replica) uploadStore(stream pb.Authority_ReplicateClient) error {
	offer, err := stream.Recv()
	if err != nil {
		return err
	}
	r.mu.Lock()
	entries, position := r.store.listUnmerged(offer.Merged), r.store.position
	r.mu.Unlock()
	for {
		page := &pb.StatePage{Now: r.cfg.ReadClock()}
		page.Entries, entries = takePage(entries)
		if len(entries) == 0 {
			page.Position = position
			if position == nil {
				page.Position = new(pb.StatePosition)
			}
			return stream.Send(page)
		}
		if err := stream.Send(page); err != nil {
			return err
		}
	}
}

func (r *Replica) applyPages(stream pb.Authority_ReplicateClient) error {
	var offset clockOffset
	for {
		page, err := stream.Recv()
		if err != nil {
			return err
		}
		offset.convertPage(page, r.cfg.ReadClock())
		r.updateState(func() {
			r.isUploaded = !page.Position.GetFinal()
			if page.ReplacesAll {
				r.store.startReplacing()
			}
			for _, entry := range page.Entries {
				r.store.putEntry(entry)
			}
			if page.Position != nil {
				r.store.setPosition(page.Position)
			}
		})
		if page.Position.GetFinal() {
			return nil // the leader waits for the end of the stream
		}
	}
}
