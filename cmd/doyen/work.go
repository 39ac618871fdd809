package main

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/alecthomas/kong"

	"github.com/doyen/doyen/cmd/doyen/internal/control"
	"github.com/doyen/doyen/cmd/doyen/internal/supervise"
	"github.com/doyen/doyen/gateway/client"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

type workCommand struct {
	Group   string      `arg:"" help:"The group to join. Its first worker creates it."`
	Command commandLine `arg:"" optional:"" help:"The program to run for each partition, and its arguments, after --."`

	sessionFlags
	Weight   *float64       `placeholder:"X" help:"This worker's share, relative to the others (default 1)."`
	Capacity *int           `placeholder:"N" help:"The most partitions that this worker takes."`
	Zone     string         `placeholder:"ZONE" help:"This worker's failure zone. Standbys are in another where balance allows."`
	Revision string         `placeholder:"TEXT" help:"This worker's release. Partitions prefer the one that the group saw last."`
	Address  string         `placeholder:"ADDR" help:"What 'doyen locate' and routers give for this worker's keys."`
	Label    []string       `placeholder:"LABEL" help:"What this worker offers, for --require."`
	Grace    *time.Duration `placeholder:"DURATION" help:"The longest time from SIGTERM, or from the command's exit, to SIGKILL (default: the group's hand-off timeout)."`

	Prepare          string         `placeholder:"SHELL-COMMAND" help:"Run this with /bin/sh before each planned move to this worker. The holder is revoked once it exits 0."`
	PrepareTimeout   *time.Duration `placeholder:"DURATION" help:"How long a move waits for --prepare, which is repeated if it fails (default 30s)."`
	ProgressDeadline *time.Duration `placeholder:"DURATION" help:"Stop a command that has not run 'doyen heartbeat' for this long, and move its partition."`
	Merge            string         `placeholder:"SHELL-COMMAND" help:"In tolerant mode, run this with /bin/sh to combine two sides' checkpoints after an overlap."`

	Rules groupRules `embed:"" group:"The group's rules (one left out is taken from the group; one that differs is refused)"`
}

type groupRules struct {
	Partitions     *int           `placeholder:"N" help:"How many partitions there are; needed to create a group without --named."`
	Named          bool           `help:"The partitions have names, which 'doyen partition' adds; needed to create such a group."`
	Mode           mode           `default:"fenced" placeholder:"MODE" help:"fenced (the default): one owner, with an epoch. tolerant: one owner on each side of a split, with none."`
	Quorum         int            `placeholder:"N" help:"In tolerant mode, go passive on a side with fewer edges."`
	Require        []string       `placeholder:"LABEL" help:"The labels that a worker needs to be given partitions."`
	HandoffTimeout *time.Duration `placeholder:"DURATION" help:"How long a worker may take to let go (default 20s)."`
	MaxMoves       *int           `placeholder:"N" help:"The most hand-offs at once (default an eighth of the partitions, and at least 32)."`
	RebalanceDelay *time.Duration `placeholder:"DURATION" help:"How long the workers must be unchanged before a new plan (default 500ms)."`
	ReturnDelay    time.Duration  `placeholder:"DURATION" help:"Keep a departed worker's partitions this long for one of the same name."`
	RolloutDelay   *time.Duration `placeholder:"DURATION" help:"How long rebalancing waits for an old --revision to stop (default 30s)."`
}

func (c *workCommand) Help() string {
	return "With no command, holds its partitions and prints one line of JSON as each is acquired, released, lost or merged.\n\n" +
		"A command gets DOYEN_RESOURCE, DOYEN_PARTITION, in a named group DOYEN_PARTITION_NAME, and in a fenced group DOYEN_EPOCH and DOYEN_GROUP_EPOCH. " +
		"It may use 'doyen checkpoint', 'doyen load report' and 'doyen heartbeat'. " +
		"DOYEN_REWOUND is 1 if the checkpoint comes from a backup, was lost with the core's data or, in a tolerant group, may be behind. " +
		"SIGTERM tells it to finish, and the partition is held until it has. " +
		"If it exits 0 unasked it is started again; if it fails, the partition moves after a pause.\n\n" +
		"--prepare gets the first three variables, and the present owner in DOYEN_HOLDER and DOYEN_HOLDER_ADDRESS. It holds no lease, and does not run before a failover.\n\n" +
		"--merge gets the first three variables and two files, as $1 and $2, and prints the merged checkpoint. The command is stopped first, and then started again. " +
		"Without --merge, a command's reports stay pending until 'doyen overlaps --acknowledge'.\n\n" +
		processTreeHelp + witnessHelp +
		"On SIGTERM or SIGINT, doyen hands every partition off and exits 0.\n\n" +
		formatExamples("doyen work orders --partitions 256", "doyen work orders --partitions 16 -- ./consume", "doyen work doors --partitions 8 --mode tolerant -- ./control",
			"doyen work tenants --named --prepare ./warm-cache --progress-deadline 1m -- ./poll")
}

// AfterApply checks the "--" separator even if Command is absent, in which case kong does not call
// commandLine.AfterApply.
func (c *workCommand) AfterApply(parsed *kong.Context) error { return c.Command.AfterApply(parsed) }

