package chaos

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/integration/history"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

// The edges detect the faults in this file, and the guarantee assumes that the edges can reach each
// other. These faults therefore overlap only with client faults, operator commands and the restart
// of one edge.

// secondClusterIndex is the host index of the second cluster's core and edge.
const secondClusterIndex = 9

// waitForEdgeContact repairs every fault, and waits until the edges are ready and agree on one
// gossip leader.
func (w *simulation) waitForEdgeContact() {
	for len(w.repairs) > 0 {
		w.repairNext()
	}
	time.Sleep(time.Second)
	w.WaitUntil("the edges to be ready under one gossip leader", recoveryTimeout, func() bool {
		expected, _ := w.Edges[0].Doyen()
		return w.FindCoreLeader() >= 0 && !slices.ContainsFunc(w.Edges, func(node *edge.Node) bool {
			leader, _ := node.Doyen()
			return node.Ready() != nil || leader.ID != expected.ID
		}) && slices.ContainsFunc(w.Edges, func(node *edge.Node) bool { return node.Self().ID == expected.ID })
	})
	time.Sleep(time.Second)
}

// stopCoresAndDeleteData also isolates one client with probability 2/3, so that the client cannot
// detect the data loss.
func (w *simulation) stopCoresAndDeleteData(copyTime time.Duration) {
	if ip := sim.ClientIP(w.IntN(simClients)); w.IntN(3) > 0 {
		w.blockRoutes(ip+" from all", listBidirectionalRoutes([]string{ip}, w.listHosts()), w.pickFaultDuration())
	}
	for i := range w.Cores {
		w.killCore(i)
		w.RequireNoError(os.RemoveAll(w.CoreDir(i)))
	}
	w.recordEvent(history.Event{At: w.now(), Kind: history.RolledBack, Since: copyTime})
}

// startCoresAfterDataLoss returns once every lease of the lost state has expired.
func (w *simulation) startCoresAfterDataLoss() {
	for i := range w.Cores {
		w.StartCore(i)
	}
	w.WaitUntil("a core leader", recoveryTimeout, func() bool { return w.FindCoreLeader() >= 0 })
	w.advanceTime(simMaxTTL + 4*time.Second)
}

// rollBackDirectories restarts every core from a copy of its directory, as after
// reverting to a volume snapshot. The lost interval may include a resize or a delete.
func (w *simulation) rollBackDirectories() {
	w.waitForEdgeContact()
	synctest.Wait() // waits until no core is writing
	copyTime := w.now()
	w.logEvent("copy the cores' directories")
	for i := range w.Cores {
		w.RequireNoError(os.CopyFS(w.CoreDir(i)+".copy", os.DirFS(w.CoreDir(i))))
	}
	switch edgeIndex := w.IntN(len(w.Edges)); w.IntN(4) {
	case 0:
		w.deleteGroup(edgeIndex, pb.Mode_FENCED)
	case 1, 2:
		w.resizeGroup(edgeIndex, pb.Mode_FENCED, time.Second)
	}
	w.advanceTime(w.pickFaultDuration())
	w.stopCoresAndDeleteData(copyTime)
	for i := range w.Cores {
		w.RequireNoError(os.Rename(w.CoreDir(i)+".copy", w.CoreDir(i)))
	}
	w.startCoresAfterDataLoss()
}

// replaceCluster restarts every core from an empty directory, which gives a new cluster id.
func (w *simulation) replaceCluster() {
	w.waitForEdgeContact()
	w.stopCoresAndDeleteData(0)
	w.Cores, w.coreReplaced, w.removedCore = w.Cores[:w.initialCoreCount], false, ""
	w.startCoresAfterDataLoss()
}

// runSecondCluster runs an unrelated core at an address that every edge lists. With probability 1/2,
// that core has a session.
func (w *simulation) runSecondCluster() {
	w.waitForEdgeContact()
	ctx, ip := context.Background(), sim.CoreIP(secondClusterIndex)
	directory := filepath.Join(filepath.Dir(w.CoreDir(0)), "second")
	w.RequireNoError(os.RemoveAll(directory))
	second, err := core.Start(ctx, core.Config{
		Name: "second", Dir: directory, Listen: sim.CoreAddr(secondClusterIndex), Raft: ip + ":7401", MaxTTL: 5 * time.Second,
		Endpoint: transport.Endpoint{Host: w.Net.Host(ip), Insecure: true}, Logger: sim.NewLogger("second"),
	})
	w.RequireNoError(err)
	defer second.Kill()
	defer w.Net.Host(ip).Crash()
	w.WaitUntil("the second cluster's leader", recoveryTimeout, second.Leading)
	startTime, hasSession := w.now(), w.IntN(2) == 0
	w.logEvent("start a second cluster; it has a session: %v", hasSession)
	if hasSession {
		host := w.Net.Host(sim.EdgeIP(secondClusterIndex))
		gateway, err := edge.Start(ctx, edge.Config{
			Name: "second", Listen: sim.GatewayAddr(secondClusterIndex), Gossip: sim.GossipAddr(secondClusterIndex),
			Core: []string{sim.CoreAddr(secondClusterIndex)}, Host: host, Insecure: true, Logger: sim.NewLogger("second edge"),
		})
		w.RequireNoError(err)
		defer gateway.Kill()
		defer host.Crash()
		_, err = gateway.Client().Lock(ctx, "unrelated")
		w.RequireNoError(err)
	}
	w.advanceTime(w.pickDuration(0, 4*time.Second))
	switch w.IntN(3) {
	case 0:
		w.crashClient()
	case 1:
		i := w.pickEdge()
		w.logEvent("kill e%d", i+1)
		w.KillEdge(i)
		w.scheduleRepair(w.pickDuration(0, time.Second), fmt.Sprint("start e", i+1), func() { w.StartEdge(i) })
	}
	w.advanceTime(w.pickDuration(time.Second, 6*time.Second))
	w.recordEvent(history.Event{At: w.now(), Kind: history.Conflicted, Since: startTime})
}
