package consensus

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
)

// confirmHedgeDelay is how long a round waits for the voters that answered last, before it asks the others.
const confirmHedgeDelay = 2 * time.Millisecond

// confirmer is the state of Leadership.ConfirmLeadership.
type confirmer struct {
	round        uint64
	voters       map[raft.Server]*voterLink
	acknowledged signal
}

// voterLink sends heartbeats to one voter, one at a time.
type voterLink struct {
	requested signal
	// A heartbeat acknowledges only the round that was requested before it was sent.
	requestedRound, acknowledgedRound atomic.Uint64
}

// ConfirmLeadership returns nil if no later term had a leader when it was called: a majority of the
// voters then answered a new heartbeat in this term. It writes to no disk. It is not safe for concurrent use.
func (l *Leadership) ConfirmLeadership() error {
	c := &l.confirmer
	c.round++
	links, requiredCount := l.listVoterLinks()
	// Asking a bare majority first halves the cost of a round.
	slices.SortStableFunc(links, func(a, b *voterLink) int { return cmp.Compare(b.acknowledgedRound.Load(), a.acknowledgedRound.Load()) })
	c.requestHeartbeats(links[:requiredCount])
	retryTimer := time.NewTimer(confirmHedgeDelay)
	defer retryTimer.Stop()
	// The timeout counts retries, not elapsed time, so that a process pause does not end the leadership.
	for retryCount := 0; c.countAcknowledgements(links) < requiredCount; {
		select {
		case <-c.acknowledged:
		case <-retryTimer.C:
			retryCount++
			if retryCount > int(commitTimeout/retryInterval) {
				return errNotLeader
			}
			c.requestHeartbeats(links)
			retryTimer.Reset(retryInterval)
		case <-l.ctx.Done():
			return context.Cause(l.ctx)
		}
	}
	if l.raft.CurrentTerm() != l.term { // this core's own acknowledgement
		return errNotLeader
	}
	return nil
}

// listVoterLinks returns the other voters of the latest configuration, and how many of them complete a
// majority. Raft changes one voter at a time, so that majority intersects any that can elect a leader.
func (l *Leadership) listVoterLinks() (links []*voterLink, requiredCount int) {
	selfCount := 0
	for _, server := range l.raft.GetConfiguration().Configuration().Servers {
		switch {
		case server.Suffrage != raft.Voter:
		case server.ID == raft.ServerID(l.replica.Self.ID):
			selfCount = 1
		default:
			links = append(links, l.getVoterLink(server))
		}
	}
	return links, (len(links)+selfCount)/2 + 1 - selfCount
}

func (l *Leadership) getVoterLink(server raft.Server) *voterLink {
	link := l.confirmer.voters[server]
	if link == nil {
		link = &voterLink{requested: newSignal()}
		l.confirmer.voters[server] = link
		// The replica owns the goroutine, so that a call to a silent voter does not delay the next leadership.
		l.replica.workers.Go(func() { l.runVoterLink(link, server) })
	}
	return link
}

func (l *Leadership) runVoterLink(link *voterLink, server raft.Server) {
	for {
		select {
		case <-link.requested:
		case <-l.ctx.Done():
			return
		}
		round := link.requestedRound.Load()
		if round > link.acknowledgedRound.Load() && l.replica.Transport.sendHeartbeat(server, l.term) {
			link.acknowledgedRound.Store(round)
			l.confirmer.acknowledged.notify()
		}
	}
}

func (c *confirmer) requestHeartbeats(links []*voterLink) {
	for _, link := range links {
		link.requestedRound.Store(c.round)
		link.requested.notify()
	}
}

func (c *confirmer) countAcknowledgements(links []*voterLink) (count int) {
	for _, link := range links {
		if link.acknowledgedRound.Load() == c.round {
			count++
		}
	}
	return count
}
