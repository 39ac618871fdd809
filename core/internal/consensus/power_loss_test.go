package consensus

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"

	"github.com/doyen/doyen/core/filesystem/powerloss"
)

var crashSeedCount = flag.Uint64("crash-seeds", 2, "the number of workloads that are interrupted at every step")

// logModel maps each index to its entry.
type logModel map[uint64]*raft.Log

func isSameEntry(a, b *raft.Log) bool {
	return a.Index == b.Index && a.Term == b.Term && a.Type == b.Type && a.AppendedAt.Equal(b.AppendedAt) &&
		bytes.Equal(a.Data, b.Data) && bytes.Equal(a.Extensions, b.Extensions)
}

func (m logModel) String() (text string) {
	for _, index := range slices.Sorted(maps.Keys(m)) {
		text += fmt.Sprintf(" %d/%d", index, m[index].Term)
	}
	return "[" + text + " ]"
}

func readLog(t *testing.T, log *Log) logModel {
	first, firstErr := log.FirstIndex()
	last, lastErr := log.LastIndex()
	requireNoError(t, errors.Join(firstErr, lastErr))
	entries := logModel{}
	for index := first; index <= last && last > 0; index++ {
		entry := new(raft.Log)
		if err := log.GetLog(index, entry); !errors.Is(err, raft.ErrLogNotFound) || index == first || index == last {
			requireNoError(t, err)
			entries[index] = entry
		}
	}
	return entries
}

// crashRun applies the operations that raft applies, to one directory over several processes.
type crashRun struct {
	t          *testing.T
	random     *rand.Rand
	fileSystem *powerloss.FileSystem
	options    StoreOptions
	store      *Store
	term       uint64
	// allowed lists the acknowledged log, then each result that the operation in progress may leave.
	allowed []logModel
}

// runProcess opens the store, checks its log, runs operationCount operations and closes it. An outage ends it early.
func (r *crashRun) runProcess(operationCount int, isGraceful bool) {
	var err error
	r.store, err = openStore(r.options)
	requireNoError(r.t, err)
	log := r.store.Log
	defer time.AfterFunc(time.Minute, log.Stop).Stop() // an outage makes a write retry indefinitely
	actual := r.requireAllowedLog()
	if err = log.waitForFlush(); err == nil {
		r.allowed = []logModel{actual} // a follower now acknowledges recovered entries
	}
	for ; err == nil && operationCount > 0; operationCount-- {
		err = r.runOperation()
		r.requireAllowedLog()
	}
	if err != nil && !r.fileSystem.IsOff() {
		r.t.Fatalf("failed without an outage: %v", err)
	}
	_ = log.closeFiles(func() bool { return isGraceful }) // fails after an injected fault
}

func (r *crashRun) requireAllowedLog() logModel {
	if r.fileSystem.IsOff() {
		synctest.Wait() // a Stop in progress must finish before the check below
	}
	if log := r.store.Log; log.waitUntilDurable(0) != nil { // stopped, so LastIndex fails
		return nil
	}
	actual := readLog(r.t, r.store.Log)
	if !slices.ContainsFunc(r.allowed, func(m logModel) bool { return maps.EqualFunc(m, actual, isSameEntry) }) {
		r.t.Fatalf("the log is %v, expected one of %v", actual, r.allowed)
	}
	return actual
}

func (r *crashRun) runOperation() (err error) {
	snapshotIndex := r.store.Snapshots.getLatestMeta().Index
	last := slices.Max(append(slices.Collect(maps.Keys(r.allowed[0])), snapshotIndex))
	switch choice := r.random.IntN(12); {
	case choice == 0 && last > snapshotIndex: // a conflicting suffix
		r.term++
		err = r.deleteRange(last-r.random.Uint64N(min(4, last-snapshotIndex)), last)
	case choice == 1 && last > snapshotIndex: // compaction
		r.saveSnapshot(last - r.random.Uint64N(last-snapshotIndex))
		err = r.deleteRange(1, r.random.Uint64N(r.store.Snapshots.getLatestMeta().Index+1))
	case choice == 2: // a snapshot from the leader; raft ignores a failure to delete the earlier entries
		if r.saveSnapshot(last + 3); r.random.IntN(2) == 0 {
			err = r.deleteRange(1, last)
		}
	default:
		err = r.appendEntries(last + 1)
	}
	if err == nil {
		r.allowed = r.allowed[len(r.allowed)-1:]
	}
	return err
}

