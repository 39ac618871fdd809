package supervise

import (
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// daemonScript starts a double-forked process in a new session, which ignores SIGTERM, has a child,
// and prints "daemon".
const daemonScript = `(setsid sh -c 'trap "" TERM; sleep 60 & echo daemon; wait' &); `

// ignoreSIGTERMScript starts a tree that exits only on SIGKILL. It writes to descriptor 3, starting
// with its guardian's PID.
const ignoreSIGTERMScript = `exec >&3; trap 'echo term' TERM; echo $PPID; ` + daemonScript + idleScript

// startSIGTERMIgnoringTree returns the wrapper, the tree's output and the guardian's PID.
func startSIGTERMIgnoringTree(t *testing.T, kind string) (wrapper, output, int) {
	tree, w := newOutput(t)
	defer w.Close()
	// The tree opens the pipe by path, so that the wrapper and the guardian hold no descriptor for it.
	openScript := `exec 3>/proc/` + strconv.Itoa(os.Getpid()) + `/fd/` + strconv.Itoa(int(w.Fd())) + `; `
	wrapper := startWrapper(t, kind, openScript+ignoreSIGTERMScript)
	guardian := must(strconv.Atoi(tree.readLine()))
	tree.expectLine("daemon")
	return wrapper, tree, guardian
}

func TestRunKillsDescendantsBeforeReturning(t *testing.T) {
	r := startSupervised(t.Context(), t, `trap 'exit 5' USR1; sleep 60 & echo $$; `+daemonScript+idleScript, 200*time.Millisecond, Lease{})
	child := must(strconv.Atoi(r.readLine()))
	r.expectLine("daemon")
	_ = syscall.Kill(child, syscall.SIGUSR1)
	r.expectResult(Result{Code: 5, Killed: true})
	r.expectImmediateEOF()
}

func TestRunKillsRepeatedlyDetachingProcess(t *testing.T) {
	const detachScript = `export hop='[ $n -lt 2000 ] && n=$((n+1)) setsid sh -c "$hop" &'; n=0 sh -c "$hop"; sleep 0.1`
	r := startSupervised(t.Context(), t, detachScript, time.Millisecond, Lease{})
	r.expectResult(Result{Killed: true})
	r.expectImmediateEOF()
}

func TestGuardianUnresponsiveWrapperKillsTreeBeforeLeaseExpiry(t *testing.T) {
	buildSignalTest := func(sig syscall.Signal) func(*testing.T) {
		return func(t *testing.T) {
			w, tree, _ := startSIGTERMIgnoringTree(t, "leased")
			w.signalGroup(sig)
			leaseEnd := time.Now().Add(wrapperRemaining)
			tree.expectLine("term")
			tree.expectEOF()
			if overrun := time.Since(leaseEnd); overrun > 0 {
				t.Fatalf("the tree outlived the lease by %v", overrun)
			}
			if sig != syscall.SIGKILL {
				w.signalGroup(syscall.SIGCONT)
				w.expectExit(exitLost)
			}
		}
	}
	runConcurrently(t, map[string]func(*testing.T){
		"killed":  buildSignalTest(syscall.SIGKILL),
		"stopped": buildSignalTest(syscall.SIGSTOP),
		"stopped with no lease": func(t *testing.T) {
			w, tree, _ := startSIGTERMIgnoringTree(t, "unleased")
			w.signalGroup(syscall.SIGSTOP)
			tree.expectLine("term")
			tree.expectEOF()
			w.signalGroup(syscall.SIGCONT)
			w.expectExit(exitLost)
		},
		"renewing": func(t *testing.T) {
			w := startWrapper(t, "leased", "sleep "+strconv.Itoa(int(wrapperRemaining.Seconds())))
			w.expectExit(0)
		},
	})
}

func TestWrapperGuardianExitKillsTree(t *testing.T) {
	w, tree, guardian := startSIGTERMIgnoringTree(t, "unleased")
	_ = syscall.Kill(guardian, syscall.SIGKILL)
	if line := w.readLine(); !strings.Contains(line, "guardian process ended (signal: killed)") {
		t.Fatalf("the wrapper printed %q", line)
	}
	tree.expectImmediateEOF()
	w.expectExit(exitError)
}

func TestWrapperGuardianExitKeepsPreexistingChild(t *testing.T) {
	stdin, stdinWriter, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer stdinWriter.Close()
	script := `(read line <&3; echo "$line") & exec "$0" unleased 'kill -KILL $PPID; sleep 60'`
	w := startProcess(t, append(buildShellArgs(script), must(os.Executable())), stdin)
	stdin.Close()
	w.expectExit(exitError)
	must(io.WriteString(stdinWriter, "spared\n"))
	w.readLine()
	w.expectLine("spared")
}

func TestGuardianIgnoresDirectSignals(t *testing.T) {
	w := startWrapper(t, "unleased", `for s in TERM INT HUP QUIT STOP; do kill -$s $PPID; done; exit 4`)
	w.expectExit(4)
}

func TestChildListersReturnSamePIDs(t *testing.T) {
	w := startProcess(t, buildShellArgs(`sleep 60 & a=$!; sleep 60 & echo $a; echo $!; wait`))
	defer w.signalGroup(syscall.SIGKILL)
	expected := slices.Sorted(slices.Values([]int{must(strconv.Atoi(w.readLine())), must(strconv.Atoi(w.readLine()))}))
	for _, listChildrenOf := range []func(int) []int{newChildLister(), scanParents()} {
		if got := slices.Sorted(slices.Values(listChildrenOf(w.cmd.Process.Pid))); !slices.Equal(got, expected) {
			t.Errorf("got children %v, expected %v", got, expected)
		}
	}
}

// runConcurrently runs all tests at once. Unlike t.Parallel, it is not limited by GOMAXPROCS.
func runConcurrently(t *testing.T, tests map[string]func(*testing.T)) {
	var wg sync.WaitGroup
	for name, test := range tests {
		wg.Go(func() { t.Run(name, test) })
	}
	wg.Wait()
}
