package ledger

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/proto/assignment"
	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// createNamedGroup creates the group "g" with one worker for each of workers. The first holds every name.
func (r *harness) createNamedGroup(names []string, spec *pb.GroupSpec, workers ...*pb.WorkerSpec) (g *group, sessions []uint64) {
	spec.Named = true
	sessions = r.openSessions(len(workers))
	for i, worker := range workers {
		r.mustApply(newCommand(sessions[i], &pb.Join{Group: "g", Request: 1, Spec: spec, Worker: worker, SupportsNames: true}))
	}
	for batch := range limits.ChunkNames(names) {
		add := newCommand(0, &pb.AddPartitionsRequest{Group: "g", Names: batch})
		if err := command.Validate(add, r.mode); err != nil {
			r.Fatal(err)
		}
		r.mustApply(add)
	}
	g, _ = r.groups.Get("g")
	r.mustApply(buildPlan(g, func(int) (target, standby int32) { return 0, assignment.NoWorker }))
	return g, sessions
}

func buildPlan(g *group, assign func(p int) (target, standby int32)) *pb.Command {
	plan := &pb.Plan{Group: g.Group.Name, Generation: g.Group.Generation}
	for p := range g.partitions {
		target, standby := assign(p)
		plan.Partitions, plan.Targets, plan.Standbys = append(plan.Partitions, uint32(p)), append(plan.Targets, target), append(plan.Standbys, standby)
	}
	return newCommand(0, plan)
}

func buildNames(count int, format func(any) string) (names []string) {
	for i := range count {
		names = append(names, format(i))
	}
	return names
}

func formatTenant(i any) string { return fmt.Sprint("tenant-", i) }

// completeMoves answers every preparation and revocation in g, until none is left.
func (r *harness) completeMoves(g *group) {
	for {
		var commands []*pb.Command
		for p, state := range g.partitions {
			if g.isPreparing(p) {
				commands = append(commands, newCommand(g.Workers[g.Targets[p]].Session, &pb.Ready{Request: 1, Partition: uint32(p), Id: state.preparationID}))
			} else if g.Revoking[p] {
				commands = append(commands, newCommand(uint64(g.getHolderSession(p)), &pb.Release{Resource: g.FormatResource(p), Epoch: g.Tokens[p]}))
			}
		}
		if len(commands) == 0 {
			return
		}
		r.mustApply(commands...)
	}
}

func TestNamedGroupRefusesNamesAboveLimit(t *testing.T) {
	r := newHarness(t, newLedger(pb.Mode_FENCED))
	g, sessions := r.createNamedGroup(buildNames(limits.MaxPartitions, formatTenant), new(pb.GroupSpec), &pb.WorkerSpec{Name: "a"})
	add := newCommand(0, &pb.AddPartitionsRequest{Group: "g", Names: []string{"extra"}})
	r.mustApply(newCommand(0, &pb.RemovePartitionsRequest{Group: "g", Names: []string{"tenant-7"}}))
	if reply := r.applyEntry(&pb.Entry{Commands: []*pb.Command{add}}).Replies[0]; reply.GetError().GetCode() != pb.Code_LIMIT {
		t.Fatalf("an add while every index is occupied returned %v, expected LIMIT", reply.Reply)
	}
	out := r.mustApply(newCommand(sessions[0], &pb.Release{Resource: "g#tenant-7", Epoch: g.Tokens[7]}), add)
	if update := out.Groups[0].Updates[0]; !slices.Equal(update.Partitions, []uint32{7}) || !slices.Equal(update.Names, []string{"extra"}) {
		t.Errorf("reusing an index published %v", update)
	}
	if _, found := r.watchedTables["g"].FindName("tenant-7"); found {
		t.Error("a watcher still finds the removed name")
	}
}

