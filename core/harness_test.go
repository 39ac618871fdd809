package core

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"

	"github.com/doyen/doyen/core/backup"
	"github.com/doyen/doyen/core/filesystem"
	"github.com/doyen/doyen/core/internal/peering"
	"github.com/doyen/doyen/integration/simnet"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

// cluster is a set of cores in virtual time, on a simulated network and real files.
type cluster struct {
	t       *testing.T
	network *simnet.Network
	cores   []*testCore
	certs   string // the root directory created by pki.Init, or "" for plaintext
}

type testCore struct {
	*Node    // nil while stopped
	c        *cluster
	ip       string
	cfg      Config
	disk     testDisk
	registry *prometheus.Registry

	wrapHost func(transport.Host) transport.Host
}

// testDisk stalls or fails writes on demand.
type testDisk struct {
	mu      sync.Mutex
	stalled chan struct{}
	err     error
	delay   time.Duration
}

func (d *testDisk) wrapWrite(write func() error) error {
	var stalled chan struct{}
	var delay time.Duration
	d.withLock(func() { stalled, delay = d.stalled, d.delay })
	if stalled != nil {
		<-stalled
	}
	time.Sleep(delay)
	var err error
	d.withLock(func() { err = d.err })
	if err != nil {
		return err
	}
	return write()
}

func (d *testDisk) withLock(mutate func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	mutate()
}

func (d *testDisk) stallWrites() {
	d.withLock(func() {
		if d.stalled == nil {
			d.stalled = make(chan struct{})
		}
	})
}

func (d *testDisk) failWrites(err error)          { d.withLock(func() { d.err = err }) }
func (d *testDisk) setWriteDelay(t time.Duration) { d.withLock(func() { d.delay = t }) }

func (d *testDisk) clearFaults() { d.resumeWrites(nil) }

// resumeWrites unblocks stalled writes, and makes every later write return err.
func (d *testDisk) resumeWrites(err error) {
	d.withLock(func() {
		if d.stalled != nil {
			close(d.stalled)
		}
		d.stalled, d.err = nil, err
	})
}

// runSimulation runs a test on n cores that list each other as peers and have not started.
func runSimulation(t *testing.T, n int, test func(*testing.T, *cluster)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{t: t, network: simnet.New(1)}
		c.network.SetDefaultLink(simnet.Link{Delay: time.Millisecond})
		c.addCores(n)
		test(t, c)
	})
}

// runWithCluster is runSimulation with every core started and ready.
func runWithCluster(t *testing.T, n int, test func(*testing.T, *cluster)) {
	runSimulation(t, n, func(t *testing.T, c *cluster) {
		c.startCores(c.cores...)
		test(t, c)
	})
}

// addCores creates n cores, and updates every core's peer list for its next start.
func (c *cluster) addCores(n int) []*testCore {
	for range n {
		i := len(c.cores) + 1
		core := &testCore{c: c, ip: fmt.Sprintf("10.0.0.%d", i), cfg: Config{Name: fmt.Sprintf("c%d", i), Dir: c.t.TempDir(), MaxTTL: 10 * time.Second, FileSystem: filesystem.Unsynced{}}}
		c.cores = append(c.cores, core)
		c.t.Cleanup(func() {
			core.disk.clearFaults()
			core.killNode()
		})
	}
	c.updatePeerLists()
	return c.cores[len(c.cores)-n:]
}

func (c *cluster) updatePeerLists() {
	var peers []string
	for _, core := range c.cores {
		peers = append(peers, core.getAddress())
	}
	for _, core := range c.cores {
		core.cfg.Peers = peers
	}
}

func (c *cluster) requireNoError(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c *cluster) requireErrorContains(err error, cause string) {
	c.t.Helper()
	c.requireNoError(checkErrorContains(err, cause))
}

func checkErrorContains(err error, cause string) error {
	if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "\n") {
		return fmt.Errorf("got %q, expected a one-line error with %q", fmt.Sprint(err), cause)
	}
	return nil
}

