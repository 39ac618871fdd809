//go:build system

package fencing

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/fence"
	"github.com/doyen/doyen/integration/lab/servers"
)

var isolationLevels = []sql.IsolationLevel{sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable}

// waitForLockWaiters waits until count sessions are blocked on a lock, and fails the test if result
// receives a value first.
func (s sqlStore) waitForLockWaiters(t *testing.T, count int, result <-chan error) {
	t.Helper()
	for queryColumn[int](t, s.db, "SELECT count(*) FROM pg_locks WHERE NOT granted")[0] < count {
		select {
		case err := <-result:
			t.Fatalf("the call did not wait for the open transaction, and returned %v", err)
		case <-time.After(5 * time.Millisecond):
		}
	}
}

func checkPostgresConcurrency(t *testing.T, newEmptyStore func(testing.TB) sqlStore) {
	oldToken, successor := newPartitionToken("g#0", 11, 10), newPartitionToken("g#1", 21, 20)
	for _, level := range isolationLevels {
		for _, kind := range []string{"existing row", "new row", "released statement"} {
			t.Run(fmt.Sprintf("new layout waits for open transaction/%s/%s", level, kind), func(t *testing.T) {
				s := newEmptyStore(t)
				if kind == "existing row" {
					requireNoError(t, s.guard.Advance(t.Context(), oldToken))
				}
				tx := s.beginTx(t, level)
				if kind == "released statement" {
					requireNoError(t, s.runReleasedCheck(tx, oldToken))
				} else {
					requireNoError(t, s.guard.Check(t.Context(), tx, newToken(oldToken.Resource, oldToken.Epoch)))
				}
				result := make(chan error, 1)
				go func() { result <- s.write(t.Context(), successor) }()
				s.waitForLockWaiters(t, 1, result)
				requireNoError(t, appendLog(tx, oldToken.Epoch))
				requireNoError(t, tx.Commit())
				requireNoError(t, <-result)
				s.expectLog(t, oldToken.Epoch, successor.Epoch)
			})
		}
		t.Run(fmt.Sprint("old snapshot does not hide group epoch or floor/", level), func(t *testing.T) {
			s := newEmptyStore(t)
			requireNoError(t, s.write(t.Context(), newPartitionToken("h#0", 11, 10)))
			transactions := map[fence.Token]*sql.Tx{oldToken: nil, newToken("h#0", 11): nil, newToken("order-1", 1): nil}
			for stale := range transactions {
				transactions[stale] = s.beginTx(t, level)
				requireNoError(t, appendLog(transactions[stale], stale.Epoch))
			}
			for _, token := range []fence.Token{successor, newPartitionToken("h#1", 21, 20), newToken("order-1", 2), newToken("order-2", 3)} {
				requireNoError(t, s.write(t.Context(), token))
			}
			_, err := s.guard.Prune(t.Context(), "order-", 1)
			requireNoError(t, err)
			for stale, tx := range transactions {
				if s.guard.Check(t.Context(), tx, stale) == nil {
					t.Errorf("Check accepted stale token %v", stale)
					requireNoError(t, tx.Rollback())
				}
			}
		})
		t.Run(fmt.Sprint("partitions of one layout do not conflict/", level), func(t *testing.T) {
			s := newEmptyStore(t)
			ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
			defer cancel()
			tokens := []fence.Token{successor, newPartitionToken("g#0", 22, 20), newToken("g#2", 23), newToken("h#0", 1), newToken("h#1", 2)}
			for _, token := range tokens {
				requireNoError(t, s.guard.Advance(ctx, token))
			}
			executeSQL(t, s.db, "ANALYZE doyen_fence") // The planner now prefers a sequential scan.
			var transactions []*sql.Tx
			for _, token := range tokens {
				tx := s.beginTx(t, level)
				requireNoError(t, s.guard.Check(ctx, tx, token))
				transactions = append(transactions, tx)
			}
			for _, tx := range transactions {
				requireNoError(t, tx.Commit())
			}
		})
		t.Run(fmt.Sprint("Check alone raises the group epoch/", level), func(t *testing.T) {
			s := newEmptyStore(t)
			tx := s.beginTx(t, level)
			requireNoError(t, s.guard.Check(t.Context(), tx, successor))
			requireNoError(t, tx.Commit())
			expectStale(t, s.write(t.Context(), oldToken), successor.GroupEpoch)
		})
	}
	t.Run("new owners that start together overlap", func(t *testing.T) {
		const ownerCount = 4
		s := newEmptyStore(t)
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		tx := s.beginTx(t, sql.LevelDefault)
		requireNoError(t, s.guard.Check(ctx, tx, newToken(oldToken.Resource, oldToken.Epoch)))
		var entered sync.WaitGroup
		entered.Add(ownerCount)
		results := make(chan error, ownerCount)
		for i := range uint64(ownerCount) {
			go func() {
				markEntered := sync.OnceFunc(entered.Done)
				defer markEntered()
				results <- s.guard.Do(ctx, newPartitionToken(fmt.Sprint("g#", i), 21+i, 20), func(*sql.Tx) error {
					markEntered()
					entered.Wait()
					return nil
				})
			}()
		}
		s.waitForLockWaiters(t, ownerCount, results)
		requireNoError(t, tx.Commit())
		for range ownerCount {
			requireNoError(t, <-results)
		}
	})
	t.Run("snapshot older than an ancestor's write returns a retry hint", func(t *testing.T) {
		for _, next := range []fence.Token{oldToken, successor} {
			s := newEmptyStore(t)
			requireNoError(t, s.write(t.Context(), oldToken))
			tx := s.beginTx(t, sql.LevelRepeatableRead)
			requireNoError(t, appendLog(tx, next.Epoch))
			requireNoError(t, s.write(t.Context(), oldToken))
			err := s.guard.Check(t.Context(), tx, next)
			expectErrorText(t, err, "40001); retry the transaction")
			if strings.Contains(err.Error(), "CreateTable") {
				t.Errorf("got %v, expected no mention of CreateTable", err)
			}
		}
	})
	t.Run("unread result does not block the successor", func(t *testing.T) {
		s := newEmptyStore(t)
		tx := s.beginTx(t, sql.LevelDefault)
		requireNoError(t, fence.Postgres(s.db, 2*time.Second).Check(t.Context(), tx, newToken("a", 1)))
		rows, err := tx.Query("SELECT repeat('x', 10000) FROM generate_series(1, 20000)")
		requireNoError(t, err)
		defer rows.Close()
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		requireNoError(t, s.write(ctx, newToken("a", 2)))
		requireNoError(t, rows.Err())
	})
}

