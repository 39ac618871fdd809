package demo

import (
	"log/slog"
	"testing"

	"go.uber.org/goleak"

	"github.com/doyen/doyen/integration/procs"
)

func TestClusterCloseLeaksNoGoroutine(t *testing.T) {
	before := goleak.IgnoreCurrent()
	cluster, err := Start(t.Context(), Config{Dir: t.TempDir(), Listen: "127.0.0.1:0", HTTP: "127.0.0.1:0", Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	if err := cluster.Close(); err != nil {
		t.Error(err)
	}
	procs.WaitUntil(t, "every goroutine to end", func() error { return goleak.Find(before) })
}
