package main

import (
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/integration/procs"
)

// mainVariable is the environment variable that makes the test binary run as the example.
const mainVariable = "ROUTER_EXAMPLE_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(mainVariable) != "" {
		main()
		return
	}
	m.Run()
}

// BenchmarkRollingDeploy is TestRollingDeployFailsNoRequestAndMovesEachPartitionOnce on real processes.
func BenchmarkRollingDeploy(b *testing.B) {
	for b.Loop() {
		runRollingDeploy(b)
	}
}

func runRollingDeploy(b *testing.B) {
	executable, err := os.Executable()
	requireNoError(b, err)
	caller, err := edge.Start(b.Context(), edge.Config{Name: "caller", NoLead: true, Logger: slog.New(slog.DiscardHandler)})
	requireNoError(b, err)
	defer caller.Close()
	var processes []*procs.Process
	startProcess := func(revision string) {
		processes = append(processes, procs.Host{Env: []string{mainVariable + "=1"}}.Start(b, executable,
			"-name", fmt.Sprint("i", len(processes)), "-http", procs.ReserveAddr(b), "-join", caller.GossipAddr(), "-revision", revision))
		time.Sleep(time.Second)
	}
	for range instanceCount {
		startProcess("v1")
	}
	requireNoError(b, caller.WaitConverged(b.Context()))
	monitor := newDeployMonitor(b, caller.Client())
	waitForShare := func(index int) {
		procs.WaitUntil(b, "an instance to hold its share", func() error {
			if count := monitor.countPartitions(fmt.Sprint("i", index)); count != partitionCount/instanceCount {
				return fmt.Errorf("i%d holds %d partitions", index, count)
			}
			return nil
		})
	}
	for i := range instanceCount {
		waitForShare(instanceCount - 1 - i)
	}

	monitor.startLoad(caller.Client(), &http.Transport{MaxIdleConnsPerHost: 256})
	for i := range instanceCount {
		startProcess("v2")
		if status := processes[i].Terminate(); status != 0 {
			b.Errorf("i%d exited with status %d: %s", i, status, processes[i].Stderr())
		}
		waitForShare(instanceCount + i)
	}
	time.Sleep(2 * time.Second)
	monitor.checkResults()
	for _, process := range processes {
		process.Kill()
	}
}
