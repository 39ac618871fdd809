package authority

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/doyen/doyen/proto/batch"
	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestScansRunOutsideApplyWithinGatewayShare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := New(Config{})
		term := &term{scans: newScanQueue(a.scanBudget)}
		term.ctx, term.cancel = context.WithCancelCause(t.Context())
		confirmScans := func(tenant uint64, count int) *batch.Outbox {
			outbox := batch.NewOutbox(batch.NewFixedQuota(outboxCapacityBytes), func() {})
			var scans []call
			for range count {
				scans = append(scans, call{outbox: outbox, command: newCommand(0, new(pb.ListLocksRequest)), reservation: budget.Reservation{Key: budget.Key{Tenant: tenant}}})
			}
			a.serveReads(term, scans)
			return outbox
		}
		greedy, other := confirmScans(1, maxQueuedScans), confirmScans(2, 1)
		refusals := greedy.TakeFrame()
		if len(refusals) == 0 || !strings.Contains(refusals[0].GetError().GetMessage(), "fenced_scan_queue") || len(other.TakeFrame()) != 0 {
			t.Fatalf("got %d replies from the round, expected only refusals that name the budget", len(refusals))
		}
		go a.runScanner(term)
		synctest.Wait()
		if replies := other.TakeFrame(); len(replies) != 1 || replies[0].GetLocks() == nil {
			t.Errorf("got %v, expected one page", replies)
		}
		if count := len(refusals) + len(greedy.TakeFrame()); count != maxQueuedScans || a.scanBudget.GetUsedBytes() != 0 {
			t.Errorf("got %d replies with %d bytes in use, expected %d and 0", count, a.scanBudget.GetUsedBytes(), maxQueuedScans)
		}
	})
}
