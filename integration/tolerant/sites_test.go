package tolerant

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/history"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/paging"
)

const (
	ttl          = 5 * time.Second
	saveInterval = 400 * time.Millisecond
)

// sites is a cluster whose edge i is in site i modulo siteCount. It records the claims of one group.
type sites struct {
	*sim.Cluster
	siteCount int
	group     client.Group
	startTime time.Time
	workers   []*worker

	mu         sync.Mutex
	claims     []*recordedClaim
	deliveries map[string]int // by report id, to owners
}

type worker struct {
	site, host int
	client     *client.Client
	cancel     context.CancelFunc
	done       chan struct{}
	isRunning  bool
	crashTime  time.Duration
}

type recordedClaim struct {
	history.Claim
	*worker
	handle *client.Claim
}

func runSites(t *testing.T, seed uint64, siteCount, edgeCount int, group client.Group, scenario func(*sites)) {
	t.Helper()
	options := sim.Options{Seed: seed, Edges: edgeCount, Edge: func(i int, cfg *edge.Config) {
		cfg.Zone, cfg.Join = fmt.Sprint("site-", i%siteCount), sim.ListAddresses(edgeCount, sim.GossipAddr)
	}}
	sim.Run(t, options, func(c *sim.Cluster) {
		scenario(&sites{Cluster: c, siteCount: siteCount, group: group, startTime: time.Now(), deliveries: map[string]int{}})
	})
}

func (s *sites) getElapsed() time.Duration { return time.Since(s.startTime) }

func (s *sites) listEdges(site int) (indexes []int) {
	for i := site; i < len(s.Edges); i += s.siteCount {
		indexes = append(indexes, i)
	}
	return indexes
}

func (s *sites) listIPs(site int) (ips []string) {
	for _, i := range s.listEdges(site) {
		ips = append(ips, sim.EdgeIP(i))
	}
	for host := site; host < 25*s.siteCount; host += s.siteCount {
		ips = append(ips, sim.ClientIP(host))
	}
	return ips
}

func (s *sites) splitSites(a, b int) { s.Net.Partition(s.listIPs(a), s.listIPs(b)) }

func decodeCounts(checkpoint []byte) history.SaveCounts {
	counts := history.SaveCounts{}
	if len(checkpoint) > 0 {
		if err := json.Unmarshal(checkpoint, &counts); err != nil {
			panic(err)
		}
	}
	return counts
}

func mergeCounts(_ *client.Claim, current, other []byte) ([]byte, error) {
	counts := decodeCounts(current)
	for id, count := range decodeCounts(other) {
		counts[id] = max(counts[id], count)
	}
	return json.Marshal(counts)
}

// startWorker starts a worker in site, which saves a checkpoint every saveInterval.
func (s *sites) startWorker(site int) *worker {
	w := &worker{site: site, host: len(s.workers)*s.siteCount + site, done: make(chan struct{}), isRunning: true}
	w.client = s.NewClient(w.host, client.Config{TTL: ttl}, s.listEdges(site)...)
	s.workers = append(s.workers, w)
	group := s.group
	group.OnMerge = func(m client.Merge) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if m.Kept {
			s.deliveries[m.ReportID]++
		}
	}
	var ctx context.Context
	ctx, w.cancel = context.WithCancel(context.Background())
	s.Go(func() {
		defer close(w.done)
		_ = w.client.WorkTolerant(ctx, group, func(ctx context.Context, c *client.Claim) error { return s.runClaim(ctx, w, c) }) // it fails on a crashed host
	})
	return w
}

func (w *worker) stopGracefully() {
	w.isRunning = false
	w.cancel()
	<-w.done
	_ = w.client.Close() // it fails while the site has no doyen
}

func (s *sites) recordClaim(w *worker, c *client.Claim) *recordedClaim {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.claims, func(r *recordedClaim) bool { return r.ID == c.ClaimID() }); i >= 0 {
		return s.claims[i]
	}
	r := &recordedClaim{history.Claim{ID: c.ClaimID(), Resource: c.Resource(), Start: s.getElapsed(), Checkpoint: decodeCounts(c.Checkpoint()), Rewound: c.Rewound()}, w, c}
	s.claims = append(s.claims, r)
	return r
}

func (s *sites) runClaim(ctx context.Context, w *worker, c *client.Claim) error {
	record := s.recordClaim(w, c)
	for {
		counts := decodeCounts(c.Checkpoint())
		counts[record.ID]++
		checkpoint, err := json.Marshal(counts)
		if err == nil {
			err = c.Save(checkpoint)
		}
		if err != nil {
			return err
		}
		s.mu.Lock()
		record.SaveTimes = append(record.SaveTimes, s.getElapsed())
		s.mu.Unlock()
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(saveInterval):
		}
	}
}

