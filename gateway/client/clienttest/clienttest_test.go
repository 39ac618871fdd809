package clienttest_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/client/clienttest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// runInRealAndVirtualTime runs test twice. The virtual-time run also asserts that no
// step waited for a timeout.
func runInRealAndVirtualTime(t *testing.T, test func(*testing.T, *clienttest.Cluster)) {
	runTest := func(t *testing.T) {
		cluster := clienttest.New()
		defer cluster.Close()
		test(t, cluster)
	}
	t.Run("real", runTest)
	t.Run("bubble", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			startTime := time.Now()
			runTest(t)
			if time.Since(startTime) >= time.Second {
				t.Errorf("took %v of virtual time, expected under 1s", time.Since(startTime))
			}
		})
	})
}

// startWorker joins a group, and reports each partition that the worker is granted.
func startWorker(t *testing.T, c *client.Client, partitions int) <-chan *client.Partition {
	granted := make(chan *client.Partition, 64)
	go func() {
		err := c.Work(context.Background(), client.Group{Name: "g", Partitions: partitions}, func(ctx context.Context, p *client.Partition) error {
			granted <- p
			<-ctx.Done()
			return nil
		})
		if err != nil {
			t.Error(err)
		}
	}()
	return granted
}

func getOwnerInitials(t *testing.T, c *client.Client) (names string) {
	for event, err := range c.Watch(t.Context(), "g") {
		requireNoError(t, err)
		for _, o := range event.Owners {
			names += (o.Worker + "-")[:1]
		}
		break
	}
	return names
}

func TestGrantMovesOnlyListedPartitions(t *testing.T) {
	runInRealAndVirtualTime(t, func(t *testing.T, cluster *clienttest.Cluster) {
		startWorker(t, cluster.Client("a"), 4)
		startWorker(t, cluster.Client("b"), 4)
		requireNoError(t, cluster.Grant("g", "a", 0, 1, 3))
		requireNoError(t, cluster.Grant("g", "b", 1))
		if actual := getOwnerInitials(t, cluster.Client("watcher")); actual != "ab-a" {
			t.Fatalf("owners are %s, expected ab-a", actual)
		}
	})
}

func TestBalanceDistributesPartitionsEvenly(t *testing.T) {
	runInRealAndVirtualTime(t, func(t *testing.T, cluster *clienttest.Cluster) {
		startWorker(t, cluster.Client("a"), 6)
		requireNoError(t, cluster.Grant("g", "a"))
		startWorker(t, cluster.Client("b"), 6)
		startWorker(t, cluster.Client("c"), 6)
		requireNoError(t, cluster.Balance("g", "b", "c"))
		if actual := getOwnerInitials(t, cluster.Client("watcher")); strings.Count(actual, "a") != 2 || strings.Count(actual, "b") != 2 || strings.Count(actual, "c") != 2 {
			t.Fatalf("owners are %s, expected 2 partitions each", actual)
		}
	})
}

func TestExpireReassignsPartitionsAndWorkerRejoins(t *testing.T) {
	runInRealAndVirtualTime(t, func(t *testing.T, cluster *clienttest.Cluster) {
		a, b := startWorker(t, cluster.Client("a"), 1), startWorker(t, cluster.Client("b"), 1)
		requireNoError(t, cluster.Grant("g", "b"))
		<-b
		for range 4 { // enough expiries to trigger flap detection
			requireNoError(t, cluster.Grant("g", "a"))
			expired := <-a
			requireNoError(t, cluster.Expire("a"))
			if expired.Valid() {
				t.Fatal("the lease is valid after its session expired")
			}
			next := <-b
			if holder, clean := next.Previous(); holder != "a" || clean || next.Epoch() <= expired.Epoch() {
				t.Fatalf("epoch %d followed %d, held by %q, clean: %v", next.Epoch(), expired.Epoch(), holder, clean)
			}
		}
	})
}

func TestExpireDoesNotAffectOtherClients(t *testing.T) {
	runInRealAndVirtualTime(t, func(t *testing.T, cluster *clienttest.Cluster) {
		cluster.Client("idle")
		b := cluster.Client("b")
		lease, err := b.Lock(t.Context(), "x")
		requireNoError(t, err)
		requireNoError(t, cluster.Expire("idle"))
		if current, err := b.Check(t.Context(), "x", lease.Epoch()); err != nil || !current || !lease.Valid() {
			t.Fatalf("current: %v, valid: %v, %v", current, lease.Valid(), err)
		}
	})
}

