package membership

import (
	"context"
	"slices"
	"strconv"
	"testing"
	"time"
)

func TestEventsYieldsUntilNodeCloses(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		first := c.formCluster(1)[0]
		events := first.Events(context.Background())
		second := c.startEdge(2)
		c.waitForConvergence(time.Second, first, second)
		second.leave(t)
		time.AfterFunc(time.Second, first.Close)
		var got []string
		for e := range events {
			got = append(got, e.Proto().Member.Name+" "+e.Kind.String())
		}
		if expected := []string{"e2 joined", "e2 left"}; !slices.Equal(got, expected) {
			t.Errorf("got %q, expected %q", got, expected)
		}
	})
}

func TestEventsReportsGapToSlowReader(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(1)[0]
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		events := e.Events(ctx)
		for i := range maxEvents + 7 {
			e.events.appendEvent(Event{Kind: Joined, Detail: strconv.Itoa(i)})
		}
		got := slices.Collect(events)
		if len(got) != maxEvents+1 || got[0].Kind != Gap || got[0].Detail != "missed 7 events" || got[1].Detail != "7" {
			t.Errorf("got %d events, starting %+v", len(got), got[:2])
		}
		if kept := len(e.RecentEvents()); kept != maxEvents {
			t.Errorf("%d events are kept", kept)
		}
	})
}

func TestIdleClusterPublishesNoViews(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(2)
		time.Sleep(5 * time.Second)
		_, leader := e[0].View()
		_, follower := e[1].View()
		select {
		case <-leader:
		case <-follower:
		case <-time.After(time.Minute):
			e[0].kill()
			<-follower
			return
		}
		t.Error("the view changed")
	})
}
