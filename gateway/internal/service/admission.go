package service

import (
	"sync"
	"time"

	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

// Each stream that carries a session is charged clientBytes. New sessions must leave a reserve, which
// admits the holders of a failed gateway: one identity can open 10,923 sessions, and attach 17,476.
const (
	clientBudgetBytes = 1 << 30
	clientBytes       = 48 << 10
	newSessionShare   = 8192
	holderShare       = 1
)

// streamAdmission admits one client stream's session. It is not safe for concurrent use.
type streamAdmission struct {
	budget     *budget.Budget
	cpu        *cpuLimit
	key        budget.Key
	isAdmitted bool
	rejection  *errs.Error // of the last Open
}

// admitCommand returns an error if c would open or attach a session beyond the gateway's capacity.
func (a *streamAdmission) admitCommand(c *pb.Command) *errs.Error {
	switch {
	case a.isAdmitted:
		return nil
	case c.GetOpen() != nil:
		a.rejection = a.admitSession(c.Session == 0 || c.GetOpen().HoldsNothing)
		return a.rejection
	case c.Session != 0 && a.rejection != nil: // a tolerant handshake does not wait for the reply to its Open
		return a.rejection
	case c.GetAttach() != nil:
		return a.admitSession(false)
	}
	return nil
}

func (a *streamAdmission) admitSession(isNew bool) *errs.Error {
	var share budget.Share = holderShare
	if isNew {
		share = newSessionShare
		if rejection := a.cpu.checkNewSession(a.budget.GetUsedBytes() / clientBytes); rejection != nil {
			return rejection
		}
	}
	a.isAdmitted = a.budget.TryAcquire(a.key, clientBytes, share)
	if !a.isAdmitted {
		return a.budget.RecordRejection()
	}
	return nil
}

func (a *streamAdmission) release() {
	if a.isAdmitted {
		a.budget.Release(a.key, clientBytes)
	}
}

// sessionPeak is the highest recent number of admitted sessions. It outlasts a change of the core
// leader, which ends every stream.
type sessionPeak struct {
	mu         sync.Mutex
	count      int
	expiryTime time.Time
}

// computeExtraHedgeMillis slows the clients' failover as their number grows, because a brief stall of
// the authority would otherwise make all of them dial at once.
func (s *Service) computeExtraHedgeMillis() uint32 {
	const freeSessionCount, delayPerSession, peakLifetime = 50, 4 * time.Millisecond, 10 * time.Second
	count, peak := s.clientBudget.GetUsedBytes()/clientBytes, &s.sessionPeak
	peak.mu.Lock()
	defer peak.mu.Unlock()
	if now := time.Now(); count >= peak.count || now.After(peak.expiryTime) {
		peak.count, peak.expiryTime = count, now.Add(peakLifetime)
	}
	return uint32(min(time.Duration(max(0, peak.count-freeSessionCount))*delayPerSession, limits.MaxExtraHedgeDelay).Milliseconds())
}
