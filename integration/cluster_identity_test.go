package integration

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

// removePeers makes each core a separate cluster.
func removePeers(_ int, cfg *core.Config) { cfg.Peers = nil }

func getClusterID(c *sim.Cluster, coreIndex int) string {
	c.T.Helper()
	c.WaitUntil("the core to lead", 10*time.Second, func() bool { return c.Cores[coreIndex].Leading() && c.Cores[coreIndex].Ready() == nil })
	conn, err := transport.Endpoint{Host: c.Net.Host(sim.CoreIP(coreIndex))}.Connect(sim.CoreAddr(coreIndex), auth.Core)
	c.RequireNoError(err)
	defer conn.Close()
	members, err := pb.NewCoreClient(conn).CoreMembers(c.T.Context(), new(pb.CoreMembersRequest))
	c.RequireNoError(err)
	return members.ClusterId
}

func assertNotGranted(c *sim.Cluster, cl *client.Client, name string) {
	c.T.Helper()
	ctx, cancel := context.WithTimeout(c.T.Context(), 8*time.Second)
	defer cancel()
	if lease, err := cl.Lock(ctx, name); err == nil {
		c.T.Fatalf("Lock(%q) returned epoch %d, expected no grant", name, lease.Epoch())
	}
}

func assertConflict(c *sim.Cluster, edgeIndex int, clusterIDs ...string) {
	c.T.Helper()
	status, err := c.NewGatewayClient(edgeIndex).Status(c.T.Context(), new(pb.StatusRequest))
	c.RequireNoError(err)
	for source, text := range map[string]string{"Status": fmt.Sprint(status.Problems), "Ready": fmt.Sprint(c.Edges[edgeIndex].Ready())} {
		for _, expected := range append(clusterIDs, "cluster conflict") {
			if !strings.Contains(text, expected) {
				c.T.Errorf("%s of edge %d = %q, expected it to contain %q", source, edgeIndex, text, expected)
			}
		}
	}
}

// assertExclusiveGrant waits until cl acquires the lock of previous, and fails the test if previous
// is still valid.
func assertExclusiveGrant(c *sim.Cluster, cl *client.Client, previous *client.Lease) *client.Lease {
	c.T.Helper()
	start := time.Now()
	lease := acquireLock(c, cl, previous.Resource())
	if previous.Valid() {
		c.T.Fatalf("%q was granted again after %v, while epoch %d is valid", previous.Resource(), time.Since(start), previous.Epoch())
	}
	return lease
}

func getConflictLabels(c *sim.Cluster, registry *prometheus.Registry) (labels []string) {
	families, err := registry.Gather()
	c.RequireNoError(err)
	for _, family := range families {
		if family.GetName() == "doyen_edge_cluster_conflict" {
			for _, label := range family.Metric[0].Label {
				labels = append(labels, label.GetName()+"="+label.GetValue())
			}
		}
	}
	return labels
}

func copyCoreDirectory(c *sim.Cluster, coreIndex int, destination string) {
	c.T.Helper()
	c.RequireNoError(os.RemoveAll(destination))
	c.RequireNoError(os.CopyFS(destination, os.DirFS(c.CoreDir(coreIndex))))
}

func TestTwoClustersInOneCoreListGrantNothingUntilOneStops(t *testing.T) {
	registry := prometheus.NewRegistry()
	options := sim.Options{Cores: 2, Edges: 2, Core: removePeers, Edge: func(i int, cfg *edge.Config) {
		if i == 0 {
			cfg.Metrics = registry
		}
	}}
	sim.Run(t, options, func(c *sim.Cluster) {
		first, second := getClusterID(c, 0), getClusterID(c, 1)
		cl := c.NewClient(0, client.Config{}, 0)
		assertNotGranted(c, cl, "backup")
		assertConflict(c, 0, first, second)
		assertConflict(c, 1, first+" (leader "+sim.CoreAddr(0), second+" (leader "+sim.CoreAddr(1))
		expected := fmt.Sprintf("[cluster_id=%s other_cluster_id=%s]", min(first, second), max(first, second))
		if labels := getConflictLabels(c, registry); fmt.Sprint(labels) != expected {
			c.T.Errorf("gauge labels = %v, expected %s", labels, expected)
		}
		c.KillCore(1)
		assertLeaseHeld(c, cl, acquireLock(c, cl, "backup"))
		c.RequireNoError(c.Edges[0].Ready())
		if labels := getConflictLabels(c, registry); labels != nil {
			c.T.Errorf("gauge labels = %v after the conflict, expected no series", labels)
		}
	})
}

