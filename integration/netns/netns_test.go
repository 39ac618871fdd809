//go:build system

package netns

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

func TestBlockAffectsOnlyItsHostsAndCleanupDeletesNamespaces(t *testing.T) {
	var bridgeNamespace string
	t.Run("in use", func(t *testing.T) {
		n := New(t)
		bridgeNamespace = n.bridgeNamespace
		c := procs.Start(t, procs.Options{Edges: 1, SelectHost: n.Host})
		canReachEdge := func(name string) bool { return c.CLI().WithHost(n.Host(name)).Run("members").Code == 0 }
		n.Block([]string{"a"}, []string{"e1"})
		if a, b := canReachEdge("a"), canReachEdge("b"); a || !b {
			t.Errorf("with host a blocked, the edge is reachable from a: %v, from b: %v; expected false, true", a, b)
		}
		n.Heal()
		if !canReachEdge("a") {
			t.Error("the edge is unreachable after Heal")
		}
	})
	if list, err := exec.Command("ip", "netns", "list").Output(); err != nil || strings.Contains(string(list), bridgeNamespace) {
		t.Errorf("the namespaces afterwards: %s (%v)", list, err)
	}
}
