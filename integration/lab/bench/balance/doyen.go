package main

import (
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/core/ledger"
	"github.com/doyen/doyen/core/loadtracker"
	"github.com/doyen/doyen/core/placement"
	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

const groupName = "bench"

// doyenGroup drives the real tracker, ledger and planner, as the authority and the gossip leader do. A plan follows
// its costs by one second, and a revoked holder takes another second to release.
type doyenGroup struct {
	ledger     *ledger.Ledger
	table      *assignment.Table
	tracker    *loadtracker.Tracker
	reports    []pb.ReportLoad // by worker
	now        time.Duration
	entryCount int
}

func newDoyenGroup(workerCount, partitionCount int) *doyenGroup {
	g := &doyenGroup{ledger: ledger.New(pb.Mode_FENCED), reports: make([]pb.ReportLoad, workerCount)}
	g.applyEntry(&pb.Command{Op: &pb.Command_Begin{Begin: &pb.Begin{Incarnation: "bench", Format: ledger.Format}}})
	for w := range workerCount {
		name := fmt.Sprint("worker-", w)
		session := g.applyEntry(&pb.Command{Op: &pb.Command_Open{Open: &pb.Open{Name: name, Ttl: durationpb.New(5 * time.Second)}}}).Session
		g.applyEntry(&pb.Command{Session: session, Op: &pb.Command_Join{Join: &pb.Join{
			Group: groupName, Request: 1, Spec: &pb.GroupSpec{Partitions: uint32(partitionCount)}, Worker: &pb.WorkerSpec{Name: name},
		}}})
	}
	g.table = g.ledger.GetTable(groupName)
	g.submitPlan()
	g.tracker = loadtracker.New(g.table)
	return g
}

// applyEntry returns the reply to the last command. It panics if the ledger refuses one.
func (g *doyenGroup) applyEntry(commands ...*pb.Command) (last *pb.Reply) {
	g.entryCount++
	output := g.ledger.Apply(&pb.Entry{Time: int64(g.now), Format: g.ledger.Format(), Commands: commands})
	for _, reply := range output.Replies {
		if reply.GetError() != nil {
			panic(fmt.Sprint("the ledger refused a command: ", reply.GetError()))
		}
		if reply.Command != ledger.NotificationIndex {
			last = reply.Reply
		}
	}
	if g.tracker != nil {
		for _, change := range output.Groups {
			g.tracker.ApplyUpdates(g.table, change.Updates)
		}
	}
	return last
}

func (g *doyenGroup) submitPlan() {
	if g.table.Group.Planned != g.table.Group.Generation {
		g.applyEntry(&pb.Command{Op: &pb.Command_Plan{Plan: placement.BuildPlan(g.table)}})
	}
}

func (g *doyenGroup) listHolders() []int32 { return g.table.Holders }

func (g *doyenGroup) countLogEntries() int { return g.entryCount }

func (g *doyenGroup) runSecond(loads []float64) {
	g.now += loadtracker.TickInterval
	g.releaseRevoked()
	g.submitPlan()
	g.reportLoads(loads)
	if !g.tracker.Tick(g.table) {
		return
	}
	if costs := g.tracker.NewReview(g.ledger.ClonePlannedTable(groupName)).BuildCommand(); costs != nil {
		g.tracker.RecordCommit(costs)
		g.applyEntry(&pb.Command{Op: &pb.Command_SetCosts{SetCosts: costs}})
	}
}

func (g *doyenGroup) releaseRevoked() {
	var releases []*pb.Command
	for p, isRevoking := range g.table.Revoking {
		if isRevoking {
			releases = append(releases, &pb.Command{
				Session: g.table.Workers[g.table.Holders[p]].Session,
				Op:      &pb.Command_Release{Release: &pb.Release{Resource: g.table.FormatResource(p), Epoch: g.table.Tokens[p]}},
			})
		}
	}
	if len(releases) > 0 {
		g.applyEntry(releases...)
	}
}

func (g *doyenGroup) reportLoads(loads []float64) {
	for p, holder := range g.table.Holders {
		report := &g.reports[holder]
		report.Partitions, report.Tokens, report.Loads = append(report.Partitions, uint32(p)), append(report.Tokens, g.table.Tokens[p]), append(report.Loads, loads[p])
	}
	for w := range g.reports {
		report := &g.reports[w]
		g.tracker.RecordReport(g.table, g.table.Workers[w].Session, report)
		report.Partitions, report.Tokens, report.Loads = report.Partitions[:0], report.Tokens[:0], report.Loads[:0]
	}
}