func (r *crashRun) saveSnapshot(index uint64) {
	sink, err := r.store.Snapshots.Create(1, index, r.term, raft.Configuration{}, 1, nil)
	requireNoError(r.t, err)
	requireNoError(r.t, sink.Close())
}

func (r *crashRun) deleteRange(first, last uint64) error {
	result := maps.Clone(r.allowed[0])
	maps.DeleteFunc(result, func(index uint64, _ *raft.Log) bool { return first <= index && index <= last })
	r.allowed = append(r.allowed, result)
	return r.store.Log.DeleteRange(first, last)
}

func (r *crashRun) appendEntries(first uint64) error {
	var entries []*raft.Log
	for offset := range 1 + r.random.Uint64N(3) {
		entry := newCommandEntry(first+offset, 1)
		size := []int{0, 100, 4000, 9000, 20000, 30000, minSegmentSize + 1}[r.random.IntN(7)]
		entry.Term, entry.AppendedAt, entry.Data = r.term, time.Now(), bytes.Repeat([]byte{byte(r.random.Uint32())}, size)
		result := maps.Clone(r.allowed[len(r.allowed)-1])
		result[entry.Index] = entry
		entries, r.allowed = append(entries, entry), append(r.allowed, result)
	}
	isLeader := r.random.IntN(2) == 0
	r.store.Log.isLeader = func() bool { return isLeader }
	return errors.Join(r.store.Log.StoreLogs(entries), r.store.Log.waitForFlush())
}

// runCrashScenario interrupts the workload of seed after stepCount file operations, and then interrupts the
// recovery at random. It reports whether the workload had that many operations.
func runCrashScenario(t *testing.T, seed uint64, stepCount int) (wasInterrupted bool) {
	faults := rand.New(rand.NewPCG(seed, uint64(stepCount)+1))
	r := &crashRun{
		t: t, random: rand.New(rand.NewPCG(seed, 0)), fileSystem: powerloss.New(faults.Uint64()),
		options: newStoreOptions(t.TempDir()), term: 1, allowed: []logModel{{}},
	}
	r.options.FileSystem, r.options.WrapWrite = r.fileSystem, r.fileSystem.WrapWrite
	restart := func(hasLostPower bool) {
		r.fileSystem.EndOutage()
		if hasLostPower {
			requireNoError(t, r.fileSystem.DiscardUnsynced(powerloss.PartialLoss))
		}
	}
	if faults.IntN(2) == 0 {
		r.fileSystem.ScheduleError(stepCount - faults.IntN(1+min(stepCount, 12)))
	}
	r.fileSystem.ScheduleOutage(stepCount)
	r.runProcess(14, true)
	wasInterrupted = r.fileSystem.IsOff()
	restart(faults.IntN(3) > 0)

	r.fileSystem.ScheduleOutage(faults.IntN(45))
	r.runProcess(faults.IntN(3), false)
	restart(true)
	r.runProcess(0, false)
	return wasInterrupted
}

func TestLogKeepsAcknowledgedWritesAfterPowerLossAtEveryStep(t *testing.T) {
	for seed := range *crashSeedCount {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			for stepCount, wasInterrupted := 0, true; wasInterrupted && !t.Failed(); stepCount++ {
				synctest.Test(t, func(t *testing.T) {
					defer func() {
						if t.Failed() || !wasInterrupted {
							t.Logf("stopped at step %d", stepCount)
						}
					}()
					wasInterrupted = runCrashScenario(t, seed, stepCount)
				})
			}
		})
	}
}
