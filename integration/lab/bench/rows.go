//go:build linux

package main

import (
	"slices"
	"time"

	"github.com/doyen/doyen/proto/limits"
)

// environment is a bit mask of the server configurations that a workload runs on.
type environment int

const (
	envMachine environment = 1 << iota // no servers
	envDoyen
	envDoyenTLS
	envDoyenSlowDisk
	envEtcd
	envEtcdSlowDisk
	envZooKeeper
	envZooKeeperSlowDisk
	envFloor
	envFloorSlowDisk

	envDoyenAndEtcd = envDoyen | envEtcd
	envAllSystems   = envDoyenAndEtcd | envZooKeeper
	envPeers        = envEtcd | envEtcdSlowDisk | envZooKeeper | envZooKeeperSlowDisk
	envFloors       = envFloor | envFloorSlowDisk
)

// workload is a named measurement.
type workload struct {
	name         string
	unit         unit
	environments environment
}

// workloads is in execution order: elections are counted after the load, and leaders are killed last.
var workloads = []workload{
	{"hash", unitSeconds, envMachine},
	{"idle", unitCPUs, envDoyenAndEtcd},
	{"lock-1", unitSeconds, envAllSystems | envFloor},
	{"lock-1-slow", unitSeconds, envDoyenSlowDisk | envEtcdSlowDisk | envZooKeeperSlowDisk | envFloorSlowDisk},
	{"embedded", unitSeconds, envDoyen},
	{"lock-8", unitPerSecond, envAllSystems | envFloor},
	{"lock-256", unitPerSecond, envAllSystems | envFloor},
	{"tls", unitPerSecond, envDoyenTLS},
	{"lock-1024", unitPerSecond, envAllSystems | envFloor},
	{"clients-256", unitPerSecond, envAllSystems | envFloor},
	{"unary", unitPerSecond, envDoyen},
	{"contended", unitPerSecond, envAllSystems},
	{"check-1", unitSeconds, envDoyenAndEtcd | envFloor},
	{"check-1-slow", unitSeconds, envDoyenSlowDisk | envEtcdSlowDisk},
	{"check", unitPerSecond, envDoyenAndEtcd},
	{"http", unitPerSecond, envDoyenAndEtcd},
	{"cli", unitSeconds, envDoyenAndEtcd | envFloor},
	{"locate", unitSeconds, envDoyenAndEtcd},
	{"locate-allocs", unitCount, envDoyen},
	{"watchers", unitSeconds, envDoyenAndEtcd},
	{"handoff", unitSeconds, envDoyen},
	{"kill", unitSeconds, envDoyenAndEtcd},
	{"takeover", unitSeconds, envAllSystems},
	{"failover", unitSeconds, envDoyen},
	{"sessions", unitCPUs, envDoyenAndEtcd},
	{"elections", unitCount, envAllSystems},
	{"pause", unitSeconds, envAllSystems},
}

func findWorkload(name string) workload {
	return workloads[slices.IndexFunc(workloads, func(w workload) bool { return w.name == name })]
}

// baseline is a ratio's denominator: the best result of workload among systems, or the constant field.
type baseline struct {
	label    string
	workload string // defaults to the row's name
	systems  []string
	constant float64
}

var (
	bestPeerBaseline = baseline{label: "the better peer", systems: []string{etcdName, zooKeeperName}}
	etcdBaseline     = baseline{label: "etcd", systems: []string{etcdName}}
	zeroBaseline     = baseline{label: "none"}
)

func newDoyenBaseline(label, workloadName string) baseline {
	return baseline{label: label, workload: workloadName, systems: []string{doyenName}}
}

// row defines one line of the summary table. name is the name of Doyen's workload.
type row struct {
	name, title string
	baseline    baseline
	// targetRatio is the minimum ratio for a rate, and the maximum for a cost.
	targetRatio float64
	// prerequisites names the workloads that must run first.
	prerequisites []string
}

// crashTTL is every system's TTL in the workloads that depend on expiry.
const crashTTL = limits.DefaultTTL

const failoverBound = crashTTL + 250*time.Millisecond

