package integration

import (
	"context"
	"io"
	"path/filepath"
	"testing"
	"time"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/core/backup"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

func TestRestoreRewindsCheckpointsAndDelaysGrantsAcrossRestart(t *testing.T) {
	const oldMaxTTL = time.Minute
	file, restored := filepath.Join(t.TempDir(), "doyen.bak"), t.TempDir()
	configureCore := func(*core.Config) {}
	sim.Run(t, sim.Options{Cores: 3, Edges: 1, Core: func(_ int, cfg *core.Config) { cfg.MaxTTL = oldMaxTTL; configureCore(cfg) }}, func(c *sim.Cluster) {
		grants := make(chan *client.Partition, 1)
		work := func(host int) {
			cl := c.NewClient(host, client.Config{}, 0)
			c.Go(func() {
				_ = cl.Work(c.T.Context(), client.Group{Name: "orders", Partitions: 1}, func(ctx context.Context, p *client.Partition) error {
					grants <- p
					<-ctx.Done()
					return nil
				})
			})
		}
		waitForGrant := func() *client.Partition {
			c.WaitUntil("a grant", 3*oldMaxTTL, func() bool { return len(grants) > 0 })
			return <-grants
		}
		work(0)
		old := waitForGrant()
		c.RequireNoError(old.Save([]byte("backed up")))
		_, err := backup.Save(file, func(w io.Writer) error {
			stream, err := pb.NewCoreClient(c.Edges[0].Client().Conn()).Backup(c.T.Context(), new(pb.BackupRequest))
			c.RequireNoError(err)
			return transport.CopyStream(stream.Recv, func(chunk *pb.BackupChunk) error { _, err := w.Write(chunk.Data); return err })
		})
		c.RequireNoError(err)
		c.RequireNoError(old.Save([]byte("later")))

		// The edge restarts too, so that only the cores enforce the grant blackout.
		restart := func(from string) {
			configureCore = func(cfg *core.Config) {
				cfg.Dir, cfg.Restore, cfg.MaxTTL = filepath.Join(restored, cfg.Name), from, 10*time.Second
			}
			c.KillEdge(0)
			for _, step := range []func(int){c.KillCore, c.StartCore} {
				for i := range 3 {
					step(i)
				}
			}
			c.StartEdge(0)
		}
		startTime := time.Now()
		restart(file)
		time.Sleep(oldMaxTTL / 3)
		restart("")

		now := waitForGrant()
		if elapsed := time.Since(startTime); elapsed < oldMaxTTL || old.Valid() {
			c.T.Errorf("granted after %v; the old lease is valid: %v", elapsed, old.Valid())
		}
		if string(now.Checkpoint()) != "backed up" || !now.Rewound() || old.Rewound() || now.Epoch() <= old.Epoch() {
			c.T.Errorf("after epoch %d came %d, with the checkpoint %q, rewound: %v", old.Epoch(), now.Epoch(), now.Checkpoint(), now.Rewound())
		}
	})
}
