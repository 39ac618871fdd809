package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

type groupCommands struct {
	Set    groupSetCommand    `cmd:"" help:"Change a group's rules, or create it."`
	Resize groupResizeCommand `cmd:"" help:"Multiply a group's partitions."`
	Delete groupDeleteCommand `cmd:"" help:"Delete a group and its checkpoints."`
}

func (groupCommands) Help() string {
	return formatExamples("doyen group set orders --partitions 64", "doyen group resize orders 128", "doyen group delete orders")
}

// groupArg names a group.
type groupArg struct {
	Group string `arg:"" help:"The group."`
	modeFlag
}

// getGroup resolves the mode and uid for a mutation, so that a retry cannot apply to another group
// with the same name.
func (a groupArg) getGroup(ctx context.Context, api *apiClient) (*pb.Group, error) {
	return api.GetGroup(ctx, &pb.GetGroupRequest{Group: a.Group, Mode: a.mode()})
}

type rulesView struct {
	Partitions     uint32   `json:"partitions"`
	Quorum         uint32   `json:"quorum"`
	Require        []string `json:"require"`
	HandoffTimeout string   `json:"handoff_timeout"`
	MaxMoves       uint32   `json:"max_moves"`
	RebalanceDelay string   `json:"rebalance_delay"`
	ReturnDelay    string   `json:"return_delay"`
	RolloutDelay   string   `json:"rollout_delay"`
	Frozen         bool     `json:"frozen"`
	Named          bool     `json:"named"`
}

func newRulesView(group *pb.Group) rulesView {
	s := group.Spec
	formatDuration := func(d *durationpb.Duration) string { return d.AsDuration().String() }
	return rulesView{
		cmp.Or(s.GetPartitions(), group.NameCount), s.GetQuorum(), append([]string{}, s.GetRequire()...), formatDuration(s.GetHandoffTimeout()), s.GetMaxMoves(),
		formatDuration(s.GetRebalanceDelay()), formatDuration(s.GetReturnDelay()), formatDuration(s.GetRolloutDelay()), group.Frozen, s.GetNamed(),
	}
}

func writeRules(w io.Writer, group *pb.Group) error {
	r := newRulesView(group)
	partitions, maxMoves := formatUint(r.Partitions), cmp.Or(formatNonZero(r.MaxMoves), "an eighth of the partitions, and at least 32")
	if r.Named {
		partitions += ", named"
	}
	_, err := fmt.Fprint(w, formatColumns([][]string{
		{"Group", group.Name}, {"Mode", formatMode(group.Mode)}, {"Partitions", partitions}, {"Quorum", formatNonZero(r.Quorum)},
		{"Require", strings.Join(r.Require, ",")}, {"Hand-off timeout", r.HandoffTimeout}, {"Max moves", maxMoves},
		{"Rebalance delay", r.RebalanceDelay}, {"Return delay", r.ReturnDelay}, {"Rollout delay", r.RolloutDelay}, {"Frozen", formatYesNo(r.Frozen)},
	}))
	return err
}

type groupSetCommand struct {
	groupArg
	Partitions     *uint32        `placeholder:"N" help:"Create the group with this many, unless it exists."`
	Named          bool           `help:"Create the group with named partitions, at first none; see 'doyen partition'."`
	Quorum         *uint32        `placeholder:"N" help:"Tolerant groups: the edges that the doyen must be in contact with, or 0 for no such rule."`
	Require        []string       `placeholder:"LABEL" xor:"require" help:"Labels that a worker needs to be given partitions."`
	RequireNothing bool           `xor:"require" help:"Drop the required labels."`
	HandoffTimeout *time.Duration `placeholder:"D" help:"How long a holder may take to finish after a revoke."`
	MaxMoves       *uint32        `placeholder:"N" help:"The most hand-offs in flight at once."`
	RebalanceDelay *time.Duration `placeholder:"D" help:"How long the workers must be unchanged before a new plan."`
	ReturnDelay    *time.Duration `placeholder:"D" help:"How long a departed worker's partitions wait for its name to return."`
	RolloutDelay   *time.Duration `placeholder:"D" help:"How long rebalancing waits after a worker of a newer revision joins."`
	jsonFlag
}

func (groupSetCommand) Help() string {
	return "Rules that are left out stay as they are.\n\n" + formatExamples(
		"doyen group set orders --partitions 64",
		"doyen group set tenants --named",
		"doyen group set orders --return-delay 30s --require ssd",
		"doyen group set sensors --mode tolerant --quorum 3")
}

func (c *groupSetCommand) buildRequest() (*pb.SetGroupRequest, error) {
	encodeDuration := func(d *time.Duration) *durationpb.Duration {
		if d == nil {
			return nil
		}
		return durationpb.New(*d)
	}
	spec := &pb.GroupSpec{
		Partitions: valueOrZero(c.Partitions), Named: c.Named, MaxMoves: valueOrZero(c.MaxMoves),
		Quorum: c.Quorum, Require: trimEntries(c.Require), HandoffTimeout: encodeDuration(c.HandoffTimeout),
		RebalanceDelay: encodeDuration(c.RebalanceDelay), ReturnDelay: encodeDuration(c.ReturnDelay), RolloutDelay: encodeDuration(c.RolloutDelay),
	}
	// In a GroupSpec, a count of 0 means that the field is unset.
	switch {
	case c.Partitions != nil && spec.Partitions == 0:
		return nil, usageErrorf("--partitions must be at least 1")
	case c.MaxMoves != nil && spec.MaxMoves == 0:
		return nil, usageErrorf("--max-moves must be at least 1; `doyen freeze` stops optional moves")
	case proto.Size(spec) == 0 && !c.RequireNothing:
		return nil, usageErrorf("there is no rule to set; see `doyen group set --help`, or `doyen groups --json` for the present ones")
	}
	return &pb.SetGroupRequest{Group: c.Group, Mode: c.mode(), Spec: spec, RequireNothing: c.RequireNothing, RequestId: newRequestID()}, nil
}

