//go:build linux

package main

import (
	"context"
	"os"
	"path/filepath"

	"github.com/doyen/doyen/integration/procs"
)

// The floor is a bare program with Doyen's processes, hops and syncs, and no other work. Its
// latency and its rate bound what tuning can reach on the machine.

func buildFloorWorkloads(coreHost procs.Host) workloadSet {
	buildProtocolVariants := func(runWorkload func(*measurement, floorProtocol)) (variants []variant) {
		for _, protocol := range []floorProtocol{floorTCP, floorGRPC} {
			variants = append(variants, variant{protocol.describe(), func(m *measurement) { runWorkload(m, protocol) }})
		}
		return variants
	}
	buildLatencyVariants := func(runWorkload func(*measurement, floorCaller)) []variant {
		return buildProtocolVariants(func(m *measurement, protocol floorProtocol) {
			runWorkload(m, newFloorCallers(m.trial, startFloor(m.trial, coreHost, protocol)(), 1)[0])
		})
	}
	buildThroughputVariants := func(callerCount, clientCount int) []variant {
		return buildProtocolVariants(func(m *measurement, protocol floorProtocol) {
			dial := startFloor(m.trial, coreHost, protocol, "--group-commit")
			var callers []floorCaller
			for range clientCount {
				callers = append(callers, newFloorCallers(m.trial, dial(), callerCount/clientCount)...)
			}
			measureThroughput(m, callerCount, func(callerIndex int) bool {
				callers[callerIndex].commitTwice()
				return true
			})
		})
	}
	return workloadSet{
		"lock-1": buildLatencyVariants(func(m *measurement, call floorCaller) { measureLatency(m, call.commitTwice) }),
		"lock-1-slow": buildLatencyVariants(func(m *measurement, call floorCaller) {
			measureLatency(m, call.commitTwice)
			requireDelayedSyncs(m)
		}),
		"lock-8":      buildThroughputVariants(8, connectionCount),
		"lock-256":    buildThroughputVariants(256, connectionCount),
		"lock-1024":   buildThroughputVariants(1024, connectionCount),
		"clients-256": buildThroughputVariants(256, 256),
		"check-1":     buildLatencyVariants(func(m *measurement, call floorCaller) { measureLatency(m, func() { call(floorRead) }) }),
		"cli": {{"start two minimal Go processes and true", func(m *measurement) {
			spawnPath := filepath.Join(filepath.Dir(getExecutablePath(m.trial)), "spawn")
			measureCommand(m, spawnPath, spawnPath, "true")
		}}},
	}
}

func getExecutablePath(t *trial) string {
	path, err := os.Executable()
	t.requireNoError(err)
	return path
}

// startFloor starts two followers, a leader and a gateway, and returns a function that connects to
// the gateway. flags are passed to the leader and the gateway.
func startFloor(t *trial, coreHost procs.Host, protocol floorProtocol, flags ...string) (dial func() floorConn) {
	startServer := func(host procs.Host, args ...string) (addr string) {
		addr = procs.ReserveAddr(t)
		host.Start(t, append([]string{getExecutablePath(t), "floor", "--listen", addr}, args...)...).WaitForOutput(floorReadyMessage)
		return addr
	}
	startReplica := func(args ...string) string {
		return startServer(coreHost, append(args, "--log", filepath.Join(t.TempDir(), "log"))...)
	}
	flags = append(flags, "--protocol", string(protocol))
	followers := startReplica("follower") + "," + startReplica("follower")
	leader := startReplica(append([]string{"leader", "--upstream", followers}, flags...)...)
	gateway := startServer(procs.Host{}, append([]string{"gateway", "--upstream", leader}, flags...)...)
	return func() floorConn {
		conn, err := protocol.dial(t.ctx, gateway)
		t.requireNoError(err)
		context.AfterFunc(t.ctx, func() { conn.Close() })
		return conn
	}
}

// floorCaller makes one call at a time.
type floorCaller func(floorOperation)

// newFloorCaller returns a caller that checks the sequence number of each reply.
func newFloorCaller(t *trial, callerIndex int, send floorHandler, receiveSequence func() uint64) floorCaller {
	request := make(floorRecord, floorRecordBytes)
	request.setCallerIndex(callerIndex)
	return func(operation floorOperation) {
		request.setOperation(operation)
		request.setSequence(request.getSequence() + 1)
		t.requireNoError(send(request))
		if sequence := receiveSequence(); sequence != request.getSequence() {
			t.Fatalf("the floor's reply has sequence number %d, expected %d", sequence, request.getSequence())
		}
	}
}

// newFloorCallers returns callerCount callers that share conn. A single caller uses conn directly.
func newFloorCallers(t *trial, conn floorConn, callerCount int) (callers []floorCaller) {
	if callerCount == 1 {
		return []floorCaller{newFloorCaller(t, 0, conn.send, func() uint64 {
			reply, err := conn.receive()
			t.requireNoError(err)
			return floorRecord(reply).getSequence()
		})}
	}
	requests, replySequences := newFloorBatcher(), make([]chan uint64, callerCount)
	for i := range replySequences {
		replySequences[i] = make(chan uint64, 1)
		callers = append(callers, newFloorCaller(t, i, requests.put, func() uint64 { return <-replySequences[i] }))
	}
	t.goroutines.Go(func() { t.recordFailure(requests.flushBatches(t.ctx, conn.send)) })
	t.goroutines.Go(func() {
		t.recordFailure(forEachMessage(conn, func(replies floorMessage) error {
			for reply := range splitRecords(replies) {
				replySequences[reply.getCallerIndex()] <- reply.getSequence()
			}
			return nil
		}))
		for _, sequences := range replySequences {
			close(sequences)
		}
	})
	return callers
}

// commitTwice corresponds to a lock and its release.
func (call floorCaller) commitTwice() {
	call(floorCommit)
	call(floorCommit)
}
