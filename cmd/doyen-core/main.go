// Command doyen-core runs one member of Doyen's Raft tier. It parses flags and starts a core.Node.
package main

import (
	"context"
	"errors"
	"time"

	"github.com/doyen/doyen/cmd/internal/server"
	"github.com/doyen/doyen/core"
)

type program struct {
	Name            string        `required:"" placeholder:"NAME" help:"This core's name. Its data directory keeps it for good."`
	Data            string        `required:"" placeholder:"DIR" help:"The data directory, created if need be."`
	Listen          string        `default:"127.0.0.1:7400" help:"Where edges and other cores call this one."`
	AdvertiseListen string        `placeholder:"ADDR" help:"Where others reach --listen, if not at that address."`
	Raft            string        `default:"127.0.0.1:7401" help:"Where other cores replicate to this one."`
	AdvertiseRaft   string        `placeholder:"ADDR" help:"Where others reach --raft, if not at that address."`
	Peers           []string      `placeholder:"ADDR" help:"The --listen address of every core, this one included. Without it the core is a cluster of one."`
	MaxTTL          time.Duration `name:"max-ttl" default:"60s" help:"The longest TTL that a session may have."`
	Restore         string        `placeholder:"FILE" help:"Found the cluster from a backup, or from a stopped core's data directory. --data must be empty, and the old cores stopped."`
	EpochFloor      uint64        `placeholder:"N" help:"Lower bound on all later epochs, in a restored or running cluster. It cannot be undone."`
	server.Flags
}

// Validate is called by kong. It rejects a MaxTTL of 0, which the core would replace with its default.
func (p *program) Validate() error {
	if p.MaxTTL <= 0 {
		return errors.New("--max-ttl must be positive, like 60s")
	}
	return p.Flags.Validate()
}

func (p *program) Start(ctx context.Context, env server.Env) (server.Node, error) {
	return core.Start(ctx, core.Config{
		Name: p.Name, Dir: p.Data, Cluster: p.Cluster, Peers: p.Peers, MaxTTL: p.MaxTTL,
		Listen: p.Listen, AdvertiseListen: p.AdvertiseListen, Raft: p.Raft, AdvertiseRaft: p.AdvertiseRaft,
		Restore: p.Restore, EpochFloor: p.EpochFloor,
		Endpoint: env.Endpoint, Logger: env.Logger, Metrics: env.Metrics,
	})
}

func (*program) HeapFloor() int { return 32 << 20 }

func main() {
	p := new(program)
	server.Main("doyen-core", "Runs one member of Doyen's Raft core, which issues leases. On SIGTERM it hands over leadership and stops, but stays a member.\n\nExamples:\n\n"+
		"  doyen-core --name c1 --data data/c1\n"+
		"  doyen-core --name c1 --data data/c1 --certs certs/c1 --listen 10.0.0.1:7400 --raft 10.0.0.1:7401 --peers 10.0.0.1:7400,10.0.0.2:7400,10.0.0.3:7400", p, &p.Flags)
}