func TestEmptySecondClusterBlocksGrantsAndKeepsLeases(t *testing.T) {
	options := sim.Options{Cores: 1, Edges: 2, Core: removePeers, Edge: func(i int, cfg *edge.Config) { cfg.Core = sim.ListAddresses(i+1, sim.CoreAddr) }}
	sim.Run(t, options, func(c *sim.Cluster) {
		pool := c.NewWorkerPool(client.Group{Name: "orders", Partitions: 4})
		pool.StartWorker(c.NewClient(2, client.Config{}, 0, 1), client.Worker{Name: "w3"}, nil)
		pool.WaitForBalance(10*time.Second, "w3")
		holder, waiter := c.NewClient(0, client.Config{}, 1), c.NewClient(1, client.Config{}, 0)
		kept, released := acquireLock(c, holder, "kept"), acquireLock(c, holder, "released")
		grants := make(chan *client.Lease, 1)
		c.Go(func() { lease, _ := waiter.Lock(c.T.Context(), "released"); grants <- lease })
		time.Sleep(5 * time.Second)

		c.StartCore(1)
		otherClusterID := getClusterID(c, 1)
		time.Sleep(3 * time.Second)
		assertConflict(c, 0, getClusterID(c, 0), otherClusterID)
		c.RequireNoError(released.Release(c.T.Context()))
		assertNotGranted(c, holder, "new")
		c.KillEdge(1)
		c.StartEdge(1)
		time.Sleep(20 * time.Second)
		assertLeaseHeld(c, holder, kept)
		if len(grants) > 0 {
			c.T.Fatal("a waiter was granted during the conflict")
		}

		c.KillCore(1)
		c.WaitUntil("the withheld grant", 6*time.Second, func() bool { return len(grants) > 0 })
		assertLeaseHeld(c, waiter, <-grants)
		assertLeaseHeld(c, holder, kept)
		if len(pool.ListOwnerships()) != 4 || !pool.IsBalanced("w3") {
			c.T.Errorf("ownerships = %v, expected the first 4 to continue", pool.ListOwnerships())
		}
	})
}

func TestEdgesWithDifferentCoreListsDetectTheConflict(t *testing.T) {
	options := sim.Options{Cores: 2, Edges: 3, Core: removePeers, Edge: func(i int, cfg *edge.Config) { cfg.Core = []string{sim.CoreAddr(i / 2)} }}
	sim.Run(t, options, func(c *sim.Cluster) {
		first, second := getClusterID(c, 0), getClusterID(c, 1)
		time.Sleep(2 * time.Second)
		for i := range 3 {
			assertNotGranted(c, c.NewClient(i, client.Config{}, i), "backup")
			assertConflict(c, i, first, second)
		}
	})
}

func TestLeasesOfTwoClustersEndWhenEdgesConnect(t *testing.T) {
	options := sim.Options{Cores: 2, Edges: 1, Core: removePeers, Edge: func(i int, cfg *edge.Config) { cfg.Core = []string{sim.CoreAddr(i)} }}
	sim.Run(t, options, func(c *sim.Cluster) {
		c.Net.Partition([]string{sim.EdgeIP(0)}, []string{sim.EdgeIP(1)})
		c.StartEdge(1)
		cl := c.NewClient(0, client.Config{}, 0)
		first, second := acquireLock(c, cl, "backup"), acquireLock(c, c.NewClient(1, client.Config{}, 1), "backup")
		c.Net.Heal()
		c.WaitUntil("one of the two leases to end", 30*time.Second, func() bool { return !first.Valid() || !second.Valid() })
		time.Sleep(20 * time.Second)
		assertConflict(c, 0, getClusterID(c, 0), getClusterID(c, 1))
		c.KillCore(1)
		assertLeaseHeld(c, cl, acquireLock(c, cl, "new"))
	})
}

func TestEdgeAfterCoreReplacementGrantsNoOverlappingLease(t *testing.T) {
	for _, name := range []string{"idle edge", "new edge", "relaying edge lost"} {
		t.Run(name, func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: 1, Edges: 2}, func(c *sim.Cluster) {
				lease := acquireLock(c, c.NewClient(0, client.Config{TTL: 30 * time.Second}, 0), "backup")
				c.Net.Isolate(sim.ClientIP(0))
				time.Sleep(1100 * time.Millisecond)
				c.KillCore(0)
				c.RequireNoError(os.RemoveAll(c.CoreDir(0)))
				c.StartCore(0)
				edgeIndex := 1
				switch name {
				case "new edge":
					edgeIndex = 2
					getClusterID(c, 0)
					c.StartEdge(2)
				case "relaying edge lost":
					c.KillEdge(0)
				}
				c.Go(func() {
					time.Sleep(10 * time.Second)
					if err := c.Edges[edgeIndex].Ready(); err != nil {
						c.T.Errorf("Ready() = %v after a replacement, expected nil", err)
					}
				})
				assertExclusiveGrant(c, c.NewClient(1, client.Config{}, edgeIndex), lease)
			})
		})
	}
}

