package main

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/core/backup"
	"github.com/doyen/doyen/edge"
	"github.com/doyen/doyen/gateway/client"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// startUnresponsiveListener returns an address that accepts connections and never responds.
func startUnresponsiveListener(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	return listener.Addr().String()
}

func TestReadCommandsDescribeNewCluster(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	if s := r.getObject("status"); s["doyen"] != "e1" || s["core_leader"] != "c1" || s["converged"] != true {
		t.Errorf("status is %v", s)
	}
	if m := r.getList("members"); len(m) != 1 || m[0]["name"] != "e1" || m[0].getUint("age") != 1 || m[0]["status"] != "up" || m[0]["doyen"] != true || m[0]["follows"] != "e1" {
		t.Errorf("members are %v", m)
	}
	if c := r.getList("core", "members"); len(c) != 1 || c[0]["name"] != "c1" || c[0]["leader"] != true || c[0]["voter"] != true {
		t.Errorf("cores are %v", c)
	}
	r.expectOutput([]string{"status"}, "Healthy", "Core leader c1")
	r.expectOutput([]string{"members"}, "e1 1 up doyen e1 -")
	r.withFlags().expectOutput([]string{"core", "members", "--gateway", " , " + r.edge.Addr() + " "}, "c1 leader yes")
	for _, listing := range [][]string{{"locks"}, {"groups"}, {"workers"}, {"overlaps"}, {"history", "unused"}} {
		if out := r.mustRun(append(listing, "--json")...); out != "[]\n" {
			t.Errorf("%s printed %q", listing, out)
		}
	}
}

func TestOutputHasEpochOnlyInFencedMode(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	r.startWorker("w1", "orders", 4, "fenced", nil)
	r.startWorker("t1", "orders", 2, "tolerant", nil)
	r.waitForOwnedCount("orders", "fenced", "w1", 4)
	r.waitForOwnedCount("orders", "tolerant", "t1", 2)
	r.expectError(2, "--mode", "owners", "orders")

	owners := r.getList("owners", "orders", "--mode", "FENCED")
	located := r.getObject("locate", "orders", "some key", "--mode", "fenced")
	p := client.PartitionOf("some key", 4)
	if len(owners) != 4 || located.getUint("partition") != uint64(p) || located["owner"] != "w1" || located["address"] != "w1:80" || located["epoch"] != owners[p]["epoch"] {
		t.Errorf("located %v among %v", located, owners)
	}
	epoch := owners[0].getUint("epoch")
	r.mustRun("check", "orders#0", formatUint(epoch))
	if stale := r.runCommand("check", "orders#0", formatUint(epoch-1)); stale.code != 1 {
		t.Errorf("a stale epoch exited %d", stale.code)
	}
	r.expectOutput([]string{"owners", "orders", "--mode=fenced"}, "OWNER EPOCH HEIR", "0 w1 "+formatUint(epoch))
	r.expectOutput([]string{"explain", "orders#0", "--mode=fenced"}, "w1, under epoch "+formatUint(epoch))
	r.expectOutput([]string{"groups"}, "orders fenced 4 1 4 0 active orders tolerant 2 1 2 0 active")

	for _, args := range [][]string{{"owners", "orders"}, {"locate", "orders", "k"}, {"history", "orders#1"}, {"explain", "orders#1"}} {
		if out := r.mustRun(append(args, "--mode", "Tolerant", "--json")...); strings.Contains(out, `"epoch"`) || !strings.Contains(out, `"claim":"claim-`) {
			t.Errorf("%s printed %s", args, out)
		}
	}
}

func TestOwnersMaxPartitionCountListsAllPages(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	r.mustRun("group", "set", "big", "--partitions", "100000")
	owners := r.getList("owners", "big")
	if len(owners) != 100_000 {
		t.Fatalf("%d are listed", len(owners))
	}
	for p, o := range owners {
		if o.getUint("partition") != uint64(p) || o["owner"] != "" || o["heir"] != "" || o.getUint("epoch") != 0 {
			t.Fatalf("row %d is %v", p, o)
		}
	}
}

