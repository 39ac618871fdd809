package tolerant

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/history"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

const partitionCount = 4

var (
	plainGroup   = client.Group{Name: "g", Partitions: partitionCount}
	mergingGroup = client.Group{Name: "g", Partitions: partitionCount, MergeCheckpoints: mergeCounts}
)

// startBalanced starts a worker in each of two sites, and waits until each has saved its partitions.
func (s *sites) startBalanced() (first, second *worker) {
	first, second = s.startWorker(0), s.startWorker(1)
	s.waitForOwners(partitionCount)
	time.Sleep(2 * time.Second)
	return first, second
}

func (s *sites) waitForOneDoyen() {
	s.T.Helper()
	s.WaitUntil("one doyen", 30*time.Second, func() bool { return s.findDoyen(0) >= 0 && s.findDoyen(0) == s.findDoyen(1) })
}

func (s *sites) listOwners(site int) []*pb.Owner {
	s.T.Helper()
	response, err := s.getGateway(site).ListOwners(s.T.Context(), &pb.ListOwnersRequest{Group: "g", Mode: pb.Mode_TOLERANT})
	s.RequireNoError(err)
	return response.Owners
}

func TestGracefulStopsLoseNothing(t *testing.T) {
	t.Parallel()
	runSites(t, 1, 2, 4, plainGroup, func(s *sites) {
		first, second := s.startBalanced()
		_, err := s.getGateway(0).DrainWorker(s.T.Context(), &pb.DrainRequest{Group: "g", Mode: pb.Mode_TOLERANT, Worker: "w1"})
		s.RequireNoError(err)
		time.Sleep(time.Second)
		first.stopGracefully()
		second.stopGracefully()
		// Every edge is replaced, each as soon as the last is admitted again.
		for i := range s.Edges {
			s.stopEdgeGracefully(i)
			s.StartEdge(i)
			s.WaitUntil("the edge to be admitted", 10*time.Second, func() bool { return s.Edges[i].Self().Status == edge.Up })
		}
		s.waitForOneDoyen()
		changes, err := s.getGateway(0).History(s.T.Context(), &pb.HistoryRequest{Resource: "g#0", Mode: pb.Mode_TOLERANT})
		s.RequireNoError(err)
		workers, err := s.getGateway(0).ListWorkers(s.T.Context(), &pb.ListWorkersRequest{Group: "g", Mode: pb.Mode_TOLERANT, Worker: "w1"})
		s.RequireNoError(err)
		if len(changes.Changes) < 2 || !workers.Drained {
			t.Errorf("the history is %v, and w1 is drained: %v", changes, workers.Drained)
		}
		s.startWorker(1)
		if elapsed := s.waitForOwners(partitionCount); elapsed > ttl/2 {
			t.Errorf("a group with no claims waited %v for its grants", elapsed)
		}
		for _, r := range s.listHeld() {
			if r.Rewound || len(r.Checkpoint) == 0 {
				t.Errorf("%s was granted with %v, rewound: %v", r.Resource, r.Checkpoint, r.Rewound)
			}
		}
		s.checkRun(s.collectRun(nil))
	})
}

func TestBothSidesTakeOverFromRecentCheckpoints(t *testing.T) {
	t.Parallel()
	// The second site's only edge is the youngest of 12, so it is a replica only for its zone.
	runSites(t, 1, 12, 12, plainGroup, func(s *sites) {
		s.startWorker(0)
		s.startWorker(11)
		s.waitForOwners(partitionCount)
		time.Sleep(3 * time.Second)
		splitTime := s.getElapsed()
		for site := range 11 {
			s.splitSites(site, 11)
		}
		s.WaitUntil("both sides to own everything", ttl+2*time.Second, func() bool { return len(s.listHeld()) == 2*partitionCount })
		t.Logf("both sides owned everything after %v", s.getElapsed()-splitTime)
		for _, r := range s.listHeld() {
			if isNew := r.Start > splitTime; isNew && (!r.Rewound || len(r.Checkpoint) == 0) {
				t.Errorf("%s was granted in site %d with %v, rewound: %v", r.Resource, r.site, r.Checkpoint, r.Rewound)
			}
		}
	})
}

