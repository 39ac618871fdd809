//go:build system

package ops

import (
	"net/http"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

func TestSystemDowntimeMetricsCountExpiredWorker(t *testing.T) {
	t.Parallel()
	c := procs.Start(t, procs.Options{Cores: 1, Edges: 1})
	worker := c.CLI().StartWorker("orders", "w", "--partitions", "3", "--ttl", "4s")
	procs.WaitForBalance(t, 3, worker)
	worker.Pause() // After SIGKILL its witness would end the session before it expired.
	for _, series := range []string{`doyen_expired_lease_seconds_total{mode="fenced"} 12`, `doyen_workerless_partitions{mode="fenced"} 3`} {
		procs.WaitForPage(t, "http://"+c.Cores[0].Metrics+"/metrics", http.StatusOK, "\n"+series+"\n")
	}
}
