package client_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/gateway/client"
)

var namedGroup = client.Group{Name: "g", Named: true}

func TestRouterAndWatchFollowRandomNameChanges(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		ctx, c, random := t.Context(), h.dialClient("admin"), rand.New(rand.NewPCG(1, 0))
		router, err := c.Router(ctx, "g") // before the group exists
		requireNoError(t, err)
		events := make(chan client.GroupEvent, 1<<14)
		go func() {
			for event, err := range c.Watch(ctx, "g") {
				if err == nil { // the only error is the end of the test
					events <- event
				}
			}
		}()
		h.startWorker("a", namedGroup, waitForCancel)
		watched := map[string]client.Owner{}
		for round := range 12 {
			var names []string
			for _, number := range random.Perm(400)[:random.IntN(300)] {
				names = append(names, fmt.Sprint(number))
			}
			changed := router.Changed()
			requireNoError(t, getError(c.SyncPartitions(ctx, "g", names, client.AllowEmpty())))
			requireNoError(t, h.GrantNames("g", "a"))
			synctest.Wait()
			<-changed
			for len(events) > 0 {
				event := <-events
				if event.Reset && round > 0 {
					t.Fatal("a change of names caused a Reset")
				}
				for _, name := range event.Removed {
					delete(watched, name)
				}
				for _, owner := range event.Owners {
					watched[owner.Name] = owner
				}
			}
			slices.Sort(names)
			if !slices.Equal(slices.Sorted(maps.Keys(watched)), names) || len(slices.Collect(router.Owners())) != len(names) || !router.Named() {
				t.Fatalf("round %d: the watch has %v, expected %v", round, watched, names)
			}
			for number := range 400 {
				expected, exists := watched[fmt.Sprint(number)]
				if actual := router.Locate(fmt.Sprint(number)); exists && (actual != expected || actual.Worker != "a") || !exists && actual.Partition != -1 {
					t.Fatalf("round %d: Locate(%d) is %+v, expected %+v", round, number, actual, expected)
				}
			}
		}
	})
}

func TestNameListLargerThanOneMessageIsBatched(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		requireNoError(t, h.CreateTolerantNamedGroup("g", "old"))
		var names []string
		for i := range 5000 {
			names = append(names, fmt.Sprintf("%0256d", i))
		}
		c := h.dialClient("admin")
		for _, expected := range []client.PartitionChanges{{Added: 5000, Removed: 1}, {}} {
			if changes, err := c.SyncPartitions(t.Context(), "g", names); err != nil || changes != expected {
				t.Fatalf("got %+v and %v, expected %+v", changes, err, expected)
			}
		}
		if removedCount, err := c.RemovePartitions(t.Context(), "g", append(names, "absent")...); err != nil || removedCount != 5000 {
			t.Fatalf("removed %d with the error %v, expected 5000", removedCount, err)
		}
	})
}

func TestPlacementCallsRefuseBadInputWithCause(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		ctx, c := t.Context(), h.dialClient("admin")
		requireNoError(t, h.CreateNamedGroup("g", "42"))
		granted := h.startReportingWorker("a", client.Group{Name: "g"})
		h.startWorker("unlabelled", client.Group{Name: "hashed", Partitions: 1, Require: []string{"gpu"}}, waitForCancel)
		requireNoError(t, h.GrantNames("g", "a", "42"))
		p := <-granted
		if token := p.Token(); p.Name != "42" || p.ID != 0 || token.Resource != "g#42" || !token.Named {
			t.Errorf("the partition is %q at index %d, with the token %+v", p.Name, p.ID, token)
		}
		for i, refusal := range []struct {
			actual, expected error
			text             string
		}{
			{p.ReportLoad(-1), client.ErrInvalid, "negative"},
			{p.ReportLoad(math.NaN()), client.ErrInvalid, "not finite"},
			{p.ReportLoad(math.Inf(1)), client.ErrInvalid, "not finite"},
			{getError(c.AddPartitions(ctx, "g", "valid", "a#b")), client.ErrInvalid, "'#'"},
			{getError(c.AddPartitions(ctx, "absent", "x")), client.ErrNotFound, "absent"},
			{getError(c.AddPartitions(ctx, "hashed", "x")), client.ErrGroupKind, "hashed"},
			{getError(c.SyncPartitions(ctx, "g", nil)), client.ErrEmptyNameList, "empty"},
			{c.MovePartition(ctx, "g#valid", "a"), client.ErrPartitionNotFound, "valid"},
			{c.MovePartition(ctx, "g#42", "nobody"), client.ErrWorkerNotFound, "nobody"},
			{c.PinPartition(ctx, "hashed#0", "unlabelled"), client.ErrWorkerIneligible, "gpu"},
			{getError(c.EvictWorker(ctx, "g", "nobody")), client.ErrNotFound, "nobody"},
			{c.SetWorkerWeight(ctx, "g", "a", 0), client.ErrInvalid, "weight"},
			{c.SetWeight("g", math.NaN()), client.ErrInvalid, "weight"},
			{c.SetWeight("g", 2), client.ErrNotFound, "no running worker"},
			{c.Work(ctx, client.Group{Name: "g", Named: true, Partitions: 4}, waitForCancel), client.ErrInvalid, "named"},
			{c.Work(ctx, client.Group{Name: "hashed", Named: true}, waitForCancel), client.ErrConflict, "named"},
			{c.Work(ctx, client.Group{Name: "g", ProgressDeadline: -1}, waitForCancel), client.ErrInvalid, "ProgressDeadline"},
			{c.Work(ctx, client.Group{Name: "g", PrepareTimeout: -1}, waitForCancel), client.ErrInvalid, "PrepareTimeout"},
		} {
			if !errors.Is(refusal.actual, refusal.expected) || !strings.Contains(refusal.actual.Error(), refusal.text) {
				t.Errorf("call %d returned %v, expected %q with %q", i, refusal.actual, refusal.expected, refusal.text)
			}
		}
		if errors.Is(c.MovePartition(ctx, "g#42", "nobody"), client.ErrPartitionNotFound) || !p.Valid() {
			t.Error("an unknown worker matches ErrPartitionNotFound, or a refused call ended the lease")
		}
	})
}

