package main

import (
	"context"
	"slices"
	"strings"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/paging"
)

type overlapsCommand struct {
	Group       string   `arg:"" optional:"" help:"A tolerant group. Left out, every group's are listed."`
	Pending     bool     `help:"List only the reports that no owner has acknowledged."`
	Report      []string `placeholder:"ID" help:"List only these reports."`
	Acknowledge bool     `help:"Mark the listed reports as reconciled, so that owners are no longer sent them."`
	jsonFlag
}

func (overlapsCommand) Help() string {
	return "Reports survive a change of doyen. Each goes to its partition's owners until one acknowledges it.\n\n" +
		formatExamples("doyen overlaps", "doyen overlaps sensors --pending --json", "doyen overlaps sensors --acknowledge")
}

type overlapRow struct {
	Time             time.Time `json:"time"`
	Group            string    `json:"group"`
	Partition        uint32    `json:"partition"`
	Name             string    `json:"name,omitempty"`
	Winner           string    `json:"winner"`
	WinnerClaim      string    `json:"winner_claim"`
	Loser            string    `json:"loser"`
	LoserClaim       string    `json:"loser_claim"`
	Overlap          string    `json:"overlap"`
	LoserCheckpoint  []byte    `json:"loser_checkpoint,omitempty"`
	WinnerCheckpoint []byte    `json:"winner_checkpoint,omitempty"`
	Report           string    `json:"report,omitempty"`
	Acknowledged     bool      `json:"acknowledged"`
}

func newOverlapRow(o *pb.Overlap) overlapRow {
	return overlapRow{
		decodeTime(o.Time), o.Group, o.Partition, o.Name, o.Winner, o.WinnerClaim, o.Loser, o.LoserClaim,
		o.Overlap.AsDuration().Round(time.Millisecond).String(), o.LoserCheckpoint, o.WinnerCheckpoint, o.ReportId, o.Acknowledged,
	}
}

func (o overlapRow) formatCells() []string {
	state := "pending"
	if o.Acknowledged {
		state = "acknowledged"
	}
	return []string{formatLocalTime(o.Time), o.Group, formatPartitionLabel(o.Partition, o.Name), o.Winner, o.Loser, o.Overlap, state, o.Report}
}

func (c *overlapsCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	overlaps, err := paging.CollectRows((*pb.ListOverlapsResponse).GetOverlaps, func(from uint64) (*pb.ListOverlapsResponse, error) {
		return api.ListOverlaps(ctx, &pb.ListOverlapsRequest{Group: c.Group, From: from})
	})
	if err != nil {
		return err
	}
	overlaps, err = c.selectReports(overlaps)
	if err == nil && c.Acknowledge {
		err = acknowledgeReports(ctx, api, overlaps)
	}
	if err != nil {
		return err
	}
	return writeList(g.stdout, c.jsonFlag, "TIME GROUP PARTITION WINNER LOSER OVERLAP STATE REPORT", mapSlice(overlaps, newOverlapRow))
}

func (c *overlapsCommand) selectReports(overlaps []*pb.Overlap) ([]*pb.Overlap, error) {
	isSelected := map[string]bool{}
	for _, id := range c.Report {
		id = strings.ToLower(strings.TrimSpace(id))
		if !slices.ContainsFunc(overlaps, func(o *pb.Overlap) bool { return o.ReportId == id }) {
			return nil, errs.New(pb.Code_NOT_FOUND, "there is no report %q; run `doyen overlaps` to list the ids", id)
		}
		isSelected[id] = true
	}
	return slices.DeleteFunc(overlaps, func(o *pb.Overlap) bool {
		return c.Pending && o.Acknowledged || len(c.Report) > 0 && !isSelected[o.ReportId]
	}), nil
}

// acknowledgeReports acknowledges overlaps, and marks each of them as acknowledged.
func acknowledgeReports(ctx context.Context, api *apiClient, overlaps []*pb.Overlap) error {
	idsByGroup := map[string][]string{}
	for _, o := range overlaps {
		if !o.Acknowledged {
			idsByGroup[o.Group], o.Acknowledged = append(idsByGroup[o.Group], o.ReportId), true
		}
	}
	for group, allIDs := range idsByGroup {
		for ids := range slices.Chunk(allIDs, limits.MaxAcknowledgedReports) {
			if _, err := api.AcknowledgeOverlaps(ctx, &pb.AcknowledgeOverlapsRequest{Group: group, ReportIds: ids}); err != nil {
				return err
			}
		}
	}
	return nil
}
