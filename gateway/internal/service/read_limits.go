package service

import (
	"context"
	"math/rand/v2"
	"runtime"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/retry"
)

const (
	readBudgetBytes = 96 << 20
	// readBytes is the memory charged for one listing: a full page, decoded and as JSON.
	readBytes = 2 << 20
	readShare = 2

	// A listing retries the budget for minAdmissionDelay plus jitter before it is refused. A client that
	// repeats refused calls in a loop would otherwise use a whole CPU for the refusals. The jitter keeps
	// callers that started together from being refused, and retrying, together.
	minAdmissionDelay = 450 * time.Millisecond
	admissionJitter   = 450 * time.Millisecond
	// maxWaitingReads bounds the listings that retry the budget. Any more are refused immediately.
	maxWaitingReads = 8192

	// maxScans bounds the pages that are ahead of command replies on the stream from an authority.
	maxScans = 4
	// maxLookups bounds the scans for one group by name. They have their own limit, because writes and
	// watches depend on them.
	maxLookups  = 32
	maxSlotWait = 2 * time.Second

	// maxEncodeTime is how long a response keeps its encoder slot, if its client is slow to read it.
	maxEncodeTime = 50 * time.Millisecond
)

// readLimits bounds the memory and the CPU of listings.
type readLimits struct {
	budget   *budget.Budget
	waiters  *semaphore.Weighted
	encoders *semaphore.Weighted
	// Each authority has its own limits, so that an unresponsive one does not block reads of the other.
	fenced, tolerant authorityLimits
}

type authorityLimits struct{ scans, lookups, previews *budget.Limiter }

func newReadLimits(registry prometheus.Registerer) *readLimits {
	newAuthorityLimits := func(name string) authorityLimits {
		return authorityLimits{
			scans:    budget.NewLimiter(name+"_scans", maxScans, maxSlotWait, registry),
			lookups:  budget.NewLimiter(name+"_lookups", maxLookups, maxSlotWait, registry),
			previews: budget.NewLimiter(name+"_previews", 1, maxSlotWait, registry),
		}
	}
	return &readLimits{
		budget:   budget.New("gateway_reads", readBudgetBytes, registry),
		waiters:  semaphore.NewWeighted(maxWaitingReads),
		encoders: semaphore.NewWeighted(int64(max(1, runtime.GOMAXPROCS(0)/2))),
		fenced:   newAuthorityLimits("fenced"), tolerant: newAuthorityLimits("tolerant"),
	}
}

func (l *readLimits) selectAuthority(mode pb.Mode) authorityLimits {
	if mode == pb.Mode_TOLERANT {
		return l.tolerant
	}
	return l.fenced
}

// acquireMemory reserves readBytes for key, or returns OVERLOADED.
func (l *readLimits) acquireMemory(ctx context.Context, key budget.Key) error {
	if l.budget.TryAcquire(key, readBytes, readShare) {
		return nil
	}
	if l.waiters.TryAcquire(1) {
		defer l.waiters.Release(1)
		deadline := time.Now().Add(minAdmissionDelay + rand.N(admissionJitter))
		for backoff := new(retry.Backoff); time.Now().Before(deadline); {
			if !leasetime.Sleep(ctx, min(backoff.NextDelay(), time.Until(deadline))) {
				return errs.FromError(context.Cause(ctx))
			}
			if l.budget.TryAcquire(key, readBytes, readShare) {
				return nil
			}
		}
	}
	return l.budget.RecordRejection()
}

// ReadPermit is one admitted listing.
type ReadPermit struct {
	limits *readLimits
	key    budget.Key
}

// AdmitRead admits a listing. ctx must end when the response has been encoded, which releases the permit.
func (s *Service) AdmitRead(ctx context.Context, caller auth.Caller) (ReadPermit, error) {
	permit := ReadPermit{s.reads, budget.NewConnectionKey(ctx, caller.Name)}
	if err := s.reads.acquireMemory(ctx, permit.key); err != nil {
		return permit, err
	}
	context.AfterFunc(ctx, func() { s.reads.budget.Release(permit.key, readBytes) })
	return permit, nil
}

// AcquireEncoder blocks until the transport may encode the response, so that encoding uses at most half
// of the CPUs. The slot is released when ctx ends, or after maxEncodeTime.
func (p ReadPermit) AcquireEncoder(ctx context.Context) error {
	if p.limits.encoders.Acquire(ctx, 1) != nil {
		return errs.FromError(context.Cause(ctx))
	}
	release := sync.OnceFunc(func() { p.limits.encoders.Release(1) })
	timer := time.AfterFunc(maxEncodeTime, release)
	context.AfterFunc(ctx, func() { timer.Stop(); release() })
	return nil
}

// ChargeResponse charges size bytes of an encoded response that outlives its call, until release is called.
func (p ReadPermit) ChargeResponse(size int) (release func()) {
	p.limits.budget.Charge(p.key, size)
	return func() { p.limits.budget.Release(p.key, size) }
}

// executeScan is executeCommand within the scan limit of the authority for mode.
func (s *Service) executeScan(ctx context.Context, caller auth.Caller, mode pb.Mode, c *pb.Command) (*pb.Reply, error) {
	return s.executeLimited(ctx, s.reads.selectAuthority(mode).scans, caller, mode, c)
}

func (s *Service) executeLimited(ctx context.Context, limiter *budget.Limiter, caller auth.Caller, mode pb.Mode, c *pb.Command) (*pb.Reply, error) {
	if err := limiter.Acquire(ctx); err != nil {
		return nil, err
	}
	defer limiter.Release()
	return s.executeCommand(ctx, caller, mode, c)
}