func TestLockIsListedWatchedAndRevoked(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	watch := r.startCommand("watch", "--lock", "jobs/a")
	r.waitForText(&watch.stdout, "jobs/a has no holder")
	lease, err := r.dialClient("alice").Lock(t.Context(), "jobs/a", client.WithValue([]byte("\x1b[2J")))
	if err != nil {
		t.Fatal(err)
	}
	epoch := formatUint(lease.Epoch())
	r.waitForText(&watch.stdout, "held by alice, under epoch "+epoch+`, with the value \x1b[2J`)
	r.expectOutput([]string{"locks", "jobs/"}, "jobs/a alice "+epoch, `\x1b[2J`)
	if others := r.getList("locks", "other/"); len(others) != 0 {
		t.Errorf("the prefix filter returned %v", others)
	}

	r.expectError(1, "not held under that epoch", "revoke", "jobs/a", "--epoch", "5")
	r.expectError(1, "not held under that epoch", "revoke", "jobs/a", "5")
	r.expectOutput([]string{"revoke", "jobs/a"}, "Asked alice")
	r.waitUntil("the lease context is cancelled", func() bool { return lease.Context().Err() != nil })
	if err := lease.Release(t.Context()); err != nil {
		t.Fatal(err)
	}
	r.expectError(1, "nothing to revoke", "revoke", "jobs/a")
	history := r.getList("history", "jobs/a")
	if _, err := time.Parse(time.RFC3339, history[0]["time"].(string)); err != nil || history[0]["holder"] != "alice" ||
		history[0].getUint("epoch") != lease.Epoch() || !strings.Contains(history[len(history)-1]["reason"].(string), "revoked") {
		t.Errorf("the history is %v", history)
	}
	watch.stop(signalError(syscall.SIGINT))
	if r.waitForExit(watch).code != 0 {
		t.Errorf("an interrupted watch exited %d", watch.code)
	}
}

func TestWatchAbsentGroupReportsCreation(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	watch := r.startCommand("watch", "orders", "--json")
	r.waitForText(&watch.stdout, `"event":"absent"`)
	r.startWorker("w1", "orders", 2, "fenced", nil)
	r.waitForText(&watch.stdout, `{"event":"owner","partition":1,"owner":"w1","address":"w1:80","epoch":`)

	r.startWorker("t1", "doors", 1, "tolerant", nil)
	r.waitForOwnedCount("doors", "tolerant", "t1", 1)
	r.waitForText(&r.startCommand("watch", "doors").stdout, "doors#0 is held by t1, under claim-")
}

func TestWatchMembersResumesAfterGatewayRestart(t *testing.T) {
	t.Parallel()
	r := &harness{t: t}
	first := r.startEdge(edge.Config{Name: "e1"})
	watch := r.startCommand("watch", "--recent", "--json", "--gateway", first.Addr())
	r.waitForText(&watch.stdout, `"event":"doyen_changed","member":"e1"`)
	first.Kill()
	r.waitForText(&watch.stdout, `"event":"stale"`)
	second := r.startEdge(edge.Config{Name: "e2", Listen: first.Addr()})
	r.waitForText(&watch.stdout, `"event":"resumed"`)
	r.startEdge(edge.Config{Name: "e3", Join: []string{second.GossipAddr()}})
	r.waitForText(&watch.stdout, `"event":"joined","member":"e3"`)
}

func TestOverlapRowShowsBothHolders(t *testing.T) {
	var out strings.Builder
	rows := mapSlice([]*pb.Overlap{{Group: "doors", Partition: 3, Winner: "a", Loser: "b", ReportId: "report-1", Overlap: durationpb.New(41200300 * time.Microsecond)}}, newOverlapRow)
	if err := writeTable(&out, "TIME GROUP PARTITION WINNER LOSER OVERLAP STATE REPORT", rows); err != nil {
		t.Fatal(err)
	}
	expected := "TIME  GROUP  PARTITION  WINNER  LOSER  OVERLAP  STATE    REPORT\n-     doors  3          a       b      41.2s    pending  report-1\n"
	if out.String() != expected {
		t.Errorf("got\n%sexpected\n%s", &out, expected)
	}
}

