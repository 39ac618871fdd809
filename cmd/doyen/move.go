package main

import (
	"context"
	"fmt"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

// partitionArg names a partition.
type partitionArg struct {
	Resource string `arg:"" help:"The partition, as GROUP#N or GROUP#NAME."`
	modeFlag
}

// getGroup is groupArg.getGroup for the partition's group.
func (a partitionArg) getGroup(ctx context.Context, api *apiClient) (*pb.Group, error) {
	name, _, isPartition := resource.Split(a.Resource)
	if !isPartition {
		return nil, usageErrorf("%q is not a partition; give GROUP#N or GROUP#NAME", a.Resource)
	}
	if err := limits.ValidateResource(a.Resource); err != nil {
		return nil, err
	}
	return groupArg{name, a.modeFlag}.getGroup(ctx, api)
}

type moveCommand struct {
	partitionArg
	Worker string `arg:"" help:"The worker's name."`
	Pin    bool   `help:"Keep the partition on a worker of that name whenever one is eligible, until 'doyen unpin'."`
	waitFlags
	jsonFlag
}

func (moveCommand) Help() string {
	return "The worker prepares, the holder releases, and the worker is granted the partition. " +
		"Without --pin, a rebalance may move it again after 10 minutes. A worker that cannot take it is refused with the cause.\n\n" +
		formatExamples("doyen move 'orders#17' w2", "doyen move 'tenants#acme' big --pin", "doyen move 'orders#17' w2 --no-wait --json")
}

type moveResult struct {
	Resource string `json:"resource"`
	Worker   string `json:"worker"`
	Pinned   bool   `json:"pinned"`
	// Done is false if the command did not wait for the grant.
	Done bool `json:"done"`
}

func (c *moveCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	if err := c.validateWait(); err != nil {
		return err
	}
	group, err := c.getGroup(ctx, api)
	if err != nil {
		return err
	}
	_, err = api.MovePartition(ctx, &pb.MovePartitionRequest{
		Resource: c.Resource, Mode: group.Mode, GroupUid: group.Uid, Worker: c.Worker, Pin: c.Pin, RequestId: newRequestID(),
	})
	if err != nil {
		return err
	}
	verb, suffix := "Moving", ""
	if c.shouldWait() {
		verb = "Moved"
		if err := c.waitForCompletion(ctx, g, func() (string, error) { return c.describePendingMove(ctx, api, group.Mode) }); err != nil {
			return err
		}
	}
	if c.Pin {
		suffix = ", where it is pinned"
	}
	return c.writeResult(g.stdout, moveResult{c.Resource, c.Worker, c.Pin, c.shouldWait()}, "%s %s to %s%s.", verb, c.Resource, c.Worker, suffix)
}

// describePendingMove returns "" once c.Worker holds the partition, and an error if it is no longer the target.
func (c *moveCommand) describePendingMove(ctx context.Context, api *apiClient, m pb.Mode) (string, error) {
	e, err := api.Explain(ctx, &pb.ExplainRequest{Resource: c.Resource, Mode: m})
	switch {
	case err != nil || e.Holder == c.Worker && !e.Partition.GetRevoking():
		return "", err
	case e.Partition.GetTarget() != c.Worker:
		return "", fmt.Errorf("%s is no longer the target of %s; see `doyen explain`", c.Worker, c.Resource)
	}
	return e.Cause, nil
}

type unpinCommand struct {
	partitionArg
	jsonFlag
}

func (unpinCommand) Help() string {
	return "The partition stays where it is until a rebalance moves it.\n\n" + formatExamples("doyen unpin 'tenants#acme'")
}

type unpinResult struct {
	Resource string `json:"resource"`
	Pinned   bool   `json:"pinned"`
}

func (c *unpinCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	group, err := c.getGroup(ctx, api)
	if err != nil {
		return err
	}
	_, err = api.UnpinPartition(ctx, &pb.UnpinPartitionRequest{Resource: c.Resource, Mode: group.Mode, GroupUid: group.Uid, RequestId: newRequestID()})
	if err != nil {
		return err
	}
	return c.writeResult(g.stdout, unpinResult{Resource: c.Resource}, "Unpinned %s.", c.Resource)
}
