package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/clusterid"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/transport"
)

type statusCommand struct{ jsonFlag }

func (statusCommand) Help() string {
	return "Exits 0 only when all that is configured can serve.\n\n" + formatExamples("doyen status", "doyen status --gateway 10.0.0.7:7420 --json")
}

type healthReport struct {
	Healthy        bool      `json:"healthy"`
	Edge           string    `json:"edge"`
	Doyen          string    `json:"doyen"`
	CoreLeader     string    `json:"core_leader"`
	ClusterID      string    `json:"cluster_id"`
	Converged      bool      `json:"converged"`
	EdgesUp        uint32    `json:"edges_up"`
	EdgesFailed    uint32    `json:"edges_failed"`
	CoreConfigured bool      `json:"core_configured"`
	Cores          []coreRow `json:"cores"`
	Problems       []string  `json:"problems"`
}

func (c *statusCommand) Run(ctx context.Context, g *globals, api *apiClient) error {
	s, failure := api.Status(ctx, new(pb.StatusRequest))
	if failure != nil {
		if !c.JSON || !errs.IsTransient(failure) {
			return failure
		}
		s = &pb.StatusResponse{Problems: []string{failure.Error()}}
	}
	if conflict, found := findGatewayConflict(ctx, g); found && !slices.Contains(s.Problems, conflict.ToError().Error()) {
		s.Problems = slices.Insert(s.Problems, 0, conflict.ToError().Error())
	}
	h := healthReport{
		Healthy: len(s.Problems) == 0, Edge: s.Edge, Doyen: s.Doyen, CoreLeader: s.CoreLeader, ClusterID: s.ClusterId, Converged: s.Converged,
		EdgesUp: s.EdgesUp, EdgesFailed: s.EdgesFailed, CoreConfigured: s.CoreConfigured,
		Cores: mapSlice(s.Cores, newCoreRow), Problems: append([]string{}, s.Problems...),
	}
	if !h.Healthy && failure == nil {
		failure = fmt.Errorf("not all of the cluster can serve: %s", h.Problems[0])
	}
	if c.JSON {
		return cmp.Or(writeJSON(g.stdout, h), failure)
	}
	return cmp.Or(h.writeText(g.stdout), failure)
}

// findGatewayConflict compares the core clusters of all the gateways in --gateway. The edges detect
// a conflict themselves only if they gossip with each other.
func findGatewayConflict(ctx context.Context, g *globals) (clusterid.Conflict, bool) {
	addrs, _ := transport.ParseGatewayAddresses(g.Gateway) // The Status call has validated g.Gateway.
	if len(addrs) < 2 {
		return clusterid.Conflict{}, false
	}
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	terms := clusterid.NewRegistry(leasetime.Uptime)
	var pings sync.WaitGroup
	for _, addr := range addrs {
		pings.Go(func() {
			c, err := client.New(client.Config{Gateways: []string{addr}, Certs: g.Certs, Logger: g.newLogger()})
			if err != nil {
				return
			}
			defer c.Close()
			// Setting Mode makes the gateway query the core, so response.Term is current.
			if response, err := pb.NewGatewayClient(c.Conn()).Ping(ctx, &pb.PingRequest{Mode: pb.Mode_FENCED}); err == nil {
				terms.MergeReports(response.Term)
			}
		})
	}
	pings.Wait()
	return terms.FindConflict()
}

func (h healthReport) writeText(w io.Writer) error {
	lines := [][]string{
		{"Gateway", h.Edge},
		{"Doyen", cmp.Or(h.Doyen, "none")},
		{"Edges", fmt.Sprintf("%d up, %d failed", h.EdgesUp, h.EdgesFailed)},
		{"Converged", formatYesNo(h.Converged)},
	}
	var warnings [][]string
	for _, core := range h.Cores {
		if !core.Healthy {
			warnings = append(warnings, []string{"Warning", "core " + core.Name + ": " + core.Problem})
		}
	}
	switch {
	case !h.CoreConfigured:
		lines = append(lines, []string{"Core", "not configured, so tolerant groups only"})
	case len(h.Cores) == 0:
		lines = append(lines, []string{"Core", "out of reach"})
	default:
		lines = append(lines,
			[]string{"Core leader", cmp.Or(h.CoreLeader, "none")},
			[]string{"Cores", fmt.Sprintf("%d of %d healthy", len(h.Cores)-len(warnings), len(h.Cores))})
	}
	lines = append(lines, warnings...)
	for _, problem := range h.Problems {
		lines = append(lines, []string{"Problem", problem})
	}
	headline := green.apply(w, "Healthy")
	if !h.Healthy {
		headline = red.apply(w, "Unhealthy")
	} else if len(warnings) > 0 || h.EdgesFailed > 0 {
		headline = yellow.apply(w, "Serving, with members down")
	}
	_, err := fmt.Fprint(w, headline, "\n\n", formatColumns(lines))
	return err
}
