package authority

import (
	"errors"
	"testing"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func TestReadWaitsForRoundThatStartsAfterIt(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		const latency = 100 * time.Millisecond
		h.electLeader(0)
		gateway := h.connectGateway(0)
		var entryCount int
		h.withLock(func() { h.confirmLatency, entryCount = latency, len(h.entries) })
		start := time.Now()
		gateway.sendCommands(newCommand(0, &pb.CheckRequest{Resource: "x"}))
		time.Sleep(latency / 2)
		gateway.mustSubmit(0, &pb.CheckRequest{Resource: "x"})
		h.withLock(func() { entryCount = len(h.entries) - entryCount })
		if elapsed := time.Since(start); elapsed != 2*latency || entryCount != 0 {
			h.Errorf("the second read took %v and %d entries, expected two rounds and no entry", elapsed, entryCount)
		}
	})
}

func TestUnconfirmedLeadershipEndsTermWithoutServingRead(t *testing.T) {
	for _, read := range []*pb.Command{newCommand(0, &pb.CheckRequest{Resource: "x"}), newCommand(0, new(pb.ListLocksRequest))} {
		runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
			termResult := h.electLeader(0)
			gateway := h.connectGateway(0)
			errDeposed := errors.New("deposed")
			h.withLock(func() { h.confirmErr = errDeposed })
			gateway.sendCommands(read)
			if frame, err := gateway.stream.Recv(); errs.GetCode(errs.FromRPC(err)) != pb.Code_UNAVAILABLE {
				h.Errorf("the stream returned %v, %v", frame, err)
			}
			if err := <-termResult; !errors.Is(err, errDeposed) {
				h.Errorf("the term ended with %v", err)
			}
		})
	}
}
