package session

import (
	"slices"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// A load is a gauge that only the authority's leader stores, so every loadInterval a worker sends the
// latest value of each partition. A report is never retried, and takes no part in hedging: its reply
// does not prove that the authority can commit.
const loadInterval = time.Second

// SetLoad replaces the load of the partition o. It sends nothing.
func (m *Machine) SetLoad(o *Ownership, load float64) {
	if !o.hasLoad {
		o.worker.measured = append(o.worker.measured, o)
	}
	o.load, o.hasLoad = load, true
}

// reportLoads sends nothing while w's previous report is unanswered, so reports never accumulate.
func (m *Machine) reportLoads(w *Worker) {
	w.nextLoadReport = m.now.Lease + loadInterval
	w.measured = slices.DeleteFunc(w.measured, func(o *Ownership) bool { return !o.IsActive() })
	if m.streamState != attached || slices.ContainsFunc(w.loadCallIDs, func(id uint64) bool { return m.calls[id] != nil }) {
		return
	}
	w.loadCallIDs = w.loadCallIDs[:0]
	for rows := range slices.Chunk(w.measured, limits.MaxLoadRows) {
		report := &pb.ReportLoad{Group: w.join.Group}
		for _, o := range rows {
			report.Partitions = append(report.Partitions, o.tableIndex)
			report.Tokens, report.Loads = append(report.Tokens, uint64(o.Token)), append(report.Loads, o.load)
		}
		call := &Call{scope: streamScope, hasTimeout: true}
		m.issueCall(call, &pb.Command{Op: &pb.Command_ReportLoad{ReportLoad: report}})
		w.loadCallIDs = append(w.loadCallIDs, call.id)
	}
}

// refreshTableIndexes takes each partition's index from replay, because every gossip leader assigns its
// own indexes to names.
func (m *Machine) refreshTableIndexes(replay []*pb.Reply) {
	for _, notification := range replay {
		if grant := notification.GetGrant(); grant.GetName() != "" {
			if o := m.ownerships[getToken(grant)]; o != nil {
				o.tableIndex = grant.Index
			}
		}
	}
}

func (c *Call) isLoadReport() bool { return c != nil && c.command.GetReportLoad() != nil }
