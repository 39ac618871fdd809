package main

import (
	"cmp"
	"context"
	"fmt"
	"io"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

type planCommand struct {
	Group    string   `arg:"" help:"The group."`
	Add      []string `placeholder:"WORKER" help:"Workers to imagine joining."`
	Remove   []string `placeholder:"WORKER" help:"Workers to imagine leaving."`
	Weight   float64  `default:"1" help:"The added workers' weight."`
	Capacity uint32   `placeholder:"N" help:"The added workers' capacity."`
	Zone     string   `help:"The added workers' zone."`
	Revision string   `help:"The added workers' revision."`
	Label    []string `help:"The added workers' labels."`
	modeFlag
	jsonFlag
}

func (planCommand) Help() string {
	return formatExamples("doyen plan orders --add w4", "doyen plan orders --remove w1,w2", "doyen plan orders --add big --weight 2 --json")
}

type planPreview struct {
	Moving  uint32            `json:"moving"`
	Unowned uint32            `json:"unowned"`
	Shares  []shareRow        `json:"shares"`
	Moves   []moveRow         `json:"moves"`
	TooHot  []hotPartitionRow `json:"too_hot"`
}

type shareRow struct {
	Worker     string  `json:"worker"`
	Before     uint32  `json:"before"`
	After      uint32  `json:"after"`
	LoadBefore float64 `json:"load_before"`
	LoadAfter  float64 `json:"load_after"`
}

func (s shareRow) formatCells() []string {
	return []string{s.Worker, formatUint(s.Before), formatUint(s.After), formatLoad(s.LoadBefore), formatLoad(s.LoadAfter)}
}

type moveRow struct {
	Partition uint32  `json:"partition"`
	From      string  `json:"from"`
	To        string  `json:"to"`
	Name      string  `json:"name"`
	Load      float64 `json:"load"`
}

func (m moveRow) formatCells() []string {
	return []string{formatPartitionLabel(m.Partition, m.Name), m.From, m.To, formatLoad(m.Load)}
}

// hotPartitionRow is a partition whose load alone exceeds every worker's share.
type hotPartitionRow struct {
	Partition uint32  `json:"partition"`
	Name      string  `json:"name"`
	Owner     string  `json:"owner"`
	Load      float64 `json:"load"`
}

func (h hotPartitionRow) formatCells() []string {
	return []string{formatPartitionLabel(h.Partition, h.Name), h.Owner, formatLoad(h.Load)}
}

func (c *planCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	added := mapSlice(trimEntries(c.Add), func(name string) *pb.WorkerSpec {
		return &pb.WorkerSpec{Name: name, Weight: &c.Weight, Capacity: c.Capacity, Zone: c.Zone, Revision: c.Revision, Labels: trimEntries(c.Label)}
	})
	response, err := api.PreviewPlan(ctx, &pb.PreviewPlanRequest{Group: c.Group, Mode: c.mode(), Add: added, Remove: trimEntries(c.Remove)})
	if err != nil {
		return err
	}
	p := planPreview{
		Moving: response.Moving, Unowned: response.Unowned,
		Shares: mapSlice(response.Shares, func(s *pb.PreviewPlanResponse_Share) shareRow {
			return shareRow{s.Worker, s.Before, s.After, s.LoadBefore, s.LoadAfter}
		}),
		Moves: mapSlice(response.Moves, func(m *pb.PreviewPlanResponse_Move) moveRow {
			return moveRow{m.Partition, m.From, m.To, m.Name, m.Load}
		}),
		TooHot: mapSlice(response.TooHot, func(o *pb.Owner) hotPartitionRow { return hotPartitionRow{o.Partition, o.Name, o.Owner, o.Load} }),
	}
	if c.JSON {
		return writeJSON(g.stdout, p)
	}
	return p.writeText(g.stdout)
}

func (p planPreview) writeText(w io.Writer) error {
	summary := fmt.Sprintf("%s would move, and %d would have no owner. Nothing was changed.", formatCount(p.Moving, "partition"), p.Unowned)
	if len(p.Moves) < int(p.Moving) {
		summary += fmt.Sprintf(" The first %d moves are shown.", len(p.Moves))
	}
	if len(p.Moves) > 0 {
		if err := writeParagraphTable(w, "PARTITION FROM TO LOAD?", p.Moves); err != nil {
			return err
		}
	}
	if len(p.TooHot) > 0 {
		err := cmp.Or(writeLine(w, "Too hot for any worker, so split the work of each:"), writeParagraphTable(w, "PARTITION OWNER LOAD", p.TooHot))
		if err != nil {
			return err
		}
	}
	return cmp.Or(writeParagraphTable(w, "WORKER BEFORE AFTER LOAD-BEFORE? LOAD-AFTER?", p.Shares), writeLine(w, "%s", summary))
}
