package integration

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
)

const orderPartitions = 256

// listedOwner is a row of `doyen owners --json`.
type listedOwner struct {
	Partition int
	Owner     string
	Epoch     uint64
}

// orderWorkers is a set of `doyen work` processes in the group "orders", at default settings.
type orderWorkers struct {
	*procs.Cluster
	running []*procs.Worker
	all     []*procs.Worker
	killed  map[*procs.Worker]time.Time
}

func (f *orderWorkers) startWorker(name string, gateway *procs.Server, flags ...string) *procs.Worker {
	w := f.NewCLI(gateway).StartWorker("orders", name, append(flags, "--partitions", fmt.Sprint(orderPartitions))...)
	f.running, f.all = append(f.running, w), append(f.all, w)
	return w
}

func (f *orderWorkers) removeWorker(w *procs.Worker) {
	f.running = slices.DeleteFunc(f.running, func(other *procs.Worker) bool { return other == w })
}

// waitForStableOwners waits for a balanced assignment on which the workers and `doyen owners`
// agree.
func (f *orderWorkers) waitForStableOwners() (held map[int]procs.Event) {
	f.T.Helper()
	procs.WaitUntil(f.T, "the listing to match the workers", func() error {
		held = procs.WaitForBalance(f.T, orderPartitions, f.running...)
		expected := make([]listedOwner, orderPartitions)
		for _, w := range f.running {
			for p, event := range w.ListHeld() {
				expected[p] = listedOwner{p, w.Name, event.Epoch}
			}
		}
		var listed []listedOwner
		if err := f.CLI().RunJSON(&listed, "owners", "orders"); err != nil || slices.Equal(listed, expected) {
			return err
		}
		return fmt.Errorf("it has %v, and the workers say %v", listed, expected)
	})
	return held
}

// assertOwnersUnchanged fails the test if injectFault changes an owner or an epoch within one
// TTL plus 1 s.
func (f *orderWorkers) assertOwnersUnchanged(description string, injectFault func()) {
	f.T.Helper()
	before := f.waitForStableOwners()
	injectFault()
	time.Sleep(limits.DefaultTTL + time.Second)
	if after := f.waitForStableOwners(); !maps.Equal(before, after) {
		f.T.Fatalf("killing %s changed owners or epochs", description)
	}
}

// measureFailover calls stopWorker, and checks that only w's partitions get new owners and
// higher epochs. It returns the delays of the first and last move.
func (f *orderWorkers) measureFailover(w *procs.Worker, stopWorker func()) (first, last time.Duration) {
	f.T.Helper()
	before, workerPartitions, startTime := f.waitForStableOwners(), w.ListHeld(), time.Now()
	stopWorker()
	f.removeWorker(w)
	var delays []time.Duration
	for p, now := range f.waitForStableOwners() {
		if _, moved := workerPartitions[p]; !moved && now != before[p] {
			f.T.Fatalf("partition %d was not %s's, but went from %+v to %+v", p, w.Name, before[p], now)
		} else if moved && now.Epoch <= before[p].Epoch {
			f.T.Fatalf("partition %d went from epoch %d to %d", p, before[p].Epoch, now.Epoch)
		} else if moved {
			delays = append(delays, now.Time.Sub(startTime))
		}
	}
	return slices.Min(delays), slices.Max(delays)
}

// assertNoOverlap fails the test unless, by the workers' timestamps, each ownership of a
// partition ended before the one with the next epoch began.
func (f *orderWorkers) assertNoOverlap() {
	f.T.Helper()
	type ownership struct{ from, to time.Time }
	ownerships := make([]map[uint64]ownership, orderPartitions)
	for p := range ownerships {
		ownerships[p] = map[uint64]ownership{}
	}
	for _, w := range f.all {
		for _, e := range w.ListEvents() {
			if byEpoch := ownerships[e.Partition]; e.Event == "acquired" {
				byEpoch[e.Epoch] = ownership{e.Time, f.killed[w]}
			} else {
				byEpoch[e.Epoch] = ownership{byEpoch[e.Epoch].from, e.Time}
			}
		}
	}
	for p, byEpoch := range ownerships {
		epochs := slices.Sorted(maps.Keys(byEpoch))
		for i := 1; i < len(epochs); i++ {
			if earlier, later := byEpoch[epochs[i-1]], byEpoch[epochs[i]]; earlier.to.IsZero() || later.from.Before(earlier.to) {
				f.T.Fatalf("partition %d had two owners: %+v and %+v", p, earlier, later)
			}
		}
	}
}

// visitPartitions joins the group through the SDK as its only worker, and calls visit once for
// each partition. The leases last until the returned client is closed.
func (f *orderWorkers) visitPartitions(visit func(*client.Partition)) *client.Client {
	f.T.Helper()
	sdk, err := client.Dial(f.T.Context(), client.Config{Gateways: []string{procs.JoinAddrs(f.Edges...)}, Timeout: procs.WaitTimeout})
	if err != nil {
		f.T.Fatal(err)
	}
	var visited sync.Map
	var working sync.WaitGroup
	f.T.Cleanup(func() { sdk.Close(); working.Wait() })
	working.Go(func() {
		err := sdk.Work(context.Background(), client.Group{Name: "orders"}, func(ctx context.Context, p *client.Partition) error {
			if _, isVisited := visited.Load(p.ID); !isVisited {
				visit(p)
				visited.Store(p.ID, true)
			}
			<-ctx.Done()
			return nil
		})
		if err != nil {
			f.T.Error(err)
		}
	})
	procs.WaitUntil(f.T, "a visit to every partition", func() error {
		for p := range orderPartitions {
			if _, ok := visited.Load(p); !ok {
				return fmt.Errorf("partition %d has had none", p)
			}
		}
		return nil
	})
	return sdk
}

