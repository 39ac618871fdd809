// Command doyen-edge runs one member of Doyen's gossip tier, with its gateway. It parses flags and
// starts an edge.Node.
package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/doyen/doyen/cmd/internal/server"
	"github.com/doyen/doyen/cmd/internal/settings"
	"github.com/doyen/doyen/edge"
)

type program struct {
	Name            string   `placeholder:"NAME" help:"A label for this edge; by default the host's name."`
	Listen          string   `default:"127.0.0.1:7420" help:"Where the gateway serves gRPC, to applications and other edges."`
	AdvertiseListen string   `placeholder:"ADDR" help:"Where others reach --listen, if not at that address."`
	Socket          string   `placeholder:"PATH" help:"Serve gRPC on this Unix socket too, for its owner and group. Clients dial unix://PATH, and may appoint this edge as their witness."`
	Gossip          string   `default:"127.0.0.1:7410" help:"Where this edge gossips, over TCP and UDP."`
	AdvertiseGossip string   `placeholder:"ADDR" help:"Where others reach --gossip, if not at that address."`
	HTTP            string   `name:"http" placeholder:"ADDR" help:"Serve the HTTP/JSON API and the dashboard here."`
	AdvertiseHTTP   string   `name:"advertise-http" placeholder:"ADDR" help:"Where others reach --http, if not at that address."`
	Join            []string `placeholder:"ADDR" help:"Other edges' --gossip addresses. An edge that finds none founds a cluster."`
	Core            []string `placeholder:"ADDR" help:"The cores' --listen addresses. Without them there are no locks or fenced groups."`
	Zone            string   `placeholder:"ZONE" help:"This edge's failure zone. Clients learn gateways in their own zone first."`
	Role            []string `placeholder:"ROLE" help:"This edge's roles, at most 16. 'doyen lead --role' runs on the oldest edge of a role."`
	Tag             []string `placeholder:"KEY=VALUE" help:"This edge's initial tags, at most 32 and 1 KiB in total. 'doyen members tag' changes them."`
	NoLead          bool     `help:"Never become the doyen."`
	Profile         profile  `default:"lan" placeholder:"lan|wan" help:"The timing of membership; wan is four times slower to declare an edge failed. Give every edge the same."`
	server.Flags
}

type profile edge.Profile

func (p *profile) UnmarshalText(text []byte) error {
	name := edge.Profile(strings.ToLower(strings.TrimSpace(string(text))))
	if name != edge.LAN && name != edge.WAN {
		return fmt.Errorf("%q is neither lan nor wan", text)
	}
	*p = profile(name)
	return nil
}

// node always passes the liveness probe: an edge has no disk, and a restart cannot make it ready.
type node struct{ *edge.Node }

func (node) Healthy() error { return nil }

func (p *program) Start(ctx context.Context, env server.Env) (server.Node, error) {
	tags, err := settings.ParseTags(p.Tag)
	if err != nil {
		return nil, fmt.Errorf("--tag: %w", err)
	}
	n, err := edge.Start(ctx, edge.Config{
		Roles: settings.TrimEntries(p.Role), Tags: tags, Standalone: true,
		Name: p.Name, Zone: p.Zone, Cluster: p.Cluster, Join: p.Join, Core: p.Core, NoLead: p.NoLead, Profile: edge.Profile(p.Profile),
		Listen: p.Listen, AdvertiseListen: p.AdvertiseListen, Gossip: p.Gossip, AdvertiseGossip: p.AdvertiseGossip,
		HTTP: p.HTTP, AdvertiseHTTP: p.AdvertiseHTTP, Socket: p.Socket,
		Certs: p.Certs, Insecure: p.Insecure, Logger: env.Logger, Metrics: env.Metrics,
	})
	if err != nil {
		return nil, err
	}
	env.Logger.Info("edge started", "name", n.Self().Name, "listen", n.Addr(), "gossip", n.GossipAddr())
	return node{n}, nil
}

// HeapFloor is small, since an edge runs on every machine.
func (*program) HeapFloor() int { return 5 << 20 }

func main() {
	p := new(program)
	server.Main("doyen-edge", "Runs a Doyen edge: a gossip member that serves the gateway, and leads if it is the oldest. On SIGTERM it leaves the cluster.\n\nExamples:\n\n"+
		"  doyen-edge --name e1 --core 127.0.0.1:7400 --http 127.0.0.1:7421\n"+
		"  doyen-edge --name e2 --core 127.0.0.1:7400 --listen 127.0.0.1:7520 --gossip 127.0.0.1:7510 --join 127.0.0.1:7410", p, &p.Flags)
}
