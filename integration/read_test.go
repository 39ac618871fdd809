package integration

import (
	"testing"

	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func TestLostReplyGivesUnknownOutcomeOnlyForWrites(t *testing.T) {
	for expected, call := range map[pb.Code]func(*sim.Cluster) error{
		pb.Code_UNAVAILABLE: func(c *sim.Cluster) error {
			_, err := c.NewGatewayClient(0).ListLocks(c.T.Context(), new(pb.ListLocksRequest))
			return err
		},
		pb.Code_OUTCOME_UNKNOWN: func(c *sim.Cluster) error {
			_, err := c.NewGatewayClient(0).DeleteGroup(c.T.Context(), &pb.DeleteGroupRequest{Group: "orders", Mode: pb.Mode_FENCED, GroupUid: 1})
			return err
		},
	} {
		sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
			c.Net.Block(sim.CoreIP(0), sim.EdgeIP(0))
			if err := errs.FromRPC(call(c)); errs.GetCode(err) != expected {
				c.T.Errorf("got %v, expected %v", err, expected)
			}
		})
	}
}