func (c *workCommand) buildGroup() (client.Group, error) {
	r := c.Rules
	group := client.Group{
		Name: c.Group, Partitions: valueOrZero(r.Partitions), Named: r.Named, Quorum: r.Quorum, Require: trimEntries(r.Require), MaxMoves: valueOrZero(r.MaxMoves),
		HandoffTimeout: valueOrZero(r.HandoffTimeout), RebalanceDelay: valueOrZero(r.RebalanceDelay), ReturnDelay: r.ReturnDelay, RolloutDelay: valueOrZero(r.RolloutDelay),
		PrepareTimeout: valueOrZero(c.PrepareTimeout),
		Worker: client.Worker{
			Address: c.Address, Zone: c.Zone, Weight: valueOrZero(c.Weight), Capacity: valueOrZero(c.Capacity), Revision: c.Revision, Labels: trimEntries(c.Label),
		},
	}
	if c.ProgressDeadline != nil {
		group.ProgressDeadline = *c.ProgressDeadline + computeStopMargin(c.TTL)
	}
	return group, cmp.Or(
		c.validateDependentFlags(), requirePositive("prepare-timeout", c.PrepareTimeout), requirePositive("progress-deadline", c.ProgressDeadline),
		limits.ValidateName("group name", c.Group), requirePositive("weight", c.Weight), requirePositive("capacity", c.Capacity), requirePositive("grace", c.Grace),
		requirePositive("partitions", r.Partitions), requirePositive("max-moves", r.MaxMoves), requirePositive("handoff-timeout", r.HandoffTimeout),
		requirePositive("rebalance-delay", r.RebalanceDelay), requirePositive("rollout-delay", r.RolloutDelay),
	)
}

func (c *workCommand) validateDependentFlags() error {
	switch {
	case c.PrepareTimeout != nil && c.Prepare == "":
		return usageErrorf("--prepare-timeout needs a command in --prepare")
	case c.Merge != "" && (len(c.Command) == 0 || pb.Mode(c.Rules.Mode) != pb.Mode_TOLERANT):
		return usageErrorf("--merge needs --mode tolerant, and a command after --, which saves checkpoints")
	case c.ProgressDeadline != nil && len(c.Command) == 0:
		return usageErrorf("--progress-deadline needs a command after --, which runs `doyen heartbeat`")
	}
	return nil
}

// ownedPartition is a partition under a lease or a claim.
type ownedPartition struct {
	ownership
	partition  int
	name       string         // "" unless the group is named
	epoch      resource.Epoch // 0 for a claim
	groupEpoch resource.Epoch // 0 for a claim, or if the core reports none
	rewound    bool           // see client.Partition.Rewound
}

type ownership interface {
	Resource() string
	Remaining() time.Duration
	HandoffTimeout() time.Duration
	Ended() time.Time
	Checkpoint() []byte
	Save([]byte) error
	ReportLoad(float64) error
	Heartbeat()
}

func (c *workCommand) Run(ctx context.Context, g *globals) error {
	group, err := c.buildGroup()
	if err != nil {
		return err
	}
	ctx, leave := context.WithCancel(ctx)
	defer leave()
	appointment := c.newAppointment(g)
	witness, err := supervise.StartWitness(appointment)
	if err != nil {
		return err
	}
	defer witness.Close()
	if c.Prepare != "" {
		group.Prepare = func(ctx context.Context, p *client.Preparation) error { return c.runPrepareCommand(ctx, g, p) }
	}
	if len(c.Command) == 0 {
		events := newEventWriter(g.stdout, leave)
		group.OnMerge = events.writeMerge
		return cmp.Or(c.joinGroup(ctx, g, appointment.Token, group, events.reportOwnership), events.getError())
	}
	if err := cmp.Or(supervise.Check(c.Command), control.Check()); err != nil {
		return err
	}
	supervise.CatchSignals()
	group.OnMerge = newEventWriter(g.stderr, func() {}).writeMerge // The children write to standard output.
	// Printing a report reconciles nothing for a child.
	group.ManualAcknowledgement = true
	if c.Merge != "" {
		group.MergeCheckpoints = func(claim *client.Claim, current, other []byte) ([]byte, error) {
			return c.runMergeCommand(g, claim, current, other)
		}
	}
	return c.joinGroup(ctx, g, appointment.Token, group, func(ctx context.Context, owned ownedPartition) error { return c.runChild(ctx, g, witness, owned) })
}

func (c *workCommand) joinGroup(ctx context.Context, g *globals, witnessToken client.WitnessToken, group client.Group, handle func(context.Context, ownedPartition) error) error {
	sdk, err := c.dial(ctx, g, witnessToken)
	if err != nil {
		return err
	}
	defer sdk.Close() // Work has already released every partition, or returned the error.
	if pb.Mode(c.Rules.Mode) == pb.Mode_TOLERANT {
		return sdk.WorkTolerant(ctx, group, func(ctx context.Context, p *client.Claim) error {
			return handle(ctx, ownedPartition{ownership: p, partition: p.ID, name: p.Name, rewound: p.Rewound()})
		})
	}
	warnRewound := sync.OnceFunc(func() {
		g.newLogger().Warn("checkpoints come from a backup, or were lost with the core's data; work after them may be repeated", "group", c.Group)
	})
	return sdk.Work(ctx, group, func(ctx context.Context, p *client.Partition) error {
		if p.Rewound() {
			warnRewound()
		}
		return handle(ctx, ownedPartition{p, p.ID, p.Name, resource.Epoch(p.Epoch()), resource.Epoch(p.Token().GroupEpoch), p.Rewound()})
	})
}
