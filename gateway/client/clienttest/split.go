package clienttest

import (
	"context"
	"errors"
	"slices"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// claimAgeOffset is added to the age of the isolated clients' claims. Otherwise they
// would tie, to within a message's latency, with the claims that replace them.
const claimAgeOffset = 200 * time.Millisecond

// Split isolates the named clients by a network partition, with their own gossip
// leader and no route to the core. They keep their claims, and their partitions are
// also reassigned to the remaining workers. Grant and Balance work on either side.
// Their leases last until Expire.
func (c *Cluster) Split(names ...string) error {
	if len(names) == 0 {
		return errors.New("a split needs a client to isolate; name at least one")
	}
	var isolatedHosts []*host
	for _, name := range names {
		h, err := c.findHost(name)
		if err != nil {
			return err
		}
		isolatedHosts = append(isolatedHosts, h)
	}
	isolated, err := c.addIsolatedSide()
	if err != nil {
		return err
	}
	// In virtual time, this makes existing claims older than later ones.
	time.Sleep(time.Millisecond)
	sessions, err := c.primary.listSessions(names...)
	if err != nil {
		return err
	}
	for _, h := range isolatedHosts {
		h.advanceClock(claimAgeOffset)
		h.setListener(isolated.listener)
	}
	return c.retryUntilDone(func(ctx context.Context) error {
		if err := checkSessionsPresent(sessions, isolated); err != nil {
			return err
		}
		return c.primary.expireSessions(ctx, names...)
	})
}

func (c *Cluster) addIsolatedSide() (*gossipSide, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return nil, errClosed
	}
	if c.isolated != nil {
		return nil, errors.New("the cluster is split already; call Merge first")
	}
	c.isolated = newGossipSide(nil)
	return c.isolated, nil
}

// Merge ends the network partition. The oldest claim on each partition is kept.
// Asynchronously, the other claim's context ends with ErrLost, and both workers'
// OnMerge is called.
func (c *Cluster) Merge() error {
	isolated := c.detachIsolatedSide()
	if isolated == nil {
		return errors.New("the cluster is not split; call Split first")
	}
	defer isolated.close()
	sessions, err := isolated.listSessions()
	if err != nil {
		return err
	}
	c.mu.Lock()
	for _, h := range c.hosts {
		h.setListener(c.primary.listener)
	}
	c.mu.Unlock()
	return c.retryUntilDone(func(context.Context) error { return checkSessionsPresent(sessions, c.primary) })
}

// checkSessionsPresent returns a retryError until target has all of sessions. A
// client reports its claims in the frame that opens its session.
func checkSessionsPresent(sessions []*pb.Record_Session, target *gossipSide) error {
	present, err := target.listSessions()
	if err != nil {
		return err
	}
	for _, s := range sessions {
		if !slices.ContainsFunc(present, func(other *pb.Record_Session) bool { return other.Id == s.Id }) {
			return newRetryError("the client %q to reconnect to its new doyen; do not close it meanwhile", s.Name)
		}
	}
	return nil
}
