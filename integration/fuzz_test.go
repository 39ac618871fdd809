package integration

import (
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

// FuzzClientStream checks that no command that a client sends in its own session can end another
// session's lease or claim, or make the cluster unavailable.
func FuzzClientStream(f *testing.F) {
	const secret = 7
	seed, err := proto.Marshal(&pb.Commands{Commands: []*pb.Command{
		{Op: &pb.Command_Attach{Attach: new(pb.Attach)}},
		{Op: &pb.Command_Renew{Renew: new(pb.Renew)}},
		{Op: &pb.Command_Acquire{Acquire: &pb.Acquire{Name: "held", Request: 1, Wait: true}}},
		{Op: &pb.Command_Cancel{Cancel: &pb.Cancel{Request: 1}}},
		{Op: &pb.Command_Release{Release: &pb.Release{Resource: "held"}}},
		{Op: &pb.Command_Release{Release: &pb.Release{Resource: "claimed#0"}}},
		{Op: &pb.Command_Join{Join: &pb.Join{Group: "g", Request: 2, Spec: &pb.GroupSpec{Partitions: 2}, Worker: &pb.WorkerSpec{Name: "w"}}}},
		{Op: &pb.Command_Adopt{Adopt: &pb.Adopt{Request: 2, Partitions: 2, Claim: 9}}},
		{Op: &pb.Command_Save{Save: &pb.Save{Resource: "g#0", Epoch: 9, Sequence: 1}}},
		{Op: &pb.Command_Plan{Plan: &pb.Plan{Group: "g"}}},
		{},
		{Op: &pb.Command_Close{Close: new(pb.Close)}},
	}})
	if err != nil {
		f.Fatal(err)
	}
	f.Add(false, seed)
	f.Add(true, seed)
	f.Fuzz(func(t *testing.T, tolerant bool, data []byte) {
		frame := new(pb.Commands)
		if proto.Unmarshal(data, frame) != nil {
			return
		}
		sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
			otherClient := c.NewClient(0, client.Config{}, 0)
			lease := acquireLock(c, otherClient, "held")
			pool := c.NewTolerantWorkerPool(client.Group{Name: "claimed", Partitions: 1})
			pool.StartWorker(otherClient, client.Worker{Name: "bystander"}, nil)
			pool.WaitForBalance(15*time.Second, "bystander")
			claim := pool.ListOwnerships()[0].Claim
			stream, err := c.NewGatewayClient(0).Connect(c.T.Context())
			c.RequireNoError(err)
			open := &pb.Command{Call: 1, Key: secret, Op: &pb.Command_Open{Open: &pb.Open{Name: "fuzz", Ttl: durationpb.New(time.Second)}}}
			token := lease.Epoch()
			frame.Mode = pb.Mode_FENCED
			if tolerant {
				frame.Mode, open.Session, token = pb.Mode_TOLERANT, 1, resource.ParseClaim(claim)
			}
			c.RequireNoError(stream.Send(&pb.Commands{Mode: frame.Mode, Commands: []*pb.Command{open}}))
			opened, err := stream.Recv()
			c.RequireNoError(err)
			session := max(open.Session, opened.Replies[0].Session)
			if session == 0 {
				c.T.Fatalf("no session was opened: %v", opened)
			}
			for _, command := range frame.Commands {
				if command.Session == 0 {
					command.Session, command.Key = session, secret
				}
				if release := command.GetRelease(); release != nil && release.Epoch == 0 {
					release.Epoch = token
				}
				if join := command.GetJoin(); join.GetGroup() == "claimed" {
					join.Group = "g" // a member of the other client's group may validly take its partition
				}
			}
			_ = stream.Send(frame) // the gateway may end the stream
			time.Sleep(2 * time.Second)
			assertLeaseHeld(c, otherClient, lease)
			owners, err := c.NewGatewayClient(0).ListOwners(c.T.Context(), &pb.ListOwnersRequest{Group: "claimed", Mode: pb.Mode_TOLERANT})
			c.RequireNoError(err)
			if held := pool.ListHeld()[0]; owners.Owners[0].Claim != claim || len(held) != 1 || held[0].Claim != claim {
				c.T.Errorf("the gossip leader lists %v and the other client holds %v, expected %s at both", owners.Owners, held, claim)
			}
			c.RequireNoError(lease.Release(c.T.Context()))
		})
	})
}
