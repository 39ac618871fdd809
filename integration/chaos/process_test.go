//go:build system

package chaos

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"net/rpc"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/history"
	"github.com/doyen/doyen/integration/netns"
	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/transport"
)

var soakDuration = flag.Duration("soak", 45*time.Second, "how long real processes are kept under faults")

// roleVariable is the environment variable that makes the test binary run as a workload process.
const roleVariable = "CHAOS_ROLE"

type workloadConfig struct {
	Name, Worker, Store string
	Witness             string
	Gateways            []string
	TTL                 time.Duration
	Seed                uint64
	Origin              time.Duration // the machine's uptime at the start of the run
}

// uptime reads the reference clock: the machine's uptime, which every namespace shares.
var uptime = transport.System{}.Uptime

func TestMain(m *testing.M) {
	if text := os.Getenv(roleVariable); text != "" {
		log.Fatal(runWorkload(text))
	}
	m.Run()
}

// runWorkload runs the workload until the process is killed, and prints its events.
func runWorkload(text string) error {
	var config workloadConfig
	if err := json.Unmarshal([]byte(text), &config); err != nil {
		return err
	}
	store, err := rpc.Dial("unix", config.Store)
	if err != nil {
		return err
	}
	sdk, err := client.New(client.Config{Gateways: config.Gateways, Name: config.Name, TTL: config.TTL, Witness: config.Witness})
	if err != nil {
		return err
	}
	var outputMutex sync.Mutex
	out := json.NewEncoder(os.Stdout)
	p := &Process{
		Name: config.Name, Worker: config.Worker, Client: sdk, HandoffTimeout: limits.DefaultTTL, Seed: config.Seed,
		Clock: Clock{Reference: func() time.Duration { return uptime() - config.Origin }, Local: uptime, Rate: 1},
		Store: func(a Access, result *Result) error { return store.Call("Store.Do", a, result) },
		Record: func(e history.Event) {
			outputMutex.Lock()
			defer outputMutex.Unlock()
			if err := out.Encode(e); err != nil {
				log.Fatal(err)
			}
		},
	}
	p.Run(context.Background())
	return nil
}

// serveStore shares a store over a Unix socket, which network faults do not affect.
func serveStore(t *testing.T) string {
	dir, err := os.MkdirTemp("", "store") // The path from t.TempDir is too long for a Unix socket.
	requireNoError(t, err)
	listener, err := net.Listen("unix", filepath.Join(dir, "socket"))
	requireNoError(t, err)
	server := rpc.NewServer()
	requireNoError(t, server.Register(new(Store)))
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serving.Go(func() { server.ServeConn(conn) })
		}
	})
	t.Cleanup(func() {
		listener.Close()
		serving.Wait()
		requireNoError(t, os.RemoveAll(dir))
	})
	return listener.Addr().String()
}

// processHarness is one run on real processes.
type processHarness struct {
	*procs.Cluster
	*rand.Rand
	t             *testing.T
	net           *netns.Network
	store         string
	origin        time.Duration
	apps          map[string]*workloadProcess // by host
	startCount    int
	pendingFaults []processFault // faults not yet used since the last shuffle
	coverage      coverage
	events        []history.Event
}

type workloadProcess struct {
	*procs.Process
	name       string
	readOffset int // bytes of stdout already parsed
}

var (
	appHosts  = []string{"w1", "w2", "w3"}
	realHosts = append([]string{"c1", "c2", "c3", "e1", "e2", "e3"}, appHosts...)
)

