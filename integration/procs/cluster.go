package procs

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/proto/auth"
)

// Options describe a cluster. Cores are named c1, c2… and edges e1, e2…
type Options struct {
	Cores, Edges int
	// TLS issues credentials to every process. Without it, servers on a non-loopback address get
	// --insecure.
	TLS                  bool
	CoreFlags, EdgeFlags []string
	// SelectHost returns the host of the named server. If nil, all servers run on loopback.
	SelectHost func(name string) Host
	// ProxyCore, if non-nil, returns the address of a proxy for a core's --listen address. The core
	// advertises it, so all calls of edges and other cores use it. Raft traffic does not.
	ProxyCore func(addr string) string
	// BinaryDirectory holds another release's binaries, which are used for the servers, the certificates
	// and the CLI. If it is empty, the binaries are built from this source tree.
	BinaryDirectory string
}

// Server is a core or an edge. Its addresses and data survive Restart.
type Server struct {
	*Process
	Name          string
	Host          Host
	Addr, Metrics string // --listen and --metrics
	Raft, Dir     string // cores only
	Gossip, HTTP  string // edges only

	proxyAddr string // from Options.ProxyCore
}

// Cluster is a set of real servers.
type Cluster struct {
	T            testing.TB
	Cores, Edges []*Server

	options Options
	certs   string
}

// Start starts a cluster and waits until it is ready. Edges start in order, so Edges[0] is the
// gossip leader.
func Start(t testing.TB, options Options) *Cluster {
	t.Helper()
	c := &Cluster{T: t, options: options}
	if options.TLS {
		c.certs = filepath.Join(t.TempDir(), "certs")
		if options.BinaryDirectory == "" {
			requireNoError(t, pki.Init(c.certs, pki.Setup{}))
		} else {
			c.NewCLI().MustRun("certs", "init", c.certs)
		}
	}
	for range options.Cores {
		s := c.allocateServer(fmt.Sprint("c", len(c.Cores)+1))
		s.Raft, s.Dir = c.reserveAddress(s), filepath.Join(t.TempDir(), s.Name)
		if options.ProxyCore != nil {
			s.proxyAddr = options.ProxyCore(s.Addr)
		}
		c.Cores = append(c.Cores, s)
	}
	for _, s := range c.Cores {
		coreFlags := []string{"--data", s.Dir, "--raft", s.Raft, "--peers", JoinAddrs(c.Cores...)}
		if s.proxyAddr != "" {
			coreFlags = append(coreFlags, "--advertise-listen", s.proxyAddr)
		}
		c.startServer(s, auth.Core, coreFlags, options.CoreFlags)
	}
	for range options.Edges {
		c.AddEdge()
	}
	c.WaitUntilReady()
	return c
}

// GetCertsDirectory returns the credentials directory of role, or "" without TLS. Its parent
// is the root directory for `doyen certs`.
func (c *Cluster) GetCertsDirectory(role auth.Role) string {
	if c.certs == "" {
		return ""
	}
	return filepath.Join(c.certs, string(role))
}

// AddEdge starts one more edge, and waits until its status is "up". It also adds the edge to
// the other edges' --join flags, which apply at their next restart.
func (c *Cluster) AddEdge(flags ...string) *Server {
	c.T.Helper()
	s := c.allocateServer(fmt.Sprint("e", len(c.Edges)+1))
	s.Gossip, s.HTTP = c.reserveAddress(s), c.reserveAddress(s)
	edgeFlags := []string{"--gossip", s.Gossip, "--http", s.HTTP, "--core", JoinAddrs(c.Cores...)}
	for _, existing := range c.Edges {
		edgeFlags = append(edgeFlags, "--join", existing.Gossip)
		existing.Args = append(existing.Args, "--join", s.Gossip)
	}
	c.startServer(s, auth.Edge, edgeFlags, c.options.EdgeFlags, flags)
	c.Edges = append(c.Edges, s)
	type member struct{ Name, Status string }
	WaitUntil(c.T, s.Name+" to be admitted", func() error {
		c.requireRunning(s)
		var members []member
		if err := c.NewCLI(s).RunJSON(&members, "members"); err != nil || slices.Contains(members, member{s.Name, "up"}) {
			return err
		}
		return fmt.Errorf("the members are %v", members)
	})
	return s
}

