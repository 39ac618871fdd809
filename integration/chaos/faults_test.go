package chaos

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/doyen/doyen/integration/history"
	"github.com/doyen/doyen/integration/sim"
	"github.com/doyen/doyen/integration/simnet"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// simFault injects a fault and schedules its repair. Faults may overlap.
type simFault struct {
	name   string
	inject func(*simulation)
}

var simFaults = []simFault{
	{"crash-core", (*simulation).crashCore},
	{"crash-edge", (*simulation).crashEdge},
	{"crash-client", (*simulation).crashClient},
	{"witnessed-exit", (*simulation).crashWitnessedClient},
	{"blackout", (*simulation).crashCoresAndClients},
	{"late-replies", (*simulation).delayReplies},
	{"late-renewal", (*simulation).delayRenewal},
	{"late-revoke", (*simulation).delayRevoke},
	{"disk", (*simulation).failRandomDisk},
	{"power-loss", (*simulation).cutPower},
	{"replace-core", (*simulation).replaceCore},
	{"wipe-core", (*simulation).wipeCore}, // its seed must have more than one core
	{"backup", (*simulation).takeBackup},
	{"restore", (*simulation).restoreBackup},
	{"operator", (*simulation).runRandomCommand},
	{"reshape", (*simulation).resizeOrDeleteGroup},
	{"missed-delete", (*simulation).deleteDuringPartition},
	{"late-resize", (*simulation).delayResize},
	{"rollback", (*simulation).rollBackDirectories},
	{"replace-cluster", (*simulation).replaceCluster},
	{"second-cluster", (*simulation).runSecondCluster},
	{"greedy-client", (*simulation).startGreedyClient},
	{"evict", (*simulation).evictWorker},
	{"move", (*simulation).movePartitions},
	// The faults from index defaultSeeds on come second in their run, so they must never be skipped.
	{"pause", (*simulation).pauseRandomHost},
	{"suspend", (*simulation).suspendRandomClient},
	{"isolate", (*simulation).isolateRandomHost},
	{"split", (*simulation).partitionNetwork},
	{"one-way", (*simulation).partitionOneWay},
	{"partial", (*simulation).partitionPartially},
	{"lossy", (*simulation).injectPacketLoss},
	{"reset", (*simulation).resetConnections},
}

var healthyLink = simnet.Link{Delay: 200 * time.Microsecond}

// pickFaultDuration returns a duration from 100 ms to 8 s. The upper bound exceeds simMaxTTL.
func (w *simulation) pickFaultDuration() time.Duration {
	return w.pickDuration(100*time.Millisecond, pickRandom(w.Rand, time.Second, 4*time.Second, 8*time.Second))
}

func (w *simulation) listEdgeIPs() []string { return sim.ListAddresses(len(w.Edges), sim.EdgeIP) }

func (w *simulation) listHosts() []string {
	return slices.Concat(sim.ListAddresses(len(w.Cores), sim.CoreIP), w.listEdgeIPs(), sim.ListAddresses(simClients, sim.ClientIP))
}

// pickEdge and pickCore return the leader's index with a probability of at least 1/2.
func (w *simulation) pickEdge() int {
	i, leader := w.IntN(len(w.Edges)), w.IntN(2) == 0
	for j, node := range w.Edges {
		if leader && node != nil && node.Self().Doyen {
			return j
		}
	}
	return i
}

func (w *simulation) pickCore() int {
	if i, leader := w.IntN(len(w.Cores)), w.IntN(2) == 0; !leader || w.FindCoreLeader() < 0 {
		return i
	}
	return w.FindCoreLeader()
}

func (w *simulation) pickHost() string {
	return pickRandom(w.Rand, sim.CoreIP(w.pickCore()), sim.EdgeIP(w.pickEdge()), sim.ClientIP(w.IntN(simClients)))
}

func (w *simulation) crashEdge() {
	i, graceful := w.pickEdge(), w.IntN(4) == 0
	if node := w.Edges[i]; node != nil && graceful {
		w.logEvent("stop e%d: %v", i+1, node.Close())
	}
	w.logEvent("kill e%d", i+1)
	w.KillEdge(i)
	w.scheduleRepair(w.pickFaultDuration(), fmt.Sprint("start e", i+1), func() {
		if w.Edges[i] == nil {
			w.StartEdge(i)
		}
	})
}

func (w *simulation) crashClient() {
	i, grace := w.IntN(simClients), pickRandom(w.Rand, 0, 0, time.Second)
	w.logEvent("stop w%d, and kill it after %v", i+1, grace)
	if a := w.apps[i]; a != nil && grace > 0 {
		a.stop()
		time.Sleep(grace)
	}
	w.killApp(i)
	w.scheduleRepair(w.pickFaultDuration(), fmt.Sprint("start w", i+1), func() { w.startApp(i) })
}

