package edge

import (
	"os"
	"time"

	"github.com/prometheus/procfs"

	"github.com/doyen/doyen/proto/transport"
)

// selectBusyTimeReader returns nil for a simulated host, whose clock is unrelated to the process's CPU time.
func selectBusyTimeReader(host transport.Host) func() time.Duration {
	if _, isSystem := host.(transport.System); isSystem {
		return readBusyTime
	}
	return nil
}

// readBusyTime returns the time that the process's threads have run or waited in the kernel's run queue.
// The wait reveals CPUs that other processes have filled. Only Linux reports it; the result is 0 elsewhere.
func readBusyTime() (total time.Duration) {
	threads, _ := procfs.AllThreads(os.Getpid())
	for _, thread := range threads {
		stat, _ := thread.Schedstat() // the thread may have exited
		total += time.Duration(stat.RunningNanoseconds + stat.WaitingNanoseconds)
	}
	return total
}
