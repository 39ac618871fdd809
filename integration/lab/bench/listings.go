//go:build linux

package main

import (
	"encoding/json"
	"strings"

	"github.com/doyen/doyen/integration/procs"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/paging"
)

// listing describes a paginated listing to read in full through gRPC, HTTP and the CLI.
type listing struct {
	itemKind      string
	expectedCount int
	cliArgs       []string
	countRows     func(pb.GatewayClient) int
}

// countPagedRows returns the total number of rows in all pages of a listing.
func countPagedRows[Cursor comparable, P paging.Page[Cursor], Row any](t *trial, getRows func(P) []Row, fetchPage func(from Cursor) (P, error)) (rowCount int) {
	for page, err := range paging.Iterate(fetchPage) {
		t.requireNoError(err)
		rowCount += len(getRows(page))
	}
	return rowCount
}

func (d *doyenCluster) measureListing(s *scenarioRun, l listing) {
	measureInterface := func(interfaceName string, countRows func() int) {
		s.recordValue("Listing "+l.itemKind+" through "+interfaceName, unitSeconds, measureSeconds(func() {
			if actualCount := countRows(); actualCount != l.expectedCount {
				s.Fatalf("%s listed %d %s, expected %d", interfaceName, actualCount, l.itemKind, l.expectedCount)
			}
		}))
	}
	measureInterface("gRPC", func() int { return l.countRows(d.newGRPCClient(s.trial)) })
	measureInterface("HTTP", func() int { return l.countRows(d.newJSONClient(s.trial)) })
	cli := procs.CLI{T: s.trial, Gateways: d.gateway.Addr}
	measureInterface("the CLI, as a table", func() int { return strings.Count(cli.MustRun(l.cliArgs...), "\n") - 1 })
	measureInterface("the CLI, as JSON", func() int {
		var rows []json.RawMessage
		s.requireNoError(cli.RunJSON(&rows, l.cliArgs...))
		return len(rows)
	})
}

// measureInspection times the History and Explain calls for resource, which must be held.
func (d *doyenCluster) measureInspection(s *scenarioRun, resource string) {
	measureInterface := func(interfaceName string, gateway pb.GatewayClient) {
		s.recordValue("History and explanation of a partition through "+interfaceName, unitSeconds, measureSeconds(func() {
			history, err := gateway.History(s.ctx, &pb.HistoryRequest{Resource: resource})
			s.requireNoError(err)
			explanation, err := gateway.Explain(s.ctx, &pb.ExplainRequest{Resource: resource})
			s.requireNoError(err)
			if len(history.Changes) == 0 || explanation.Holder == "" {
				s.Fatalf("%s returned no history or no holder for %s", interfaceName, resource)
			}
		}))
	}
	measureInterface("gRPC", d.newGRPCClient(s.trial))
	measureInterface("HTTP", d.newJSONClient(s.trial))
}
