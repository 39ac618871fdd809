package leader

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/doyen/doyen/core/placement"
	"github.com/doyen/doyen/gateway/uplink"
	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/transport"
)

const (
	maxConcurrentPlans = 16
	planRetryDelay     = 100 * time.Millisecond
	// maxDelayFactor caps the debounce at this many rebalance delays, so that continuous worker churn
	// cannot postpone a plan forever.
	maxDelayFactor = 6
)

// planner computes and submits plans for the groups of one authority.
type planner struct {
	cfg       Config
	upstream  *uplink.Uplink
	failover  failoverTimes
	semaphore chan struct{}

	mu   sync.Mutex
	jobs map[string]*job
}

// job is a group that is waiting for a plan.
type job struct {
	group        *pb.Group
	pendingSince time.Time // when the group first needed a plan
	changedAt    time.Time // when its generation last changed
	reportedAt   time.Time // when a worker last reported existing claims
}

func (s *Services) newPlanner(upstream *uplink.Uplink, failover failoverTimes) *planner {
	return &planner{cfg: s.cfg, upstream: upstream, failover: failover, semaphore: make(chan struct{}, maxConcurrentPlans), jobs: map[string]*job{}}
}

func (p *planner) run(ctx context.Context) {
	var jobs sync.WaitGroup
	defer jobs.Wait()
	for ctx.Err() == nil {
		// The error is ignored: the next stream lists every unplanned group again.
		_ = p.watchUnplanned(ctx, func(g *pb.Group) error {
			if p.upsertJob(g) {
				jobs.Go(func() { p.runJob(ctx, g.Name) })
			}
			return nil
		})
		leasetime.Sleep(ctx, planRetryDelay)
	}
}

func (p *planner) watchUnplanned(ctx context.Context, onGroup func(*pb.Group) error) error {
	conn, ctx, cancel, err := p.upstream.WaitForConn(ctx)
	if err != nil {
		return err
	}
	defer cancel()
	stream, err := pb.NewAuthorityClient(conn).Unplanned(ctx, new(pb.UnplannedRequest))
	if err != nil {
		return err
	}
	return transport.CopyStream(stream.Recv, onGroup)
}

// upsertJob records g's latest generation, and reports whether it created a job.
func (p *planner) upsertJob(g *pb.Group) (isNew bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	j := p.jobs[g.Name]
	isNew = j == nil
	if isNew {
		j = &job{pendingSince: now}
		p.jobs[g.Name] = j
	}
	if g.Generation != j.group.GetGeneration() {
		j.changedAt = now
	}
	// Reported and Planned come from one counter, so Reported > Planned means a report since the last plan.
	if g.Reported > g.Planned && g.Reported != j.group.GetReported() {
		j.reportedAt = now
	}
	j.group = g
	return isNew
}

// getDueTime returns when the workers will have been unchanged for the rebalance delay, so that
// workers that start together cause one plan.
func (j job) getDueTime() time.Time {
	delay := j.group.Spec.RebalanceDelay.AsDuration()
	if latest := j.pendingSince.Add(maxDelayFactor * delay); latest.Before(j.changedAt.Add(delay)) {
		return latest
	}
	return j.changedAt.Add(delay)
}

func (p *planner) getJob(name string) job {
	p.mu.Lock()
	defer p.mu.Unlock()
	return *p.jobs[name]
}

// runJob plans one group, until its latest generation has a plan.
func (p *planner) runJob(ctx context.Context, name string) {
	for wait := time.Duration(0); leasetime.Sleep(ctx, wait); {
		j := p.getJob(name)
		wait = time.Until(j.getDueTime())
		if wait > 0 {
			wait = min(wait, time.Second) // An operator may change RebalanceDelay meanwhile.
			continue
		}
		wait = p.submitPlan(ctx, j)
		if wait == 0 && p.finishJob(j) {
			return
		}
	}
}

func (p *planner) finishJob(done job) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	j := p.jobs[done.group.Name]
	if j.group != done.group {
		j.pendingSince = time.Now()
		return false
	}
	delete(p.jobs, done.group.Name)
	return true
}

// submitPlan computes and submits one plan. It returns the delay before a retry, or 0 if none is
// needed.
func (p *planner) submitPlan(ctx context.Context, j job) (wait time.Duration) {
	select {
	case p.semaphore <- struct{}{}:
		defer func() { <-p.semaphore }()
	case <-ctx.Done():
		return planRetryDelay
	}
	t, err := p.upstream.FetchTable(ctx, j.group.Name)
	if err == nil && t.Group.Planned != t.Group.Generation {
		if wait := p.getPlanDelay(t, j); wait > 0 {
			return wait
		}
		plan := placement.BuildPlan(t)
		_, err = p.upstream.ExecuteCommand(ctx, uplink.InternalIdentity, &pb.Command{Op: &pb.Command_Plan{Plan: plan}})
	}
	switch errs.GetCode(err) {
	case pb.Code_CONFLICT, pb.Code_NOT_FOUND: // the Unplanned stream delivers any later generation
		return 0
	case pb.Code_INVALID:
		p.cfg.Logger.Error("the authority refused a plan", "group", j.group.Name, "cause", err)
		return 0
	}
	if err != nil {
		return planRetryDelay
	}
	return 0
}

// getPlanDelay returns the remaining delay before planning. Workers from a previous leader have one
// TTL to report their claims, and an earlier plan would reassign their partitions. Rebalancing also
// waits for a stable membership view.
func (p *planner) getPlanDelay(t *assignment.Table, j job) time.Duration {
	if t.Group.Reported != j.group.Reported {
		return planRetryDelay // the Unplanned stream has not delivered this update yet
	}
	if wait := time.Until(p.failover.getPlanTime(j.reportedAt, getMaxTTL(t), t.Group.Spec.GetQuorum() > 0)); wait > 0 {
		return wait
	}
	if v, _ := p.cfg.View(); !v.Stable && !slices.Contains(t.Targets, assignment.NoWorker) {
		return planRetryDelay
	}
	return 0
}

// getMaxTTL returns the longest worker TTL, which bounds the lifetime of an unreported claim.
func getMaxTTL(t *assignment.Table) (ttl time.Duration) {
	for _, w := range t.Workers {
		ttl = max(ttl, w.GetTtl().AsDuration())
	}
	return ttl
}
