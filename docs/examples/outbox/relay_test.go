package main

import (
	"context"
	"database/sql"
	"os"
	"testing"
	"testing/synctest"
	"time"

	_ "modernc.org/sqlite"

	"github.com/doyen/doyen/gateway/client/clienttest"
	"github.com/doyen/doyen/gateway/fence"
)

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// The test substitutes SQLite for PostgreSQL, and clienttest for the cluster.
func TestRelayDeliversOnlyOwnedShards(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db, err := sql.Open("sqlite", ":memory:")
		requireNoError(t, err)
		defer db.Close()
		db.SetMaxOpenConns(1)
		schema, err := os.ReadFile("schema.sql")
		requireNoError(t, err)
		_, err = db.Exec(string(schema))
		requireNoError(t, err)
		guard := fence.SQLite(db)
		requireNoError(t, guard.CreateTable(t.Context()))

		cluster := clienttest.New()
		defer cluster.Close()
		go func() {
			if err := runRelay(context.Background(), cluster.Client("a"), guard); err != nil {
				t.Error(err)
			}
		}()
		insertMessage := func(id, shard int) {
			_, err := db.Exec("INSERT INTO outbox VALUES ($1, $2, 'k', 'v')", id, shard)
			requireNoError(t, err)
		}
		expectDelivered := func(expected string) {
			t.Helper()
			time.Sleep(2 * pollInterval)
			var got string
			requireNoError(t, db.QueryRow("SELECT group_concat(id ORDER BY rowid) FROM delivered").Scan(&got))
			if got != expected {
				t.Fatalf("delivered %s, want %s", got, expected)
			}
		}

		insertMessage(1, 3)
		insertMessage(2, 4)
		insertMessage(3, 3)
		requireNoError(t, cluster.Grant("outbox", "a", 3))
		expectDelivered("1,3")

		requireNoError(t, cluster.Expire("a"))
		synctest.Wait()
		insertMessage(4, 3)
		expectDelivered("1,3")

		requireNoError(t, cluster.Grant("outbox", "a", 3))
		expectDelivered("1,3,4")
	})
}
