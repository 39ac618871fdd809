//go:build system

package upgrade

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

// waitForMembers waits until each edge has converged, and each of observers lists expected.
func waitForMembers(c *procs.Cluster, expected string, observers ...*procs.Server) {
	c.T.Helper()
	for _, observer := range observers {
		procs.WaitUntil(c.T, observer.Name+" to list "+expected, func() error {
			var members []struct {
				Name, Status string
				Roles        []string
				Tags         map[string]string
			}
			if err := getNewEdgeCLI(c, observer).RunJSON(&members, "members"); err != nil {
				return err
			}
			var entries []string
			for _, m := range members {
				if m.Status == "up" {
					entries = append(entries, strings.Join(slices.Concat([]string{m.Name + m.Tags["v"]}, m.Roles), ":"))
				}
			}
			if got := strings.Join(entries, " "); got != expected {
				return fmt.Errorf("it lists %s", got)
			}
			return nil
		})
	}
	c.WaitUntilReady()
}

func getNewEdgeCLI(c *procs.Cluster, edge *procs.Server) procs.CLI {
	cli := c.NewCLI(edge)
	cli.BinaryDirectory = ""
	return cli
}

func TestSystemRolesAndTagsWorkBesideOldEdges(t *testing.T) {
	c := startOldCluster(t, procs.Options{Edges: 3})
	e1, e2, e3 := c.Edges[0], c.Edges[1], c.Edges[2]
	restart := func(edge *procs.Server) {
		if code := edge.Terminate(); code != 0 {
			t.Fatalf("%s exited with %d on SIGTERM, expected 0", edge.Name, code)
		}
		edge.Restart()
	}
	upgrade := func(edge *procs.Server) {
		edge.Args = append(edge.Args, "--role", "web", "--tag", "v=.1")
		edge.Args[0] = procs.GetBinaryPath(t, "doyen-edge")
		restart(edge)
	}
	expectFailure := func(edge *procs.Server, cause string, args ...string) {
		t.Helper()
		if result := getNewEdgeCLI(c, edge).Run(args...); result.Code == 0 || !strings.Contains(result.Stderr, cause) {
			t.Errorf("%q returned %+v, expected a failure with %q", args, result, cause)
		}
	}

	// An old doyen relays no attributes, so an edge lists only its own.
	upgrade(e2)
	waitForMembers(c, "e1 e3 e2.1:web", e2)
	upgrade(e3)
	waitForMembers(c, "e1 e2 e3.1:web", e3)
	expectFailure(e1, "predates member roles", "lead", "--role", "web", "--", "true")
	expectFailure(e2, "upgrade it first", "members", "forget", "e9")
	getNewEdgeCLI(c, e2).MustRun("members", "tag", "e3", "v=.2")
	lead := getNewEdgeCLI(c, e2).Start("lead", "--role", "web", "--", "echo", "leading")

	// A new doyen, with an old follower.
	restart(e1)
	waitForMembers(c, "e2.1:web e3.2:web e1", e2, e3)
	lead.WaitForOutput("leading")
	getNewEdgeCLI(c, e3).MustRun("members", "tag", "e2", "v=.3")
	waitForMembers(c, "e2.3:web e3.2:web e1", e2, e3)
	waitForMembers(c, "e2 e3 e1", e1)
	expectFailure(e2, "upgrade it first", "members", "tag", "e1", "v=.4")

	// The old edge succeeds a new doyen, and is then upgraded.
	restart(e2)
	waitForMembers(c, "e3.2:web e1 e2.1:web", e2, e3)
	restart(e3)
	waitForMembers(c, "e1 e2 e3", e1)
	upgrade(e1)
	waitForMembers(c, "e2.1:web e3.1:web e1.1:web", e1, e2, e3)
}
