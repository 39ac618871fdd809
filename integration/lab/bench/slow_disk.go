//go:build linux

package main

import (
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/doyen/doyen/integration/procs"
)

const syncDelay = time.Millisecond

// slowDiskHost runs a server under strace, which adds syncDelay to each fsync and fdatasync.
//
// strace stops a new thread at every system call until the thread first makes a traced one. Go
// threads start with sigaltstack and glibc threads with set_robust_list, so tracing those two keeps
// threads that never sync at full speed. --daemonize leaves the server as the direct child.
var slowDiskHost = procs.Host{Prefix: []string{
	"strace", "--daemonize", "--follow-forks", "--seccomp-bpf", "--output", os.DevNull,
	"-e", "trace=fsync,fdatasync,sigaltstack,set_robust_list",
	"-e", fmt.Sprintf("inject=fsync,fdatasync:delay_exit=%d", syncDelay.Microseconds()),
}}

// requireDelayedSyncs fails if a lock and release took less than its two delayed syncs, which means
// that the system persists data by a system call that slowDiskHost does not delay.
func requireDelayedSyncs(m *measurement) {
	if fastest := slices.Min(m.samples); fastest < 2*syncDelay.Seconds() {
		m.Fatalf("a lock and release took %s, expected at least two sync delays of %v", unitSeconds.format(fastest), syncDelay)
	}
}

func measureSingleCallerOnSlowDisk(m *measurement, strategy lockStrategy) {
	measureSingleCaller(m, strategy)
	requireDelayedSyncs(m)
}
