package api

import (
	"strings"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func buildEmptyMessages[Message any](count int) []*Message {
	messages := make([]*Message, count)
	for i := range messages {
		messages[i] = new(Message)
	}
	return messages
}

func TestGRPCRequestsOfEmptyMessagesAreRejectedBeforeDecoding(t *testing.T) {
	t.Parallel()
	gateway := startCluster(t, 1).connectPlaintext(0)
	_, syncErr := gateway.SyncGroup(t.Context(), &pb.SyncGroupRequest{Held: buildEmptyMessages[pb.Held](500_000)})
	_, planErr := gateway.PreviewPlan(t.Context(), &pb.PreviewPlanRequest{Remove: make([]string, 500_000)})
	stream, err := gateway.Connect(t.Context())
	requireNoError(t, err)
	requireNoError(t, stream.Send(&pb.Commands{Mode: pb.Mode_FENCED, Commands: buildEmptyMessages[pb.Command](500_000)}))
	_, streamErr := stream.Recv()
	for expected, err := range map[string]error{"SyncGroupRequest.held": syncErr, "PreviewPlanRequest.remove": planErr, "Commands.commands": streamErr} {
		if errs.GetCode(errs.FromRPC(err)) != pb.Code_LIMIT || !strings.Contains(err.Error(), expected) || !strings.Contains(err.Error(), "limit") {
			t.Errorf("got %v, expected LIMIT that names the limit on %s", err, expected)
		}
	}
}
