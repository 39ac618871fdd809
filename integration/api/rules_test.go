package api

import (
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func (c *apiClient) getTolerantGroup(name string) *pb.Group {
	c.t.Helper()
	list, err := c.ListGroups(c.t.Context(), &pb.ListGroupsRequest{Prefix: name, Mode: pb.Mode_TOLERANT})
	requireNoError(c.t, err)
	return list.Groups[0].Group
}

func newTolerantSync(worker string) *pb.SyncGroupRequest {
	return &pb.SyncGroupRequest{
		Group: "billing/g", Mode: pb.Mode_TOLERANT, Spec: &pb.GroupSpec{Partitions: 2},
		Worker: &pb.WorkerSpec{Name: worker}, Ttl: longTTL, Wait: durationpb.New(0),
	}
}

func TestClientCannotChangeRulesThroughJoin(t *testing.T) {
	t.Parallel()
	c := startTLSCluster(t)
	worker, request := c.connectAs("billing", 0), newTolerantSync("w1")
	response, err := worker.SyncGroup(t.Context(), request)
	requireNoError(t, err)

	cursor := new(pb.SyncCursor)
	requireNoError(t, proto.Unmarshal(response.Cursor, cursor))
	cursor.Session++ // a new session joins again
	cursor.Membership.Version, cursor.Membership.Frozen = 99, true
	cursor.Membership.Spec.Partitions, cursor.Membership.Spec.MaxMoves = 4, 1
	request.Cursor, err = proto.Marshal(cursor)
	requireNoError(t, err)
	_, err = worker.SyncGroup(t.Context(), request)
	requireNoError(t, err)
	if group := worker.getTolerantGroup("billing/g"); group.Frozen || group.Spec.MaxMoves == 1 || max(group.Spec.Partitions, group.Resizing) != 2 {
		t.Errorf("the join changed the group to %v", group)
	}
}

func TestClientRejoinRestoresOperatorRulesOnNewGossipLeader(t *testing.T) {
	t.Parallel()
	c := startTLSCluster(t)
	_, err := c.connectAs("admin", 0).SetGroup(t.Context(), &pb.SetGroupRequest{Group: "billing/g", Mode: pb.Mode_TOLERANT, Spec: &pb.GroupSpec{Partitions: 2, MaxMoves: 7}})
	requireNoError(t, err)
	polling := newTolerantSync("polling")
	response, err := c.connectAs("billing", 0).SyncGroup(t.Context(), polling)
	requireNoError(t, err)
	polling.Cursor = response.Cursor
	streamed := c.connectAs("billing", 0).joinOnStream(nil)

	for name, rejoin := range map[string]func(*apiClient){
		"polling": func(worker *apiClient) { _, err = worker.SyncGroup(t.Context(), polling); requireNoError(t, err) },
		"stream":  func(worker *apiClient) { worker.joinOnStream(streamed) },
	} {
		c.addEdge() // no seeds, so it is a gossip leader with an empty ledger
		worker := c.connectAs("billing", len(c.edges)-1)
		_, err = worker.SyncGroup(t.Context(), newTolerantSync("new"))
		requireNoError(t, err)
		rejoin(worker)
		if group := worker.getTolerantGroup("billing/g"); group.Spec.MaxMoves != 7 {
			t.Errorf("after the %s worker's return the rules are %v, expected the operator's", name, group.Spec)
		}
	}
}

// joinOnStream joins as the SDK does, and returns the worker's Membership.
func (c *apiClient) joinOnStream(previous *pb.Membership) *pb.Membership {
	c.t.Helper()
	stream, err := c.Connect(c.t.Context())
	requireNoError(c.t, err)
	join := &pb.Join{Group: "billing/g", Request: 1, Worker: &pb.WorkerSpec{Name: "streamed"}, Previous: previous}
	requireNoError(c.t, stream.Send(&pb.Commands{Mode: pb.Mode_TOLERANT, Commands: []*pb.Command{
		{Call: 1, Session: 77, Op: &pb.Command_Open{Open: &pb.Open{Name: "streamed", Ttl: longTTL}}},
		{Call: 2, Session: 77, Op: &pb.Command_Join{Join: join}},
		{Call: 3, Session: 77, Op: &pb.Command_Attach{Attach: new(pb.Attach)}},
	}}))
	for {
		frame, err := stream.Recv()
		requireNoError(c.t, err)
		for _, reply := range frame.Replies {
			requireNoError(c.t, errs.FromReply(reply))
			if m := reply.GetMembership(); m != nil {
				return m
			}
		}
	}
}