func TestRevokeReassignsPartitionToAnotherWorker(t *testing.T) {
	runInRealAndVirtualTime(t, func(t *testing.T, cluster *clienttest.Cluster) {
		a, b := startWorker(t, cluster.Client("a"), 1), startWorker(t, cluster.Client("b"), 1)
		requireNoError(t, cluster.Grant("g", "b"))
		<-b
		requireNoError(t, cluster.Grant("g", "a"))
		<-a
		requireNoError(t, cluster.Revoke("g#0"))
		if holder, clean := (<-b).Previous(); holder != "a" || !clean {
			t.Fatalf("the previous holder is %q, clean: %v", holder, clean)
		}
	})
}

func TestMergeRestoresOwnersFromBeforeSplit(t *testing.T) {
	runInRealAndVirtualTime(t, func(t *testing.T, cluster *clienttest.Cluster) {
		merges, claims := map[string]chan client.Merge{}, make(chan *client.Claim, 16)
		for _, name := range []string{"a", "b"} {
			c, reports := cluster.Client(name), make(chan client.Merge, 2)
			merges[name] = reports
			group := client.Group{Name: "g", Partitions: 2, OnMerge: func(m client.Merge) { reports <- m }}
			go func() {
				if err := c.WorkTolerant(context.Background(), group, func(ctx context.Context, claim *client.Claim) error {
					claims <- claim
					<-ctx.Done()
					return nil
				}); err != nil {
					t.Error(err)
				}
			}()
		}
		requireNoError(t, cluster.Grant("g", "a", 0))
		requireNoError(t, cluster.Grant("g", "b", 1))
		originalClaims := []*client.Claim{<-claims, <-claims}
		for range 2 {
			requireNoError(t, cluster.Split("b"))
			requireNoError(t, cluster.Balance("g", "a", "b"))
			splitClaims := []*client.Claim{<-claims, <-claims}
			requireNoError(t, cluster.Merge())
			for ownPartition, name := range []string{"a", "b"} {
				for range 2 {
					if m := <-merges[name]; m.Kept != (m.Partition == ownPartition) {
						t.Fatalf("%s received %+v", name, m)
					}
				}
			}
			if !originalClaims[0].Valid() || !originalClaims[1].Valid() || splitClaims[0].Valid() || splitClaims[1].Valid() {
				t.Fatal("expected only the claims from before the split to be valid")
			}
		}
	})
}

func TestCloseDuringSplitEndsLeases(t *testing.T) {
	runInRealAndVirtualTime(t, func(t *testing.T, cluster *clienttest.Cluster) {
		lease, err := cluster.Client("a").Lock(t.Context(), "x")
		requireNoError(t, err)
		requireNoError(t, cluster.Split("a"))
		if !lease.Valid() {
			t.Error("the split ended a lease")
		}
		cluster.Close()
		if lease.Valid() {
			t.Error("the lease is valid after Close")
		}
	})
}

func TestClusterInvalidCallsReturnDescriptiveErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := clienttest.New()
		defer cluster.Close()
		expectErrorText := func(err error, text string) {
			t.Helper()
			if err == nil || !strings.Contains(err.Error(), text) {
				t.Errorf("got %v, expected %q", err, text)
			}
		}
		startWorker(t, cluster.Client("a"), 2)
		expectErrorText(cluster.Grant("g", "a", 2), "no partition 2")
		expectErrorText(cluster.Grant("g", "a", -1), "no partition -1")
		expectErrorText(cluster.Grant("g", "typo"), `the worker "typo" to join`)
		expectErrorText(cluster.Balance("other"), `create the group "other"`)
		expectErrorText(cluster.Revoke("g#1"), "nobody holds")
		expectErrorText(cluster.Revoke("free"), "nobody holds")
		expectErrorText(cluster.Expire("typo"), `no client "typo"`)
		expectErrorText(cluster.Split("typo"), `no client "typo"`)
		expectErrorText(cluster.Split(), "at least one")
		expectErrorText(cluster.Merge(), "not split")
		requireNoError(t, cluster.Split("a"))
		expectErrorText(cluster.Split("a"), "split already")
		if err := cluster.Grant("", "a"); !errors.Is(err, client.ErrInvalid) {
			t.Errorf("an empty name returned %v, expected ErrInvalid", err)
		}
		cluster.Close()
		expectErrorText(cluster.Grant("g", "a"), "closed")
		expectErrorText(cluster.Split("a"), "closed")
	})
}
