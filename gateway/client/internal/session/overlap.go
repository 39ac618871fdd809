package session

import (
	"slices"

	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

// handleOverlap ends the claim of a loser, and passes the report to the workers. The action has an
// Ownership only for the worker that holds the partition.
func (m *Machine) handleOverlap(notification *pb.Reply) {
	wasKept, o := command.GetResult[command.WasKept](notification), m.ownerships[resource.Token(notification.Epoch)]
	if o != nil && !wasKept {
		m.dropOwnership(o, ErrLost)
	}
	if m.isAwaitingGrants { // the last page of grants repeats the report, after the grant that it concerns
		return
	}
	m.lastOverlapID = notification.GetOverlap().Id
	if !m.recentReports.addKey(overlapReport{m.lastOverlapID, wasKept}) {
		return
	}
	for _, w := range listSorted(m.workers, nil) {
		action := Action{Kind: ReportOverlap, Worker: w, Notification: notification}
		if o != nil && o.IsActive() && w.partitions[o.Resource] == o {
			action.Ownership = o
		}
		m.emitAction(action)
	}
}

// AcknowledgeReports tells the authority that w has reconciled the reports with reportIDs.
func (m *Machine) AcknowledgeReports(now Time, w *Worker, reportIDs []string) {
	m.now = now
	for ids := range slices.Chunk(reportIDs, limits.MaxAcknowledgedReports) {
		request := &pb.AcknowledgeOverlapsRequest{Group: w.join.Group, ReportIds: ids}
		m.issueCall(&Call{scope: sessionScope}, &pb.Command{Op: &pb.Command_AcknowledgeOverlaps{AcknowledgeOverlaps: request}})
	}
}
