package procs

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/doyen/doyen/proto/auth"
)

// CLI runs the doyen command.
type CLI struct {
	T        testing.TB
	Host     Host
	Gateways string // DOYEN_GATEWAY
	Certs    string // DOYEN_CERTS
	// BinaryDirectory has the same meaning as Options.BinaryDirectory.
	BinaryDirectory string
}

// CLI returns NewCLI for all running edges.
func (c *Cluster) CLI() CLI { return c.NewCLI(filterRunning(c.Edges)...) }

// NewCLI returns a CLI with the admin role that connects to edges, and runs on the host of
// edges[0].
func (c *Cluster) NewCLI(edges ...*Server) CLI {
	cli := CLI{T: c.T, Gateways: JoinAddrs(edges...), Certs: c.GetCertsDirectory(auth.Admin), BinaryDirectory: c.options.BinaryDirectory}
	if len(edges) > 0 {
		cli.Host = edges[0].Host
	}
	return cli
}

// WithHost returns a copy of c that runs commands on host.
func (c CLI) WithHost(host Host) CLI {
	c.Host = host
	return c
}

func (c CLI) buildHost() Host {
	host := c.Host
	host.Env = append([]string{"DOYEN_GATEWAY=" + c.Gateways, "DOYEN_CERTS=" + c.Certs}, host.Env...)
	return host
}

// Start runs a command in the background.
func (c CLI) Start(args ...string) *Process {
	c.T.Helper()
	return c.buildHost().Start(c.T, append([]string{findBinary(c.T, c.BinaryDirectory, "doyen")}, args...)...)
}

// Run runs a command and waits for it to exit.
func (c CLI) Run(args ...string) Result {
	c.T.Helper()
	return c.buildHost().Run(c.T, append([]string{findBinary(c.T, c.BinaryDirectory, "doyen")}, args...)...)
}

// MustRun returns the command's stdout, and fails the test on a non-zero exit code.
func (c CLI) MustRun(args ...string) string {
	c.T.Helper()
	result := c.Run(args...)
	if result.Code != 0 {
		c.T.Fatalf("doyen %q: %+v", args, result)
	}
	return result.Stdout
}

// RunJSON runs a command with --json and decodes its stdout into target.
func (c CLI) RunJSON(target any, args ...string) error {
	c.T.Helper()
	result := c.Run(append(slices.Clone(args), "--json")...)
	if result.Code != 0 {
		return fmt.Errorf("doyen %q: %+v", args, result)
	}
	return json.Unmarshal([]byte(result.Stdout), target)
}

// Worker is a `doyen work` process with no command, which prints its events as JSON lines.
type Worker struct {
	*Process
	Name string
}

// StartWorker starts `doyen work` in group with the given worker name and flags.
func (c CLI) StartWorker(group, name string, flags ...string) *Worker {
	c.T.Helper()
	return &Worker{c.Start(append([]string{"work", group, "--name", name}, flags...)...), name}
}

// Event is a line of a worker's output.
type Event struct {
	Event     string // acquired, released, lost or merged
	Partition int
	Epoch     uint64
	Time      time.Time
	Other     string
	Kept      bool
	Overlap   string
}

// ListEvents parses the worker's stdout.
func (w *Worker) ListEvents() (events []Event) {
	w.t.Helper()
	for line := range strings.Lines(w.Stdout()) {
		if !strings.HasSuffix(line, "\n") {
			break // The last line is incomplete.
		}
		var event Event
		if err := json.Unmarshal([]byte(line), &event); err != nil {
			w.t.Fatalf("%s printed %q: %v", w.Name, line, err)
		}
		events = append(events, event)
	}
	return events
}

// ListHeld returns, by partition, each "acquired" event with no later "released" or "lost"
// event.
func (w *Worker) ListHeld() map[int]Event {
	w.t.Helper()
	held := make(map[int]Event)
	for _, event := range w.ListEvents() {
		switch event.Event {
		case "acquired":
			held[event.Partition] = event
		case "released", "lost":
			delete(held, event.Partition)
		}
	}
	return held
}

// WaitForBalance waits until each of partitionCount partitions has exactly one holder among
// workers, and the workers' partition counts differ by at most one. It returns the "acquired"
// events by partition.
func WaitForBalance(t testing.TB, partitionCount int, workers ...*Worker) (acquired map[int]Event) {
	t.Helper()
	WaitUntil(t, "a balanced assignment", func() error {
		acquired = make(map[int]Event)
		var partitionCounts []int
		for _, w := range workers {
			if !w.IsRunning() {
				t.Fatalf("%s exited with %d", w.Name, w.Wait())
			}
			held := w.ListHeld()
			partitionCounts = append(partitionCounts, len(held))
			for partition, event := range held {
				if _, isDuplicate := acquired[partition]; isDuplicate {
					return fmt.Errorf("partition %d has two holders", partition)
				}
				acquired[partition] = event
			}
		}
		if len(acquired) != partitionCount || slices.Max(partitionCounts)-slices.Min(partitionCounts) > 1 {
			return fmt.Errorf("%d partitions are distributed as %v", partitionCount, partitionCounts)
		}
		return nil
	})
	return acquired
}
