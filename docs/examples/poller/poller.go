package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"strconv"
	"sync"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/fence"
)

const (
	groupName    = "tenants"
	pollInterval = time.Second
	syncInterval = 2 * time.Second
)

type poller struct {
	client *client.Client
	feeds  feedDirectory
	// deliverEvents should pass token to a guard of package fence, which then refuses a previous owner.
	deliverEvents func(ctx context.Context, token fence.Token, events []string) error
}

// run polls this instance's share of the tenants until ctx ends, and then hands them off.
func (p poller) run(ctx context.Context) error {
	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	background.Go(func() {
		for isRunning := true; isRunning; isRunning = sleep(ctx, syncInterval) {
			if err := p.syncTenants(ctx); err != nil && ctx.Err() == nil {
				slog.Warn("syncing the tenants failed; retrying", "error", err)
			}
		}
	})
	return p.client.Work(ctx, client.Group{Name: groupName, Named: true, ProgressDeadline: 30 * time.Second}, p.pollTenant)
}

// syncTenants keeps the group's partitions equal to the list of tenants. It holds a lock, because two
// instances with lists of different ages would undo each other's changes.
func (p poller) syncTenants(ctx context.Context) error {
	lease, err := p.client.Lock(ctx, groupName+"-sync")
	if err != nil {
		return err
	}
	defer lease.Release(context.WithoutCancel(ctx)) //nolint:errcheck // The client repeats a failed release.
	for sleep(ctx, syncInterval) && lease.Context().Err() == nil {
		tenants, err := p.feeds.listTenants()
		if err != nil {
			return err
		}
		// An empty list is refused, so an unmounted directory deletes no cursor.
		if _, err := p.client.SyncPartitions(lease.Context(), groupName, tenants); err != nil {
			return err
		}
	}
	return nil
}

func (p poller) pollTenant(ctx context.Context, tenant *client.Partition) error {
	cursor, err := strconv.ParseInt(cmp.Or(string(tenant.Checkpoint()), "0"), 10, 64)
	if err != nil {
		return fmt.Errorf("parsing the cursor: %w", err)
	}
	for lastPoll := time.Now(); sleep(ctx, pollInterval); {
		events, nextCursor, err := p.feeds.readEvents(tenant.Name, cursor)
		if err != nil {
			return err
		}
		if len(events) > 0 {
			// Holding outlasts a revoke, so a hand-off does not interrupt a batch.
			if err := p.deliverEvents(tenant.Holding(), tenant.Token(), events); err != nil {
				return err
			}
			if err := tenant.Save(strconv.AppendInt(nil, nextCursor, 10)); err != nil {
				return err
			}
		}
		tenant.Heartbeat()
		// The load is operations per second: the poll itself, and one for each event.
		if err := tenant.ReportLoad(float64(1+len(events)) / time.Since(lastPoll).Seconds()); err != nil {
			return err
		}
		cursor, lastPoll = nextCursor, time.Now()
	}
	return nil
}

// sleep reports whether duration passed before ctx ended.
func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}