func TestDirectoryRollbackEndsSessionsAndDelaysGrants(t *testing.T) {
	for _, test := range []struct{ coreCount, lostRestartCount int }{{1, 0}, {1, 2}, {3, 0}} {
		t.Run(fmt.Sprintf("%+v", test), func(t *testing.T) {
			copies := t.TempDir()
			sim.Run(t, sim.Options{Cores: test.coreCount, Edges: 2}, func(c *sim.Cluster) {
				holder := c.NewClient(0, client.Config{TTL: 20 * time.Second}, 0)
				acquireLock(c, holder, "before the copy")
				session, err := c.NewGatewayClient(1).OpenSession(c.T.Context(), &pb.OpenSessionRequest{Name: "unary", Ttl: durationpb.New(30 * time.Second)})
				c.RequireNoError(err)
				time.Sleep(500 * time.Millisecond)
				for i := range test.coreCount {
					copyCoreDirectory(c, i, fmt.Sprint(copies, "/", i))
				}
				for range test.lostRestartCount {
					for i := range 20 {
						c.RequireNoError(acquireLock(c, holder, fmt.Sprint("filler", i)).Release(c.T.Context()))
					}
					c.KillCore(0)
					c.StartCore(0)
				}
				watcher, watchedHolder := c.NewClient(2, client.Config{}, 1), make(chan string, 100)
				c.Go(func() {
					for event, err := range watcher.WatchLock(c.T.Context(), "backup") {
						if err == nil && !event.Stale && event.Holder != "" {
							watchedHolder <- event.Holder
						}
					}
				})
				lease := acquireLock(c, holder, "backup")
				<-watchedHolder

				for i := range test.coreCount {
					c.KillCore(i)
					c.RequireNoError(os.RemoveAll(c.CoreDir(i)))
					c.RequireNoError(os.Rename(fmt.Sprint(copies, "/", i), c.CoreDir(i)))
				}
				for i := range test.coreCount {
					c.StartCore(i)
				}
				contender := c.NewClient(1, client.Config{}, 1)
				next := assertExclusiveGrant(c, contender, lease)
				if _, err := c.NewGatewayClient(1).RenewSession(c.T.Context(), &pb.SessionRequest{Session: session.Session}); errs.GetCode(errs.FromRPC(err)) != pb.Code_SESSION_EXPIRED {
					c.T.Errorf("RenewSession of a session in the copy = %v, expected SESSION_EXPIRED", err)
				}
				c.WaitUntil("the watcher to see the new holder", 5*time.Second, func() bool { return len(watchedHolder) > 0 && <-watchedHolder == "w2" })

				// A later election must not be detected as another rollback.
				leader := c.FindCoreLeader()
				c.KillCore(leader)
				c.StartCore(leader)
				time.Sleep(10 * time.Second)
				assertLeaseHeld(c, contender, next)
			})
		})
	}
}

func TestTwoCopiesOfOneDirectoryConflict(t *testing.T) {
	options := sim.Options{Cores: 1, Edges: 2, Edge: func(i int, cfg *edge.Config) { cfg.Core = []string{sim.CoreAddr(i)} }}
	options.Core = func(i int, cfg *core.Config) {
		cfg.Peers = nil
		if i == 1 {
			cfg.Name = "c1"
		}
	}
	sim.Run(t, options, func(c *sim.Cluster) {
		clusterID := getClusterID(c, 0)
		copyCoreDirectory(c, 0, c.CoreDir(1))
		holder := c.NewClient(0, client.Config{}, 0)
		lease := acquireLock(c, holder, "backup")
		c.StartCore(1)
		assertNotGranted(c, c.NewClient(1, client.Config{}, 1), "backup")
		assertConflict(c, 0, clusterID+"/")
		c.KillCore(1)
		if lease.Valid() {
			if err := lease.Release(c.T.Context()); !errors.Is(err, client.ErrLost) {
				c.RequireNoError(err)
			}
		}
		assertLeaseHeld(c, holder, acquireLock(c, holder, "backup"))
	})
}

// configureSeparateClusters gives each edge a separate core, and no gossip peer.
func configureSeparateClusters(i int, cfg *edge.Config) {
	cfg.Core, cfg.Join = []string{sim.CoreAddr(i)}, nil
}