func TestFailedPrepareIsRetriedBeforeRevoke(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		requireNoError(t, h.CreateNamedGroup("g", "x"))
		holder := h.startReportingWorker("a", namedGroup)
		requireNoError(t, h.GrantNames("g", "a"))
		held, g, results := <-holder, namedGroup, make(chan func() error, 3)
		results <- func() error { return errors.New("the holder is busy") }
		results <- func() error { panic("the copy is corrupt") }
		results <- func() error { return nil }
		g.Prepare = func(context.Context, *client.Preparation) error {
			if !held.Valid() {
				t.Error("the holder was revoked before Prepare succeeded")
			}
			return (<-results)()
		}
		successor, startTime := h.startReportingWorker("b", g), time.Now()
		requireNoError(t, h.GrantNames("g", "b", "x"))
		if <-successor; len(results) > 0 || time.Since(startTime) > 2*time.Second {
			t.Errorf("granted after %v with %d calls left, expected two short retries", time.Since(startTime), len(results))
		}
	})
}

func TestOnHeirNamesReportsNamesOfOtherWorker(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		requireNoError(t, h.CreateNamedGroup("g", "x", "y"))
		g, reports := namedGroup, make(chan []string, 4)
		g.OnHeirNames = func(names []string) { reports <- names }
		granted := h.startReportingWorker("a", namedGroup)
		h.startWorker("b", g, waitForCancel)
		requireNoError(t, h.Balance("g", "a", "b"))
		if names, p := <-reports, <-granted; !slices.Equal(names, []string{p.Name}) {
			t.Errorf("b is the standby for %q, expected %q", names, p.Name)
		}
	})
}

func TestHandlerReturningErrStalledIsRateLimited(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		calls := make(chan struct{}, 1024)
		h.startWorker("a", newGroup(1), func(context.Context, *client.Partition) error {
			calls <- struct{}{}
			return client.ErrStalled
		})
		requireNoError(t, h.Grant("g", "a"))
		time.Sleep(10 * time.Second)
		if len(calls) < 2 || len(calls) > 11 {
			t.Errorf("the handler had %d calls in 10s, expected 2 to 11", len(calls))
		}
	})
}

func TestConcurrentHandlersShareStandbyLookup(t *testing.T) {
	runInVirtualTime(t, func(t *testing.T, h harness) {
		isBalanced, standbys := make(chan struct{}), make(chan client.Standby, 32)
		h.startWorker("a", newGroup(64), func(ctx context.Context, p *client.Partition) error {
			<-isBalanced
			standby, err := p.Standby(ctx)
			standbys <- standby
			return errors.Join(err, p.ReportLoad(1), waitForCancel(ctx, p))
		})
		h.startWorker("b", client.Group{Name: "g", Worker: client.Worker{Address: "b:80"}}, waitForCancel)
		requireNoError(t, h.Balance("g", "a", "b"))
		close(isBalanced)
		for range cap(standbys) {
			if standby := <-standbys; standby != (client.Standby{Worker: "b", Address: "b:80"}) {
				t.Errorf("the standby is %+v, expected b at b:80", standby)
			}
		}
	})
}