var rows = []row{
	{name: "lock-1", title: "Lock and release, one caller", baseline: bestPeerBaseline, targetRatio: 0.5},
	{name: "lock-1-slow", title: "Lock and release, one caller, 1 ms added to each sync", baseline: bestPeerBaseline, targetRatio: 1 / 1.5},
	{name: "embedded", title: "Lock and release, one caller in an embedded edge", baseline: baseline{label: "the better peer", workload: "lock-1", systems: bestPeerBaseline.systems}, targetRatio: 0.5},
	{name: "lock-8", title: "Lock and release, 8 callers", baseline: bestPeerBaseline, targetRatio: 3},
	{name: "lock-256", title: "Lock and release, 256 callers", baseline: bestPeerBaseline, targetRatio: 7},
	{name: "lock-1024", title: "Lock and release, 1,024 callers", baseline: bestPeerBaseline, targetRatio: 10},
	{name: "clients-256", title: "Lock and release, 256 callers with a client each", baseline: bestPeerBaseline, targetRatio: 6},
	{name: "unary", title: "Lock and release, 256 callers on unary gRPC", baseline: baseline{label: "etcd", workload: "lock-256", systems: []string{etcdName}}, targetRatio: 2},
	{name: "contended", title: "Hand-offs of one lock among 16 sessions", baseline: etcdBaseline, targetRatio: 3},
	{name: "check-1", title: "Check, or a linearizable get, one caller", baseline: etcdBaseline, targetRatio: 1},
	{name: "check-1-slow", title: "Check, one caller, 1 ms added to each sync", baseline: newDoyenBaseline("no delay", "check-1"), targetRatio: 1.2},
	{name: "check", title: "Check, or a linearizable get, 256 callers", baseline: etcdBaseline, targetRatio: 3},
	{name: "locate", title: "Locate, or a local get", baseline: newDoyenBaseline("the bare hash", "hash"), targetRatio: 3},
	{name: "locate-allocs", title: "Allocations in Locate", baseline: zeroBaseline, targetRatio: 1},
	{name: "pause", title: "Pause in grants after SIGKILL of the leader", baseline: etcdBaseline, targetRatio: 0.5},
	{name: "elections", title: "Elections while healthy and saturated", baseline: zeroBaseline, targetRatio: 1, prerequisites: []string{"lock-1024"}},
	{name: "kill", title: "SIGKILL of a holder to its successor's start, p99", baseline: baseline{label: "50 ms", constant: 0.05}, targetRatio: 1},
	{name: "takeover", title: "Takeover after a holder's crash, 5 s TTL", baseline: etcdBaseline, targetRatio: 1},
	{name: "watchers", title: "An owner change seen by 1,000 watchers, p99", baseline: etcdBaseline, targetRatio: 0.5},
	{name: "idle", title: "Three idle members' CPU", baseline: baseline{label: "1% of a CPU", constant: 0.01}, targetRatio: 1},
	{name: "sessions", title: "Three members' CPU for 10,000 sessions, 5 s TTL", baseline: etcdBaseline, targetRatio: 0.5},
	{name: "http", title: "Lock and release over HTTP, 64 callers", baseline: etcdBaseline, targetRatio: 1},
	{name: "cli", title: "A command under a lock, from the shell", baseline: etcdBaseline, targetRatio: 1 / 1.5},
	{name: "tls", title: "Lock and release with TLS, 256 callers", baseline: newDoyenBaseline("plaintext", "lock-256"), targetRatio: 0.8},
	{name: "handoff", title: "From a partition's release to its next handler", baseline: newDoyenBaseline("one lock and release", "lock-1"), targetRatio: 1},
	{name: "failover", title: "Slowest failover of a crashed worker's partitions", baseline: baseline{label: "the TTL plus 250 ms", constant: failoverBound.Seconds()}, targetRatio: 1},
}

func listRowNames() (names []string) {
	for _, r := range rows {
		names = append(names, r.name)
	}
	return names
}

// getPeerWorkload returns the workload whose values fill the etcd and ZooKeeper columns.
func (r row) getPeerWorkload() string {
	if r.baseline.workload != "" && !slices.Contains(r.baseline.systems, doyenName) {
		return r.baseline.workload
	}
	return r.name
}

// listWorkloads returns the names of the workloads that must run in env to compute rows.
func listWorkloads(rows []row, env environment) (required []string) {
	isPeer := env&envPeers != 0
	for _, w := range workloads {
		if w.environments&env != 0 && slices.ContainsFunc(rows, func(r row) bool {
			if env&envFloors != 0 {
				return r.name == w.name
			}
			isDoyenBaseline := r.baseline.workload == w.name && r.getPeerWorkload() != w.name
			return slices.Contains(r.prerequisites, w.name) || isPeer && r.getPeerWorkload() == w.name || !isPeer && (r.name == w.name || isDoyenBaseline)
		}) {
			required = append(required, w.name)
		}
	}
	return required
}
