package ledger

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/proto/assignment"
	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// entryGenerator generates seeded random entries, with duplicated, delayed and reordered commands to simulate
// gateway retries.
type entryGenerator struct {
	*rand.Rand
	l        *Ledger
	now      int64
	requests uint64
	sent     []*pb.Command
}

func newEntryGenerator(seed uint64, l *Ledger) *entryGenerator {
	return &entryGenerator{Rand: rand.New(rand.NewPCG(seed, 0)), l: l}
}

func pickRandom[T any](c *entryGenerator, list ...T) (item T) {
	if len(list) > 0 {
		item = list[c.IntN(len(list))]
	}
	return item
}

func (c *entryGenerator) sampleOneInEight() bool { return c.IntN(8) == 0 }

func (c *entryGenerator) generateEntry() *pb.Entry {
	c.now += c.Int64N(int64(20 * time.Second))
	e := &pb.Entry{Time: c.now}
	for n := 1 + c.IntN(5); len(e.Commands) < n; {
		next := c.generateCommand()
		if next == nil {
			continue
		}
		c.sent = append(c.sent, next)
		switch c.IntN(8) {
		case 0:
			next = pickRandom(c, c.sent...)
		case 1:
			next = pickRandom(c, c.sent[max(0, len(c.sent)-10):]...)
		case 2:
			e.RenewSessions, e.RenewKeys = append(e.RenewSessions, pickRandom(c, c.sent...).Session), append(e.RenewKeys, 0)
		}
		e.Commands = append(e.Commands, next)
	}
	return e
}

func (c *entryGenerator) generateCommand() *pb.Command {
	ids := slices.Sorted(maps.Keys(c.l.sessions))
	if len(ids) < 5 {
		open := &pb.Open{Name: pickRandom(c, "a", "b", "c"), Identity: pickRandom(c, "x", "y"), Ttl: durationpb.New(time.Second)}
		open.WitnessHash = pickRandom(c, nil, command.HashWitnessToken(deriveWitnessToken(open.Name)))
		return newCommand(uint64(1+c.IntN(8)), open)
	}
	s := c.l.sessions[pickRandom(c, ids...)]
	c.requests++
	switch g, n := pickRandom(c, c.l.groups.Values()...), c.IntN(25); {
	case n < 1:
		return c.generateSessionEnd(s, c.l.sessions[pickRandom(c, ids...)])
	case n < 2 && c.IntN(20) == 0:
		return newCommand(0, &pb.Begin{Incarnation: "cluster", Floor: c.l.counter + c.Uint64N(9), Format: Format})
	case n < 2:
		return newCommand(uint64(s.id), new(pb.Attach))
	case n < 4:
		if timer := pickRandom(c, c.l.ListTimers()...); timer != nil {
			return newCommand(0, timer)
		}
	case n < 8 && c.l.mode == pb.Mode_FENCED:
		return c.generateLockCommand(s)
	case n < 10 || g == nil:
		return c.generateJoinOrLeave(s)
	case n >= 20:
		return c.generatePlacementCommand(g)
	case n < 12:
		return newCommand(0, c.generatePlan(g))
	case n < 13:
		return newCommand(0, c.generateOperatorRequest(g))
	default:
		return c.generatePartitionCommand(s, g)
	}
	return nil
}

func (c *entryGenerator) generateSessionEnd(s, other *session) *pb.Command {
	if c.IntN(4) == 0 {
		return newCommand(0, &pb.ReportExitRequest{Token: deriveWitnessToken(s.name), Identity: other.identity})
	}
	if c.IntN(2) == 0 {
		return newCommand(0, &pb.Expire{Sessions: []uint64{uint64(s.id), uint64(other.id)}, Renewals: []uint64{uint64(s.renewalRevision), uint64(other.renewalRevision)}})
	}
	closeCommand := newCommand(uint64(s.id), new(pb.Close))
	closeCommand.Key = pickRandom[uint64](c, 0, 0, 1)
	return closeCommand
}

func (c *entryGenerator) generateLockCommand(s *session) *pb.Command {
	name := pickRandom(c, "x", "y", "z")
	k, held := c.l.locks.Get(name)
	switch n := c.IntN(10); {
	case !held || n < 4:
		return newCommand(uint64(s.id), &pb.Acquire{Name: name, Request: c.requests, Wait: !c.sampleOneInEight(), Value: []byte(s.name)})
	case n < 7:
		return newCommand(uint64(pickRandom(c, k.session, k.session, s.id)), &pb.Release{Resource: name, Epoch: uint64(k.epoch)})
	case n < 8:
		return newCommand(uint64(s.id), &pb.Cancel{Request: pickRandom(c, slices.Sorted(maps.Keys(s.locks))...)})
	case n < 9 && c.sampleOneInEight():
		return newCommand(0, &pb.DeleteOnceKeysRequest{Name: name, Key: pickRandom(c, nil, new(fmt.Sprint(c.IntN(9))))})
	case n < 9:
		return newCommand(uint64(k.session), &pb.Once{Name: name, Epoch: uint64(k.epoch), Key: fmt.Sprint(c.IntN(9)), Record: true})
	}
	return newCommand(0, &pb.RevokeRequest{Resource: name, Epoch: uint64(k.epoch)})
}