// The harness checks the size of every reply and update.
func TestLongNamesAndManyPreparationsFitMessageLimit(t *testing.T) {
	r := newHarness(t, newLedger(pb.Mode_FENCED))
	r.mustApply(newCommand(0, &pb.Begin{Incarnation: "large", Floor: limits.MaxEpoch - 1<<40}))
	const nameCount = 8 * maxPreparations
	g, sessions := r.createNamedGroup(buildNames(nameCount, buildMaxLengthName), &pb.GroupSpec{MaxMoves: nameCount},
		&pb.WorkerSpec{Name: buildMaxLengthName("a"), Address: buildMaxLengthName("a")},
		&pb.WorkerSpec{Name: "b", PrepareTimeout: durationpb.New(time.Minute)})
	r.mustApply(newCommand(0, &pb.SetGroupRequest{Group: "g"})) // starts a generation
	r.mustApply(buildPlan(g, func(p int) (target, standby int32) { return int32(p % 2), int32(1 - p%2) }))
	m := g.buildMembershipReply(1).GetMembership()
	if len(m.Preparations) != maxPreparations || len(m.Inherits) == 0 || len(m.Inherits) != len(m.InheritedNames) {
		t.Fatalf("the membership has %d preparations, %d standby indexes and %d names", len(m.Preparations), len(m.Inherits), len(m.InheritedNames))
	}
	r.applyUpdates("g", g.EncodeSnapshot())
	r.mustApply(newCommand(sessions[0], &pb.Leave{Request: 1}))
	r.completeMoves(g)
	if heldCount := g.held.countPartitions(1); heldCount != nameCount {
		t.Errorf("the remaining worker holds %d of %d partitions", heldCount, nameCount)
	}
	r.checkInvariants()
}

// The first maxPreparations moves wait for capacity that only the later moves free.
func TestSwapBetweenFullWorkersCompletesAtPreparationLimit(t *testing.T) {
	r := newHarness(t, newLedger(pb.Mode_FENCED))
	const capacity = maxPreparations + 4
	newWorker := func(name string) *pb.WorkerSpec {
		return &pb.WorkerSpec{Name: name, Capacity: capacity, PrepareTimeout: durationpb.New(time.Minute)}
	}
	g, _ := r.createNamedGroup(buildNames(2*capacity, formatTenant), &pb.GroupSpec{MaxMoves: 2 * capacity}, newWorker("a"), newWorker("b"))
	for offset := range 2 {
		r.mustApply(newCommand(0, &pb.SetGroupRequest{Group: "g"})) // starts a generation
		r.mustApply(buildPlan(g, func(p int) (target, standby int32) { return int32((p/capacity + offset) % 2), assignment.NoWorker }))
		r.completeMoves(g)
		if !slices.Equal(g.Holders, g.Targets) {
			t.Fatalf("plan %d stalled with %d partitions held and %d preparations", offset, g.ownedCount, g.preparationCount)
		}
	}
	r.checkInvariants()
}

// BenchmarkNamedGroup times single operations, whose cost must not depend on the group's size.
func BenchmarkNamedGroup(b *testing.B) {
	for _, size := range []int{1000, limits.MaxPartitions - 1} {
		r := newHarness(b, newLedger(pb.Mode_FENCED))
		g, sessions := r.createNamedGroup(buildNames(size, formatTenant), new(pb.GroupSpec), &pb.WorkerSpec{Name: "a"})
		b.Run(fmt.Sprint("add-remove/names=", size), func(b *testing.B) {
			add := &pb.Entry{Commands: []*pb.Command{newCommand(0, &pb.AddPartitionsRequest{Group: "g", Names: []string{"extra"}})}}
			remove := &pb.Entry{Commands: []*pb.Command{newCommand(0, &pb.RemovePartitionsRequest{Group: "g", Names: []string{"extra"}})}}
			for b.Loop() {
				r.Apply(add)
				r.Apply(remove)
			}
		})
		b.Run(fmt.Sprint("release-grant/names=", size), func(b *testing.B) {
			release := &pb.Release{Resource: "g#tenant-0"}
			entry := &pb.Entry{Commands: []*pb.Command{newCommand(sessions[0], release)}}
			for b.Loop() {
				release.Epoch = g.Tokens[0]
				if r.Apply(entry).GrantCount != 1 {
					b.Fatal("the partition was not granted again")
				}
			}
		})
	}
}
