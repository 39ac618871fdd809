package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/doyen/doyen/gateway/client"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

// workerArgs name a worker, in one group or in all of its groups.
type workerArgs struct {
	Names []string `arg:"" name:"worker" help:"WORKER, or GROUP WORKER."`
	Group string   `placeholder:"GROUP" help:"The group. Left out, every group that the worker is in."`
	modeFlag
}

// parseNames returns the worker's name, and the group's name or "".
func (a workerArgs) parseNames() (groupName, workerName string, err error) {
	switch len(a.Names) {
	case 1:
		groupName = a.Group
	case 2:
		groupName, err = a.Names[0], limits.ValidateName("group name", a.Names[0])
	default:
		err = usageErrorf("there are too many arguments; give WORKER, or GROUP WORKER")
	}
	return groupName, a.workerName(), cmp.Or(err, limits.ValidateName("worker name", a.workerName()))
}

// setDrained drains or undrains the named worker, and returns the groups that contain it. If some
// groups are unreachable, it returns the reachable groups with the error.
func (a workerArgs) setDrained(ctx context.Context, api *apiClient, drained bool) (changed []*pb.Group, err error) {
	groupName, name, err := a.parseNames()
	if err != nil {
		return nil, err
	}
	groups, partialErr := a.findGroups(ctx, api, groupName)
	for _, group := range groups {
		page, err := api.ListWorkers(ctx, &pb.ListWorkersRequest{Group: group.Name, Mode: group.Mode, Worker: name})
		if err == nil && len(page.Workers) == 0 && !page.Drained {
			continue
		}
		if err == nil {
			_, err = api.DrainWorker(ctx, &pb.DrainRequest{
				Group: group.Name, Mode: group.Mode, GroupUid: group.Uid, Worker: name, Undrain: !drained, RequestId: newRequestID(),
			})
		}
		if err == nil {
			changed = append(changed, group)
		} else if !errors.Is(err, client.ErrNotFound) { // ErrNotFound means that the group was deleted concurrently.
			return changed, err
		}
	}
	if partialErr == nil && len(changed) == 0 {
		return nil, errs.New(pb.Code_NOT_FOUND, "there is no worker %q in %s; `doyen workers` lists them", name, cmp.Or(groupName, "any group"))
	}
	return changed, partialErr
}

func (a workerArgs) workerName() string { return a.Names[len(a.Names)-1] }

// findGroups returns the named group, or every group if name is "".
func (a workerArgs) findGroups(ctx context.Context, api *apiClient, name string) ([]*pb.Group, error) {
	if name == "" {
		summaries, err := api.listGroups(ctx, "", a.mode())
		return mapSlice(summaries, (*pb.GroupSummary).GetGroup), err
	}
	group, err := groupArg{name, a.modeFlag}.getGroup(ctx, api)
	if err != nil {
		return nil, err
	}
	return []*pb.Group{group}, nil
}

type drainCommand struct {
	workerArgs
	waitFlags
}

func (drainCommand) Help() string {
	return "The worker hands its partitions off, and its name is given none until it is undrained, even after a restart. " +
		"In a tolerant group, the drain of a stopped worker lasts only until the doyen changes.\n\n" +
		formatExamples("doyen drain w1", "doyen drain orders w1", "doyen drain w1 --group orders --wait 2m")
}

func (c *drainCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	if err := c.validateWait(); err != nil {
		return err
	}
	groups, partialErr := c.setDrained(ctx, api, true)
	verb := "Draining"
	if c.shouldWait() && len(groups) > 0 {
		verb = "Drained"
		if err := c.waitForCompletion(ctx, g, func() (string, error) { return describePendingDrain(ctx, api, c.workerName(), groups) }); err != nil {
			return err
		}
	}
	return cmp.Or(c.printGroups(g, verb, groups), partialErr)
}

func (a workerArgs) printGroups(g *globals, verb string, groups []*pb.Group) error {
	for _, group := range groups {
		if err := writeLine(g.stdout, "%s %s in %s.", verb, a.workerName(), group.Name); err != nil {
			return err
		}
	}
	return nil
}

// describePendingDrain describes the partitions that the worker name still owns, or returns "".
func describePendingDrain(ctx context.Context, api *apiClient, name string, groups []*pb.Group) (string, error) {
	var ownedCount uint32
	for _, group := range groups {
		rows, err := api.listWorkers(ctx, group.Name, group.Mode)
		if err != nil && !errors.Is(err, client.ErrNotFound) {
			return "", err
		}
		for _, w := range rows {
			if w.Name != name {
				continue
			}
			ownedCount += w.Owned
			if w.State == "active" {
				return "", fmt.Errorf("%s was undrained in %s before it was empty; drain it again", w.Name, w.Group)
			}
		}
	}
	if ownedCount == 0 {
		return "", nil
	}
	return name + " still holds " + formatCount(ownedCount, "partition"), nil
}

type undrainCommand struct{ workerArgs }

func (undrainCommand) Help() string {
	return formatExamples("doyen undrain w1", "doyen undrain orders w1")
}

func (c *undrainCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	groups, partialErr := c.setDrained(ctx, api, false)
	return cmp.Or(c.printGroups(g, "Undrained", groups), partialErr)
}