func TestGuaranteesHoldOnRealProcessesUnderFaults(t *testing.T) {
	const recoveryCheckInterval = time.Minute
	r := &processHarness{Rand: rand.New(rand.NewPCG(*firstSeed, 2)), t: t, net: netns.New(t), store: serveStore(t), apps: map[string]*workloadProcess{}}
	r.Cluster, r.origin = procs.Start(t, procs.Options{Cores: 3, Edges: 3, SelectHost: r.buildServerHost}), uptime()
	defer func() {
		r.collectEvents()
		checkHistory(t, *firstSeed, r.events)
	}()
	for _, host := range appHosts {
		r.startApp(host)
	}
	r.waitForRecovery()
	// Inject every kind of fault at least once, regardless of -soak and machine speed.
	for end, faultCount := r.now()+*soakDuration, 0; r.now() < end || faultCount < len(realFaults); r.waitForRecovery() {
		baseline := len(r.events)
		for batchEnd := min(end, r.now()+recoveryCheckInterval); r.now() < batchEnd || faultCount < len(realFaults); faultCount += 2 {
			r.runFaultRound()
		}
		r.collectEvents()
		r.coverage.countEvents(r.events[baseline:])
	}
	t.Logf("%d events in %v: %v", len(r.events), r.now().Round(time.Second), &r.coverage)
	r.coverage.requireCounts(t, requiredEvents...)
}

// witnessEdges names the edge that each application host appoints. The last host has none.
var witnessEdges = map[string]string{"w1": "e1", "w2": "e2"}

func (r *processHarness) getSocketPath(server string) string { return r.store + "-" + server }

// buildServerHost gives each edge a socket. Cores have no such flag.
func (r *processHarness) buildServerHost(name string) procs.Host {
	host := r.net.Host(name)
	host.Env = append(host.Env, "DOYEN_SOCKET="+r.getSocketPath(name))
	return host
}

func (r *processHarness) now() time.Duration { return uptime() - r.origin }

func (r *processHarness) logEvent(format string, args ...any) {
	r.events = append(r.events, history.Event{At: r.now(), Kind: history.Logged, Message: "-- " + fmt.Sprintf(format, args...)})
}

func (r *processHarness) startApp(host string) {
	r.startCount++
	name := fmt.Sprint(host, ".", r.startCount)
	witness := ""
	if edge := witnessEdges[host]; edge != "" {
		witness = "unix://" + r.getSocketPath(edge)
	}
	text, err := json.Marshal(workloadConfig{
		Name: name, Worker: host, Witness: witness, Store: r.store, Gateways: []string{pickRandom(r.Rand, r.Edges...).Addr, pickRandom(r.Rand, r.Edges...).Addr},
		TTL: pickRandom(r.Rand, 2*time.Second, limits.DefaultTTL), Seed: r.Uint64(), Origin: r.origin,
	})
	requireNoError(r.t, err)
	self, err := os.Executable()
	requireNoError(r.t, err)
	appHost := r.net.Host(host)
	appHost.Env = []string{roleVariable + "=" + string(text)}
	r.collectEvents()
	r.apps[host] = &workloadProcess{Process: appHost.Start(r.t, self), name: name}
}

// collectEvents appends the processes' complete output lines to the history.
func (r *processHarness) collectEvents() {
	for _, a := range r.apps {
		for line := range strings.Lines(a.Stdout()[a.readOffset:]) {
			if strings.HasSuffix(line, "\n") {
				var e history.Event
				requireNoError(r.t, json.Unmarshal([]byte(line), &e))
				r.events, a.readOffset = append(r.events, e), a.readOffset+len(line)
			}
		}
	}
}

// getProcess returns the process that runs on host.
func (r *processHarness) getProcess(host string) *procs.Process {
	for _, s := range slices.Concat(r.Cores, r.Edges) {
		if s.Name == host {
			return s.Process
		}
	}
	return r.apps[host].Process
}

// runFaultRound injects two overlapping faults, and repairs them.
func (r *processHarness) runFaultRound() {
	sleepRandom := func(maximum time.Duration) { time.Sleep(time.Duration(r.Int64N(int64(maximum)))) }
	var repairs []func()
	for _, i := range r.Perm(len(realHosts))[:2] {
		repairs = append(repairs, r.injectFault(realHosts[i]))
		sleepRandom(pickRandom(r.Rand, time.Second, 4*time.Second, 8*time.Second))
	}
	for _, repair := range repairs {
		repair()
	}
	r.logEvent("all is repaired")
	sleepRandom(3 * time.Second)
}

type processFault string

const (
	sigkill          processFault = "SIGKILL"
	sigstop          processFault = "SIGSTOP"
	isolation        processFault = "isolate"
	networkPartition processFault = "split"
	oneWayPartition  processFault = "one-way"
	partialPartition processFault = "partial"
	packetLoss       processFault = "lossy"
)

