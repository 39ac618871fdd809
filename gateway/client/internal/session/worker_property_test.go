package session

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

// workerModel runs one worker against an authority that stores its state, and that rejects, loses and
// duplicates commands while hasFaults is set.
type workerModel struct {
	t         *testing.T
	random    *rand.Rand
	now       Time
	hasFaults bool
	machine   *Machine
	worker    *Worker

	pending, delayed []*pb.Command
	lastID           uint64
	sessionID        uint64
	record           *pb.Worker // nil unless joined in the current session
	moves            []*pb.Preparation

	expectedWeight float64
	handlers       []*Ownership
	callbacks      []*Preparation
	isOpen         map[*Preparation]bool // started, and neither cancelled nor granted
}

func (s *workerModel) drawFault(oneIn int) bool { return s.hasFaults && s.random.IntN(oneIn) == 0 }

func (s *workerModel) allocateID() uint64 {
	s.lastID++
	return s.lastID
}

func (s *workerModel) deliverReply(reply *pb.Reply) {
	s.machine.BeginFrame(s.now, []*pb.Reply{reply})
	s.machine.HandleReply(s.now, reply)
	s.executeActions()
}

func (s *workerModel) executeCommand(cmd *pb.Command) *pb.Reply {
	reply := &pb.Reply{Call: cmd.Call, TtlMillis: uint32(modelConfig.TTL.Milliseconds())}
	switch join, update := cmd.GetJoin(), cmd.GetUpdateWorker(); {
	case cmd.GetOpen() != nil:
		s.sessionID, s.record = s.allocateID(), nil
		reply.Session = s.sessionID
	case cmd.Session != s.sessionID:
		return errs.New(pb.Code_SESSION_EXPIRED, "no session").Reply(cmd.Call)
	case join != nil && s.record == nil:
		s.record = &pb.Worker{Spec: &pb.WorkerSpec{Weight: join.Worker.Weight}, Stuck: join.Stuck}
	case update != nil && s.record != nil && update.Sequence > s.record.UpdateSequence:
		s.record.UpdateSequence, s.record.Stuck = update.Sequence, update.Stuck
		if update.Weight != nil {
			s.record.Spec.Weight = update.Weight
		}
	}
	return reply
}

func (s *workerModel) reconnect() {
	s.delayed, s.pending = append(s.delayed, s.pending...), nil
	s.machine.CloseStream(ErrRestart)
	s.machine.OpenStream(s.now, Credentials{ID: 1, Secret: 1})
}

func (s *workerModel) closePreparation(p *Preparation) {
	if !s.isOpen[p] {
		s.t.Fatalf("preparation %d ended twice", p.Move.Id)
	}
	delete(s.isOpen, p)
}

func (s *workerModel) executeActions() {
	for action, ok := s.machine.NextAction(); ok; action, ok = s.machine.NextAction() {
		switch action.Kind {
		case SendCommand:
			s.pending = append(s.pending, action.Command)
			for _, token := range action.Command.GetReportLoad().GetTokens() {
				if !slices.ContainsFunc(s.handlers, func(o *Ownership) bool { return uint64(o.Token) == token && o.IsActive() }) {
					s.t.Fatalf("a load was reported for token %d, which is not held", token)
				}
			}
		case EndStream:
			s.reconnect()
		case StartHandler:
			s.handlers = append(s.handlers, action.Ownership)
			s.machine.BeginHandler(s.now, action.Ownership)
			s.machine.SetLoad(action.Ownership, 1)
			if action.Preparation != nil {
				s.closePreparation(action.Preparation)
			}
		case StartPreparation:
			s.callbacks, s.isOpen[action.Preparation] = append(s.callbacks, action.Preparation), true
		case CancelPreparation:
			s.closePreparation(action.Preparation)
		}
	}
}

