package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/doyen/doyen/gateway/client/internal/session"
	"github.com/doyen/doyen/proto/batch"
	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

// Merge reports that a partition had two owners.
type Merge struct {
	// ReportID is the same each time that the report is delivered.
	ReportID  string
	Partition int
	Name      string // "" unless the group is named
	// Kept means that this worker owns the partition, and should reconcile it. Otherwise it held the
	// claim that lost.
	Kept bool
	// Other and OtherClaim identify the loser if Kept is set, and otherwise the winner.
	Other, OtherClaim string
	// Claim is the id of the claim on this worker's side, which an earlier owner may have held.
	Claim string
	// Overlap is how long both claims were held. It is 0 if they were held in turn, but the winner did
	// not start from LoserCheckpoint.
	Overlap time.Duration
	// The last checkpoint on each side.
	WinnerCheckpoint, LoserCheckpoint []byte
}

func newMerge(overlap *pb.Overlap, wasKept bool) Merge {
	merge := Merge{
		ReportID: overlap.ReportId, Partition: int(overlap.Partition), Name: overlap.Name, Kept: wasKept, Overlap: overlap.Overlap.AsDuration(),
		Claim: overlap.WinnerClaim, Other: overlap.Loser, OtherClaim: overlap.LoserClaim,
		WinnerCheckpoint: overlap.WinnerCheckpoint, LoserCheckpoint: overlap.LoserCheckpoint,
	}
	if !wasKept {
		merge.Other, merge.Claim, merge.OtherClaim = overlap.Winner, merge.OtherClaim, merge.Claim
	}
	return merge
}

// AcknowledgeOverlaps marks up to 256 reports of group as reconciled, so that no owner is sent them again.
func (c *Client) AcknowledgeOverlaps(ctx context.Context, group string, reportIDs ...string) error {
	_, err := callGateway(ctx, c, pb.GatewayClient.AcknowledgeOverlaps, &pb.AcknowledgeOverlapsRequest{Group: group, ReportIds: reportIDs})
	return err
}

// queuedReport waits for Group.OnMerge.
type queuedReport struct {
	merge Merge
	owner *ownership // nil unless the worker held the partition when the report arrived
}

// newReportQueue has room for both sides of every report that the gossip leader retains.
func newReportQueue() *batch.Queue[queuedReport] {
	const capacityBytes = 2 * (limits.OverlapReportBytes + limits.MaxOverlapReports*batch.ItemMemoryBytes)
	return batch.New(batch.NewFixedQuota(capacityBytes), func(r queuedReport) int {
		return len(r.merge.WinnerCheckpoint) + len(r.merge.LoserCheckpoint)
	})
}

// enqueueReport queues the overlap in notification, if it concerns w. state is w's claim on the
// partition, or nil. It requires driver.mu.
func (w *worker) enqueueReport(notification *pb.Reply, state *session.Ownership) {
	overlap, wasKept := notification.GetOverlap(), command.GetResult[command.WasKept](notification)
	report, party := queuedReport{merge: newMerge(overlap, bool(wasKept))}, overlap.Loser
	if wasKept {
		party = overlap.Winner
	}
	if state != nil {
		report.owner, party = state.Handle.(*ownership), w.name
	}
	if w.group.OnMerge == nil && w.group.MergeCheckpoints == nil || overlap.Group != w.group.Name || party != w.name {
		return
	}
	if !w.merges.Put(report) {
		w.driver.client.cfg.Logger.Error("doyen: a merge report was dropped because OnMerge is too slow; see `doyen overlaps`", "group", overlap.Group, "partition", overlap.Partition)
	}
}

// handleReports calls OnMerge. It then acknowledges the owner's reports, or passes them to its merger.
func (w *worker) handleReports(reports []queuedReport) {
	var reconciled []Merge
	for _, report := range reports {
		if w.group.OnMerge != nil {
			w.group.OnMerge(report.merge)
		}
		switch {
		case report.owner == nil:
		case w.group.MergeCheckpoints != nil:
			w.driver.mu.Lock()
			report.owner.merger.addReport(report.merge)
			w.driver.mu.Unlock()
		case !w.group.ManualAcknowledgement:
			reconciled = append(reconciled, report.merge)
		}
	}
	w.acknowledgeReports(reconciled)
}

func (w *worker) acknowledgeReports(reports []Merge) {
	var ids []string
	for _, merge := range reports {
		if resource.IsReportID(merge.ReportID) { // a gossip leader may predate report ids
			ids = append(ids, merge.ReportID)
		}
	}
	if len(ids) > 0 {
		w.submitEvent(func(now session.Time, state *session.Worker) { w.driver.machine.AcknowledgeReports(now, state, ids) })
	}
}

var errMerging = fmt.Errorf("%w: the handler is called again with a merged checkpoint", ErrRevoked)

// claimMerger holds the reports that wait for a claim's handler to return. driver.mu guards it.
type claimMerger struct {
	reports     []Merge
	stopHandler context.CancelCauseFunc // nil before the handler's first call
}

func (m *claimMerger) addReport(merge Merge) {
	m.reports = append(m.reports, merge)
	if m.stopHandler != nil {
		m.stopHandler(errMerging)
	}
}

// runWithMerges calls handler, and calls it again after each interruption by a report.
func (c *Claim) runWithMerges(ctx context.Context, handler func(context.Context, *Claim) error) error {
	for {
		handlerCtx, stopHandler := context.WithCancelCause(ctx)
		c.driver.mu.Lock()
		reports := c.merger.reports
		c.merger = claimMerger{stopHandler: stopHandler}
		c.driver.mu.Unlock()
		if err := c.mergeReports(reports); err != nil {
			c.driver.client.cfg.Logger.Error("doyen: the checkpoints were not merged, and the report stays unacknowledged", "resource", c.Resource(), "error", err)
		}
		var err error
		if handlerCtx.Err() == nil {
			err = handler(handlerCtx, c)
		}
		stopHandler(nil)
		if ctx.Err() != nil || !errors.Is(context.Cause(handlerCtx), errMerging) || err != nil && !isCancellation(err) {
			return err
		}
	}
}

// mergeReports saves the merge of each report's checkpoints with the claim's, and acknowledges the report.
func (c *Claim) mergeReports(reports []Merge) (failure error) {
	for _, merge := range reports {
		others := [][]byte{merge.LoserCheckpoint}
		if merge.Claim != c.ClaimID() {
			others = append(others, merge.WinnerCheckpoint)
		}
		err := recoverPanic(func() error { return c.saveMerged(others) })
		if err == nil {
			c.worker.acknowledgeReports([]Merge{merge})
		}
		failure = errors.Join(failure, err)
	}
	return failure
}

func (c *Claim) saveMerged(others [][]byte) (err error) {
	checkpoint := c.Checkpoint()
	for _, other := range others {
		switch {
		case len(checkpoint) == 0:
			checkpoint = other
		case len(other) > 0 && !bytes.Equal(checkpoint, other):
			if checkpoint, err = c.worker.group.MergeCheckpoints(c, bytes.Clone(checkpoint), bytes.Clone(other)); err != nil {
				return err
			}
		}
	}
	return c.Save(checkpoint)
}
