//go:build linux

package main

import (
	"fmt"
	"os"
	"runtime"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/keyhash"
)

// describeMachine summarizes the hardware. It creates s.Data and rejects a tmpfs directory.
func describeMachine(s *settings) (string, error) {
	if err := os.MkdirAll(s.Data, 0o755); err != nil {
		return "", err
	}
	var filesystem unix.Statfs_t
	if err := unix.Statfs(s.Data, &filesystem); err != nil {
		return "", err
	}
	if filesystem.Type == unix.TMPFS_MAGIC {
		return "", fmt.Errorf("%s is on tmpfs, where fsync is a no-op; set --data to a directory on a disk", s.Data)
	}
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return "", err
	}
	processors, err := proc.CPUInfo()
	if err != nil {
		return "", err
	}
	memory, err := proc.Meminfo()
	if err != nil {
		return "", err
	}
	load, err := proc.LoadAvg()
	if err != nil {
		return "", err
	}
	var uname unix.Utsname
	if err := unix.Uname(&uname); err != nil {
		return "", err
	}
	description := fmt.Sprintf("%d CPUs (%s), %s, Linux %s, %s; load average %.2f at the start. Servers and load share the machine.",
		runtime.NumCPU(), processors[0].ModelName, unitBytes.format(float64(*memory.MemTotalBytes)),
		unix.ByteSliceToString(uname.Release[:]), runtime.Version(), load.Load1)
	if s.Shrink > 1 {
		description += fmt.Sprintf(" **Sizes are divided by %d.**", s.Shrink)
	}
	return description, nil
}

func buildMachineWorkloads() workloadSet {
	return workloadSet{
		"hash": {{"xxhash64 modulo the partitions", func(m *measurement) {
			measurePerKey(m, func(key string) int { return keyhash.FindPartition(key, routingPartitionCount) })
		}}},
	}
}

// resourceUsage is a process's CPU time and I/O, either cumulative or per second.
type resourceUsage struct {
	cpuSeconds float64
	ioBytes    float64 // bytes read and written; includes files and TCP, excludes UDP
}

func openProc(t *trial, p *procs.Process) procfs.Proc {
	proc, err := procfs.NewProc(p.PID())
	t.requireNoError(err)
	return proc
}

func readUsage(t *trial, p *procs.Process) resourceUsage {
	// The process's CPU clock counts nanoseconds. /proc/PID/stat counts 10 ms ticks, which is too
	// coarse for an idle server. The clock ID is that of clock_getcpuclockid(3).
	var cpuTime unix.Timespec
	t.requireNoError(unix.ClockGettime(int32(^p.PID()<<3|2), &cpuTime))
	io, err := openProc(t, p).IO()
	t.requireNoError(err)
	return resourceUsage{time.Duration(cpuTime.Nano()).Seconds(), float64(io.RChar + io.WChar)}
}

// measureUsageRates returns each process's usage per second over window.
func measureUsageRates(t *trial, window time.Duration, processes ...*procs.Process) (rates []resourceUsage) {
	for _, p := range processes {
		rates = append(rates, readUsage(t, p))
	}
	elapsedSeconds := measureSeconds(func() { t.sleep(window) })
	for i, p := range processes {
		before, after := rates[i], readUsage(t, p)
		rates[i] = resourceUsage{(after.cpuSeconds - before.cpuSeconds) / elapsedSeconds, (after.ioBytes - before.ioBytes) / elapsedSeconds}
	}
	return rates
}

func sumCPU(rates []resourceUsage) (total float64) {
	for _, rate := range rates {
		total += rate.cpuSeconds
	}
	return total
}

// readMemory returns the current and peak RSS of p in bytes.
func readMemory(t *trial, p *procs.Process) (current, peak float64) {
	status, err := openProc(t, p).NewStatus()
	t.requireNoError(err)
	return float64(status.VmRSS), float64(status.VmHWM)
}

// readLoopbackBytes returns the system-wide bytes sent on loopback, including packet headers.
func readLoopbackBytes(t *trial) float64 {
	self, err := procfs.Self()
	t.requireNoError(err)
	devices, err := self.NetDev()
	t.requireNoError(err)
	return float64(devices["lo"].TxBytes)
}