func TestPostgresRolesWithOwnSchemasShareEpochs(t *testing.T) {
	url, ctx := servers.StartPostgres(t), t.Context()
	admin := openDatabase(t, "pgx", url)
	connectRole := func(role string) sqlStore {
		executeSQL(t, admin, fmt.Sprintf("CREATE ROLE %[1]s LOGIN; CREATE SCHEMA AUTHORIZATION %[1]s", role))
		db := openDatabase(t, "pgx", strings.Replace(url, "postgres@", role+"@", 1))
		executeSQL(t, db, "CREATE TABLE log (id BIGSERIAL, epoch BIGINT)")
		return sqlStore{db, fence.Postgres(db, 0)}
	}
	alice, bob, carol := connectRole("alice"), connectRole("bob"), connectRole("carol")
	executeSQL(t, alice.db, releasedTable)
	executeSQL(t, bob.db, releasedTable)
	requireNoError(t, alice.writeReleased(t, newToken("a", 5)))
	requireNoError(t, bob.writeReleased(t, newToken("a", 3)))
	requireNoError(t, bob.writeReleased(t, newToken("b", 7)))

	expectErrorText(t, alice.write(ctx, newToken("b", 6)), "call CreateTable")
	expectErrorText(t, alice.guard.CreateTable(ctx), "owns every doyen_fence table")
	requireNoError(t, fence.Postgres(admin, 0).CreateTable(ctx))

	// Clients built with the first release keep working, and now share one epoch table.
	bob.expectReleasedStale(t, newToken("a", 3))
	requireNoError(t, bob.writeReleased(t, newToken("c", 9)))
	expectErrorText(t, carol.write(ctx, newToken("a", 6)), "grant this role")

	executeSQL(t, admin, "GRANT SELECT, INSERT, UPDATE ON public.doyen_fence TO alice, bob, carol")
	for _, s := range []sqlStore{alice, bob, carol} {
		requireNoError(t, s.guard.CreateTable(ctx))
		for resource, highest := range map[string]uint64{"a": 5, "b": 7, "c": 9} {
			expectStale(t, s.write(ctx, newToken(resource, highest-1)), highest)
		}
	}
	requireNoError(t, carol.write(ctx, newPartitionToken("g#1", 21, 20)))
	expectStale(t, alice.write(ctx, newToken("g#0", 11)), 20)
	bob.expectReleasedStale(t, newToken("g#0", 11))
}