func TestClientDetectsGatewaysOfTwoClusters(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 2, Edges: 2, Core: removePeers, Edge: configureSeparateClusters}, func(c *sim.Cluster) {
		first, second := getClusterID(c, 0), getClusterID(c, 1)
		time.Sleep(3 * time.Second)
		cl := c.NewClient(0, client.Config{}, 0, 1)
		if _, err := cl.TryLock(c.T.Context(), "backup"); err == nil || !strings.Contains(err.Error(), first) || !strings.Contains(err.Error(), second) {
			c.T.Fatalf("TryLock() = %v, expected an error that names %s and %s", err, first, second)
		}
		assertNotGranted(c, cl, "backup")
		c.KillCore(0)
		assertLeaseHeld(c, cl, acquireLock(c, cl, "backup"))
	})
}

func TestHolderDoesNotFailOverToAnotherCluster(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 2, Edges: 2, Core: removePeers, Edge: configureSeparateClusters}, func(c *sim.Cluster) {
		c.KillEdge(1)
		cl := c.NewClient(0, client.Config{TTL: 20 * time.Second}, 0, 1)
		lease := acquireLock(c, cl, "backup")
		c.StartEdge(1)
		time.Sleep(5 * time.Second)
		c.KillEdge(0)
		time.Sleep(5 * time.Second)
		c.StartEdge(0)
		time.Sleep(30 * time.Second)
		assertLeaseHeld(c, cl, lease)
	})
}

func TestClientDetectsDataLossAfterAllEdgesRestart(t *testing.T) {
	for _, name := range []string{"replacement", "rollback"} {
		t.Run(name, func(t *testing.T) {
			directoryCopy := t.TempDir()
			sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
				holder, contender := c.NewClient(0, client.Config{TTL: 20 * time.Second}, 0), c.NewClient(1, client.Config{}, 0)
				acquireLock(c, holder, "before the copy")
				if name == "rollback" {
					copyCoreDirectory(c, 0, directoryCopy)
				}
				lease := acquireLock(c, holder, "backup")
				assertLeaseHeld(c, contender, lease)
				c.Net.Isolate(sim.ClientIP(0))
				c.KillEdge(0)
				c.KillCore(0)
				c.RequireNoError(os.RemoveAll(c.CoreDir(0)))
				c.RequireNoError(os.CopyFS(c.CoreDir(0), os.DirFS(directoryCopy)))
				c.StartCore(0)
				c.StartEdge(0)
				assertExclusiveGrant(c, contender, lease)
			})
		})
	}
}

func TestUnarySessionIsRejectedByAnotherCluster(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 2, Edges: 2, Core: removePeers, Edge: configureSeparateClusters}, func(c *sim.Cluster) {
		getClusterID(c, 0)
		getClusterID(c, 1)
		session, err := c.NewGatewayClient(0).OpenSession(c.T.Context(), &pb.OpenSessionRequest{Name: "unary"})
		c.RequireNoError(err)
		cl := c.NewClient(0, client.Config{}, 1)
		lease := acquireLock(c, cl, "backup")
		_, err = c.NewGatewayClient(1).ReleaseLock(c.T.Context(), &pb.ReleaseLockRequest{Session: session.Session, Name: "backup", Epoch: lease.Epoch()})
		if errs.GetCode(errs.FromRPC(err)) != pb.Code_SESSION_EXPIRED {
			c.T.Errorf("ReleaseLock() = %v, expected SESSION_EXPIRED", err)
		}
		assertLeaseHeld(c, cl, lease)
	})
}

func TestWatchDoesNotResumeInAnotherRunningCluster(t *testing.T) {
	sim.Run(t, sim.Options{Cores: 2, Edges: 2, Core: removePeers, Edge: configureSeparateClusters}, func(c *sim.Cluster) {
		acquireLock(c, c.NewClient(0, client.Config{}, 0), "backup")
		watcher, holders := c.NewClient(1, client.Config{}, 0, 1), make(chan string, 100)
		c.Go(func() {
			for event, err := range watcher.WatchLock(c.T.Context(), "backup") {
				if err == nil {
					holders <- event.Holder
				}
			}
		})
		time.Sleep(30 * time.Second)
		c.Net.ResetConns(sim.ClientIP(1), sim.EdgeIP(0))
		time.Sleep(10 * time.Second)
		for len(holders) > 0 {
			if holder := <-holders; holder != "w1" {
				c.T.Errorf("Holder = %q, expected w1", holder)
			}
		}
	})
}
