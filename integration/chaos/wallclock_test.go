//go:build planted

package chaos

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/core"
	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// Virtual time has no separate wall clock, and a test must not set the system clock. This test
// therefore re-executes itself, compiled with a time.Now whose wall clock steps periodically.
func TestWallClockStepsChangeNoExpiryAndNoAge(t *testing.T) {
	const (
		steppingVariable = "CHAOS_STEPPING"
		anchor           = "sec += unixToInternal - minWall\n"
		step             = "sec += [4]int64{0, 3600, 0, -3600}[mono/700e6%4]\n"
	)
	if os.Getenv(steppingVariable) != "" {
		runUnderClockSteps(t)
		return
	}
	root, err := exec.Command("go", "env", "GOROOT").Output()
	requireNoError(t, err)
	path := filepath.Join(strings.TrimSpace(string(root)), "src", "time", "time.go")
	text, err := os.ReadFile(path)
	requireNoError(t, err)
	stepping := exec.Command(compileWithOverlay(t, ".", map[string]string{path: strings.Replace(string(text), anchor, anchor+step, 1)}), "-test.run=^"+t.Name()+"$")
	stepping.Env = append(os.Environ(), steppingVariable+"=1")
	if output, err := stepping.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}

// waitForWallOffset waits until the wall clock differs by offset from the monotonic time since
// start.
func waitForWallOffset(t *testing.T, start time.Time, offset time.Duration) {
	for startTime := time.Now(); (time.Now().Round(0).Sub(start) - time.Since(start) - offset).Abs() > time.Second; time.Sleep(10 * time.Millisecond) {
		if time.Since(startTime) > procs.WaitTimeout {
			t.Fatalf("the wall clock never stepped by %v", offset)
		}
	}
}

// processStart is read before the first wall clock step.
var processStart = time.Now()

func runUnderClockSteps(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*procs.WaitTimeout)
	defer cancel()
	coreNode, err := core.Start(ctx, core.Config{Name: "c1", Dir: t.TempDir(), Listen: "127.0.0.1:0", Raft: "127.0.0.1:0", Logger: sim.NewLogger("c1")})
	requireNoError(t, err)
	defer coreNode.Close()
	start := func(name string, join ...string) *edge.Node {
		node, err := edge.Start(ctx, edge.Config{Name: name, Join: join, Core: []string{coreNode.Addr()}, Logger: sim.NewLogger(name)})
		requireNoError(t, err)
		t.Cleanup(func() { node.Close() })
		requireNoError(t, node.WaitConverged(ctx))
		return node
	}
	// By the wall clock, the second edge starts two hours before the first.
	waitForWallOffset(t, processStart, time.Hour)
	olderEdge := start("e1")
	waitForWallOffset(t, processStart, -time.Hour)
	newerEdge := start("e2", olderEdge.GossipAddr())
	ages := [2]edge.Member{olderEdge.Self(), newerEdge.Self()}

	holder, err := client.Dial(ctx, client.Config{Gateways: []string{newerEdge.Addr()}, Logger: sim.NewLogger("w1")})
	requireNoError(t, err)
	defer holder.Close()
	kept, err := holder.Lock(ctx, "kept")
	requireNoError(t, err)

	api := pb.NewGatewayClient(holder.Conn())
	for _, offset := range []time.Duration{time.Hour, -time.Hour} {
		waitForWallOffset(t, processStart, offset)
		opened := time.Now()
		unrenewed, err := api.OpenSession(ctx, &pb.OpenSessionRequest{Name: "silent", Ttl: durationpb.New(limits.DefaultTTL)})
		requireNoError(t, err)
		_, err = api.AcquireLock(ctx, &pb.AcquireLockRequest{Session: unrenewed.Session, Name: Lock})
		requireNoError(t, err)
		next, err := holder.Lock(ctx, Lock)
		requireNoError(t, err)
		if elapsed := time.Since(opened); elapsed < limits.DefaultTTL {
			t.Errorf("a session expired after %v", elapsed)
		}
		requireNoError(t, next.Release(ctx))
	}

	if current, err := holder.Check(ctx, "kept", kept.Epoch()); err != nil || !current || !kept.Valid() {
		t.Errorf("the renewed lease is valid: %v, and current: %v (%v)", kept.Valid(), current, err)
	}
	if a, b := olderEdge.Self(), newerEdge.Self(); !a.Doyen || b.Doyen || a.Age >= b.Age || a.Age != ages[0].Age || b.Age != ages[1].Age {
		t.Errorf("the edges were %+v, and are %+v and %+v", ages, a, b)
	}
}
