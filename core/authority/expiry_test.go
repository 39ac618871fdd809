package authority

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/doyen/doyen/proto/batch"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

func TestSessionExpiresOneTTLAfterLastRenewal(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		holder, waiter := gateway.openSession(ttl), gateway.openSession(time.Minute)
		epoch := gateway.mustSubmit(holder, &pb.Acquire{Name: "x", Request: 1}).Epoch
		gateway.mustSubmit(waiter, &pb.Acquire{Name: "x", Request: 1, Wait: true})
		for range 5 {
			time.Sleep(ttl - time.Nanosecond)
			gateway.mustSubmit(holder, new(pb.Renew))
		}
		dueTime := time.Now().Add(ttl)
		if grant := gateway.receiveNotification(); grant.Session != waiter || grant.GetGrant().GetEpoch() <= epoch || !time.Now().Equal(dueTime) {
			h.Fatalf("got %v, %v after the holder's deadline", grant, time.Since(dueTime))
		}
		gateway.requireExpiry(holder, dueTime)
	})
}

func TestRenewalCommittedBeforeExpireKeepsSession(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		session := gateway.openSession(ttl)
		time.Sleep(ttl - time.Millisecond)
		h.withLock(func() { h.latency = time.Second })
		gateway.mustSubmit(session, new(pb.Renew))
		h.withLock(func() { h.latency = 0 })
		gateway.requireExpiry(session, time.Now().Add(ttl))
	})
}

func TestNewLeaderDelaysExpiryByGracePeriod(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		alive, dead := gateway.openSession(ttl), gateway.openSession(ttl)
		h.endTerm()
		time.Sleep(3 * ttl)

		h.electLeader(1)
		electionTime := time.Now()
		gateway = h.connectGateway(1)
		gateway.attachSession(alive)
		gateway.attachSession(dead)
		time.Sleep(expiryGracePeriod - time.Millisecond)
		gateway.mustSubmit(alive, new(pb.Renew))
		dueTime := time.Now().Add(ttl)
		gateway.requireExpiry(dead, electionTime.Add(expiryGracePeriod))
		gateway.requireExpiry(alive, dueTime)
	})
}

func TestRepeatedElectionsDoNotExtendSession(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		session, dueTime := h.connectGateway(0).openSession(30*time.Second), time.Now().Add(30*time.Second)
		for term := 1; term <= 9; term++ {
			time.Sleep(3 * time.Second)
			h.electLeader(term % 2)
		}
		gateway := h.connectGateway(1)
		gateway.attachSession(session)
		gateway.requireExpiry(session, dueTime)
	})
}

func TestRestoreResetsSessionDeadlines(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		session := h.connectGateway(0).openSession(ttl)
		time.Sleep(ttl / 2)
		var state bytes.Buffer
		h.requireNoError(h.members[0].Snapshot().Encode(&state))
		if h.members[1].Restore(bytes.NewReader(state.Bytes()[:state.Len()-1])) == nil {
			h.Fatal("a truncated snapshot was loaded")
		}
		h.requireNoError(h.members[1].Restore(&state))
		h.electLeader(1)
		gateway := h.connectGateway(1)
		gateway.attachSession(session)
		gateway.requireExpiry(session, time.Now().Add(ttl))
	})
}

func TestTimerFiresAfterLeaderChange(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		session := gateway.openSession(ttl)
		gateway.mustSubmit(0, &pb.RevokeRequest{Resource: "x", Epoch: gateway.mustSubmit(session, &pb.Acquire{Name: "x"}).Epoch})
		time.Sleep(time.Second)

		h.electLeader(1)
		gateway = h.connectGateway(1)
		gateway.attachSession(session)
		for dueTime := time.Now().Add(limits.DefaultHandoffTimeout + ttl); time.Until(dueTime) > time.Second; {
			time.Sleep(time.Second)
			gateway.mustSubmit(session, new(pb.Renew))
		}
		lastRenewed := time.Now()
		time.Sleep(time.Second + time.Millisecond)
		if reply := gateway.submitCommand(session, new(pb.Renew)); reply.GetError().GetCode() != pb.Code_OVERDUE {
			h.Fatalf("a holder that ignored its revoke got %v", reply)
		}
		gateway.requireExpiry(session, lastRenewed.Add(ttl))
	})
}

func TestMassExpiryOnSlowLogDoesNotDelayRenewals(t *testing.T) {
	runWithHarness(t, pb.Mode_FENCED, func(h *harness) {
		const expiringCount, latency = 10_000, 300 * time.Millisecond
		h.electLeader(0)
		gateway := h.connectGateway(0)
		var opens []*pb.Command
		for range expiringCount {
			opens = append(opens, newCommand(0, newOpenRequest(ttl)))
		}
		gateway.sendCommands(opens...)
		holder := gateway.openSession(ttl)
		h.withLock(func() { h.latency = latency })
		for end := time.Now().Add(2 * ttl); time.Now().Before(end); {
			sendTime := time.Now()
			gateway.mustSubmit(holder, new(pb.Renew))
			if time.Since(sendTime) > 2*latency {
				h.Fatalf("a renewal took %v", time.Since(sendTime))
			}
		}
		h.endTerm()
		expiredCount := 0
		for _, entry := range h.entries {
			for _, c := range entry.Commands {
				expiredCount += len(c.GetExpire().GetSessions())
			}
		}
		if remainingCount := h.getUsage(0).Sessions; remainingCount != 1 || expiredCount != expiringCount {
			h.Errorf("%d sessions are left, and the log has %d expiries", remainingCount, expiredCount)
		}
	})
}

func TestSessionReopenedInSameEntryExpires(t *testing.T) {
	runWithHarness(t, pb.Mode_TOLERANT, func(h *harness) {
		h.electLeader(0)
		gateway := h.connectGateway(0)
		gateway.mustSubmit(7, newOpenRequest(ttl))
		gateway.sendCommands(newCommand(7, new(pb.Close)), newCommand(7, newOpenRequest(ttl)))
		gateway.attachSession(7)
		gateway.requireExpiry(7, time.Now().Add(ttl))
	})
}

func TestRenewedSessionsShareWakeUpsAndDeadSessionExpiresOnTime(t *testing.T) {
	a, start := New(Config{}), time.Now()
	const sessionCount, deadSession = 1000, 600
	getDueTime := func(id resource.SessionID) time.Time { return start.Add(time.Duration(id) * time.Millisecond) }
	for id := range resource.SessionID(sessionCount) {
		a.deadlines[id] = deadline{dueTime: getDueTime(id)}
	}
	term := &term{queue: batch.New(batch.NewFixedQuota(queueCapacityBytes), getCallSize), timerQueue: newTimerQueue(a.deadlines)}
	for id := range a.deadlines {
		if id != deadSession {
			a.deadlines[id] = deadline{dueTime: getDueTime(id).Add(ttl)}
		}
	}
	now, wakeCount := start, 1
	for next, _ := a.fireDueEvents(term, now, start); term.queue.Len() == 0; wakeCount++ {
		now = next
		next, _ = a.fireDueEvents(term, now, start)
	}
	expired := term.queue.TakeFrame()[0].command.GetExpire().Sessions
	if wakeCount > 4 || !now.Equal(getDueTime(deadSession)) || !slices.Equal(expired, []uint64{deadSession}) {
		t.Errorf("sessions %v expired after %v and %d wake-ups", expired, now.Sub(start), wakeCount)
	}
}
