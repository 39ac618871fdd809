package integration

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	"github.com/doyen/doyen/integration/simnet"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// countStalePlans stops the first core, and counts the plans in its Raft log that
// follow a plan of a higher generation.
func countStalePlans(c *sim.Cluster) (count int) {
	c.RequireNoError(c.Cores[0].Close()) // moves the journal's entries to raft.db
	c.KillCore(0)
	store, err := raftboltdb.NewBoltStore(filepath.Join(c.CoreDir(0), "raft.db"))
	c.RequireNoError(err)
	defer store.Close()
	index, err := store.FirstIndex()
	c.RequireNoError(err)
	var highestGeneration uint64
	for record := new(raft.Log); store.GetLog(index, record) == nil; index++ {
		entry := new(pb.Entry)
		if record.Type == raft.LogCommand {
			c.RequireNoError(proto.Unmarshal(record.Data, entry))
		}
		for _, command := range entry.Commands {
			if plan := command.GetPlan(); plan != nil {
				if plan.Generation < highestGeneration {
					count++
				}
				highestGeneration = max(highestGeneration, plan.Generation)
			}
		}
	}
	return count
}

func TestStalePlanMovesNoPartition(t *testing.T) {
	// The gossip leader plans about 0.5 s after a join. Its link delay is long enough for one of
	// these isolation times to block the plan in transit.
	stalePlanCount := 0
	for at := 550 * time.Millisecond; at <= 850*time.Millisecond; at += 100 * time.Millisecond {
		t.Run(fmt.Sprint("cut after ", at), func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: 1, Edges: 3}, func(c *sim.Cluster) {
				pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 12})
				startWorker(c, pool, 0, client.Worker{Name: "w1"}, nil)
				pool.WaitForBalance(5*time.Second, "w1")
				time.Sleep(3 * time.Second)
				c.Net.SetLink(sim.EdgeIP(0), sim.CoreIP(0), simnet.Link{Delay: 120 * time.Millisecond})
				startWorker(c, pool, 1, client.Worker{Name: "w2"}, nil)
				time.Sleep(at)
				c.Net.Isolate(sim.EdgeIP(0))
				startWorker(c, pool, 2, client.Worker{Name: "w3"}, nil)
				pool.WaitForBalance(15*time.Second, "w1", "w2", "w3")
				assertNoReassignment(c, pool, c.Net.Heal)
				stalePlanCount += countStalePlans(c)
			})
		})
	}
	if stalePlanCount == 0 {
		t.Error("no stale plan reached the core's log; adjust the cut times to the planner's delay")
	}
}