// crashCoresAndClients kills every core and client, so that fenced state survives only on the cores'
// disks.
func (w *simulation) crashCoresAndClients() {
	w.logEvent("kill every core and client")
	for i := range w.Cores {
		w.restartCoreAfter(i, w.pickDuration(0, time.Second))
	}
	for i := range w.apps {
		w.killApp(i)
		w.scheduleRepair(w.pickDuration(0, time.Second), fmt.Sprint("start w", i+1), func() { w.startApp(i) })
	}
	w.advanceTime(simMaxTTL)
}

func (w *simulation) pauseRandomHost() { w.pauseHost(w.pickHost(), w.pickFaultDuration()) }

func (w *simulation) pauseHost(ip string, d time.Duration) {
	host := w.Net.Host(ip)
	w.logEvent("pause %s", ip)
	host.Pause()
	w.scheduleRepair(d, "resume "+ip, host.Resume)
}

func (w *simulation) suspendRandomClient() {
	ip, d := sim.ClientIP(w.IntN(simClients)), w.pickFaultDuration()
	w.logEvent("%s wakes from %v of suspend", ip, d)
	w.Net.Host(ip).Suspend(d)
}

// route is one direction between two hosts.
type route struct{ from, to string }

func listRoutes(from, to []string) (list []route) {
	for _, a := range from {
		for _, b := range to {
			list = append(list, route{a, b})
		}
	}
	return list
}

func listBidirectionalRoutes(a, b []string) []route {
	return append(listRoutes(a, b), listRoutes(b, a)...)
}

func (w *simulation) blockRoutes(description string, list []route, d time.Duration) {
	w.logEvent("cut %s", description)
	for _, r := range list {
		w.Net.Block(r.from, r.to)
	}
	w.scheduleRepair(d, "heal "+description, func() {
		for _, r := range list {
			w.Net.Unblock(r.from, r.to)
		}
	})
}

func (w *simulation) degradeRoutes(description string, list []route, link simnet.Link, d time.Duration) {
	set := func(link simnet.Link) {
		for _, r := range list {
			w.Net.SetLink(r.from, r.to, link)
		}
	}
	w.logEvent("degrade %s: %+v", description, link)
	set(link)
	w.scheduleRepair(d, "restore "+description, func() { set(healthyLink) })
}

func (w *simulation) isolateRandomHost() {
	ip := w.pickHost()
	w.blockRoutes(ip+" from all", listBidirectionalRoutes([]string{ip}, w.listHosts()), w.pickFaultDuration())
}

func (w *simulation) pickSides() (a, b []string) {
	for _, ip := range w.listHosts() {
		side := pickRandom(w.Rand, &a, &b)
		*side = append(*side, ip)
	}
	return a, b
}

func (w *simulation) partitionNetwork() {
	a, b := w.pickSides()
	w.blockRoutes(fmt.Sprint(a, " from the rest"), listBidirectionalRoutes(a, b), w.pickFaultDuration()+w.pickFaultDuration())
}

func (w *simulation) partitionOneWay() {
	a, b := w.pickSides()
	w.blockRoutes(fmt.Sprint("what ", a, " send to the rest"), listRoutes(a, b), w.pickFaultDuration())
}

// partitionPartially blocks traffic between one host and a random subset of hosts. All other routes
// stay open.
func (w *simulation) partitionPartially() {
	ip := w.pickHost()
	others, _ := w.pickSides()
	w.blockRoutes(fmt.Sprint(ip, " from ", others), listBidirectionalRoutes([]string{ip}, others), w.pickFaultDuration()+w.pickFaultDuration())
}

func (w *simulation) injectPacketLoss() {
	a, b := w.pickSides()
	link := simnet.Link{Delay: w.pickDuration(time.Millisecond, 200*time.Millisecond), Jitter: w.pickDuration(0, 200*time.Millisecond), Loss: pickRandom(w.Rand, 0, 0.05, 0.3)}
	w.degradeRoutes(fmt.Sprint(a, " with the rest"), listBidirectionalRoutes(a, b), link, w.pickFaultDuration())
}

// resetConnections blocks a host's outbound or inbound traffic, and then resets its
// connections. Calls are retried whether or not they were applied.
func (w *simulation) resetConnections() {
	ip, d := pickRandom(w.Rand, sim.ClientIP(w.IntN(simClients)), w.pickHost()), w.pickDuration(0, simMaxTTL)
	w.scheduleRepair(d, "reset the connections of "+ip, func() {
		for _, other := range w.listHosts() {
			w.Net.ResetConns(ip, other)
		}
	})
	if w.IntN(2) == 0 {
		w.blockRoutes("what "+ip+" sends", listRoutes([]string{ip}, w.listHosts()), d)
	} else {
		w.blockRoutes("what "+ip+" is sent", listRoutes(w.listHosts(), []string{ip}), d)
	}
}