func (s *workerModel) stepAuthority() {
	if s.drawFault(150) {
		s.sessionID, s.record = s.allocateID(), nil
	}
	if len(s.delayed) > 0 && s.drawFault(3) {
		if cmd := s.delayed[s.random.IntN(len(s.delayed))]; cmd.GetOpen() == nil {
			s.executeCommand(cmd)
		}
	}
	for len(s.pending) > 0 && !s.drawFault(3) {
		cmd := s.pending[0]
		s.pending = s.pending[1:]
		if s.drawFault(8) {
			s.deliverReply(errs.New(pb.Code_OVERLOADED, "queue is full").Reply(cmd.Call))
		} else {
			s.deliverReply(s.executeCommand(cmd))
		}
	}
	partition := s.random.IntN(4)
	if s.record != nil && s.drawFault(8) {
		s.moves = slices.DeleteFunc(slices.Clone(s.moves), func(move *pb.Preparation) bool { return int(move.Partition) == partition })
		if s.drawFault(2) {
			s.moves = append(s.moves, &pb.Preparation{Id: s.allocateID(), Partition: uint32(partition)})
		} else if o := s.worker.partitions[fmt.Sprint("g#", partition)]; o == nil || !o.IsActive() {
			s.deliverReply(&pb.Reply{Body: &pb.Reply_Grant{Grant: &pb.Grant{Resource: fmt.Sprint("g#", partition), Epoch: s.allocateID(), Request: 1}}})
		}
		s.deliverReply(&pb.Reply{Body: &pb.Reply_Membership{Membership: &pb.Membership{Request: 1, Preparations: s.moves}}})
	}
}

func (s *workerModel) finishHandler(o *Ownership) {
	s.machine.EndHandler(s.now, o)
	s.machine.Release(s.now, o, pb.Reason_RELEASED, "")
	s.machine.FinishHandler(s.worker, o)
}

func (s *workerModel) stepApplication() {
	s.handlers = slices.DeleteFunc(s.handlers, func(o *Ownership) bool {
		if s.drawFault(60) {
			s.machine.CheckProgress(s.now, o, 0, 0)
		}
		hasReturned := s.drawFault(30)
		if hasReturned {
			s.finishHandler(o)
		}
		return hasReturned
	})
	if len(s.callbacks) > 0 && s.drawFault(6) {
		s.machine.FinishPreparation(s.now, s.worker, s.callbacks[0], true)
		s.callbacks = s.callbacks[1:]
	}
	if s.drawFault(40) {
		s.expectedWeight++
		s.machine.SetWeight(s.now, "g", s.expectedWeight)
	}
	s.executeActions()
	if s.drawFault(40) {
		s.reconnect()
	}
}

func (s *workerModel) tickMachine() {
	s.now = Time{s.now.Lease + stepDuration, s.now.Process + stepDuration}
	s.machine.Tick(s.now)
	s.executeActions()
}

func (s *workerModel) runSteps(stepCount int, hasFaults bool) {
	s.hasFaults = hasFaults
	for range stepCount {
		s.tickMachine()
		s.stepAuthority()
		s.stepApplication()
	}
}

// runWorkerModel returns how many of its checks found the worker stuck.
func runWorkerModel(t *testing.T, seed uint64) (stuckCount int) {
	s := &workerModel{t: t, random: rand.New(rand.NewPCG(seed, 0)), machine: New(modelConfig), worker: new(Worker), expectedWeight: 1, isOpen: map[*Preparation]bool{}}
	s.machine.AddWorker(s.now, s.worker, &pb.Join{Group: "g", Worker: &pb.WorkerSpec{Weight: new(1.0), PrepareTimeout: durationpb.New(time.Second)}})
	s.reconnect()
	for range 6 {
		s.runSteps(150, true)
		s.runSteps(80, false)
		isStuck := slices.ContainsFunc(s.handlers, func(o *Ownership) bool { return !o.IsActive() })
		if s.record.GetStuck() != isStuck || s.record.GetSpec().GetWeight() != s.expectedWeight {
			t.Fatalf("the authority has %v, expected stuck %v and weight %v", s.record, isStuck, s.expectedWeight)
		}
		if isStuck {
			stuckCount++
		}
	}
	// The authority is now silent, and the worker must stop by itself.
	s.machine.StopWorker(s.now, s.worker)
	for range modelConfig.Timeout / stepDuration {
		s.tickMachine()
	}
	if len(s.isOpen) > 0 || slices.ContainsFunc(s.handlers, func(o *Ownership) bool { return o.State == Held }) {
		t.Fatalf("%v after the stop, there are %d preparations or an unrevoked partition", modelConfig.Timeout, len(s.isOpen))
	}
	return stuckCount
}

func TestWorkerStateUnderSeededFaultsReachesAuthority(t *testing.T) {
	stuckCount := 0
	for seed := range uint64(100) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { stuckCount += runWorkerModel(t, seed) })
	}
	if stuckCount < 50 {
		t.Errorf("only %d checks had a stuck worker, expected at least 50", stuckCount)
	}
}