func TestCommandGatewayWithoutCoreFailsOver(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	r.mustRun("group", "set", "orders", "--partitions", "3")
	isolatedEdge := r.startEdge(edge.Config{Name: "cut", Core: []string{startUnresponsiveListener(t)}})
	if owners := r.withFlags("--gateway", isolatedEdge.Addr()+","+r.edge.Addr()).getList("owners", "orders"); len(owners) != 3 {
		t.Errorf("the owners are %v", owners)
	}
	r.withFlags("--gateway", isolatedEdge.Addr()).expectError(69, "core", "locks")
}

func TestCoreOutageFailsStatusAndListsTolerantGroups(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	r.mustRun("group", "set", "doors", "--partitions", "2", "--mode", "tolerant")
	r.core.Kill()
	status, groups := r.startCommand("status", "--json"), r.startCommand("groups")
	if s := decodeJSON[jsonObject](t, r.waitForExit(status).stdout.String()); status.code != 1 || s["doyen"] != "e1" || s["core_leader"] != "" || s["healthy"] != false {
		t.Errorf("status exited %d with %v", status.code, s)
	}
	if r.waitForExit(groups).code != 69 || !strings.Contains(groups.stdout.String(), "doors") {
		t.Errorf("groups exited %d with %q", groups.code, &groups.stdout)
	}
	r.expectOutput([]string{"owners", "doors"}, "CLAIM")
}

func TestCommandUnreachableClusterExits69(t *testing.T) {
	t.Parallel()
	unresponsiveAddress := startUnresponsiveListener(t)
	r := &harness{t: t, flags: []string{"--gateway", unresponsiveAddress, "--timeout", "50ms"}}
	for _, line := range []string{
		"status", "members", "locks", "groups", "workers", "owners g", "locate g k", "check x 1", "history x", "explain x", "overlaps",
		"watch", "watch g", "watch --lock x", "plan g", "drain w", "undrain w", "freeze g", "thaw g", "revoke x",
		"group set g --partitions 1", "group resize g 2", "group delete g", "core members", "core remove c", "core members --core " + unresponsiveAddress,
	} {
		r.expectError(69, unresponsiveAddress, strings.Fields(line)...)
	}
	if status := r.runCommand("status", "--json"); status.code != 69 || decodeJSON[jsonObject](t, status.stdout.String())["healthy"] != false {
		t.Errorf("status exited %d with %q", status.code, &status.stdout)
	}
}

func TestCoreBackupIsVerifiedAndFailureKeepsExistingFile(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	file := filepath.Join(t.TempDir(), "doyen.bak")
	checksum := func() string {
		saved, err := os.Open(file)
		if err != nil {
			t.Fatal(err)
		}
		defer saved.Close()
		info, err := backup.Verify(saved)
		if err != nil {
			t.Fatal(err)
		}
		return info.SHA256
	}
	if output := r.getObject("core", "backup", file)["checksum"]; output != checksum() {
		t.Errorf("the checksum is given as %v", output)
	}
	r.expectError(2, "not a regular file", "core", "backup", t.TempDir())
	r.expectError(1, "no such file", "core", "backup", filepath.Join(t.TempDir(), "missing", "x"))
	r.expectError(1, "no core is named", "core", "remove", "c9")
	r.expectError(1, "c1", "core", "remove", "c1")

	r.edge.Kill()
	r.expectOutput([]string{"core", "--core", r.core.Addr(), "members"}, "c1 leader")
	r.mustRun("core", "backup", file, "--core", r.core.Addr())
	before := checksum()
	r.withFlags("--timeout", "50ms").expectError(69, "was not saved", "core", "backup", file, "--core", startUnresponsiveListener(t))
	if remaining, _ := os.ReadDir(filepath.Dir(file)); checksum() != before || len(remaining) != 1 {
		t.Errorf("a failed backup left %v", remaining)
	}
}
