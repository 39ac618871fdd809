package authority

import (
	"time"

	"github.com/doyen/doyen/proto/budget"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
)

// Each queued scan is charged for a full page.
const (
	scanBytes       = limits.MessageBytes / 4
	maxQueuedScans  = 1024
	scanBudgetBytes = maxQueuedScans * scanBytes
)

// scanQueue holds the scans whose round has confirmed leadership. This member led after
// the scan arrived, so a read of that or any later applied state is linearizable.
type scanQueue struct {
	budget *budget.Budget
	calls  chan call // the budget keeps it from filling
}

func newScanQueue(scanBudget *budget.Budget) scanQueue {
	return scanQueue{scanBudget, make(chan call, maxQueuedScans)}
}

// enqueue never blocks: it rejects a scan that exceeds its gateway's share. It requires Authority.mu.
func (q scanQueue) enqueue(c call) {
	if q.budget.TryAcquire(c.reservation.Key, scanBytes, 1) {
		q.calls <- c
	} else {
		c.outbox.SendReply(c.command, q.budget.RecordRejection().Reply(c.id))
	}
}

// runScanner serves t's scans until t ends. It holds Authority.mu for one page at a time, and for at
// most half of the time, so an entry waits for at most one page.
func (a *Authority) runScanner(t *term) {
	defer a.discardScans(t)
	var pause time.Duration
	for {
		select {
		case c := <-t.scans.calls:
			pause += a.serveScan(t, c)
		case <-t.ctx.Done():
			return
		}
		if pause >= time.Millisecond { // a shorter sleep would be rounded up
			leasetime.Sleep(t.ctx, pause)
			pause = 0
		}
	}
}

// serveScan returns how long it held Authority.mu.
func (a *Authority) serveScan(t *term, c call) time.Duration {
	defer t.scans.budget.Release(c.reservation.Key, scanBytes)
	a.mu.Lock()
	if t.ctx.Err() != nil { // the ledger may have been replaced; the gateway retries when its stream ends
		a.mu.Unlock()
		return 0
	}
	startTime := time.Now()
	reply := t.loads.readWithLoads(a.ledger, c.command)
	a.mu.Unlock()
	elapsed := time.Since(startTime)
	reply.Call = c.id
	c.outbox.SendReply(c.command, reply)
	return elapsed
}

// discardScans releases the scans of a term that has ended. serveReads enqueues none after that.
func (a *Authority) discardScans(t *term) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for len(t.scans.calls) > 0 {
		t.scans.budget.Release((<-t.scans.calls).reservation.Key, scanBytes)
	}
}