func TestMovesSurviveSuccession(t *testing.T) {
	t.Parallel()
	runSites(t, 1, 2, 4, plainGroup, func(s *sites) {
		first, _ := s.startBalanced()
		for p := range partitionCount {
			_, err := s.getGateway(0).MovePartition(s.T.Context(), &pb.MovePartitionRequest{Resource: fmt.Sprint("g#", p), Mode: pb.Mode_TOLERANT, Worker: "w1"})
			s.RequireNoError(err)
		}
		s.waitForOwners(partitionCount, first.site)
		s.stopEdgeGracefully(0)
		time.Sleep(4 * ttl)
		if owners := s.listOwners(1); len(s.listHeld(first.site)) != partitionCount || owners[0].Pinned != "" {
			t.Errorf("the owners are %v", owners)
		}
	})
}

func TestSideWithoutReplicaMarksItsGrants(t *testing.T) {
	t.Parallel()
	runSites(t, 1, 1, 8, plainGroup, func(s *sites) {
		s.startWorker(0)
		s.waitForOwners(partitionCount)
		far := []string{sim.EdgeIP(7), sim.ClientIP(1)}
		s.Net.Partition(far, append(sim.ListAddresses(7, sim.EdgeIP), sim.ClientIP(0)))
		s.WaitUntil("the youngest edge to lead", 10*time.Second, func() bool { return s.Edges[7].Self().Doyen })
		s.startWorker(0)
		s.WaitUntil("both sides to own everything", 20*time.Second, func() bool { return len(s.listHeld()) == 2*partitionCount })
		for _, r := range s.listHeld()[partitionCount:] {
			if !r.Rewound || len(r.Checkpoint) > 0 {
				t.Errorf("%s was granted with %v, rewound: %v", r.Resource, r.Checkpoint, r.Rewound)
			}
		}
	})
}

func TestReportsWaitForAnOwnerAcrossSuccessions(t *testing.T) {
	t.Parallel()
	runSites(t, 1, 2, 4, mergingGroup, func(s *sites) {
		first, second := s.startBalanced()
		outage := history.Outage{Start: s.getElapsed()}
		s.splitSites(0, 1)
		time.Sleep(20 * time.Second)
		first.stopGracefully()
		second.stopGracefully()
		s.Net.Heal()
		s.waitForOneDoyen()
		s.WaitUntil("the reports", 10*time.Second, func() bool { return len(s.listOverlaps()) == partitionCount })
		expected := s.listOverlaps()

		time.Sleep(history.ReplicationLag)
		s.KillEdge(0)
		time.Sleep(5 * time.Second)
		actual := s.listOverlaps()
		for _, o := range expected {
			isKept := func(other *pb.Overlap) bool { return other.ReportId == o.ReportId && !other.Acknowledged }
			if !slices.ContainsFunc(actual, isKept) || o.Overlap.AsDuration() < 13*time.Second || len(o.WinnerCheckpoint) == 0 || len(o.LoserCheckpoint) == 0 {
				t.Errorf("the report %v is incomplete, or is not pending in %v", o, actual)
			}
		}

		s.startWorker(1)
		s.waitForOwners(partitionCount)
		time.Sleep(time.Second)
		outage.End = s.getElapsed()
		s.stopEdgeGracefully(1)
		time.Sleep(5 * time.Second)
		for id, count := range s.deliveries {
			if count != 1 {
				t.Errorf("%s was delivered %d times, though the first delivery was acknowledged", id, count)
			}
		}
		s.checkRun(s.collectRun([]history.Outage{outage}))
	})
}

func TestCheckpointOfClaimThatOverlapsNoneIsMerged(t *testing.T) {
	t.Parallel()
	runSites(t, 1, 2, 2, mergingGroup, func(s *sites) {
		first, second := s.startBalanced()
		first.stopGracefully()
		second.stopGracefully()
		time.Sleep(history.ReplicationLag)
		outage := history.Outage{Start: s.getElapsed()}
		s.splitSites(0, 1)
		far := s.startWorker(1)
		s.waitForOwners(partitionCount, 1)
		far.stopGracefully()
		s.startWorker(0)
		s.waitForOwners(partitionCount, 0)
		s.Net.Heal()
		time.Sleep(15 * time.Second)
		outage.End = s.getElapsed()
		run := s.collectRun([]history.Outage{outage})
		if len(run.Reports) != partitionCount || run.Reports[0].Overlap != 0 {
			t.Errorf("the reports are %+v", run.Reports)
		}
		s.checkRun(run)
	})
}