func (c *groupSetCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	request, err := c.buildRequest()
	if err != nil {
		return err
	}
	existing, err := c.getGroup(ctx, api)
	if err == nil {
		request.Mode, request.GroupUid = existing.Mode, existing.Uid
	} else if errs.GetCode(err) != pb.Code_NOT_FOUND {
		return err
	}
	group, err := api.SetGroup(ctx, request)
	if err != nil {
		return err
	}
	if c.JSON {
		return writeJSON(g.stdout, newRulesView(group))
	}
	return writeRules(g.stdout, group)
}

type groupResizeCommand struct {
	groupArg
	Partitions uint32 `arg:"" help:"The new count, a multiple of the present one."`
	waitFlags
}

func (groupResizeCommand) Help() string {
	return "Every partition is revoked first. Each new one starts from its parent's checkpoint.\n\n" + formatExamples("doyen group resize orders 128")
}

func (c *groupResizeCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	if err := c.validateWait(); err != nil {
		return err
	}
	group, err := c.getGroup(ctx, api)
	if err != nil {
		return err
	}
	_, err = api.ResizeGroup(ctx, &pb.ResizeGroupRequest{Group: c.Group, Mode: group.Mode, GroupUid: group.Uid, Partitions: c.Partitions, RequestId: newRequestID()})
	if err != nil {
		return err
	}
	if !c.shouldWait() {
		return writeLine(g.stdout, "Resizing %s to %s.", c.Group, formatCount(c.Partitions, "partition"))
	}
	current, err := c.waitForRelease(ctx, g, api, group, func(current *pb.Group) bool { return current.Resizing == c.Partitions })
	if err != nil {
		return err
	}
	if current.GetSpec().GetPartitions() < c.Partitions {
		return fmt.Errorf("the group %q was deleted or rebuilt before it was resized; see `doyen groups`", c.Group)
	}
	return writeLine(g.stdout, "Resized %s to %s.", c.Group, formatCount(c.Partitions, "partition"))
}

type groupDeleteCommand struct {
	groupArg
	waitFlags
}

func (groupDeleteCommand) Help() string {
	return "Every partition is revoked first, and the group's workers then stop.\n\n" + formatExamples("doyen group delete orders")
}

func (c *groupDeleteCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	if err := c.validateWait(); err != nil {
		return err
	}
	group, err := c.getGroup(ctx, api)
	if err != nil {
		return err
	}
	_, err = api.DeleteGroup(ctx, &pb.DeleteGroupRequest{Group: c.Group, Mode: group.Mode, GroupUid: group.Uid, RequestId: newRequestID()})
	if err != nil {
		return err
	}
	if !c.shouldWait() {
		return writeLine(g.stdout, "Deleting %s.", c.Group)
	}
	if _, err := c.waitForRelease(ctx, g, api, group, (*pb.Group).GetDeleting); err != nil {
		return err
	}
	return writeLine(g.stdout, "Deleted %s.", c.Group)
}

// waitForRelease waits while isPending is true for group. It returns the group's final state, or nil
// if it was deleted.
func (f waitFlags) waitForRelease(ctx context.Context, g *globals, api *apiClient, group *pb.Group, isPending func(*pb.Group) bool) (current *pb.Group, err error) {
	err = f.waitForCompletion(ctx, g, func() (string, error) {
		// An exact match sorts before every other name with that prefix.
		page, err := api.ListGroups(ctx, &pb.ListGroupsRequest{Prefix: group.Name, Mode: group.Mode})
		if err != nil || len(page.Groups) == 0 || page.Groups[0].Group.Name != group.Name {
			current = nil
			return "", err
		}
		current = page.Groups[0].Group
		if !isPending(current) {
			return "", nil
		}
		return fmt.Sprintf("%s has %s still held", group.Name, formatCount(page.Groups[0].Owned, "partition")), nil
	})
	return current, err
}

type freezeCommand struct{ groupArg }

func (freezeCommand) Help() string { return formatExamples("doyen freeze orders") }

func (c *freezeCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	return c.setFrozen(ctx, g, api, true, "Froze "+c.Group+". Failover goes on; `doyen thaw` resumes rebalancing.")
}

type thawCommand struct{ groupArg }

func (thawCommand) Help() string { return formatExamples("doyen thaw orders") }

func (c *thawCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	return c.setFrozen(ctx, g, api, false, "Thawed "+c.Group+".")
}

func (a groupArg) setFrozen(ctx context.Context, g *globals, api *apiClient, frozen bool, successMessage string) error {
	group, err := a.getGroup(ctx, api)
	if err != nil {
		return err
	}
	_, err = api.SetGroup(ctx, &pb.SetGroupRequest{Group: a.Group, Mode: group.Mode, GroupUid: group.Uid, Frozen: &frozen, RequestId: newRequestID()})
	if err != nil {
		return err
	}
	return writeLine(g.stdout, "%s", successMessage)
}
