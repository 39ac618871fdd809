//go:build system

package fencing

import (
	"context"
	"database/sql"
	"sync"
	"testing"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/doyen/doyen/gateway/fence"
	"github.com/doyen/doyen/integration/lab/servers"
)

func TestPostgresGuardRejectsStaleWrites(t *testing.T) {
	url := servers.StartPostgres(t)
	newEmptyStore := func(t testing.TB) sqlStore {
		db := openDatabase(t, "pgx", url)
		return newStore(t, db, fence.Postgres(db, time.Minute), "BIGSERIAL")
	}
	checkSQLGuard(t, newEmptyStore)
	checkPostgresConcurrency(t, newEmptyStore)

	t.Run("idle timeout aborts a paused transaction", func(t *testing.T) {
		s := newEmptyStore(t)
		pausedTx := s.beginTx(t, sql.LevelDefault)
		requireNoError(t, appendLog(pausedTx, 1)) // Write before Check, so that the idle timeout cannot fire first on a slow machine.
		requireNoError(t, fence.Postgres(s.db, time.Second).Check(t.Context(), pausedTx, newToken("a", 1)))
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		requireNoError(t, s.write(ctx, newToken("a", 2)))
		if pausedTx.Commit() == nil {
			t.Error("the paused holder committed")
		}
		s.expectLog(t, 2)
	})
	t.Run("idle timeout is local to the transaction", func(t *testing.T) {
		s := newEmptyStore(t)
		s.db.SetMaxOpenConns(1)
		const showTimeoutQuery = "SHOW idle_in_transaction_session_timeout"
		var timeoutInTx, timeoutAfterTx string
		requireNoError(t, fence.Postgres(s.db, 0).Do(t.Context(), newToken("a", 1), func(tx *sql.Tx) error { return tx.QueryRow(showTimeoutQuery).Scan(&timeoutInTx) }))
		requireNoError(t, s.db.QueryRow(showTimeoutQuery).Scan(&timeoutAfterTx))
		if timeoutInTx != "10s" || timeoutAfterTx != "0" {
			t.Fatalf("the timeout was %s in the transaction and %s after it, expected 10s and 0", timeoutInTx, timeoutAfterTx)
		}
	})
	t.Run("an old snapshot does not hide the successor", func(t *testing.T) {
		for _, level := range []sql.IsolationLevel{sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable} {
			s := newEmptyStore(t)
			requireNoError(t, s.write(t.Context(), newToken("a", 1)))
			staleTx := s.beginTx(t, level)
			requireNoError(t, appendLog(staleTx, 1))
			requireNoError(t, s.write(t.Context(), newToken("a", 2)))
			if s.guard.Check(t.Context(), staleTx, newToken("a", 1)) == nil || staleTx.Commit() == nil {
				t.Fatalf("a stale write was accepted at isolation level %s", level)
			}
			s.expectLog(t, 1, 2)
		}
	})
	t.Run("concurrent CreateTable calls succeed", func(t *testing.T) {
		s := newEmptyStore(t)
		s.db.SetMaxIdleConns(8)
		for range 5 {
			_, err := s.db.Exec("DROP TABLE doyen_fence")
			requireNoError(t, err)
			var workers sync.WaitGroup
			for range 8 {
				workers.Go(func() {
					if err := s.guard.CreateTable(t.Context()); err != nil {
						t.Error(err)
					}
				})
			}
			workers.Wait()
		}
	})
}

func BenchmarkPostgresWrite(b *testing.B) {
	db := openDatabase(b, "pgx", servers.StartPostgres(b))
	benchmarkSQL(b, newStore(b, db, fence.Postgres(db, 0), "BIGSERIAL"))
}