func (c *Cluster) allocateServer(name string) *Server {
	s := &Server{Name: name}
	if c.options.SelectHost != nil {
		s.Host = c.options.SelectHost(name)
	}
	s.Addr, s.Metrics = c.reserveAddress(s), c.reserveAddress(s)
	return s
}

func (c *Cluster) reserveAddress(s *Server) string {
	return net.JoinHostPort(cmp.Or(s.Host.IP, loopback), reservePort(c.T))
}

func (c *Cluster) startServer(s *Server, role auth.Role, flags ...[]string) {
	c.T.Helper()
	args := []string{findBinary(c.T, c.options.BinaryDirectory, "doyen-"+string(role)), "--name", s.Name, "--listen", s.Addr, "--metrics", s.Metrics}
	if c.options.TLS {
		args = append(args, "--certs", c.GetCertsDirectory(role))
	} else if s.Host.IP != "" {
		args = append(args, "--insecure")
	}
	s.Process = s.Host.Start(c.T, append(args, slices.Concat(flags...)...)...)
}

func (c *Cluster) requireRunning(s *Server) {
	c.T.Helper()
	if !s.IsRunning() {
		c.T.Fatalf("%s exited with %d", s.Name, s.Wait())
	}
}

// JoinAddrs joins the servers' advertised addresses with commas.
func JoinAddrs(servers ...*Server) string {
	var addrs []string
	for _, s := range servers {
		addrs = append(addrs, cmp.Or(s.proxyAddr, s.Addr))
	}
	return strings.Join(addrs, ",")
}

func filterRunning(servers []*Server) []*Server {
	return slices.DeleteFunc(slices.Clone(servers), func(s *Server) bool { return !s.IsRunning() })
}

// WaitUntilReady waits until every running core is a voter, and every running edge is ready
// and has converged.
func (c *Cluster) WaitUntilReady() {
	c.T.Helper()
	if len(filterRunning(c.Cores)) > 0 {
		c.WaitForCoreLeader()
	}
	for _, edge := range filterRunning(c.Edges) {
		WaitUntil(c.T, edge.Name+" to be ready", func() error {
			c.requireRunning(edge)
			var status struct{ Converged bool }
			if err := c.NewCLI(edge).RunJSON(&status, "status"); err != nil || status.Converged {
				return err
			}
			return fmt.Errorf("%s has not converged", edge.Name)
		})
	}
}

// WaitForCoreLeader waits until a running core is the leader and every running core is a
// voter.
func (c *Cluster) WaitForCoreLeader() (leader *Server) {
	c.T.Helper()
	type member struct {
		Name          string
		Leader, Voter bool
	}
	WaitUntil(c.T, "a core leader", func() error {
		cores := filterRunning(c.Cores)
		if len(cores) == 0 {
			c.T.Fatal("no core is running")
		}
		var members []member
		if err := c.NewCLI().WithHost(cores[0].Host).RunJSON(&members, "core", "members", "--core", JoinAddrs(cores...)); err != nil {
			return err
		}
		leader = nil
		for _, core := range cores {
			if slices.Contains(members, member{core.Name, true, true}) {
				leader = core
			} else if !slices.Contains(members, member{core.Name, false, true}) {
				return fmt.Errorf("%s is not a voter in %+v", core.Name, members)
			}
		}
		if leader == nil {
			return fmt.Errorf("no running core is the leader in %+v", members)
		}
		return nil
	})
	return leader
}

// WaitForGossipLeader waits until the first running edge reports a running edge as the gossip
// leader.
func (c *Cluster) WaitForGossipLeader() (leader *Server) {
	c.T.Helper()
	WaitUntil(c.T, "a gossip leader", func() error {
		var status struct{ Doyen string }
		result := c.CLI().Run("status", "--json") // The exit code is non-zero while the core is down, but stdout is valid.
		if err := json.Unmarshal([]byte(result.Stdout), &status); err != nil {
			return fmt.Errorf("%+v", result)
		}
		for _, leader = range filterRunning(c.Edges) {
			if leader.Name == status.Doyen {
				return nil
			}
		}
		return fmt.Errorf("the gossip leader is %q", status.Doyen)
	})
	return leader
}
