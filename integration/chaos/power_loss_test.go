package chaos

import (
	"time"

	"github.com/doyen/doyen/core/filesystem/powerloss"
)

// cutPower removes power from one core, or from every core and client. A core loses it within its next
// few file operations, so that a write is often in progress, and restarts without its unsynced writes.
func (w *simulation) cutPower() {
	target, affectsAll := w.pickCore(), w.IntN(2) == 0
	// A missing sync makes a core refuse its directory after a partial loss, which ends the run. Half of the
	// runs therefore have only total losses, whose effects reach the history.
	loss := []powerloss.Loss{powerloss.TotalLoss, powerloss.PartialLoss}[w.seed%2]
	var indexes []int
	for i, node := range w.Cores {
		if node != nil && (affectsAll || i == target) {
			indexes = append(indexes, i)
			w.logEvent("cut the power of c%d", i+1)
			w.disks[i].fileSystem.ScheduleOutage(w.IntN(12))
		}
	}
	w.faultSkipped = len(indexes) == 0
	time.Sleep(w.pickDuration(0, 300*time.Millisecond)) // runs no repair, which could restart a core
	for _, i := range indexes {
		w.disks[i].fileSystem.ScheduleOutage(0)
	}
	for _, i := range indexes {
		w.killCore(i)
		w.RequireNoError(w.disks[i].fileSystem.DiscardUnsynced(loss))
	}
	if affectsAll {
		w.crashCoresAndClients() // a surviving holder would overwrite a lost checkpoint before it is read
	} else {
		w.restartCoreAfter(target, w.pickFaultDuration())
	}
}
