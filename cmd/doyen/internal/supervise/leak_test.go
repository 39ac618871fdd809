package supervise

import (
	"io"
	"testing"

	"go.uber.org/goleak"

	"github.com/doyen/doyen/integration/procs"
)

func TestCloseAndRunLeakNoGoroutine(t *testing.T) {
	before := goleak.IgnoreCurrent()
	command := Command{Args: buildShellArgs("echo out"), Stdout: io.Discard}
	must(Prepare(command)).Close()
	must(must(Prepare(command)).Run(t.Context(), Lease{}))
	procs.WaitUntil(t, "every goroutine to end", func() error { return goleak.Find(before) })
}
