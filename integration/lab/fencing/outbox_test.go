//go:build system

package fencing

import (
	"context"
	"database/sql"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/lab/servers"
	"github.com/doyen/doyen/integration/procs"
)

const (
	outboxSourceDir  = "../../../docs/examples/outbox"
	outboxShardCount = 16
)

// startProducer inserts outbox rows until stopProducer is called. stopProducer returns the row count.
func startProducer(t *testing.T, db *sql.DB) (stopProducer func() int) {
	ctx, cancel := context.WithCancel(t.Context())
	var producer sync.WaitGroup
	rowCount := 0
	producer.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
			key := fmt.Sprint("key", rowCount%64)
			if _, err := db.Exec("INSERT INTO outbox (shard, key, payload) VALUES ($1, $2, $3)", client.PartitionOf(key, outboxShardCount), key, fmt.Sprint(rowCount)); err != nil {
				t.Error(err)
				return
			}
			rowCount++
		}
	})
	stopProducer = func() int { cancel(); producer.Wait(); return rowCount }
	t.Cleanup(func() { stopProducer() })
	return stopProducer
}

func TestSystemOutboxRelayUnderKillsAndPausesDeliversEachRowOnce(t *testing.T) {
	binary := filepath.Join(t.TempDir(), "outbox")
	if output, err := exec.Command("go", "build", "-C", outboxSourceDir, "-buildvcs=false", "-o", binary).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	cluster, dsn := procs.Start(t, procs.Options{Cores: 1, Edges: 1}), servers.StartPostgres(t)
	db, observer := openDatabase(t, "pgx", dsn), dialClient(t, cluster, "observer")
	schema, err := os.ReadFile(filepath.Join(outboxSourceDir, "schema.sql"))
	requireNoError(t, err)
	_, err = db.Exec(string(schema))
	requireNoError(t, err)

	relays := map[string]*procs.Process{}
	startRelay := func(name string) {
		relays[name] = procs.Host{}.Start(t, binary, "-name", name, "-gateway", cluster.Edges[0].Addr,
			"-database", dsn+"&application_name="+name, "-ttl", holderTTL.String(), "-idle", "1s")
	}
	waitForOwners := func(description string, isExpected func(workers []string) bool) {
		procs.WaitUntil(t, description, func() error {
			var workers []string
			for event, err := range observer.Watch(t.Context(), "outbox") {
				requireNoError(t, err)
				for _, o := range event.Owners {
					workers = append(workers, o.Worker)
				}
				break
			}
			if len(workers) == 0 || slices.Contains(workers, "") || !isExpected(workers) {
				return fmt.Errorf("the owners are %q", workers)
			}
			return nil
		})
	}
	waitForRow := func(description, query string, args ...any) {
		procs.WaitUntil(t, description, func() error { return db.QueryRow(query, args...).Scan(new(int)) })
	}
	// injectMidBatch calls injectFault after the relay has read a batch and before it delivers it,
	// when a second relay could deliver the same rows.
	injectMidBatch := func(name string, injectFault func()) {
		waitForOwners(name+" to own a shard", func(workers []string) bool { return slices.Contains(workers, name) })
		barrier, err := db.Begin()
		requireNoError(t, err)
		defer func() { _ = barrier.Rollback() }() // No-op after Commit.
		_, err = barrier.Exec("LOCK TABLE delivered IN EXCLUSIVE MODE")
		requireNoError(t, err)
		waitForRow(name+" to be in mid-batch", "SELECT 1 FROM pg_stat_activity WHERE application_name = $1 AND wait_event = 'relation'", name)
		injectFault()
		requireNoError(t, barrier.Commit())
		waitForOwners(name+"'s shards to be reassigned", func(workers []string) bool { return !slices.Contains(workers, name) })
		maxID := queryColumn[int](t, db, "SELECT coalesce(max(id), 0) FROM outbox")[0]
		waitForRow("the other relays to drain the backlog", "SELECT 1 WHERE NOT EXISTS (SELECT FROM outbox WHERE id <= $1)", maxID)
	}

	for _, name := range []string{"r0", "r1", "r2"} {
		startRelay(name)
	}
	stopProducer := startProducer(t, db)
	for round := range 2 {
		paused, killed := fmt.Sprint("r", round+1), fmt.Sprint("r", round)
		injectMidBatch(paused, relays[paused].Pause)
		relays[paused].Resume()
		injectMidBatch(killed, relays[killed].Kill)
		startRelay(fmt.Sprint("r", round+3))
	}
	producedCount := stopProducer()
	waitForRow("the outbox to empty", "SELECT 1 WHERE NOT EXISTS (SELECT FROM outbox)")
	for _, name := range []string{"r2", "r3", "r4"} { // Stop the relays so that no commit follows the count.
		waitForOwners(name+" to own a shard", func(workers []string) bool { return slices.Contains(workers, name) })
		if code := relays[name].Terminate(); code != 0 {
			t.Errorf("%s exited with %d", name, code)
		}
	}

	delivered := queryColumn[int](t, db, "SELECT payload::int FROM delivered ORDER BY 1")
	for i, row := range delivered {
		if row != i {
			t.Fatalf("got row %d, expected %d: a row was lost or duplicated", row, i)
		}
	}
	if len(delivered) != producedCount || producedCount < outboxShardCount {
		t.Fatalf("%d rows of %d were delivered", len(delivered), producedCount)
	}
	const outOfOrderQuery = "SELECT id FROM (SELECT id, lag(id) OVER (PARTITION BY key ORDER BY position) AS before FROM delivered) AS d WHERE before > id"
	if outOfOrderIDs := queryColumn[int](t, db, outOfOrderQuery); len(outOfOrderIDs) > 0 {
		t.Fatalf("rows %v were delivered out of order within their keys", outOfOrderIDs)
	}
	t.Logf("%d rows were delivered", producedCount)
}
