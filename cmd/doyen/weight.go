package main

import (
	"context"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

type weightCommand struct {
	groupArg
	Worker string  `arg:"" help:"The worker's name."`
	Weight float64 `arg:"" help:"Its share, relative to the others."`
	jsonFlag
}

func (weightCommand) Help() string {
	return "The group then rebalances. The weight lasts until the worker's process restarts, with its own --weight.\n\n" +
		formatExamples("doyen weight orders w1 2", "doyen weight orders w1 0.5 --json")
}

type weightResult struct {
	Group  string  `json:"group"`
	Worker string  `json:"worker"`
	Weight float64 `json:"weight"`
}

func (weightCommand) validateNumber(weight float64) error { return limits.ValidateWeight(weight) }

func (c *weightCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	if err := c.validateNumber(c.Weight); err != nil {
		return err
	}
	group, err := c.getGroup(ctx, api)
	if err != nil {
		return err
	}
	_, err = api.SetWorkerWeight(ctx, &pb.SetWorkerWeightRequest{
		Group: c.Group, Mode: group.Mode, GroupUid: group.Uid, Worker: c.Worker, Weight: c.Weight, RequestId: newRequestID(),
	})
	if err != nil {
		return err
	}
	return c.writeResult(g.stdout, weightResult{c.Group, c.Worker, c.Weight}, "Set the weight of %s in %s to %v.", c.Worker, c.Group, c.Weight)
}
