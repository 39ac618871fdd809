//go:build linux

package main

import (
	"fmt"
	"slices"

	"google.golang.org/grpc"

	"github.com/doyen/doyen/integration/procs"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/paging"
)

type edge struct {
	*procs.Server
	gateway pb.GatewayClient
}

// runEdgesScenario starts one core, and edgeCount edges that join one seed concurrently.
func runEdgesScenario(s *scenarioRun, edgeCount int) {
	core := procs.Start(s.trial, procs.Options{Cores: 1}).Cores[0]
	allEdges := make([]edge, edgeCount+1)
	for i := range allEdges {
		server := &procs.Server{Name: fmt.Sprint("e", i+1), Addr: procs.ReserveAddr(s.trial), Gossip: procs.ReserveAddr(s.trial)}
		allEdges[i] = edge{server, dialGateway(s.trial, nil, server.Addr)}
	}
	seed := allEdges[0]
	startEdge := func(e edge, flags ...string) {
		e.Process = procs.Host{}.Start(s.trial, append([]string{procs.GetBinaryPath(s.trial, "doyen-edge"),
			"--name", e.Name, "--listen", e.Addr, "--gossip", e.Gossip, "--core", core.Addr}, flags...)...)
	}
	seed.HTTP = procs.ReserveAddr(s.trial)
	startEdge(seed, "--http", seed.HTTP)
	waitForGossipLeader(s.trial, allEdges[:1])

	edges := allEdges[:edgeCount]
	s.recordValue("Time to form, until every edge lists all as up", unitSeconds, measureSeconds(func() {
		for _, e := range edges[1:] {
			startEdge(e, "--join", seed.Gossip)
		}
		waitForAllUp(s.trial, edges)
	}))
	measureIdleEdges(s, edges)
	(&doyenCluster{gateway: seed.Server}).measureListing(s, listing{"members", edgeCount, []string{"members"}, func(gateway pb.GatewayClient) int {
		return len(listMembers(s.trial, gateway))
	}})

	edges = allEdges
	s.recordValue("Time to admit one, from starting it", unitSeconds, measureSeconds(func() {
		startEdge(allEdges[edgeCount], "--join", seed.Gossip)
		waitForAllUp(s.trial, edges)
	}))
	measureLeaderFailover := func(signal string, sendSignal func(*procs.Process)) {
		oldLeader := waitForGossipLeader(s.trial, edges)
		edges = slices.DeleteFunc(edges, func(e edge) bool { return e.Server == oldLeader })
		s.recordValue("Time until all follow a new doyen after "+signal, unitSeconds, measureSeconds(func() {
			sendSignal(oldLeader.Process)
			waitForGossipLeader(s.trial, edges)
		}))
	}
	measureLeaderFailover("SIGKILL", (*procs.Process).Kill)
	waitForAllUp(s.trial, edges)
	measureLeaderFailover("SIGSTOP", (*procs.Process).Pause)
}

func measureIdleEdges(s *scenarioRun, edges []edge) {
	s.sleep(s.getIdleWindow()) // Wait for the join broadcasts to finish.
	leader := waitForGossipLeader(s.trial, edges)
	processes := []*procs.Process{leader.Process}
	for _, e := range edges {
		if e.Server != leader {
			processes = append(processes, e.Process)
		}
	}
	initialBytes := readLoopbackBytes(s.trial)
	rates := measureUsageRates(s.trial, s.getIdleWindow(), processes...)
	traffic := (readLoopbackBytes(s.trial) - initialBytes) / s.getIdleWindow().Seconds()
	var ioRates, residentSizes []float64
	for i, p := range processes {
		rss, _ := readMemory(s.trial, p)
		ioRates, residentSizes = append(ioRates, rates[i].ioBytes), append(residentSizes, rss)
	}
	s.recordValue("CPU of an idle edge, mean", unitCPUs, sumCPU(rates[1:])/float64(len(edges)-1))
	s.recordValue("CPU of the idle doyen", unitCPUs, rates[0].cpuSeconds)
	s.recordBoundedValue(40<<20, "RSS of an idle edge, largest", unitBytes, slices.Max(residentSizes[1:]))
	s.recordBoundedValue(40<<20, "RSS of the idle doyen", unitBytes, residentSizes[0])
	s.recordValue("Bytes read and written by an idle edge, UDP apart", unitBytesPerSecond, computeMedian(ioRates[1:]))
	s.recordValue("Bytes read and written by the idle doyen, UDP apart", unitBytesPerSecond, ioRates[0])
	s.recordValue("All of the machine's loopback traffic, per edge", unitBytesPerSecond, traffic/float64(len(edges)))
}

// listMembers waits until gateway accepts connections, and returns its membership view.
func listMembers(t *trial, gateway pb.GatewayClient) []*pb.Member {
	members, err := paging.CollectRows((*pb.ListMembersResponse).GetMembers, func(from uint32) (*pb.ListMembersResponse, error) {
		return gateway.ListMembers(t.ctx, &pb.ListMembersRequest{From: from}, grpc.WaitForReady(true))
	})
	t.requireNoError(err)
	return members
}

// waitForAllUp waits until each edge lists exactly len(edges) members as up. It polls them
// sequentially to minimize the added load.
func waitForAllUp(t *trial, edges []edge) {
	for _, e := range slices.Backward(edges) {
		t.waitUntil(e.Name+" to list every edge", func() error {
			upMembers := slices.DeleteFunc(listMembers(t, e.gateway), func(m *pb.Member) bool { return m.Status != pb.MemberStatus_MEMBER_STATUS_UP })
			if len(upMembers) != len(edges) {
				return fmt.Errorf("%d members are up, expected %d", len(upMembers), len(edges))
			}
			return nil
		})
	}
}

// waitForGossipLeader waits until all edges report the same leader, which must be in edges.
func waitForGossipLeader(t *trial, edges []edge) (leader *procs.Server) {
	t.waitUntil("a single gossip leader", func() error {
		leader = nil
		for _, e := range edges {
			view := listMembers(t, e.gateway)
			i := slices.IndexFunc(view, func(m *pb.Member) bool { return m.Doyen })
			leaderIndex := slices.IndexFunc(edges, func(e edge) bool { return i >= 0 && e.Name == view[i].Name })
			if leaderIndex < 0 || leader != nil && leader != edges[leaderIndex].Server {
				return fmt.Errorf("%s reports no leader or a different leader", e.Name)
			}
			leader = edges[leaderIndex].Server
		}
		return nil
	})
	return leader
}