func (c *entryGenerator) generateSpec() *pb.GroupSpec {
	spec := &pb.GroupSpec{MaxMoves: uint32(1 + c.IntN(3)), ReturnDelay: durationpb.New(pickRandom(c, 0, time.Minute))}
	if c.sampleOneInEight() {
		spec.Require = []string{"gpu"}
	}
	if c.l.mode == pb.Mode_TOLERANT {
		spec.Quorum = new(uint32(c.IntN(3)))
	}
	return spec
}

func (c *entryGenerator) generateJoinOrLeave(s *session) *pb.Command {
	if len(s.workers) > 1 {
		return newCommand(uint64(s.id), &pb.Leave{Request: pickRandom(c, slices.Sorted(maps.Keys(s.workers))...)})
	}
	j := &pb.Join{Group: pickRandom(c, "g", "h", namedGroup), Request: c.requests, SupportsNames: true, Stuck: c.IntN(20) == 0, Worker: &pb.WorkerSpec{
		Name: fmt.Sprint("w", c.IntN(5)), Weight: new(pickRandom(c, 1, 1, limits.MinWeight, 2.5, limits.MaxWeight)),
		Capacity: pickRandom[uint32](c, 0, 0, 1, 3), Revision: pickRandom(c, "v1", "v1", "v2"), Labels: pickRandom(c, nil, []string{"gpu"}),
	}}
	if c.l.format >= 2 || c.sampleOneInEight() {
		j.Worker.PrepareTimeout = pickRandom(c, nil, durationpb.New(time.Minute))
	}
	if _, exists := c.l.groups.Get(j.Group); !exists || c.sampleOneInEight() {
		j.Spec = c.generateSpec()
		j.Spec.Partitions = pickRandom[uint32](c, 3, 6)
		if j.Group == namedGroup {
			j.Spec.Partitions, j.Spec.Named = 0, true
		}
		if c.IntN(2) == 0 {
			j.Previous = &pb.Membership{Spec: j.Spec, Version: c.Uint64N(9), Frozen: c.sampleOneInEight(), Draining: c.sampleOneInEight()}
			j.Previous.GroupUid = pickRandom(c, 0, c.Uint64N(c.l.counter+1), pickRandom(c, c.l.tombstones...).GetUid())
		}
	}
	return newCommand(uint64(s.id), j)
}

// generatePlan returns a random plan that ignores placement constraints. The ledger must be safe under any
// plan.
func (c *entryGenerator) generatePlan(g *group) *pb.Plan {
	slots := []int32{assignment.NoWorker}
	for w := range g.iterateWorkers() {
		slots = append(slots, w.Slot, w.Slot)
	}
	plan := &pb.Plan{Group: g.Group.Name, Generation: g.Group.Generation}
	for p := range g.partitions {
		plan.Partitions = append(plan.Partitions, uint32(p))
		plan.Targets, plan.Standbys = append(plan.Targets, pickRandom(c, slots...)), append(plan.Standbys, pickRandom(c, slots...))
	}
	return plan
}

func (c *entryGenerator) generateOperatorRequest(g *group) proto.Message {
	switch name, n := g.Group.Name, c.IntN(16); {
	case n < 1:
		return &pb.DeleteGroupRequest{Group: name}
	case n < 3:
		return &pb.ResizeGroupRequest{Group: name, Partitions: pickRandom[uint32](c, 6, 12)}
	case n < 8:
		return &pb.DrainRequest{Group: name, Worker: fmt.Sprint("w", c.IntN(5)), Undrain: c.IntN(2) == 0}
	case n < 11 && c.l.mode == pb.Mode_TOLERANT:
		return &pb.Contact{Edges: uint32(1 + c.IntN(3))}
	default:
		return &pb.SetGroupRequest{Group: name, Spec: c.generateSpec(), RequireNothing: !c.sampleOneInEight(), Frozen: new(c.sampleOneInEight())}
	}
}

func (c *entryGenerator) generatePartitionCommand(s *session, g *group) *pb.Command {
	if len(g.partitions) == 0 {
		return nil
	}
	p := c.IntN(len(g.partitions))
	if revokingIndex := slices.Index(g.Revoking, true); revokingIndex >= 0 && c.IntN(2) == 0 {
		p = revokingIndex
	}
	holder, resourceName, token := g.Worker(g.Holders[p]), g.FormatResource(p), g.Tokens[p]
	switch w, n := pickRandom(c, g.Workers...), c.IntN(10); {
	case n < 3 && w != nil && c.l.mode == pb.Mode_TOLERANT:
		return newCommand(w.Session, &pb.Adopt{
			Request: w.Request, Partition: uint32(p), Partitions: g.spec().Partitions, Name: g.Name(p), Claim: 1<<40 + c.requests,
			HeldFor: durationpb.New(time.Duration(c.Int64N(int64(time.Minute)))),
		})
	case holder == nil:
		return nil
	case n < 4:
		return newCommand(pickRandom(c, holder.Session, holder.Session, uint64(s.id)), &pb.Save{Resource: resourceName, Epoch: token, Sequence: 1 + c.Uint64N(5), Checkpoint: fmt.Append(nil, c.requests)})
	case n < 5:
		epoch, claim := g.FormatToken(token)
		return newCommand(0, &pb.RevokeRequest{Resource: resourceName, Epoch: epoch, Claim: claim})
	}
	reason := pickRandom(c, 0, 0, 0, 0, pb.Reason_LAPSED, pb.Reason_HANDLER_FAILED, pb.Reason_STALLED)
	return newCommand(pickRandom(c, holder.Session, holder.Session, holder.Session, uint64(s.id)), &pb.Release{Resource: resourceName, Epoch: token, Reason: reason})
}