func TestFailedMergeLeavesReportPending(t *testing.T) {
	t.Parallel()
	group := plainGroup
	group.MergeCheckpoints = func(*client.Claim, []byte, []byte) ([]byte, error) { return nil, errors.New("unknown format") }
	runSites(t, 1, 2, 2, group, func(s *sites) {
		s.startBalanced()
		s.splitSites(0, 1)
		time.Sleep(10 * time.Second)
		s.Net.Heal()
		time.Sleep(15 * time.Second)
		s.waitForOwners(partitionCount)
		overlaps := s.listOverlaps()
		if len(overlaps) != partitionCount || slices.ContainsFunc(overlaps, (*pb.Overlap).GetAcknowledged) {
			t.Fatalf("the reports are %v", overlaps)
		}
		s.RequireNoError(s.workers[1].client.AcknowledgeOverlaps(s.T.Context(), "g", overlaps[0].ReportId))
		if overlaps = s.listOverlaps(); !overlaps[0].Acknowledged || overlaps[1].Acknowledged {
			t.Errorf("after acknowledging the first, the reports are %v", overlaps)
		}
	})
}

func TestResizeOnEitherSideKeepsEveryCheckpoint(t *testing.T) {
	t.Parallel()
	for site := range 2 {
		runSites(t, 1, 2, 2, mergingGroup, func(s *sites) {
			s.startBalanced()
			s.splitSites(0, 1)
			time.Sleep(10 * time.Second)
			_, err := s.getGateway(site).ResizeGroup(s.T.Context(), &pb.ResizeGroupRequest{Group: "g", Mode: pb.Mode_TOLERANT, Partitions: 2 * partitionCount})
			s.RequireNoError(err)
			s.waitForOwners(2*partitionCount, site)
			time.Sleep(2 * time.Second)
			beforeHeal := s.listHeld()
			s.Net.Heal()
			time.Sleep(30 * time.Second)
			s.waitForOwners(2 * partitionCount)
			for _, owner := range s.listHeld() {
				for _, earlier := range beforeHeal {
					if owner.handle.ID%earlier.handle.Partitions() == earlier.handle.ID && decodeCounts(owner.handle.Checkpoint())[earlier.ID] == 0 {
						t.Errorf("after a resize in site %d, %s lacks the saves of %s in site %d", site, owner.Resource, earlier.Resource, earlier.site)
					}
				}
			}
		})
	}
}

func TestNamesAndPinsOfBothSidesAreMerged(t *testing.T) {
	t.Parallel()
	runSites(t, 1, 2, 2, client.Group{Name: "g", Named: true}, func(s *sites) {
		changeNames := func(site int, added, removed []string) {
			if removed != nil {
				_, err := s.getGateway(site).RemovePartitions(s.T.Context(), &pb.RemovePartitionsRequest{Group: "g", Mode: pb.Mode_TOLERANT, Names: removed})
				s.RequireNoError(err)
			}
			_, err := s.getGateway(site).AddPartitions(s.T.Context(), &pb.AddPartitionsRequest{Group: "g", Mode: pb.Mode_TOLERANT, Names: added})
			s.RequireNoError(err)
		}
		s.startWorker(0)
		s.startWorker(1)
		time.Sleep(time.Second)
		changeNames(0, []string{"kept", "near-removed", "far-removed", "replaced"}, nil)
		s.waitForOwners(4)
		time.Sleep(history.ReplicationLag)
		replaced := s.listHeld()[slices.IndexFunc(s.listHeld(), func(r *recordedClaim) bool { return r.Resource == "g#replaced" })]
		s.splitSites(0, 1)
		time.Sleep(10 * time.Second)
		changeNames(0, []string{"near"}, []string{"near-removed"})
		changeNames(1, []string{"far", "replaced"}, []string{"far-removed", "replaced"})
		_, err := s.getGateway(1).MovePartition(s.T.Context(), &pb.MovePartitionRequest{Resource: "g#kept", Mode: pb.Mode_TOLERANT, Worker: "w4", Pin: true})
		s.RequireNoError(err)
		time.Sleep(3 * time.Second)
		s.Net.Heal()
		time.Sleep(20 * time.Second)
		s.waitForOwners(4)
		var actual []string
		for _, owner := range s.listOwners(0) {
			actual = append(actual, owner.Name+":"+owner.Pinned)
		}
		if slices.Sort(actual); strings.Join(actual, " ") != "far: kept:w4 near: replaced:" {
			t.Errorf("the partitions and pins are %q", actual)
		}
		for _, r := range s.listHeld() {
			if decodeCounts(r.handle.Checkpoint())[replaced.ID] != 0 {
				t.Errorf("%s has a checkpoint from before its removal", r.Resource)
			}
		}
	})
}

