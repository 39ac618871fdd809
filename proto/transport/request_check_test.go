package transport

import (
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

func decodeClientFrame(commands []*pb.Command) (*pb.Commands, error) {
	data, _ := proto.Marshal(&pb.Commands{Commands: commands})
	frame := new(pb.Commands)
	return frame, frameCodec.Unmarshal(mem.BufferSlice{mem.SliceBuffer(data)}, ClientCommands{frame})
}

func TestCodecAcceptsFullFramesOfShortestCommands(t *testing.T) {
	for _, c := range []*pb.Command{
		{Call: 1, Session: 1, Key: 1, Op: &pb.Command_Renew{Renew: new(pb.Renew)}},
		{Call: 1 << 14, Op: &pb.Command_Check{Check: &pb.CheckRequest{Resource: "a", Epoch: 1 << 14}}},
		{Call: 1, Session: 1, Key: 1, Op: &pb.Command_Join{Join: &pb.Join{Group: "g", Request: 1, Spec: &pb.GroupSpec{Partitions: 1}, Worker: &pb.WorkerSpec{Name: "w", Labels: []string{"a", "b"}}}}},
	} {
		count := limits.MessageBytes / (c.SizeVT() + 2)
		if frame, err := decodeClientFrame(slices.Repeat([]*pb.Command{c}, count)); err != nil || len(frame.Commands) != count {
			t.Errorf("%d of %v: got %d commands and error %v", count, c, len(frame.Commands), err)
		}
	}
}

func TestCodecRejectsFramesOfEmptyMessagesBeforeDecoding(t *testing.T) {
	emptyJoin := &pb.Command{Op: &pb.Command_Join{Join: &pb.Join{Spec: new(pb.GroupSpec), Worker: new(pb.WorkerSpec), Previous: new(pb.Membership)}}}
	for _, commands := range [][]*pb.Command{slices.Repeat([]*pb.Command{{}}, 500_000), slices.Repeat([]*pb.Command{{}}, 50_000), slices.Repeat([]*pb.Command{emptyJoin}, 70_000)} {
		if frame, err := decodeClientFrame(commands); err == nil || !strings.Contains(err.Error(), "limit") || len(frame.Commands) > 0 {
			t.Errorf("%d of %v: got %d commands and error %v", len(commands), commands[0], len(frame.Commands), err)
		}
	}
}

func FuzzCheckRequestAgreesWithDecoder(f *testing.F) {
	const maxListLength = 3
	for _, count := range []int{maxListLength, maxListLength + 1} {
		seed, _ := proto.Marshal(&pb.SyncGroupRequest{Group: "g", Sequence: 1, Worker: &pb.WorkerSpec{Labels: []string{"a"}}, Held: slices.Repeat([]*pb.Held{{Epoch: 1}}, count)})
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		request := new(pb.SyncGroupRequest)
		err := checkRequest(data, request.ProtoReflect().Descriptor(), maxListLength)
		if proto.Unmarshal(data, request) != nil || len(data) > maxUncheckedBytes {
			return
		}
		longestList := max(len(request.Held), len(request.Worker.GetLabels()), len(request.Spec.GetRequire()))
		if err == nil && len(request.Held) > maxListLength || err != nil && longestList <= maxListLength {
			t.Fatalf("got error %v for %v", err, request)
		}
	})
}
