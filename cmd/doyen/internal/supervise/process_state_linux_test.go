package supervise

import (
	"context"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(testTimeout); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", description)
		}
	}
}

// readProcessState returns the state letter from /proc/PID/stat, or "" if there is no such process.
func readProcessState(pid int) string {
	stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	_, rest, _ := strings.Cut(string(stat), ") ")
	return rest[:min(1, len(rest))]
}

func hasExited(pid int) bool {
	state := readProcessState(pid)
	return state == "" || state == "Z"
}

// isStopped checks every thread of pid: one that is still running could send SIGCONT to a guardian.
func isStopped(pid int) bool {
	threads, _ := os.ReadDir("/proc/" + strconv.Itoa(pid) + "/task")
	return len(threads) > 0 && !slices.ContainsFunc(threads, func(thread os.DirEntry) bool {
		return readProcessState(must(strconv.Atoi(thread.Name()))) != "T"
	})
}

// killWrapperAndGuardian sends SIGSTOP to both processes before SIGKILL, so that neither can react
// to the other's exit.
func killWrapperAndGuardian(t *testing.T, w wrapper, guardianPID int) {
	for _, pid := range []int{w.cmd.Process.Pid, guardianPID} {
		_ = syscall.Kill(pid, syscall.SIGSTOP)
		waitUntil(t, "every thread stops", func() bool { return isStopped(pid) })
	}
	for _, pid := range []int{guardianPID, w.cmd.Process.Pid} {
		_ = syscall.Kill(pid, syscall.SIGKILL)
	}
	w.expectExit(-1)
	waitUntil(t, "every thread of the guardian exits", func() bool {
		threads, _ := os.ReadDir("/proc/" + strconv.Itoa(guardianPID) + "/task")
		return hasExited(guardianPID) && len(threads) <= 1
	})
}

func TestProcessGroupIsKilledWithWrapperAndGuardian(t *testing.T) {
	w := startWrapper(t, "unleased", `trap '' HUP TERM; sleep 60 & trap 'echo forwarded' USR1; echo $PPID; echo $!; `+idleScript)
	guardianPID, grandchildPID := must(strconv.Atoi(w.readLine())), must(strconv.Atoi(w.readLine()))
	// The child can print before killGroupOnExit is called. The guardian forwards signals only after that call.
	w.signalGroup(syscall.SIGUSR1)
	w.expectLine("forwarded")
	killWrapperAndGuardian(t, w, guardianPID)
	waitUntil(t, "the grandchild exits", func() bool { return hasExited(grandchildPID) })
}

func TestRunCancelContinuesStoppedChild(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	r := startSupervised(ctx, t, `trap 'echo drained; exit 3' TERM; echo $$; kill -STOP $$; `+idleScript, time.Minute, Lease{})
	childPID := must(strconv.Atoi(r.readLine()))
	waitUntil(t, "the child stops", func() bool { return isStopped(childPID) })
	cancel()
	r.expectLine("drained")
	r.expectResult(Result{Code: 3})
}
