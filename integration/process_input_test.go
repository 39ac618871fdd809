package integration

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

// invalidCommand is a space-separated command line, with its expected exit code and error
// text.
type invalidCommand struct {
	line  string
	code  int
	cause string
}

func (r invalidCommand) assertRejected(t *testing.T, actual procs.Result) {
	t.Helper()
	if actual.Code != r.code || actual.Stdout != "" || strings.Count(actual.Stderr, "\n") != 1 || !strings.Contains(actual.Stderr, r.cause) {
		t.Errorf("%s: got %+v; expected code %d and one line with %q", r.line, actual, r.code, r.cause)
	}
}

func TestProcessesRefuseBadInputAndChangeNothing(t *testing.T) {
	t.Parallel()
	c := procs.Start(t, procs.Options{Cores: 1, Edges: 1})
	core, edge, cli := c.Cores[0], c.Edges[0], c.CLI()
	procs.WaitForBalance(t, 4, cli.StartWorker("orders", "w1", "--partitions", "4"))
	before := cli.MustRun("owners", "orders", "--json")
	dir, unusedAddr := filepath.Join(t.TempDir(), "data"), procs.ReserveAddr(t)

	for _, r := range []invalidCommand{
		{"lock a#b -- echo ran", 2, "'#'"},
		{"lock " + strings.Repeat("x", 257) + " -- echo ran", 2, "256"},
		{"lock a --ttl 0 -- echo ran", 2, "at least 1s"},
		{"lock a --ttl soon -- echo ran", 2, "--ttl"},
		{"lock a --ttl 2m -- echo ran", 2, "--max-ttl"},
		{"lock a --wait=-1s -- echo ran", 2, "--wait"},
		{"lock a", 2, "doyen lock --help"},
		{"lock a -- no-such-program", 127, "no-such-program"},
		{"once a -- echo echo ran", 2, "before --"},
		{"lock a --gateway nowhere -- echo ran", 2, "HOST:PORT"},
		{"work orders --partitions 8", 1, "is 4, not 8"},
		{"work fresh", 1, "partition"},
		{"work fresh --partitions 0", 2, "--partitions"},
		{"work fresh --partitions 100001", 2, "100000"},
		{"work fresh --partitions 1 --ttl 0", 2, "at least 1s"},
		{"work fresh --partitions 1 --weight 0", 2, "weight"},
		{"work fresh --partitions 1 --weight=-1", 2, "weight"},
		{"work fresh --partitions 1 --weight NaN", 2, "weight"},
		{"work fresh --partitions 1 --weight Inf", 2, "weight"},
		{"work fresh --partitions 1 --mode loose", 2, "fenced or tolerant"},
		{"work fresh --partitions 1 --quorum 2", 2, "tolerant"},
		{"work fresh --partitions 1 -- no-such-program", 127, "no-such-program"},
		{"checkpoint get", 2, "doyen work"},
		{"lead --gateway " + edge.Addr + "," + unusedAddr + " -- echo ran", 2, "one edge"},
		{"lock a --gateway " + unusedAddr + " -- echo ran", 69, unusedAddr},
		{"once a b --gateway " + unusedAddr + " -- echo ran", 69, unusedAddr},
		{"work orders --gateway " + unusedAddr, 69, unusedAddr},
		{"lead --gateway " + unusedAddr + " -- echo ran", 69, unusedAddr},
		{"dev --data " + dir + " --listen " + edge.Addr, 1, "in use"},
	} {
		r.assertRejected(t, cli.Run(strings.Fields(r.line)...))
	}

	// A later flag overrides an earlier one.
	valid := map[string][]string{
		"doyen-core": {"--name", "c1", "--data", dir, "--listen", "127.0.0.1:0", "--raft", "127.0.0.1:0"},
		"doyen-edge": {"--listen", "127.0.0.1:0", "--gossip", "127.0.0.1:0"},
	}
	for _, r := range []invalidCommand{
		{"doyen-core --listen " + core.Addr, 1, "in use"},
		{"doyen-core --raft " + core.Raft, 1, "in use"},
		{"doyen-core --metrics " + core.Metrics, 1, "in use"},
		{"doyen-core --data " + core.Dir, 1, core.Dir},
		{"doyen-core --listen 0.0.0.0:0", 1, "--insecure"},
		{"doyen-core --metrics 0.0.0.0:0", 1, "--insecure"},
		{"doyen-core --peers nowhere", 1, "HOST:PORT"},
		{"doyen-core --name a#b", 1, "'#'"},
		{"doyen-core --max-ttl 0", 2, "--max-ttl"},
		{"doyen-core --pprof", 2, "--metrics"},
		{"doyen-core --log-format xml", 2, "json"},
		{"doyen-edge --listen " + edge.Addr, 1, "in use"},
		{"doyen-edge --gossip " + edge.Gossip, 1, "in use"},
		{"doyen-edge --http " + edge.HTTP, 1, "in use"},
		{"doyen-edge --join nowhere", 1, "HOST:PORT"},
		{"doyen-edge --profile moon", 2, "wan"},
		{"doyen-edge --pprof", 2, "--metrics"},
		{"doyen-edge --unheard-of", 2, "--help"},
	} {
		args := strings.Fields(r.line)
		r.assertRejected(t, procs.Host{}.Run(t, slices.Concat([]string{procs.GetBinaryPath(t, args[0])}, valid[args[0]], args[1:])...))
	}

	if _, err := os.Stat(dir); !os.IsNotExist(err) {
		t.Errorf("a refused start made its data directory: %v", err)
	}
	if after, groups := cli.MustRun("owners", "orders", "--json"), cli.MustRun("groups"); after != before || strings.Contains(groups, "fresh") {
		t.Errorf("bad input changed the owners from %s to %s, or made a group:\n%s", before, after, groups)
	}

	core.Kill()
	withoutCore := invalidCommand{"lock a --timeout 300ms --wait 10ms -- echo ran", 69, "doyen status"}
	withoutCore.assertRejected(t, cli.Run(strings.Fields(withoutCore.line)...))
}
