package main

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/doyen/doyen/cmd/internal/settings"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/paging"
)

type membersCommand struct {
	List   membersListCommand   `cmd:"" default:"withargs" help:"List the edges, oldest first. This is the default."`
	Tag    membersTagCommand    `cmd:"" help:"Change a running edge's tags."`
	Forget membersForgetCommand `cmd:"" help:"Remove a failed edge from the list."`
}

func (membersCommand) Help() string {
	return formatExamples("doyen members", "doyen members --json", "doyen members tag e2 version=1.4", "doyen members forget e3")
}

type membersListCommand struct {
	Role string `placeholder:"ROLE" env:"DOYEN_MEMBERS_ROLE" help:"List only the edges with this role."`
	jsonFlag
}

func (membersListCommand) Help() string {
	return "Edges that follow different doyens show a split.\n\n" + formatExamples("doyen members", "doyen members --role web --json")
}

type memberRow struct {
	Name     string            `json:"name"`
	Age      uint64            `json:"age"`
	Status   string            `json:"status"`
	Doyen    bool              `json:"doyen"`
	Follows  string            `json:"follows"`
	Zone     string            `json:"zone"`
	Gateway  string            `json:"gateway"`
	Gossip   string            `json:"gossip"`
	NoLead   bool              `json:"no_lead"`
	ID       string            `json:"id"`
	Roles    []string          `json:"roles"`
	Tags     map[string]string `json:"tags"`
	Embedded bool              `json:"embedded"`
}

func newMemberRow(m *pb.Member) memberRow {
	row := memberRow{
		Name: m.Name, Age: m.Age, Status: strings.ToLower(strings.TrimPrefix(m.Status.String(), "MEMBER_STATUS_")),
		Doyen: m.Doyen, Follows: m.Follows, Zone: m.Zone, Gateway: m.Gateway, Gossip: m.Gossip, NoLead: m.NoLead, ID: m.Id,
		Roles: append([]string{}, m.Roles...), Tags: map[string]string{}, Embedded: m.Embedded, // JSON has [] and {}, never null.
	}
	maps.Copy(row.Tags, m.Tags)
	return row
}

func (m memberRow) formatCells() []string {
	electionRole := ""
	if m.Doyen {
		electionRole = "doyen"
	} else if m.NoLead {
		electionRole = "no-lead"
	}
	return []string{m.Name, formatNonZero(m.Age), m.Status, electionRole, m.Follows, m.Zone, m.Gateway, strings.Join(m.Roles, ","), formatTags(m.Tags)}
}

func formatTags(tags map[string]string) string {
	return strings.Join(mapSlice(slices.Sorted(maps.Keys(tags)), func(key string) string { return key + "=" + tags[key] }), ",")
}

func (c *membersListCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	if err := limits.ValidateRole(c.Role); c.Role != "" && err != nil {
		return usageErrorf("--role: %v", err)
	}
	members, err := paging.CollectRows((*pb.ListMembersResponse).GetMembers, func(from uint32) (*pb.ListMembersResponse, error) {
		return api.ListMembers(ctx, &pb.ListMembersRequest{From: from})
	})
	if err != nil {
		return err
	}
	members = slices.DeleteFunc(members, func(m *pb.Member) bool { return c.Role != "" && !slices.Contains(m.Roles, c.Role) })
	return writeList(g.stdout, c.jsonFlag, "NAME AGE STATUS ROLE FOLLOWS ZONE GATEWAY ROLES? TAGS?", mapSlice(members, newMemberRow))
}

type membersTagCommand struct {
	Member string   `arg:"" help:"The edge's name or id."`
	Tags   []string `arg:"" optional:"" sep:"none" help:"The tags to add or replace, each as KEY=VALUE."`
	Remove []string `placeholder:"KEY" help:"The keys to delete."`
	jsonFlag
}

func (membersTagCommand) Help() string {
	return "The change lasts until the edge restarts.\n\n" + formatExamples("doyen members tag e2 version=1.4 canary=true", "doyen members tag e2 --remove canary")
}

func (c *membersTagCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	tags, err := settings.ParseTags(c.Tags)
	if err == nil {
		err = limits.ValidateName("edge name", c.Member)
	}
	if err != nil {
		return usageErrorf("%v", err)
	}
	remove := settings.TrimEntries(c.Remove)
	if len(tags)+len(remove) == 0 {
		return usageErrorf("no change is given; give KEY=VALUE or --remove KEY")
	}
	member, err := api.SetMemberTags(ctx, &pb.SetMemberTagsRequest{Member: c.Member, Set: tags, Remove: remove})
	if err != nil {
		return err
	}
	return c.writeResult(g.stdout, newMemberRow(member), "Tags of %s: %s", member.Name, cmp.Or(formatTags(member.Tags), "none"))
}

type membersForgetCommand struct {
	Member string `arg:"" help:"The edge's name or id."`
	jsonFlag
}

func (membersForgetCommand) Help() string {
	return "A failed edge is otherwise listed for 15 minutes. If it is only cut off, it rejoins when it reconnects.\n\n" + formatExamples("doyen members forget e3")
}

func (c *membersForgetCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	if _, err := api.ForgetMember(ctx, &pb.ForgetMemberRequest{Member: c.Member}); err != nil {
		return err
	}
	return c.writeResult(g.stdout, map[string]string{"forgotten": c.Member}, "Forgot %s.", c.Member)
}
