//go:build system

package dashboard

import (
	"strings"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

func TestSystemUIShowsNamedGroupWithoutVacantIndexes(t *testing.T) {
	t.Parallel()
	cli := procs.Start(t, procs.Options{Cores: 1, Edges: 1}).CLI()
	cli.MustRun("group", "set", "tenants", "--named")
	cli.MustRun("partition", "add", "tenants", "a", "b", "c", "d")
	cli.MustRun("partition", "remove", "tenants", "b")
	cli.StartWorker("tenants", "w1", "--capacity", "2")
	ui := cli.Start("ui", "--no-open")
	ui.WaitForOutput("Ctrl-C")
	p := openPage(t, strings.TrimSpace(ui.Stdout()))
	p.waitForText("#groups tbody tr", "^tenants fenced 3 1 1 ")
	p.waitForText(".legend", "Gaps 1 .* w1 2$")
	p.saveScreenshot("named")

	cli.MustRun("partition", "remove", "tenants", "a", "c")
	p.waitForText(".map .totals", "^1 partition, 1 worker$")
	p.waitForText(".legend", "Gaps 0 .* w1 1$")
	p.clickElement("canvas", 5)
	p.waitForText("#detail h2", "^tenants#d$")
	p.waitForText("#detail .body", "Held by w1")
}
