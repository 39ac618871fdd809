package integration

import (
	"strings"
	"testing"
	"time"

	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func TestUnaryHolderReceivesRevokeAndOwnEpoch(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
		ctx, api := c.T.Context(), c.NewGatewayClient(0)
		openSession := func(name string) string {
			opened, err := api.OpenSession(ctx, &pb.OpenSessionRequest{Name: name})
			c.RequireNoError(err)
			return opened.Session
		}
		acquire := &pb.AcquireLockRequest{Session: openSession("job"), Name: "backup"}
		grant, err := api.AcquireLock(ctx, acquire)
		c.RequireNoError(err)
		_, err = api.AcquireLock(ctx, acquire)
		if e := errs.FromError(err); e.Code != pb.Code_HELD || e.Epoch != grant.Epoch || e.Resource != "backup" {
			c.T.Errorf("the repeat returned %+v, expected HELD with epoch %d", *e, grant.Epoch)
		}
		_, err = api.AcquireLock(ctx, &pb.AcquireLockRequest{Session: openSession("job"), Name: "backup"})
		if e := errs.FromError(err); e.Code != pb.Code_HELD || e.Epoch != 0 {
			c.T.Errorf("another session got %+v, expected HELD with no epoch", *e)
		}

		_, err = api.Revoke(ctx, &pb.RevokeRequest{Resource: "backup", Epoch: grant.Epoch})
		c.RequireNoError(err)
		renew := &pb.SessionRequest{Session: acquire.Session}
		renewal, err := api.RenewSession(ctx, renew)
		c.RequireNoError(err)
		if revoked := renewal.Revoked; len(revoked) != 1 || revoked[0].Name != "backup" || revoked[0].Epoch != grant.Epoch {
			c.T.Errorf("the renewal lists %v, expected the revoked lock", revoked)
		}
		c.WaitUntil("a refused renewal", 30*time.Second, func() bool {
			_, err = api.RenewSession(ctx, renew)
			return err != nil
		})
		overdue := errs.FromError(err)
		if overdue.Code != pb.Code_OVERDUE || !strings.Contains(overdue.Message, `"backup"`) {
			c.T.Errorf("the refusal is %+v, expected OVERDUE naming the lock", *overdue)
		}
		_, err = api.ReleaseLock(ctx, &pb.ReleaseLockRequest{Session: acquire.Session, Name: overdue.Resource, Epoch: overdue.Epoch})
		c.RequireNoError(err)
		if renewal, err = api.RenewSession(ctx, renew); err != nil || len(renewal.Revoked) != 0 {
			c.T.Errorf("after the release the renewal returned %v, %v", renewal, err)
		}
	})
}