func TestProcessesKeepOneOwnerPerPartitionThroughKills(t *testing.T) {
	t.Parallel()
	f := &orderWorkers{Cluster: procs.Start(t, procs.Options{Cores: 3, Edges: 3}), killed: map[*procs.Worker]time.Time{}}
	w1, w2, w3 := f.startWorker("w1", f.Edges[0]), f.startWorker("w2", f.Edges[1]), f.startWorker("w3", f.Edges[2])

	leader, gossipLeader := f.WaitForCoreLeader(), f.WaitForGossipLeader()
	if gossipLeader != f.Edges[0] {
		t.Fatalf("the doyen is %s, and not the oldest edge", gossipLeader.Name)
	}
	f.assertOwnersUnchanged("the core leader", leader.Kill)
	leader.Restart()
	f.assertOwnersUnchanged("w3's gateway", f.Edges[2].Kill)
	f.Edges[2].Restart()
	f.assertOwnersUnchanged("the doyen", gossipLeader.Kill)
	if successor := f.WaitForGossipLeader(); successor != f.Edges[1] {
		t.Fatalf("%s succeeded, and not the next oldest edge", successor.Name)
	}

	// The TTL counts from the last renewal, which may be one renewal interval old, or two if a renewal
	// was late. TestProcessStoppedAfterRenewalKeepsPartitionUntilDeadline checks the holder's exact
	// deadline.
	earliest := limits.DefaultTTL - 2*leasetime.GetRenewalInterval(limits.DefaultTTL)
	if first, _ := f.measureFailover(w3, func() { w3.Pause(); f.killed[w3] = time.Now() }); first < earliest {
		t.Errorf("a stopped worker's partition moved after %v, before its TTL had expired", first)
	}
	w3.Kill()
	// With a 60 s TTL, only a hand-off can move these partitions within 20 s.
	w4 := f.startWorker("w4", f.Edges[2], "--ttl", "60s")
	terminate := func(w *procs.Worker) {
		if code := w.Terminate(); code != 0 || len(w.ListHeld()) != 0 {
			t.Fatalf("on SIGTERM %s exited with %d, holding %d partitions", w.Name, code, len(w.ListHeld()))
		}
	}
	if _, last := f.measureFailover(w4, func() { terminate(w4) }); last > 20*time.Second {
		t.Errorf("a terminated worker's last partition moved only after %v", last)
	}
	terminate(w1)
	terminate(w2)
	f.assertNoOverlap()

	var epochs sync.Map
	saver := f.visitPartitions(func(p *client.Partition) {
		epochs.Store(p.ID, p.Epoch())
		if err := p.Save(fmt.Append(nil, "offset of ", p.ID)); err != nil {
			t.Error(err)
		}
	})
	for _, core := range f.Cores {
		core.Kill()
	}
	for _, core := range f.Cores {
		core.Restart()
	}
	f.WaitForCoreLeader()
	if err := saver.Close(); err != nil {
		t.Fatal(err)
	}
	f.visitPartitions(func(p *client.Partition) {
		if old, _ := epochs.Load(p.ID); p.Epoch() <= old.(uint64) || string(p.Checkpoint()) != fmt.Sprint("offset of ", p.ID) {
			t.Errorf("after a restart of every core, partition %d has checkpoint %q and epoch %d, after %d", p.ID, p.Checkpoint(), p.Epoch(), old)
		}
	})
}

func TestProcessStoppedAfterRenewalKeepsPartitionUntilDeadline(t *testing.T) {
	t.Parallel()
	const ttl = 3 * time.Second
	c := procs.Start(t, procs.Options{Cores: 1, Edges: 1})
	stoppedWorker := c.CLI().StartWorker("orders", "expiring", "--partitions", "1", "--ttl", ttl.String())
	procs.WaitForBalance(t, 1, stoppedWorker)

	// Only one session is open, so a counter increase between two polls is that worker's renewal,
	// applied after the first poll began.
	counter := regexp.MustCompile(`\ndoyen_renewals_total.*`)
	var count string
	var lastPollTime time.Time
	procs.WaitUntil(t, "a renewal", func() error {
		startTime := time.Now()
		now := counter.FindString(procs.WaitForPage(t, "http://"+c.Cores[0].Metrics+"/metrics", http.StatusOK, "\ndoyen_renewals_total"))
		if count != "" && now != count {
			return nil
		}
		count, lastPollTime = now, startTime
		return fmt.Errorf("the count is still %q", now)
	})
	stoppedWorker.Pause()
	next := procs.WaitForBalance(t, 1, c.CLI().StartWorker("orders", "standby"))[0]
	if after := next.Time.Sub(lastPollTime); after < leasetime.GetHoldDuration(ttl) {
		t.Errorf("the partition moved %v after its holder's last renewal, which was valid for %v", after, leasetime.GetHoldDuration(ttl))
	}
}