func TestGroupReplacedOnEitherSideKeepsOnlyItsNewState(t *testing.T) {
	t.Parallel()
	for site := range 2 {
		runSites(t, 1, 2, 2, plainGroup, func(s *sites) {
			s.startBalanced()
			s.splitSites(0, 1)
			time.Sleep(10 * time.Second)
			_, err := s.getGateway(site).DeleteGroup(s.T.Context(), &pb.DeleteGroupRequest{Group: "g", Mode: pb.Mode_TOLERANT})
			s.RequireNoError(err)
			time.Sleep(time.Second)
			replacement := s.startWorker(site)
			s.waitForOwners(partitionCount, site)
			expected := s.listHeld(site)
			replacement.stopGracefully()
			s.Net.Heal()
			s.WaitUntil("the deleted group's workers to stop", 20*time.Second, func() bool { return len(s.listHeld()) == 0 })
			s.startWorker(1 - site)
			s.waitForOwners(partitionCount)
			for _, r := range s.listHeld() {
				isInherited := func(earlier *recordedClaim) bool { return r.Checkpoint[earlier.ID] > 0 }
				if len(r.Checkpoint) != 1 || !slices.ContainsFunc(expected, isInherited) {
					t.Errorf("after a replacement in site %d, %s was granted with %v", site, r.Resource, r.Checkpoint)
				}
			}
		})
	}
}

func TestLargeStateSurvivesCrashAndDelaysNoHeartbeat(t *testing.T) {
	t.Parallel()
	const largeCount = 2000
	runSites(t, 1, 1, 2, plainGroup, func(s *sites) {
		buildCheckpoint := func(c *client.Claim) []byte { return fmt.Appendf(nil, "%4096d", c.ID) }
		doyen, results := s.findDoyen(0), make(chan error, largeCount)
		runWorker := func(host int, handle func(*client.Claim) error) {
			ctx, cancel := context.WithCancel(s.T.Context())
			w := s.NewClient(host, client.Config{}, 0, 1)
			s.Go(func() {
				defer cancel()
				for range largeCount {
					if err := <-results; err != nil {
						t.Error(err)
					}
				}
			})
			s.RequireNoError(w.WorkTolerant(ctx, client.Group{Name: "g", Partitions: largeCount}, func(ctx context.Context, c *client.Claim) error {
				results <- handle(c)
				<-ctx.Done()
				return nil
			}))
		}
		runWorker(0, func(c *client.Claim) error { return c.Save(buildCheckpoint(c)) })
		time.Sleep(history.ReplicationLag)
		if s.findDoyen(0) != doyen {
			t.Fatal("the doyen changed during replication")
		}
		s.KillEdge(doyen)
		runWorker(1, func(c *client.Claim) error {
			if !slices.Equal(c.Checkpoint(), buildCheckpoint(c)) || !c.Rewound() {
				return fmt.Errorf("partition %d has %d checkpoint bytes, rewound: %v", c.ID, len(c.Checkpoint()), c.Rewound())
			}
			return nil
		})
	})
}
