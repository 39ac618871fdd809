//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/go-zookeeper/zk"

	"github.com/doyen/doyen/integration/procs"
)

// zooKeeperCluster is three members with the settings of Debian's zoo.cfg.
type zooKeeperCluster struct {
	members []*procs.Process
	addrs   []string
}

func startZooKeeper(t *trial, host procs.Host, classPath string) *zooKeeperCluster {
	if _, err := os.Stat(filepath.SplitList(classPath + ":")[0]); err != nil {
		t.Fatalf("%v; install Debian's zookeeper package, or pass --zookeeper or --systems", err)
	}
	z := new(zooKeeperCluster)
	// The admin server is disabled because all members would bind the same port. The limit of 60
	// connections from one IP address is lifted, because all clients are on loopback.
	config := "tickTime=2000\ninitLimit=10\nsyncLimit=5\nadmin.enableServer=false\nmaxClientCnxns=0\n"
	for i := range 3 {
		z.addrs = append(z.addrs, procs.ReserveAddr(t))
		_, electionPort, err := net.SplitHostPort(procs.ReserveAddr(t))
		t.requireNoError(err)
		config += fmt.Sprintf("server.%d=%s:%s;%s\n", i+1, procs.ReserveAddr(t), electionPort, z.addrs[i])
	}
	for i := range 3 {
		dir := t.TempDir()
		configPath := filepath.Join(dir, "zoo.cfg")
		t.requireNoError(os.WriteFile(configPath, []byte(config+"dataDir="+dir+"\n"), 0o600))
		t.requireNoError(os.WriteFile(filepath.Join(dir, "myid"), []byte(strconv.Itoa(i+1)), 0o600))
		z.members = append(z.members, host.Start(t, "java", "-cp", classPath, "org.apache.zookeeper.server.quorum.QuorumPeerMain", configPath))
	}
	z.waitForLeader(t)
	return z
}

// warmUp loads the leader and the followers until the JIT compiler has stopped raising their rate,
// or for maxDuration. It returns a description for the report.
func (z *zooKeeperCluster) warmUp(t *trial, maxDuration time.Duration) (description string) {
	const callerCount = 1024
	window := min(4*time.Second, maxDuration)
	var rates []float64
	t.requireNoError(runTrial(t.ctx, t.settings, maxDuration+time.Minute, func(t *trial) {
		cycleLock := newLockCycler(t, z.newEphemeralStrategy(routeRoundRobin), callerCount, connectionCount)
		generateLoad(t, callerCount, cycleLock, func(completedCount *atomic.Int64) {
			for !isRateSteady(rates) && time.Duration(len(rates))*window < maxDuration {
				rates = append(rates, measureRate(t, completedCount, window))
			}
		})
	}))
	description = fmt.Sprintf("warmed up for %v", time.Duration(len(rates))*window)
	if !isRateSteady(rates) {
		return description + ", **not yet steady**"
	}
	return description + " to a steady " + unitPerSecond.format(rates[len(rates)-1])
}

// isRateSteady reports whether the best of the last three rates is within 3% of the best before
// them. It requires six rates, because the rate also plateaus between compilation tiers.
func isRateSteady(rates []float64) bool {
	split := len(rates) - 3
	return split >= 3 && slices.Max(rates[split:]) <= 1.03*slices.Max(rates[:split])
}

var serverStatusPattern = regexp.MustCompile(`(?s)version: ([\d.]+).*Zxid: 0x(\w+)\s+Mode: (\w+)`)

type zooKeeperStatus struct{ version, zxid, mode string }

// waitForStatus polls the srvr command until the member serves requests. It avoids zk.FLWSrvr, which
// cannot parse Debian's version line.
func (z *zooKeeperCluster) waitForStatus(t *trial, memberIndex int) (status zooKeeperStatus) {
	t.waitUntil("a ZooKeeper member to serve", func() error {
		if !z.members[memberIndex].IsRunning() {
			t.Fatalf("ZooKeeper exited: %s", z.members[memberIndex].Stderr())
		}
		conn, err := net.Dial("tcp", z.addrs[memberIndex])
		if err != nil {
			return err
		}
		defer conn.Close()
		t.requireNoError(conn.SetDeadline(time.Now().Add(5 * time.Second)))
		fmt.Fprint(conn, "srvr")
		response, err := io.ReadAll(conn)
		match := serverStatusPattern.FindStringSubmatch(string(response))
		if match == nil {
			return cmp.Or(err, fmt.Errorf("unexpected srvr response %q", response))
		}
		status = zooKeeperStatus{match[1], match[2], match[3]}
		return nil
	})
	return status
}