// delayReplies delays the acknowledgement of a holder's last renewal.
func (w *simulation) delayReplies() {
	ip := []string{sim.ClientIP(w.IntN(simClients))}
	w.degradeRoutes("replies to "+ip[0], listRoutes(w.listEdgeIPs(), ip), simnet.Link{Delay: w.pickDuration(200*time.Millisecond, 450*time.Millisecond)}, 4*time.Second)
	w.advanceTime(1500 * time.Millisecond)
	w.blockRoutes("what "+ip[0]+" sends", listRoutes(ip, w.listEdgeIPs()), simMaxTTL+time.Second)
}

// delayRenewal makes a renewal reach a slow log just as its session expires.
func (w *simulation) delayRenewal() {
	i, expiryMargin := w.IntN(simClients), w.pickDuration(0, 500*time.Millisecond)
	a := w.apps[i]
	w.faultSkipped = a == nil
	if w.faultSkipped {
		return
	}
	for core := range w.Cores {
		w.injectDiskFault(core, diskFault{delay: 200 * time.Millisecond}, a.ttl+time.Second)
	}
	w.pauseHost(sim.ClientIP(i), a.ttl-expiryMargin)
	w.advanceTime(a.ttl)
}

// delayRevoke delays a revoke notification, so that the holder's hand-off timeout ends after
// the core's.
func (w *simulation) delayRevoke() {
	i := w.pickDrainTarget()
	w.blockRoutes("replies to "+sim.ClientIP(i), listRoutes(w.listEdgeIPs(), []string{sim.ClientIP(i)}), time.Second)
	w.drainWorker(i, pb.Mode_FENCED, 2*simMaxTTL)
}

// startCommand runs an operator call in the background, through a random edge.
func (w *simulation) startCommand(description string, call func(context.Context, pb.GatewayClient) error) {
	w.sendCommand(w.IntN(len(w.Edges)), time.Second, description, call)
}

func (w *simulation) sendCommand(i int, timeout time.Duration, description string, call func(context.Context, pb.GatewayClient) error) {
	w.faultSkipped = w.Edges[i] == nil
	if w.faultSkipped {
		return
	}
	api := w.NewGatewayClient(i)
	w.Go(func() {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		w.recordResult(description, call(ctx, api))
	})
}

// recordResult logs the result of an operator call, and counts a success under the first word
// of description.
func (w *simulation) recordResult(description string, err error) {
	w.logEvent("%s: %v", description, err)
	if verb, _, _ := strings.Cut(description, " "); err == nil {
		w.coverage.increment("operator's " + verb)
	}
}

func getGroupName(mode pb.Mode) string {
	if mode == pb.Mode_TOLERANT {
		return TolerantGroup
	}
	return FencedGroup
}

// pickDrainTarget never returns worker 0, so that one worker stays undrained even if another fault
// drops the undrain requests.
func (w *simulation) pickDrainTarget() int { return 1 + w.IntN(simClients-1) }

func (w *simulation) drainWorker(i int, mode pb.Mode, d time.Duration) {
	sendDrain := func(undrain bool) {
		w.startCommand(fmt.Sprintf("drain w%d of %s, undo %v", i+1, getGroupName(mode), undrain), func(ctx context.Context, api pb.GatewayClient) error {
			_, err := api.DrainWorker(ctx, &pb.DrainRequest{Group: getGroupName(mode), Mode: mode, Worker: fmt.Sprint("w", i+1), Undrain: undrain})
			return err
		})
	}
	sendDrain(false)
	w.scheduleRepair(d, "end the drain", func() { sendDrain(true) })
}

func (w *simulation) runRandomCommand() {
	switch mode := pickRandom(w.Rand, pb.Mode_FENCED, pb.Mode_TOLERANT); w.IntN(3) {
	case 0:
		w.drainWorker(w.pickDrainTarget(), mode, w.pickFaultDuration())
	case 1:
		freeze := func(frozen bool) {
			w.startCommand(fmt.Sprint("freeze ", getGroupName(mode), " ", frozen), func(ctx context.Context, api pb.GatewayClient) error {
				_, err := api.SetGroup(ctx, &pb.SetGroupRequest{Group: getGroupName(mode), Mode: mode, Frozen: &frozen})
				return err
			})
		}
		freeze(true)
		w.scheduleRepair(w.pickFaultDuration(), "end the freeze", func() { freeze(false) })
	default:
		grants := slices.DeleteFunc(slices.Clone(w.getHistory()), func(e history.Event) bool { return e.Kind != history.Granted })
		for _, grant := range grants[max(0, len(grants)-3):] {
			req := &pb.RevokeRequest{Resource: grant.Resource, Epoch: grant.Epoch, Claim: grant.Claim}
			w.startCommand("revoke "+grant.Resource, func(ctx context.Context, api pb.GatewayClient) error {
				_, err := api.Revoke(ctx, req)
				return err
			})
		}
	}
}
