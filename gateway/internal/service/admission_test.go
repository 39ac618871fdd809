package service

import (
	"testing"

	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestFullGatewayRejectsNewSessionsAndAdmitsHolders(t *testing.T) {
	clientBudget := budget.New("client_sessions", clientBudgetBytes, nil)
	cpu := newCPULimit(nil, false, nil)
	var streams []*streamAdmission
	admitUntilRejected := func(c *pb.Command) int {
		for {
			stream := &streamAdmission{budget: clientBudget, cpu: cpu, key: budget.NewKey("app", uint64(len(streams)))}
			if rejection := stream.admitCommand(c); rejection != nil {
				if rejection.Code != pb.Code_OVERLOADED {
					t.Fatal(rejection)
				}
				return len(streams)
			}
			streams = append(streams, stream)
		}
	}
	attach := &pb.Command{Session: 1, Op: &pb.Command_Attach{Attach: new(pb.Attach)}}
	openedCount := admitUntilRejected(&pb.Command{Op: &pb.Command_Open{Open: new(pb.Open)}})
	if attachedCount := admitUntilRejected(attach); openedCount != 10_923 || attachedCount != 17_476 {
		t.Errorf("admitted %d new sessions, and %d with holders", openedCount, attachedCount)
	}
	for _, stream := range streams {
		if rejection := stream.admitCommand(attach); rejection != nil {
			t.Fatal("an admitted stream was rejected:", rejection)
		}
		stream.release()
	}
	if usedBytes := clientBudget.GetUsedBytes(); usedBytes != 0 {
		t.Errorf("%d bytes remain in use", usedBytes)
	}
}

func TestNewTolerantSessionCannotUseHoldersReserve(t *testing.T) {
	clientBudget := budget.New("client_sessions", clientBudgetBytes, nil)
	clientBudget.Charge(budget.NewKey("app", 0), 11_000*clientBytes)
	for _, holdsNothing := range []bool{true, false} {
		stream := &streamAdmission{budget: clientBudget, cpu: newCPULimit(nil, false, nil), key: budget.NewKey("app", 1)}
		for _, c := range []*pb.Command{
			{Session: 7, Op: &pb.Command_Open{Open: &pb.Open{HoldsNothing: holdsNothing}}},
			{Session: 7, Op: &pb.Command_Join{Join: new(pb.Join)}},
			{Session: 7, Op: &pb.Command_Attach{Attach: new(pb.Attach)}},
		} {
			if rejection := stream.admitCommand(c); (rejection != nil) != holdsNothing {
				t.Errorf("holdsNothing %v: got rejection %v for %v", holdsNothing, rejection, c)
			}
		}
	}
}
