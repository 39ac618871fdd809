//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"time"

	"github.com/doyen/doyen/integration/procs"
)

// compareCommand benchmarks Doyen against etcd and ZooKeeper.
type compareCommand struct {
	Settings  settings      `embed:""`
	Rows      []string      `help:"Run only these rows: ${rows}."`
	Systems   []string      `help:"Run only these systems: doyen, etcd, zookeeper, floor."`
	Rounds    int           `default:"3" help:"Rounds of each row. The median counts."`
	WarmUp    time.Duration `default:"90s" help:"The longest that ZooKeeper runs under load before it is measured. It stops once its rate is steady."`
	Chart     string        `type:"path" placeholder:"FILE" help:"Write an SVG chart here."`
	Profile   string        `type:"path" placeholder:"DIR" help:"Write CPU profiles of the core leader, the gateway and this program here, for each of Doyen's rows of load."`
	Tools     string        `default:".tools" type:"path" help:"Where etcd and etcdctl are."`
	ZooKeeper string        `name:"zookeeper" default:"/usr/share/java/zookeeper.jar" help:"ZooKeeper's class path, as Debian's package has it."`
}

const doyenName, etcdName, zooKeeperName, floorName = "doyen", "etcd", "zookeeper", "floor"

// variant is one implementation of a workload on one system: a "Recipe" in the report.
type variant struct {
	name string
	run  func(*measurement)
}

// workloadSet maps each workload name to a running system's variants.
type workloadSet map[string][]variant

// measurement is the trial of one variant, with the samples that it records.
type measurement struct {
	*trial
	command  *compareCommand
	workload string
	samples  []float64
	remark   string
	// startObserver, if non-nil, starts a task that runs concurrently with the rounds.
	startObserver func(m *measurement, duration time.Duration) (stop func())
}

// recordSample appends one sample. A workload that lasts a whole TTL calls recordSample once, with
// an aggregate over concurrent sessions, instead of calling runRounds.
func (m *measurement) recordSample(sample float64) { m.samples = append(m.samples, sample) }

func (m *measurement) runRounds(runRound func() float64) {
	if m.startObserver != nil {
		defer m.startObserver(m, time.Duration(m.command.Rounds)*m.Duration)()
	}
	for range m.command.Rounds {
		m.recordSample(runRound())
	}
}

// result holds the samples or the error of one variant.
type result struct {
	system, workload, variant string
	samples                   []float64
	remark                    string
	err                       error
}

// Run is called by kong.
func (c *compareCommand) Run(ctx context.Context) error {
	if c.Rounds < 1 {
		return errors.New("--rounds must be positive")
	}
	selectedRows, err := selectNames("row", c.Rows, listRowNames())
	if err != nil {
		return err
	}
	systems, err := selectNames("system", c.Systems, []string{doyenName, etcdName, zooKeeperName, floorName})
	if err != nil {
		return err
	}
	machineDescription, err := describeMachine(&c.Settings)
	if err != nil {
		return err
	}
	// All clients run in this process, which has a small heap. At the default GOGC, garbage
	// collection would use a fifth of their CPU time, which the servers share.
	debug.SetGCPercent(400)
	r := report{rows: slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return !slices.Contains(selectedRows, r.name) })}
	runSystem := func(system string, workloadNames []string, startSystem func(*trial) workloadSet) {
		if slices.Contains(systems, system) && len(workloadNames) > 0 {
			r.results = append(r.results, c.measureSystem(ctx, system, workloadNames, startSystem)...)
		}
	}
	runSystem(doyenName, listWorkloads(r.rows, envMachine), func(*trial) workloadSet { return buildMachineWorkloads() })
	runSystem(doyenName, listWorkloads(r.rows, envDoyenTLS), func(t *trial) workloadSet { return startDoyen(t, procs.Host{}, true).buildWorkloads(t) })
	for _, disk := range []struct {
		remark                        string
		host                          procs.Host
		doyen, floor, etcd, zooKeeper environment
	}{
		{"", procs.Host{}, envDoyen, envFloor, envEtcd, envZooKeeper},
		{" with delayed syncs", slowDiskHost, envDoyenSlowDisk, envFloorSlowDisk, envEtcdSlowDisk, envZooKeeperSlowDisk},
	} {
		runSystem(doyenName, listWorkloads(r.rows, disk.doyen), func(t *trial) workloadSet { return startDoyen(t, disk.host, false).buildWorkloads(t) })
		runSystem(floorName, listWorkloads(r.rows, disk.floor), func(*trial) workloadSet { return buildFloorWorkloads(disk.host) })
		runSystem(etcdName, listWorkloads(r.rows, disk.etcd), func(t *trial) workloadSet {
			e := startEtcd(t, disk.host, c.Tools)
			r.peerVersions = append(r.peerVersions, "etcd "+e.waitForStatus(t, 0).Version+disk.remark)
			return e.buildWorkloads(t)
		})
		runSystem(zooKeeperName, listWorkloads(r.rows, disk.zooKeeper), func(t *trial) workloadSet {
			z := startZooKeeper(t, disk.host, c.ZooKeeper)
			r.peerVersions = append(r.peerVersions, fmt.Sprintf("ZooKeeper %s%s, %s", z.waitForStatus(t, 0).version, disk.remark, z.warmUp(t, c.WarmUp)))
			return z.buildWorkloads(t)
		})
	}

	fmt.Printf("%s\n\nMedians of %d rounds of %v, with the lowest and highest round in parentheses.\n\n", machineDescription, c.Rounds, c.Settings.Duration)
	r.writeMarkdown(os.Stdout)
	if c.Chart != "" {
		if err := os.WriteFile(c.Chart, []byte(renderChart(r.buildLines())), 0o644); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(r.results, func(r result) bool { return r.err != nil }) {
		return errMeasurementFailed
	}
	return nil
}

// measureSystem starts a system, runs every variant of workloadNames, and stops the system.
func (c *compareCommand) measureSystem(ctx context.Context, system string, workloadNames []string, startSystem func(*trial) workloadSet) (results []result) {
	timeout := 2*time.Minute + 2*time.Duration(c.Rounds)*c.Settings.Duration
	err := runTrial(ctx, &c.Settings, 24*time.Hour, func(t *trial) {
		variants := startSystem(t)
		for _, workloadName := range workloadNames {
			if len(variants[workloadName]) == 0 {
				t.Fatalf("no variant is defined for workload %s", workloadName)
			}
			for _, v := range variants[workloadName] {
				runtime.GC()
				m := &measurement{command: c, workload: workloadName}
				err := runTrial(t.ctx, &c.Settings, timeout, func(t *trial) {
					m.trial = t
					v.run(m)
				})
				slog.Info("measured", "system", system, "work", workloadName, "recipe", v.name, "figures", fmt.Sprintf("%.4g", m.samples), "error", err)
				results = append(results, result{system, workloadName, v.name, m.samples, m.remark, err})
			}
		}
	})
	if err != nil {
		for _, workloadName := range workloadNames {
			results = append(results, result{system: system, workload: workloadName, variant: "running the servers", err: err})
		}
	}
	return results
}
