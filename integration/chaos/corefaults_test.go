package chaos

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/core/filesystem/powerloss"
	"github.com/doyen/doyen/integration/history"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// diskFault describes an injected disk failure.
type diskFault struct {
	delay            time.Duration
	stalled, failing bool
}

// disk injects faults into the log writes of one core process.
type disk struct {
	diskFault  atomic.Pointer[diskFault]
	fileSystem *powerloss.FileSystem
}

func (d *disk) write(write func() error) error {
	for {
		switch a := d.diskFault.Load(); {
		case a == nil:
			return d.fileSystem.WrapWrite(write)
		case a.failing:
			return syscall.EIO
		case a.stalled:
			time.Sleep(50 * time.Millisecond)
		default:
			time.Sleep(a.delay)
			return d.fileSystem.WrapWrite(write)
		}
	}
}

func (w *simulation) injectDiskFault(i int, fault diskFault, d time.Duration) {
	disk := w.disks[i]
	w.logEvent("the disk of c%d is %+v", i+1, fault)
	disk.diskFault.Store(&fault)
	w.scheduleRepair(d, fmt.Sprint("repair the disk of c", i+1), func() { disk.diskFault.Store(nil) })
}

func (w *simulation) failRandomDisk() {
	w.injectDiskFault(w.pickCore(), pickRandom(w.Rand, diskFault{stalled: true}, diskFault{failing: true}, diskFault{delay: w.pickDuration(0, time.Second)}), w.pickFaultDuration())
}

func (w *simulation) killCore(i int) {
	w.disks[i].diskFault.Store(&diskFault{failing: true}) // fails any stalled write, so that Kill can return
	w.KillCore(i)
}

func (w *simulation) restartCoreAfter(i int, d time.Duration) {
	w.killCore(i)
	w.scheduleRepair(d, fmt.Sprint("start c", i+1), func() {
		if w.Cores[i] == nil {
			w.StartCore(i)
		}
	})
}

func (w *simulation) crashCore() {
	i, graceful := w.pickCore(), w.IntN(4) == 0
	if node := w.Cores[i]; node != nil && graceful && w.disks[i].diskFault.Load() == nil {
		w.logEvent("stop c%d: %v", i+1, node.Close())
	}
	w.logEvent("kill c%d", i+1)
	w.restartCoreAfter(i, w.pickFaultDuration())
}

func (w *simulation) areCoresReady() bool {
	return !slices.ContainsFunc(w.Cores, func(node *core.Node) bool { return node == nil || node.Ready() != nil })
}

// wipeCore deletes one core's data directory, only if the other cores keep a quorum.
func (w *simulation) wipeCore() {
	w.faultSkipped = w.initialCoreCount == 1 || w.coreReplaced || !w.areCoresReady()
	if w.faultSkipped {
		return
	}
	i := w.pickCore()
	w.logEvent("wipe c%d", i+1)
	w.restartCoreAfter(i, w.pickFaultDuration())
	w.RequireNoError(os.RemoveAll(w.CoreDir(i)))
}

// callCoreAPI makes an operator call to the cores through a random edge.
func (w *simulation) callCoreAPI(call func(context.Context, pb.CoreClient) error) error {
	node := w.Edges[w.IntN(len(w.Edges))]
	if node == nil {
		return errors.New("the edge is down")
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	return call(ctx, pb.NewCoreClient(node.Client().Conn()))
}

// replaceCore adds a core, and then removes a core from the membership without stopping it.
func (w *simulation) replaceCore() {
	w.faultSkipped = w.coreReplaced
	if w.faultSkipped {
		return
	}
	w.coreReplaced = true
	w.logEvent("add c%d", w.initialCoreCount+1)
	w.StartCore(w.initialCoreCount)
	name := fmt.Sprint("c", w.pickCore()+1)
	w.scheduleRepair(w.pickFaultDuration(), "remove "+name, func() {
		w.removedCore = name
		w.recordResult("remove "+name, w.callCoreAPI(func(ctx context.Context, api pb.CoreClient) error {
			_, err := api.RemoveCore(ctx, &pb.RemoveCoreRequest{Name: name})
			return err
		}))
	})
}

func (w *simulation) takeBackup() {
	invocation, path := w.now(), filepath.Join(filepath.Dir(w.CoreDir(0)), "backup")
	w.recordResult("backup", w.callCoreAPI(func(ctx context.Context, api pb.CoreClient) error {
		var file []byte
		stream, err := api.Backup(ctx, new(pb.BackupRequest))
		for err == nil {
			var chunk *pb.BackupChunk
			chunk, err = stream.Recv()
			file = append(file, chunk.GetData()...)
		}
		if !errors.Is(err, io.EOF) {
			return err
		}
		w.backupPath, w.backupTime = path, invocation
		return os.WriteFile(path, file, 0o600)
	}))
}

// waitForQueueLength waits up to 2 s for the number of pending Acquire calls to equal length.
func (w *simulation) waitForQueueLength(length int) {
	for range 40 {
		waiting := map[string]history.Kind{}
		for _, e := range w.getHistory() {
			if e.Op == history.Acquire {
				waiting[e.Process] = e.Kind
			}
		}
		maps.DeleteFunc(waiting, func(_ string, last history.Kind) bool { return last != history.Invoked })
		if len(waiting) == length {
			return
		}
		w.advanceTime(50 * time.Millisecond)
	}
}

// restoreBackup restores every core from a backup. It prefers a backup taken just before the
// lock's queue advanced, and isolates one client in half of the runs.
func (w *simulation) restoreBackup() {
	if w.backupPath == "" || w.IntN(3) > 0 {
		w.waitForQueueLength(2)
		w.takeBackup()
		w.waitForQueueLength(1)
	}
	w.faultSkipped = w.backupPath == ""
	if w.faultSkipped {
		return
	}
	for len(w.repairs) > 0 {
		w.repairNext()
	}
	if ip := sim.ClientIP(w.IntN(simClients)); w.IntN(2) == 0 {
		w.blockRoutes(ip+" from all", listBidirectionalRoutes([]string{ip}, w.listHosts()), w.pickFaultDuration())
	}
	for i := range w.Cores {
		w.killCore(i)
		w.RequireNoError(os.RemoveAll(w.CoreDir(i)))
	}
	w.recordEvent(history.Event{At: w.now(), Kind: history.Restored, Since: w.backupTime})
	w.Cores, w.coreReplaced, w.removedCore, w.restorePath = w.Cores[:w.initialCoreCount], false, "", w.backupPath
	for i := range w.Cores {
		w.StartCore(i)
	}
	w.restorePath = ""
	w.WaitUntil("the restored cores", recoveryTimeout, w.areCoresReady)
	w.advanceTime(time.Second)
}