// waitUntil polls check until it returns nil, and fails the test after timeout.
func (c *cluster) waitUntil(timeout time.Duration, check func() error) {
	c.t.Helper()
	deadline := time.Now().Add(timeout)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			c.t.Fatalf("after %v: %v", timeout, err)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (c *cluster) newEndpoint(ip string, role auth.Role) transport.Endpoint {
	e := transport.Endpoint{Host: c.network.Host(ip), Insecure: true}
	if c.certs != "" && role != "" {
		var err error
		e.Credentials, err = auth.Load(filepath.Join(c.certs, string(role)), nil)
		c.requireNoError(err)
	}
	return e
}

func (core *testCore) getAddress() string { return core.ip + ":7400" }

func (core *testCore) startNode() (err error) {
	cfg := core.cfg
	cfg.Listen, cfg.Raft, cfg.WrapWrite = core.getAddress(), core.ip+":7401", core.disk.wrapWrite
	cfg.Endpoint = core.c.newEndpoint(core.ip, auth.Core)
	if core.wrapHost != nil {
		cfg.Endpoint.Host = core.wrapHost(cfg.Endpoint.Host)
	}
	core.registry = prometheus.NewRegistry()
	cfg.Metrics = core.registry
	cfg.Logger = slog.New(slog.NewTextHandler(core.c.t.Output(), nil)).With("on", cfg.Name)
	core.Node, err = Start(core.c.t.Context(), cfg)
	return err
}

func (core *testCore) killNode() {
	if core.Node != nil {
		core.c.network.Host(core.ip).Crash()
		core.Kill()
		core.Node = nil
	}
}

func (core *testCore) closeNode() {
	core.c.requireNoError(core.Close())
	core.Node = nil
}

func (core *testCore) wipeDirectory() {
	core.killNode()
	core.c.requireNoError(os.RemoveAll(core.cfg.Dir))
}

func (core *testCore) getTerm() uint64 { return core.replica.Term() }

// readMetric returns the sum of a counter or gauge over its labels.
func (core *testCore) readMetric(name string) (sum float64) {
	families, err := core.registry.Gather()
	core.c.requireNoError(err)
	for _, family := range families {
		if family.GetName() == "doyen_core_"+name {
			for _, m := range family.GetMetric() {
				sum += m.GetGauge().GetValue() + m.GetCounter().GetValue()
			}
			return sum
		}
	}
	core.c.t.Fatalf("no metric %s", name)
	return 0
}

// startCores launches cores and waits until they are ready.
func (c *cluster) startCores(cores ...*testCore) {
	c.t.Helper()
	for _, core := range cores {
		c.requireNoError(core.startNode())
	}
	c.waitUntilReady(cores...)
}

func (c *cluster) waitUntilReady(cores ...*testCore) {
	c.t.Helper()
	c.waitUntil(5*time.Second, func() (err error) {
		for _, core := range cores {
			if readyErr := core.Ready(); readyErr != nil {
				err = fmt.Errorf("%s: %w", core.cfg.Name, readyErr)
			}
		}
		return err
	})
}

// findLeader returns the core that leads in the latest term, or nil.
func (c *cluster) findLeader() (leader *testCore) {
	for _, core := range c.cores {
		if core.Node != nil && core.Leading() && (leader == nil || core.getTerm() > leader.getTerm()) {
			leader = core
		}
	}
	return leader
}

func (c *cluster) waitForLeader() (leader *testCore) {
	c.t.Helper()
	c.waitUntil(5*time.Second, func() error {
		leader = c.findLeader()
		if leader == nil {
			return peering.ErrNoLeader
		}
		return nil
	})
	return leader
}

func (c *cluster) listFollowers() []*testCore {
	leader := c.waitForLeader()
	return slices.DeleteFunc(slices.Clone(c.cores), func(core *testCore) bool { return core == leader || core.Node == nil })
}

func (c *cluster) dialCore(core *testCore, role auth.Role) *grpc.ClientConn {
	conn, err := c.newEndpoint("10.0.9.9", role).Connect(core.getAddress(), auth.Core)
	c.requireNoError(err)
	c.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (c *cluster) newOperatorClient(core *testCore) pb.CoreClient {
	return pb.NewCoreClient(c.dialCore(core, auth.Admin))
}

func (c *cluster) listMembers(entryCore *testCore) *pb.CoreMembersResponse {
	c.t.Helper()
	response, err := c.newOperatorClient(entryCore).CoreMembers(c.t.Context(), &pb.CoreMembersRequest{})
	c.requireNoError(err)
	return response
}

// expectVoters waits until the members are exactly these cores, all healthy voters.
func (c *cluster) expectVoters(cores ...*testCore) {
	c.t.Helper()
	var expected []string
	for _, core := range cores {
		expected = append(expected, fmt.Sprintf("%s at %s, voter true, problem ", core.self.ID, core.getAddress()))
	}
	slices.Sort(expected)
	c.waitUntil(5*time.Second, func() error {
		var actual []string
		for _, m := range c.listMembers(cores[0]).GetMembers() {
			actual = append(actual, fmt.Sprintf("%s at %s, voter %v, problem %s", m.GetId(), m.GetAddress(), m.GetVoter(), m.GetProblem()))
		}
		if !slices.Equal(actual, expected) {
			return fmt.Errorf("members are %q, expected %q", actual, expected)
		}
		return nil
	})
}

func (c *cluster) removeCore(entryCore *testCore, name string) error {
	_, err := c.newOperatorClient(entryCore).RemoveCore(c.t.Context(), &pb.RemoveCoreRequest{Name: name})
	return errs.FromRPC(err)
}

func (c *cluster) saveBackup(produce func(io.Writer) error) string {
	c.t.Helper()
	path := filepath.Join(c.t.TempDir(), "backup")
	_, err := backup.Save(path, produce)
	c.requireNoError(err)
	return path
}

// newBackupDownloader returns a function that streams a backup from entryCore.
func (c *cluster) newBackupDownloader(entryCore *testCore) func(io.Writer) error {
	return func(w io.Writer) error {
		stream, err := c.newOperatorClient(entryCore).Backup(c.t.Context(), &pb.BackupRequest{})
		for err == nil {
			chunk, recvErr := stream.Recv()
			if errors.Is(recvErr, io.EOF) {
				return nil
			}
			_, err = w.Write(chunk.GetData())
			err = cmp.Or(recvErr, err)
		}
		return err
	}
}
