package core

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/core/internal/consensus"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

// startOnLoopback runs a core on loopback, named after its directory, and waits until it is ready.
func startOnLoopback(t testing.TB, dir string, peers ...string) *Node {
	t.Helper()
	n, err := Start(t.Context(), Config{Name: filepath.Base(dir), Dir: dir, Listen: "127.0.0.1:0", Raft: "127.0.0.1:0", Peers: peers})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(n.Kill)
	if !consensus.WaitUntil(t.Context(), time.Minute, func() bool { return n.Ready() == nil }) {
		t.Fatal(n.Ready())
	}
	return n
}

func TestCoreRestartsOnRealSocketsAtNewPorts(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	var ids []string
	for range 2 {
		n := startOnLoopback(t, dir)
		conn, err := transport.Endpoint{}.Connect(n.Addr())
		if err != nil {
			t.Fatal(err)
		}
		actual, err := pb.NewCoreClient(conn).CoreMembers(t.Context(), &pb.CoreMembersRequest{})
		if err != nil || len(actual.GetMembers()) != 1 || actual.GetMembers()[0].GetAddress() != n.Addr() {
			t.Fatalf("got %v, %v", actual, err)
		}
		ids = append(ids, actual.GetClusterId()+actual.GetMembers()[0].GetId())
		for _, err := range []error{conn.Close(), n.Close(), n.Close()} {
			if err != nil {
				t.Fatal(err)
			}
		}
	}
	if ids[0] != ids[1] {
		t.Errorf("the identity changed: %v", ids)
	}
}

func TestInvalidConfigFailsWithOneLineErrorAndCreatesNoFiles(t *testing.T) {
	runWithCluster(t, 1, func(t *testing.T, c *cluster) {
		c.certs = t.TempDir()
		c.requireNoError(pki.Init(c.certs, pki.Setup{Cluster: "shop"}))
		for cause, mutate := range map[string]func(*Config){
			"core":                     func(c *Config) { c.Name = "a#b" },
			"pass --data":              func(c *Config) { c.Dir = "" },
			"--peers":                  func(c *Config) { c.Peers = []string{"nowhere"} },
			"--max-ttl":                func(c *Config) { c.MaxTTL = time.Millisecond },
			"--epoch-floor":            func(c *Config) { c.EpochFloor = 1 << 53 },
			"--raft: cannot listen":    func(c *Config) { c.Raft = "10.0.0.1:7401" },
			"without credentials":      func(c *Config) { c.Endpoint.Insecure = false },
			"has role edge":            func(cfg *Config) { cfg.Endpoint = c.newEndpoint("10.0.0.1", auth.Edge) },
			`is for cluster "shop"`:    func(cfg *Config) { cfg.Endpoint, cfg.Cluster = c.newEndpoint("10.0.0.1", auth.Core), "bank" },
			"locked by a running core": func(cfg *Config) { cfg.Dir = c.cores[0].cfg.Dir },
		} {
			dir := filepath.Join(t.TempDir(), "data")
			cfg := Config{Name: "c1", Dir: dir, Listen: "10.0.0.1:8400", Raft: "10.0.0.1:8401", Endpoint: c.newEndpoint("10.0.0.1", "")}
			mutate(&cfg)
			_, err := Start(t.Context(), cfg)
			c.requireErrorContains(err, cause)
			if _, err := os.Stat(dir); err == nil {
				t.Errorf("%s: the directory was created", cause)
			}
		}
	})
}