// listHeld returns the valid claims in the given sites, or in all of them.
func (s *sites) listHeld(siteIndexes ...int) (held []*recordedClaim) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.claims {
		if r.handle.Valid() && (len(siteIndexes) == 0 || slices.Contains(siteIndexes, r.site)) {
			held = append(held, r)
		}
	}
	return held
}

// waitForOwners waits until the given sites hold each of partitionCount partitions exactly once.
func (s *sites) waitForOwners(partitionCount int, siteIndexes ...int) time.Duration {
	s.T.Helper()
	return s.WaitUntil(fmt.Sprint("one owner for each partition in the sites ", siteIndexes), time.Minute, func() bool {
		held, resources := s.listHeld(siteIndexes...), map[string]bool{}
		for _, r := range held {
			resources[r.Resource] = true
		}
		return len(held) == partitionCount && len(resources) == partitionCount
	})
}

// findDoyen returns the index of the doyen that the first running edge of site follows, or -1.
func (s *sites) findDoyen(site int) int {
	for _, i := range s.listEdges(site) {
		if s.Edges[i] == nil {
			continue
		}
		if doyen, found := s.Edges[i].Doyen(); found {
			return slices.IndexFunc(s.Edges, func(n *edge.Node) bool { return n != nil && n.Self().ID == doyen.ID })
		}
	}
	return -1
}

func (s *sites) stopEdgeGracefully(i int) {
	_ = s.Edges[i].Close() // it fails if the edge is alone
	s.Edges[i] = nil
}

func (s *sites) getGateway(site int) pb.GatewayClient {
	edges := s.listEdges(site)
	return s.NewGatewayClient(edges[slices.IndexFunc(edges, func(i int) bool { return s.Edges[i] != nil })])
}

func (s *sites) listOverlaps() []*pb.Overlap {
	s.T.Helper()
	overlaps, err := paging.CollectRows((*pb.ListOverlapsResponse).GetOverlaps, func(from uint64) (*pb.ListOverlapsResponse, error) {
		return s.getGateway(0).ListOverlaps(s.T.Context(), &pb.ListOverlapsRequest{From: from})
	})
	s.RequireNoError(err)
	return overlaps
}

// collectRun stops every worker, and returns the history.
func (s *sites) collectRun(outages []history.Outage) history.TolerantRun {
	for _, w := range s.workers {
		if w.isRunning {
			w.stopGracefully()
		}
	}
	run := history.TolerantRun{Outages: outages, FinalCheckpoints: map[string]history.SaveCounts{}}
	s.mu.Lock()
	defer s.mu.Unlock()
	lastEnds := map[string]time.Duration{}
	for _, r := range s.claims {
		r.End, r.CrashTime = r.handle.Ended().Sub(s.startTime), r.crashTime
		run.Claims = append(run.Claims, r.Claim)
		if r.End >= lastEnds[r.Resource] {
			lastEnds[r.Resource], run.FinalCheckpoints[r.Resource] = r.End, decodeCounts(r.handle.Checkpoint())
		}
	}
	for _, o := range s.listOverlaps() {
		resource := fmt.Sprint(o.Group, "#", o.Partition)
		if o.Name != "" {
			resource = o.Group + "#" + o.Name
		}
		run.Reports = append(run.Reports, history.Report{
			ID: o.ReportId, Resource: resource, Winner: o.WinnerClaim, Loser: o.LoserClaim, Overlap: o.Overlap.AsDuration(),
			LoserCheckpoint: decodeCounts(o.LoserCheckpoint), IsDelivered: o.Acknowledged && s.deliveries[o.ReportId] > 0,
		})
	}
	return run
}

func (s *sites) checkRun(run history.TolerantRun) {
	s.T.Helper()
	violations := history.CheckTolerant(run)
	isShown := map[history.Rule]bool{}
	for _, v := range violations {
		if !isShown[v.Rule] {
			isShown[v.Rule] = true
			s.T.Error(v)
		}
	}
	for _, r := range s.claims {
		if len(violations) > 0 && r.Resource == violations[0].Resource {
			s.T.Logf("%s in site %d: %.3fs to %.3fs, %d saves, rewound %v", r.ID, r.site, r.Start.Seconds(), r.End.Seconds(), len(r.SaveTimes), r.Rewound)
		}
	}
	for _, r := range run.Reports {
		if len(violations) > 0 && r.Resource == violations[0].Resource {
			s.T.Logf("%s won over %s after %v, which had %d saves", r.Winner, r.Loser, r.Overlap, r.LoserCheckpoint[r.Loser])
		}
	}
}
