//go:build linux

package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// lockCLI is a system's command for running a program under a lock.
type lockCLI struct {
	// buildArgs returns the command line that precedes the program. The lock's TTL is crashTTL.
	buildArgs func(lockName string) []string
	// countWaiters returns the number of waiters of the locks whose names start with prefix.
	countWaiters func(prefix string) int
}

// lockProcess is a running lockCLI command, whose program prints a line when it starts.
type lockProcess struct {
	*os.Process
	t         *trial
	startTime chan time.Time
}

func (cli lockCLI) startProcess(t *trial, lockName string, program ...string) lockProcess {
	reader, writer, err := os.Pipe()
	t.requireNoError(err)
	defer writer.Close()
	args := append(cli.buildArgs(lockName), program...)
	command := exec.CommandContext(t.ctx, args[0], args[1:]...)
	command.Stdout = writer
	t.requireNoError(command.Start())
	p := lockProcess{command.Process, t, make(chan time.Time, 1)}
	t.goroutines.Go(func() {
		defer reader.Close()
		if _, err := bufio.NewReader(reader).ReadString('\n'); err != nil {
			t.recordFailure(fmt.Errorf("%q did not start its program: %w", args, err))
		}
		p.startTime <- time.Now()
		_ = command.Wait() // Holders are killed.
	})
	return p
}

func (p lockProcess) waitForStart() time.Time {
	startTime := <-p.startTime
	p.t.requireNoError(p.t.ctx.Err())
	return startTime
}

// measureHolderKill records the p99 time from SIGKILL of the command that holds a lock to the start
// of the waiting command's program. Processes start in batches, between the kills. A kill does not
// wait for the previous successor, so a system that takes a TTL costs one TTL in all.
func measureHolderKill(m *measurement, cli lockCLI) {
	const batchSize, killInterval = 25, 30 * time.Millisecond
	// A holder's program reads this FIFO, so it ends with the trial even if it outlives its parent.
	fifoPath := filepath.Join(m.TempDir(), "fifo")
	m.requireNoError(unix.Mkfifo(fifoPath, 0o600))
	fifo, err := os.OpenFile(fifoPath, os.O_RDWR, 0)
	m.requireNoError(err)
	defer fifo.Close()

	killCount := m.scaleCount(200)
	holders, successors, killTimes := make([]lockProcess, killCount), make([]lockProcess, killCount), make([]time.Time, killCount)
	for first := 0; first < killCount; first += batchSize {
		prefix, count := newUniqueName()+"-", min(batchSize, killCount-first)
		m.runParallel(count, 4, func(i int) {
			lockName := fmt.Sprint(prefix, i)
			holders[first+i] = cli.startProcess(m.trial, lockName, "sh", "-c", `exec <"$0"; echo; exec cat`, fifoPath)
			holders[first+i].waitForStart()
			successors[first+i] = cli.startProcess(m.trial, lockName, "echo")
		})
		m.waitUntil("every successor to be queued", func() error {
			if waiterCount := cli.countWaiters(prefix); waiterCount != count {
				return fmt.Errorf("the locks have %d waiters, expected %d", waiterCount, count)
			}
			return nil
		})
		for i := first; i < first+count; i++ {
			m.sleep(killInterval)
			killTimes[i] = time.Now()
			m.requireNoError(holders[i].Kill())
		}
		m.sleep(250 * time.Millisecond) // The next batch must not delay a slow successor.
	}
	delays := make([]float64, killCount)
	for i, successor := range successors {
		if delays[i] = successor.waitForStart().Sub(killTimes[i]).Seconds(); delays[i] < 0 {
			m.Fatal("a successor started before its holder was killed")
		}
	}
	m.recordSample(computeQuantile(delays, 0.99))
	m.remark = fmt.Sprintf("%d kills, from %s to %s; the median is %s", killCount,
		unitSeconds.format(slices.Min(delays)), unitSeconds.format(slices.Max(delays)), unitSeconds.format(computeMedian(delays)))
}
