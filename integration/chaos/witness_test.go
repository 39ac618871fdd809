package chaos

import (
	"context"
	"fmt"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/history"
)

// crashWitnessedClient kills a process, whose witness then reports its exit from the same host. The
// report may be late enough to follow the session's expiry and the process's restart.
func (w *simulation) crashWitnessedClient() {
	i, reportDelay := w.IntN(simClients), pickRandom(w.Rand, 0, 0, w.pickFaultDuration())
	a := w.apps[i]
	w.faultSkipped = a == nil
	if w.faultSkipped {
		return
	}
	w.logEvent("kill %s, and report its exit after %v", a.name, reportDelay)
	w.killApp(i)
	w.scheduleRepair(reportDelay, "report the exit of "+a.name, func() {
		witness := w.NewClient(i, client.Config{TTL: a.ttl}, i, (i+1)%len(w.Edges))
		w.recordEvent(history.Event{At: w.now(), Kind: history.ExitReported, Process: a.name})
		w.Go(func() {
			defer witness.Close() // The client has no session.
			err := witness.ReportExit(context.Background(), a.witnessToken)
			w.logEvent("the report for %s: %v", a.name, err)
			if err == nil {
				w.coverage.increment("exit reported")
			}
		})
	})
	w.scheduleRepair(w.pickDuration(100*time.Millisecond, 4*time.Second), fmt.Sprint("start w", i+1), func() { w.startApp(i) })
}