var realFaults = []processFault{sigkill, sigkill, sigstop, sigstop, isolation, networkPartition, oneWayPartition, partialPartition, packetLoss}

func (r *processHarness) pickNextFault() (fault processFault) {
	if len(r.pendingFaults) == 0 {
		for _, i := range r.Perm(len(realFaults)) {
			r.pendingFaults = append(r.pendingFaults, realFaults[i])
		}
	}
	fault, r.pendingFaults = r.pendingFaults[0], r.pendingFaults[1:]
	r.coverage.increment("fault " + string(fault))
	return fault
}

func (r *processHarness) requireRunning(host string) {
	if p := r.getProcess(host); !p.IsRunning() {
		r.t.Fatalf("the process on %s exited by itself with %d", host, p.Wait())
	}
}

func (r *processHarness) injectFault(host string) (repair func()) {
	r.requireRunning(host)
	p := r.getProcess(host)
	sameSide, otherSide := []string{host}, []string(nil)
	for _, other := range realHosts {
		if side := pickRandom(r.Rand, &sameSide, &otherSide); other != host {
			*side = append(*side, other)
		}
	}
	switch r.pickNextFault() {
	case sigkill:
		r.logEvent("SIGKILL %s", host)
		killTime := r.now()
		p.Kill()
		if witnessEdges[host] != "" {
			r.collectEvents()
			r.events = append(r.events, history.Event{At: killTime, Kind: history.ExitReported, Process: r.apps[host].name})
		}
		if r.apps[host] != nil {
			return func() { r.startApp(host) }
		}
		return p.Restart
	case sigstop:
		r.logEvent("SIGSTOP %s", host)
		p.Pause()
		return p.Resume
	case isolation:
		r.logEvent("isolate %s", host)
		r.net.Partition([]string{host}, realHosts)
	case networkPartition:
		r.logEvent("split %v from %v", sameSide, otherSide)
		r.net.Partition(sameSide, otherSide)
	case oneWayPartition:
		r.logEvent("cut what %v send to %v", sameSide, otherSide)
		r.net.Block(sameSide, otherSide)
	case partialPartition:
		r.logEvent("cut %s from %v", host, otherSide)
		r.net.Partition([]string{host}, otherSide)
	case packetLoss:
		r.logEvent("lose a third of what %v send to %v", sameSide, otherSide)
		r.net.DropPackets(sameSide, otherSide, 33)
	}
	return r.net.Heal
}

func (r *processHarness) describeGroup(group string) (partitions int, workers []string) {
	var rows []struct{ Address string }
	if err := r.CLI().RunJSON(&rows, "workers", group); err != nil {
		workers = append(workers, err.Error())
	}
	for _, row := range rows {
		workers = append(workers, row.Address)
	}
	return Partitions, workers
}

// waitForRecovery records a RecoveryChecked event once the check passes, or after
// recoveryTimeout.
func (r *processHarness) waitForRecovery() {
	for baseline := r.now(); ; time.Sleep(time.Second) {
		for _, host := range realHosts {
			r.requireRunning(host)
		}
		var names []string
		for _, a := range r.apps {
			names = append(names, a.name)
		}
		gossipLeaders := map[string]string{}
		for _, edge := range r.Edges {
			var status struct{ Doyen string }
			if err := r.NewCLI(edge).RunJSON(&status, "status"); err != nil {
				status.Doyen = err.Error()
			}
			gossipLeaders[edge.Name] = status.Doyen
		}
		violations := BuildClusterStatus(names, gossipLeaders, r.describeGroup)
		r.collectEvents()
		at := r.now()
		status := history.Event{At: at, Kind: history.RecoveryChecked, Since: baseline, Status: violations}
		if recovered := len(history.CheckRecovery(r.events, status)) == 0; recovered || at > baseline+recoveryTimeout {
			r.events = append(r.events, status)
			if !recovered {
				r.t.Fatalf("no recovery in %v", recoveryTimeout)
			}
			r.WaitUntilReady()
			return
		}
	}
}