func (z *zooKeeperCluster) waitForLeader(t *trial) int {
	return pollForLeader(t, "a ZooKeeper leader", func(i int) bool { return z.waitForStatus(t, i).mode == "leader" })
}

func (z *zooKeeperCluster) getProcess(i int) *procs.Process { return z.members[i] }

func (z *zooKeeperCluster) readTerm(t *trial) float64 {
	zxid, err := strconv.ParseUint(z.waitForStatus(t, z.waitForLeader(t)).zxid, 16, 64)
	t.requireNoError(err)
	return float64(zxid >> 32)
}

// singleHostProvider redials one member every 10 ms. The default provider sleeps for one second,
// which would inflate the measured election time.
type singleHostProvider struct{ addr string }

func (*singleHostProvider) Init([]string) error { return nil }
func (*singleHostProvider) Len() int            { return 1 }
func (*singleHostProvider) Connected()          {}

func (h *singleHostProvider) Next() (server string, retryStart bool) {
	time.Sleep(10 * time.Millisecond)
	return h.addr, false
}

func (z *zooKeeperCluster) dial(t *trial, policy routingPolicy, options sessionOptions) *zk.Conn {
	addr, host := z.addrs[policy.selectMember(t, z, options.index)], cmp.Or(options.host, new(faultyHost))
	conn, _, err := zk.Connect([]string{addr}, cmp.Or(options.ttl, 30*time.Second),
		zk.WithLogger(log.New(io.Discard, "", 0)), zk.WithHostProvider(&singleHostProvider{addr}),
		zk.WithDialer(func(_, addr string, _ time.Duration) (net.Conn, error) { return host.Dial(t.ctx, addr) }))
	t.requireNoError(err)
	// The client does not accept contexts, so Close cancels its pending calls.
	t.goroutines.Go(func() {
		<-t.ctx.Done()
		conn.Close()
	})
	return conn
}

var openACL = zk.WorldACL(zk.PermAll)

// newEphemeralStrategy retries immediately while the lock is held, like newTransactionStrategy.
func (z *zooKeeperCluster) newEphemeralStrategy(policy routingPolicy) lockStrategy {
	return lockStrategy{"ephemeral create and delete " + policy.name, func(t *trial, options sessionOptions) locker {
		conn := z.dial(t, policy, options)
		return func(_ context.Context, name string) (lease, error) {
			for {
				if _, err := conn.Create("/"+name, nil, zk.FlagEphemeral, openACL); !errors.Is(err, zk.ErrNodeExists) {
					return releaseFunc(func(context.Context) error { return conn.Delete("/"+name, -1) }), err
				}
			}
		}
	}}
}

func (z *zooKeeperCluster) newQueueStrategy(policy routingPolicy) lockStrategy {
	return lockStrategy{"zk.Lock " + policy.name, func(t *trial, options sessionOptions) locker {
		conn := z.dial(t, policy, options)
		return func(_ context.Context, name string) (lease, error) {
			lock := zk.NewLock(conn, "/"+name, openACL)
			return releaseFunc(func(context.Context) error { return lock.Unlock() }), lock.Lock()
		}
	}}
}

func (z *zooKeeperCluster) buildWorkloads(t *trial) workloadSet {
	ephemeralStrategies := []lockStrategy{z.newEphemeralStrategy(routeToLeader), z.newEphemeralStrategy(routeRoundRobin)}
	singleCallerStrategies := []lockStrategy{z.newEphemeralStrategy(routeToLeader), z.newEphemeralStrategy(routeToFollower)}
	return workloadSet{
		"lock-1":      buildVariants(measureSingleCaller, singleCallerStrategies...),
		"lock-1-slow": buildVariants(measureSingleCallerOnSlowDisk, singleCallerStrategies...),
		"lock-8":      buildVariants(newThroughputWorkload(8, connectionCount), ephemeralStrategies...),
		"clients-256": buildVariants(newThroughputWorkload(256, 256), ephemeralStrategies...),
		"lock-256":    buildVariants(newThroughputWorkload(256, connectionCount), ephemeralStrategies...),
		"lock-1024":   buildVariants(newThroughputWorkload(1024, connectionCount), ephemeralStrategies...),
		"contended":   buildVariants(measureContention, z.newQueueStrategy(routeToLeader), z.newEphemeralStrategy(routeToLeader)),
		"takeover":    buildVariants(measureTakeover, z.newQueueStrategy(routeToLeader)),
		"elections":   newElectionCounter(t, z),
		"pause":       buildVariants(newLeaderKillWorkload(z), z.newEphemeralStrategy(routeToFollower)),
	}
}
