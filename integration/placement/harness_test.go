package placement

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
)

const (
	groupName  = "tenants"
	defaultTTL = 5 * time.Second
)

// partition has the methods that Partition and Claim share.
type partition interface {
	Resource() string
	Valid() bool
	Holding() context.Context
	Checkpoint() []byte
	Save([]byte) error
	ReportLoad(float64) error
	Heartbeat()
	Standby(context.Context) (client.Standby, error)
}

// grant records one call of a handler.
type grant struct {
	partition
	worker, name string
	epoch        uint64 // 0 for a claim
	ctx          context.Context
	startTime    time.Time
	wasPrepared  bool // the worker's Prepare had returned before the previous holder's context ended
}

type handler func(context.Context, *grant) error

func waitForRevoke(ctx context.Context, _ *grant) error {
	<-ctx.Done()
	return nil
}

// fleet runs the workers of one group. It fails the test if a resource has two valid holders, or if its
// epoch does not rise.
type fleet struct {
	*sim.Cluster
	isTolerant bool
	admin      *client.Client
	group      client.Group // copied by startWorker
	hostCount  int

	mu         sync.Mutex
	grants     []*grant
	lastGrants map[string]*grant // by resource
	prepared   map[[2]string]bool
}

func runFleet(t *testing.T, options sim.Options, group client.Group, scenario func(*fleet)) {
	sim.Run(t, options, func(c *sim.Cluster) {
		group.Name = groupName
		scenario(&fleet{
			Cluster: c, isTolerant: options.Cores == 0, admin: c.NewClient(99, client.Config{Name: "admin"}, 1), group: group,
			lastGrants: map[string]*grant{}, prepared: map[[2]string]bool{},
		})
	})
}

func runInBothModes(t *testing.T, group client.Group, scenario func(*fleet)) {
	t.Run("fenced", func(t *testing.T) { runFleet(t, sim.Options{Cores: 1, Edges: 2}, group, scenario) })
	t.Run("tolerant", func(t *testing.T) { runFleet(t, sim.Options{Edges: 2}, group, scenario) })
}

type worker struct {
	*client.Client
	ip     string
	cancel context.CancelFunc
	result chan error
}

func (w *worker) stop() error {
	w.cancel()
	return <-w.result
}

// startWorker starts a worker with its own client, and the address NAME:80.
func (f *fleet) startWorker(name string, handle handler) *worker {
	f.hostCount++
	ctx, cancel := context.WithCancel(context.Background())
	w, group := &worker{f.NewClient(f.hostCount, client.Config{Name: name}, 1), sim.ClientIP(f.hostCount), cancel, make(chan error, 1)}, f.group
	group.Worker.Address = name + ":80"
	if prepare := group.Prepare; prepare != nil {
		group.Prepare = func(ctx context.Context, move *client.Preparation) error {
			err := prepare(ctx, move)
			f.mu.Lock()
			defer f.mu.Unlock()
			holder := f.lastGrants[move.Resource]
			f.prepared[[2]string{name, move.Resource}] = err == nil && holder.ctx.Err() == nil && move.Holder == holder.worker && move.HolderAddress == holder.worker+":80" && move.Name == holder.name
			return err
		}
	}
	f.Go(func() {
		if f.isTolerant {
			w.result <- w.WorkTolerant(ctx, group, func(ctx context.Context, c *client.Claim) error {
				return handle(ctx, f.recordGrant(&grant{partition: c, worker: name, name: c.Name, ctx: ctx}))
			})
			return
		}
		w.result <- w.Work(ctx, group, func(ctx context.Context, p *client.Partition) error {
			return handle(ctx, f.recordGrant(&grant{partition: p, worker: name, name: p.Name, epoch: p.Epoch(), ctx: ctx}))
		})
	})
	return w
}

func (f *fleet) recordGrant(g *grant) *grant {
	f.mu.Lock()
	defer f.mu.Unlock()
	if last := f.lastGrants[g.Resource()]; last != nil && (last.Valid() || !f.isTolerant && last.epoch >= g.epoch) {
		f.T.Errorf("%s was granted to %s with epoch %d, after %s with epoch %d (still valid: %v)", g.Resource(), g.worker, g.epoch, last.worker, last.epoch, last.Valid())
	}
	key := [2]string{g.worker, g.Resource()}
	g.startTime, g.wasPrepared = time.Now(), f.prepared[key]
	delete(f.prepared, key)
	f.grants, f.lastGrants[g.Resource()] = append(f.grants, g), g
	return g
}

func (f *fleet) listGrants() []*grant {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.grants)
}

func (f *fleet) listHeld() []*grant {
	return slices.DeleteFunc(f.listGrants(), func(g *grant) bool { return !g.Valid() })
}

func (f *fleet) countHeld() map[string]int {
	counts := map[string]int{}
	for _, g := range f.listHeld() {
		counts[g.worker]++
	}
	return counts
}

// waitForCounts waits until each worker holds its expected count, and returns the elapsed time.
func (f *fleet) waitForCounts(timeout time.Duration, expected map[string]int) time.Duration {
	f.T.Helper()
	defer func() {
		if f.T.Failed() {
			f.T.Logf("the counts are %v", f.countHeld())
		}
	}()
	return f.WaitUntil(fmt.Sprint("the counts ", expected), timeout, func() bool { return maps.Equal(f.countHeld(), expected) })
}

// waitForGrant returns worker's valid grant of the partition with the given name or decimal index.
func (f *fleet) waitForGrant(timeout time.Duration, worker, partition string) (found *grant) {
	f.T.Helper()
	f.WaitUntil(worker+" to hold "+partition, timeout, func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		found = f.lastGrants[formatResource(partition)]
		return found != nil && found.worker == worker && found.Valid()
	})
	return found
}

func formatResource(partition string) string { return groupName + "#" + partition }

// addNames waits for a worker to create the group, and adds names.
func (f *fleet) addNames(names ...string) {
	f.T.Helper()
	f.WaitUntil("the group to exist", 10*time.Second, func() bool {
		_, err := f.admin.AddPartitions(f.T.Context(), groupName, names...)
		if !errors.Is(err, client.ErrNotFound) {
			f.RequireNoError(err)
		}
		return err == nil
	})
}

// movePartition waits for worker to join, and moves partition to it.
func (f *fleet) movePartition(partition, worker string) {
	f.T.Helper()
	f.WaitUntil(worker+" to join", 10*time.Second, func() bool {
		err := f.admin.MovePartition(f.T.Context(), formatResource(partition), worker)
		if !errors.Is(err, client.ErrWorkerNotFound) {
			f.RequireNoError(err)
		}
		return err == nil
	})
}

func (f *fleet) newRouter() *client.Router {
	f.T.Helper()
	newRouter := f.admin.Router
	if f.isTolerant {
		newRouter = f.admin.TolerantRouter
	}
	router, err := newRouter(f.T.Context(), groupName)
	f.RequireNoError(err)
	return router
}

func (f *fleet) expectError(actual, expected error) {
	f.T.Helper()
	if !errors.Is(actual, expected) {
		f.T.Fatalf("got the error %v, expected %v", actual, expected)
	}
}

func getError[T any](_ T, err error) error { return err }

func listNames(count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprint("t", i))
	}
	return names
}
